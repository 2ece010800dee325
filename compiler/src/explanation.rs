//! The reasons behind a plan, in words.

use std::collections::BTreeSet;

use ftc_ir::Diagnostic;
use ftc_ir::graph::External;
use ftc_ir::plan::{Decision, Device, Explanation, Group, Plan};
use ftc_ir::units::{bytes, duration, plural};

use crate::fit::{Candidate, Verdict};
use crate::hardware::Hardware;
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
    for block in &compiled.lowered.blocks {
        let routine = &compiled.kinds[block.kind].score;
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
    spec: &Spec,
    (compiled, hardware): (&CompiledBlocks, &Hardware),
    (chosen, verdicts): (&Candidate, &[(Placement, Verdict)]),
    least_peak: usize,
    warnings: Vec<Diagnostic>,
) -> Explanation {
    let decision = |subject: &str, (choice, reason)| Decision { subject: subject.to_owned(), choice, reason };
    Explanation {
        decisions: vec![
            decision("strategy", strategy(spec, chosen, verdicts)),
            decision("wrap", units(spec, chosen)),
            decision("offload", offload(spec, plan)),
            decision("recompute", recomputation(spec, compiled, chosen)),
        ],
        rules: rules_used(plan),
        warnings,
        traffic_per_step: chosen.estimate.traffic,
        copies_per_step: chosen.estimate.copies,
        estimated_step_seconds: chosen.estimate.seconds,
        rates: hardware.rates.clone(),
        least_peak,
    }
}

fn strategy(spec: &Spec, chosen: &Candidate, verdicts: &[(Placement, Verdict)]) -> (String, String) {
    let placement = chosen.layout.placement;
    let rivals = verdicts.iter().filter(|(rival, _)| rival.offload == placement.offload && *rival != placement);
    let rivals = rivals.map(|(Placement { strategy, .. }, verdict)| match verdict {
        Verdict::Fits { seconds } => format!("; {strategy} would take {}", duration(*seconds)),
        Verdict::Slower => format!("; {strategy} is no faster"),
        Verdict::TooBig { peak } => format!("; {strategy} needs {}", bytes(*peak)),
    });
    let reason = match spec.sharding.strategy {
        Strategy::Auto if placement.ranks == 1 => "there is one rank".to_owned(),
        Strategy::Auto => format!("the fastest that fits{}", rivals.collect::<String>()),
        Strategy::Replicate | Strategy::GradOp | Strategy::Full | Strategy::Hybrid { .. } => AS_SPECIFIED.to_owned(),
    };
    (placement.strategy.to_string(), reason)
}

fn units(spec: &Spec, chosen: &Candidate) -> (String, String) {
    let reason = match spec.sharding.wrap {
        Wrap::Classes(_) => AS_SPECIFIED,
        Wrap::Auto if chosen.layout.placement.moves_units() => "units are large enough to hide latency, and no larger",
        Wrap::Auto => "nothing is gathered or scattered within a pass",
    };
    (plural(chosen.units.len(), "unit"), reason.to_owned())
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
        let keeps =
            |(block, level): &(usize, &Keep)| **level == keep && compiled.training(*block, Keep::All).kept_bytes > 0;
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

fn rules_used(plan: &Plan) -> Vec<(String, String)> {
    let in_bodies = plan.bodies.iter().flat_map(|body| {
        let of_slots = body.variables.iter().map(|variable| &variable.rules);
        of_slots.chain(body.instructions.iter().map(|instruction| &instruction.rules))
    });
    let lists = in_bodies.chain(plan.units.iter().map(|unit| &unit.rules));
    let used: BTreeSet<&str> = lists.flatten().map(String::as_str).collect();
    let known = rules::glossary().chain([siblings::RULE]).chain(wrap::RULES);
    known.filter(|(name, _)| used.contains(name)).map(|(name, purpose)| (name.to_owned(), purpose.to_owned())).collect()
}
