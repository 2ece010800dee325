//! The reasons behind a plan, in words.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::Diagnostic;
use ftc_ir::graph::External;
use ftc_ir::plan::{Buffer, BufferKind, Decision, Device, Explanation, Group, Plan, Space};
use ftc_ir::units::{bytes, duration, plural};

use crate::fit::{Candidate, Search, Tried, Verdict};
use crate::passes::bodies::Binding;
use crate::passes::compiled_blocks::{BodyForm, CompiledBlocks};
use crate::passes::layout::{OnHost, Placement};
use crate::passes::precompute::Precompute;
use crate::passes::recompute::Keep;
use crate::passes::{lora, recompute, rules, siblings, wrap};
use crate::spec::{Offload, Recompute, Spec, Strategy, Tiles, Wrap};

const AS_SPECIFIED: &str = "the spec says so";
const NOT_AT_HAND: &str = "the weights are sharded or offloaded";

/// The chosen groups, each with the rules that gave its members their form.
pub(crate) fn annotated_groups(compiled: &CompiledBlocks, chosen: &Candidate) -> Vec<Group> {
    let mut groups = chosen.layout.groups.clone();
    for (number, block) in compiled.lowered.blocks.iter().enumerate() {
        let routine = compiled.score(number, BodyForm::PLAIN);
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
    Search { spec, hardware, compiled, .. }: &Search,
    (chosen, tried): (&Candidate, &[Tried]),
    least_peak: usize,
    warnings: Vec<Diagnostic>,
) -> Explanation {
    let savings = |precompute| {
        let mut savings = compiled.savings(precompute, &hardware.rates);
        savings.values_mut().for_each(|seconds| *seconds *= spec.train.accumulate as f64);
        savings
    };
    let rivals = Rivals { chosen, tried };
    let decisions = [
        ("strategy", Some(strategy(spec, rivals))),
        ("wrap", Some(units(spec, rivals))),
        ("offload", Some(offload(spec, plan, rivals))),
        ("recompute", Some(recomputation(spec, compiled, chosen))),
        ("tiles", tiles(spec, rivals)),
        ("dequantize", decoding(plan, compiled, rivals, || savings(Precompute::All))),
        ("precompute", precomputation(compiled, rivals)),
    ];
    let decision = |(subject, made): (&str, Option<_>)| {
        made.map(|(choice, reason)| Decision { subject: subject.to_owned(), choice, reason })
    };
    Explanation {
        decisions: decisions.into_iter().filter_map(decision).collect(),
        rules: rules_used(plan, &savings(chosen.form.precompute)),
        warnings,
        traffic_per_step: chosen.estimate.traffic,
        copies_per_step: chosen.estimate.copies,
        estimated_step_seconds: chosen.estimate.seconds,
        rates: hardware.rates.clone(),
        least_peak,
    }
}

#[derive(Clone, Copy)]
struct Rivals<'a> {
    chosen: &'a Candidate,
    tried: &'a [Tried],
}

impl Rivals<'_> {
    fn placement(self) -> Placement {
        self.chosen.layout.placement
    }

    fn compare(self, verdict: Verdict) -> String {
        let (seconds, bound) = match verdict {
            Verdict::TooBig { peak } => return format!("needs {}", bytes(peak)),
            Verdict::Fits { seconds } => (seconds, ""),
            Verdict::Slower { seconds } => (seconds, " or more"),
        };
        match seconds - self.chosen.estimate.seconds {
            // Sums in another order differ in their last digits.
            more if more > seconds * 1e-9 => format!("adds {}{bound} to a step", duration(more)),
            more if more < -seconds * 1e-9 => format!("saves no more than {} a step", duration(-more)),
            _ => "is no faster".to_owned(),
        }
    }

    /// How the best of the tries with each name compares with the choice.
    fn named(self, name: impl Fn(&Tried) -> Option<String>) -> Vec<String> {
        let mut best = Vec::<(String, Verdict)>::new();
        for (name, Tried { verdict, .. }) in self.tried.iter().filter_map(|tried| Some((name(tried)?, *tried))) {
            match best.iter_mut().find(|(known, _)| *known == name) {
                Some((_, known)) => *known = known.better(verdict),
                None => best.push((name, verdict)),
            }
        }
        best.into_iter().map(|(name, verdict)| format!("{name} {}", self.compare(verdict))).collect()
    }

    /// Whether the same kinds of thing rest on its host.
    fn offloads_alike(self, other: &Tried) -> bool {
        let kinds = |on_host: OnHost| OnHost { units: on_host.units.min(1), ..on_host };
        kinds(other.placement.on_host) == kinds(self.placement().on_host)
    }

    fn is_placed_alike(self, other: &Tried) -> bool {
        self.offloads_alike(other) && other.placement.strategy == self.placement().strategy
    }

    /// Those that differ from the choice only in what they precompute.
    fn by_level(self, name: impl Fn(Precompute) -> Option<&'static str>) -> Option<String> {
        let is_alike = |it: &Tried| self.is_placed_alike(it) && it.form.tile_rows == self.chosen.form.tile_rows;
        let rivals = self.named(|it| name(it.form.precompute).filter(|_| is_alike(it)).map(str::to_owned));
        (!rivals.is_empty()).then(|| rivals.join("; "))
    }
}

fn with_rivals(reason: &str, rivals: Vec<String>) -> String {
    [vec![reason.to_owned()], rivals].concat().join("; ")
}

fn strategy(spec: &Spec, rivals: Rivals) -> (String, String) {
    let chosen = rivals.placement();
    let other = |it @ Tried { placement, .. }: &Tried| {
        (rivals.offloads_alike(it) && placement.strategy != chosen.strategy).then(|| placement.strategy.to_string())
    };
    let reason = match spec.sharding.strategy {
        Strategy::Auto if chosen.ranks == 1 => "there is one rank".to_owned(),
        Strategy::Auto => with_rivals("the fastest that fits", rivals.named(other)),
        Strategy::Replicate | Strategy::GradOp | Strategy::Full | Strategy::Hybrid { .. } => AS_SPECIFIED.to_owned(),
    };
    (chosen.strategy.to_string(), reason)
}

fn units(spec: &Spec, rivals: Rivals) -> (String, String) {
    let count = rivals.chosen.units.len();
    let other = |it: &Tried| {
        (rivals.is_placed_alike(it) && it.form == rivals.chosen.form && it.units != count)
            .then(|| format!("a cut into {}", it.units))
    };
    let reason = match spec.sharding.wrap {
        Wrap::Classes(_) => AS_SPECIFIED.to_owned(),
        Wrap::Auto if !rivals.placement().moves_units() && count > 1 => "Muon's buffers hold one unit".to_owned(),
        Wrap::Auto if !rivals.placement().moves_units() => "nothing is gathered or scattered within a pass".to_owned(),
        Wrap::Auto => match rivals.named(other) {
            none if none.is_empty() => "larger units would take too much of the budget".to_owned(),
            some => with_rivals("the fastest that fits", some),
        },
    };
    (plural(count, "unit"), reason)
}

fn decoding(
    plan: &Plan,
    compiled: &CompiledBlocks,
    rivals: Rivals,
    savings: impl FnOnce() -> BTreeMap<&'static str, f64>,
) -> Option<(String, String)> {
    let quantized = Vec::from_iter(plan.parameters.iter().filter(|parameter| parameter.storage.quantized().is_some()));
    let name = |level| if level == Precompute::All && compiled.can_decode_once() { "once" } else { "at each use" };
    let choice = quantized.first().map(|_| name(rivals.chosen.form.precompute))?;
    let reason = if compiled.settings.may_precompute && !compiled.can_decode_once() {
        let more =
            savings().into_iter().filter(|(rule, _)| rules::decodes(rule)).map(|(_, seconds)| seconds).sum::<f64>();
        format!("once {}", rivals.compare(Verdict::Fits { seconds: rivals.chosen.estimate.seconds + more }))
    } else {
        rivals.by_level(|level| Some(name(level)).filter(|rival| *rival != choice)).unwrap_or(NOT_AT_HAND.to_owned())
    };
    let but = choice == "once" && quantized.iter().any(|parameter| parameter.experts().is_some());
    Some((format!("{choice}{}", if but { ", but for the experts" } else { "" }), reason))
}

/// Unless decoding is all that there is to precompute.
fn precomputation(compiled: &CompiledBlocks, rivals: Rivals) -> Option<(String, String)> {
    let chosen = rivals.chosen.form.precompute;
    compiled
        .levels()
        .find(|level| *level == Precompute::Vectors || (*level == Precompute::All && !compiled.can_decode_once()))?;
    let reason = rivals.by_level(|level| (level != chosen).then(|| level.label()));
    let reason = reason.map_or(NOT_AT_HAND.to_owned(), |rivals| format!("of what depends only on weights; {rivals}"));
    Some((chosen.label().to_owned(), reason))
}

fn offload(spec: &Spec, plan: &Plan, rivals: Rivals) -> (String, String) {
    let is_offloaded = |buffer: &&Buffer| buffer.kind == BufferKind::Activations && buffer.space == Space::Host;
    let activations: usize = plan.buffers.iter().filter(is_offloaded).map(|buffer| buffer.bytes).sum();
    let (streamed, units) = (rivals.placement().on_host.units, plan.units.len());
    let amount = |what: &str| match what {
        "activations" => format!("{} of activations", bytes(activations)),
        "weights" if streamed < units => format!("the weights of {streamed} of {units} units"),
        _ => what.to_owned(),
    };
    let choice = Vec::from_iter(plan.offloaded().into_iter().map(amount)).join(", ");
    let without =
        rivals.named(|it| (it.placement.on_host == OnHost::default()).then(|| "without it, the job".to_owned()));
    let reason = match (spec.sharding.offload, &plan.target.device) {
        (Offload::Auto, Device::Cpu) => "a CPU has only the one memory".to_owned(),
        (Offload::Auto | Offload::Activations, Device::Cuda { .. }) if choice.is_empty() => {
            "the job fits without it".to_owned()
        }
        (Offload::Auto | Offload::Activations, Device::Cuda { .. }) => without.concat(),
        _ => AS_SPECIFIED.to_owned(),
    };
    (if choice.is_empty() { "none".to_owned() } else { choice }, reason)
}

fn tiles(spec: &Spec, rivals: Rivals) -> Option<(String, String)> {
    let chosen = rivals.chosen.form.tile_rows;
    let name = |rows: Option<usize>| rows.map_or("none".to_owned(), |rows| plural(rows, "token"));
    let other =
        |it: &Tried| (rivals.offloads_alike(it) && it.form.tile_rows != chosen).then(|| name(it.form.tile_rows));
    let reason = match spec.train.tiles {
        Tiles::Auto => with_rivals("the fastest that fits", rivals.named(other)),
        Tiles::Never | Tiles::Rows(_) => AS_SPECIFIED.to_owned(),
    };
    chosen.map(|_| (name(chosen), reason))
}

fn recomputation(spec: &Spec, compiled: &CompiledBlocks, chosen: &Candidate) -> (String, String) {
    let at_level = |keep: Keep| {
        let keeps = |(block, level): &(usize, &Keep)| {
            **level == keep && compiled.training(*block, chosen.form, Keep::All).kept_bytes > 0
        };
        let count = chosen.keeping.keeps.iter().enumerate().filter(keeps).count();
        (count > 0).then(|| format!("{} in {}", keep.label(), plural(count, "layer")))
    };
    let nothing_redone = chosen.keeping.keeps.iter().all(|keep| *keep == Keep::All);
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
    let known = rules::glossary().chain(lora::RULES).chain([recompute::RULE, siblings::RULE]).chain(wrap::RULES);
    let described = |(name, purpose): (&str, &str)| match savings.get(name) {
        Some(seconds) => (name.to_owned(), format!("{purpose}; saves {} a step", duration(*seconds))),
        None => (name.to_owned(), purpose.to_owned()),
    };
    known.filter(|(name, _)| used.contains(name)).map(described).collect()
}
