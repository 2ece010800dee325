//! The reasons behind a plan, in words.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::External;
use ftc_ir::plan::{Decision, Device, Explanation, Group, Plan};
use ftc_ir::units::{bytes, duration, plural};
use ftc_ir::{Diagnostic, Result};

use crate::fit::{Candidate, Search, Verdict};
use crate::passes::bodies::Binding;
use crate::passes::compiled_blocks::CompiledBlocks;
use crate::passes::layout::Placement;
use crate::passes::recompute::Keep;
use crate::passes::{rules, siblings, wrap};
use crate::spec::{Offload, Recompute, Spec, Strategy, Wrap};

const AS_SPECIFIED: &str = "the spec says so";

/// The chosen groups, each with the rules that gave its members their form.
pub(crate) fn annotated_groups(compiled: &CompiledBlocks, chosen: &Candidate) -> Vec<Group> {
    let mut groups = chosen.layout.groups.clone();
    for (number, block) in compiled.lowered.blocks.iter().enumerate() {
        let routine = &compiled.code(number, false).score;
        for (binding, variable) in routine.slots.iter().zip(&routine.body.variables) {
            let Binding::External(External::Parameter(number, form), _) = *binding else { continue };
            let group = &mut groups[chosen.layout.member(block.tensors[number], form).group.0];
            if group.rules.is_empty() {
                group.rules.clone_from(&variable.rules);
            }
        }
    }
    groups
}

pub(crate) fn explain(
    plan: &Plan,
    search @ Search { spec, hardware, compiled, .. }: &Search,
    (chosen, verdicts): (&Candidate, &[(Placement, Verdict)]),
    least_peak: usize,
    warnings: Vec<Diagnostic>,
) -> Result<Explanation> {
    let savings = |precompute| {
        let mut savings = compiled.savings(precompute, &hardware.rates);
        savings.values_mut().for_each(|seconds| *seconds *= spec.train.accumulate as f64);
        savings
    };
    let decisions = [
        ("strategy", Some(strategy(spec, chosen, verdicts))),
        ("wrap", Some(units(spec, chosen, &search.other_wraps(chosen)?))),
        ("offload", Some(offload(spec, plan))),
        ("recompute", Some(recomputation(spec, compiled, chosen))),
        ("dequantize", decoding(plan, compiled, (chosen, verdicts), || savings(true))),
        ("precompute", precomputation(compiled, chosen, verdicts)),
    ];
    let decision = |(subject, made): (&str, Option<_>)| {
        made.map(|(choice, reason)| Decision { subject: subject.to_owned(), choice, reason })
    };
    Ok(Explanation {
        decisions: decisions.into_iter().filter_map(decision).collect(),
        rules: rules_used(plan, &savings(chosen.layout.placement.precompute)),
        warnings,
        traffic_per_step: chosen.estimate.traffic,
        copies_per_step: chosen.estimate.copies,
        estimated_step_seconds: chosen.estimate.seconds,
        rates: hardware.rates.clone(),
        least_peak,
    })
}

/// How a rival compares with the choice.
fn against(chosen: &Candidate, verdict: Verdict) -> String {
    let (seconds, bound) = match verdict {
        Verdict::TooBig { peak } => return format!("needs {}", bytes(peak)),
        Verdict::Fits { seconds } => (seconds, ""),
        Verdict::Slower { seconds } => (seconds, " or more"),
    };
    match seconds - chosen.estimate.seconds {
        // Sums in another order differ in their last digits.
        more if more > seconds * 1e-9 => format!("adds {}{bound} to a step", duration(more)),
        _ => "is no faster".to_owned(),
    }
}

fn strategy(spec: &Spec, chosen: &Candidate, verdicts: &[(Placement, Verdict)]) -> (String, String) {
    let placement = chosen.layout.placement;
    let rivals =
        verdicts.iter().filter(|(rival, _)| rival.offload == placement.offload && rival.strategy != placement.strategy);
    let rivals = Vec::from_iter(rivals);
    let rivals = rivals.chunk_by(|(a, _), (b, _)| a.strategy == b.strategy).map(|tries| {
        let verdict = tries.iter().map(|(_, verdict)| *verdict).fold(tries[0].1, Verdict::better);
        format!("; {} {}", tries[0].0.strategy, against(chosen, verdict))
    });
    let reason = match spec.sharding.strategy {
        Strategy::Auto if placement.ranks == 1 => "there is one rank".to_owned(),
        Strategy::Auto => format!("the fastest that fits{}", rivals.collect::<String>()),
        Strategy::Replicate | Strategy::GradOp | Strategy::Full | Strategy::Hybrid { .. } => AS_SPECIFIED.to_owned(),
    };
    (placement.strategy.to_string(), reason)
}

fn units(spec: &Spec, chosen: &Candidate, rivals: &[(usize, Verdict)]) -> (String, String) {
    let rival = |(units, verdict): &(usize, Verdict)| format!("; a cut into {units} {}", against(chosen, *verdict));
    let reason = match spec.sharding.wrap {
        Wrap::Classes(_) => AS_SPECIFIED.to_owned(),
        Wrap::Auto if chosen.layout.placement.moves_units() => {
            format!("the least time in transfers{}", String::from_iter(rivals.iter().map(rival)))
        }
        Wrap::Auto => "nothing is gathered or scattered within a pass".to_owned(),
    };
    (plural(chosen.units.len(), "unit"), reason)
}

/// Why the search took or left precomputing. `names` say what the passes do without it and with it.
fn precomputing_or_not(chosen: &Candidate, verdicts: &[(Placement, Verdict)], names: [&str; 2]) -> (String, String) {
    let placement = chosen.layout.placement;
    let rival = Placement { precompute: !placement.precompute, ..placement };
    let reason = match verdicts.iter().find(|(tried, _)| *tried == rival) {
        Some((_, verdict)) => format!("{} {}", names[usize::from(rival.precompute)], against(chosen, *verdict)),
        None => "the weights are sharded or offloaded".to_owned(),
    };
    (names[usize::from(placement.precompute)].to_owned(), reason)
}

fn decoding(
    plan: &Plan,
    compiled: &CompiledBlocks,
    (chosen, verdicts): (&Candidate, &[(Placement, Verdict)]),
    savings: impl FnOnce() -> BTreeMap<&'static str, f64>,
) -> Option<(String, String)> {
    const NAMES: [&str; 2] = ["at each use", "once"];
    plan.parameters.iter().find(|parameter| parameter.storage.quantized().is_some())?;
    if !compiled.settings.may_precompute || compiled.precomputing().any(|kind| kind.decodes_once) {
        return Some(precomputing_or_not(chosen, verdicts, NAMES));
    }
    let more = savings().into_iter().filter(|(rule, _)| rules::decodes(rule)).map(|(_, seconds)| seconds).sum::<f64>();
    let rival = Verdict::Fits { seconds: chosen.estimate.seconds + more };
    Some((NAMES[0].to_owned(), format!("{} {}", NAMES[1], against(chosen, rival))))
}

/// Of the work on weights alone, where none of it is decoding.
fn precomputation(
    compiled: &CompiledBlocks,
    chosen: &Candidate,
    verdicts: &[(Placement, Verdict)],
) -> Option<(String, String)> {
    let has_work = compiled.precomputing().any(|kind| !kind.precomputed.is_empty());
    let names = ["weights' work in each pass", "weights' work once a step"];
    (has_work && !compiled.precomputing().any(|kind| kind.decodes_once))
        .then(|| precomputing_or_not(chosen, verdicts, names))
}

fn offload(spec: &Spec, plan: &Plan) -> (String, String) {
    let reason = match spec.sharding.offload {
        Offload::Never | Offload::Params => AS_SPECIFIED,
        Offload::Auto if plan.target.device == Device::Cpu => "a CPU has only the one memory",
        Offload::Auto if plan.target.offload => "nothing fits without it",
        Offload::Auto => "the job fits without it",
    };
    (if plan.target.offload { "Params" } else { "none" }.to_owned(), reason.to_owned())
}

fn recomputation(spec: &Spec, compiled: &CompiledBlocks, chosen: &Candidate) -> (String, String) {
    let at_level = |keep: Keep| {
        let keeps = |(block, level): &(usize, &Keep)| {
            **level == keep && compiled.training(*block, chosen.layout.placement.precompute, Keep::All).kept_bytes > 0
        };
        let count = chosen.keeps.iter().enumerate().filter(keeps).count();
        (count > 0).then(|| format!("{} in {}", keep.label(), plural(count, "layer")))
    };
    let nothing_redone = chosen.keeps.iter().all(|keep| *keep == Keep::All);
    let reason = match spec.train.recompute {
        Recompute::Never | Recompute::Layers => AS_SPECIFIED,
        Recompute::Auto if nothing_redone => "the job fits without it",
        Recompute::Auto => "the least that fits",
    };
    let levels: Vec<String> = Keep::LEVELS.into_iter().filter_map(at_level).collect();
    (if nothing_redone { "none".to_owned() } else { levels.join(", ") }, reason.to_owned())
}

fn rules_used(plan: &Plan, savings: &BTreeMap<&str, f64>) -> Vec<(String, String)> {
    let in_bodies = plan.bodies.iter().flat_map(|body| {
        let of_slots = body.variables.iter().map(|variable| &variable.rules);
        of_slots.chain(body.instructions.iter().map(|instruction| &instruction.rules))
    });
    let lists = in_bodies.chain(plan.units.iter().map(|unit| &unit.rules));
    let used: BTreeSet<&str> = lists.flatten().map(String::as_str).collect();
    let known = rules::glossary().chain([siblings::RULE]).chain(wrap::RULES);
    let described = |(name, purpose): (&str, &str)| match savings.get(name) {
        Some(seconds) => (name.to_owned(), format!("{purpose}; saves {} a step", duration(*seconds))),
        None => (name.to_owned(), purpose.to_owned()),
    };
    known.filter(|(name, _)| used.contains(name)).map(described).collect()
}
