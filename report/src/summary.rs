//! What a plan comes to, for a person and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ftc_ir::job::{DataRecipe, Lengths, Objective, SplitFacts, Warmup};
use ftc_ir::plan::{BufferKind, Device, Group, Space, Storage};
use ftc_ir::units::{bytes, count, duration, plural};
use ftc_ir::{Plan, printable};
use serde_json::json;

/// A plan's headline facts. `Display` lays them out for a person, in words that may change between versions;
/// `{:#}` adds the lengths, the decisions, the groups and the memory by kind.
#[derive(Clone, Copy, Debug)]
pub struct Summary<'a>(#[doc(hidden)] pub &'a Plan);

fn percent(part: usize, whole: usize) -> String {
    let share = 100.0 * part as f64 / whole.max(1) as f64;
    format!("{share:.*}%", if share < 10.0 { 1 } else { 0 })
}

/// Its size, and what did not come through whole.
fn describe_split(split: &SplitFacts, recipe: &DataRecipe) -> String {
    let mut line = plural(split.records, "record");
    if recipe.packing {
        let fullness = percent(split.tokens, split.sequences.saturating_mul(recipe.max_len));
        line += &format!(" in {} ({fullness} full)", plural(split.sequences, "pack"));
    } else if split.sequences != split.records {
        line += &format!(" in {}", plural(split.sequences, "sequence"));
    }
    let (tokens, trained) = (plural(split.tokens, "token"), percent(split.trained_tokens, split.tokens));
    line += &match recipe.responses.sampled_tokens() {
        0 => format!(", {tokens} ({trained} trained), longest sequence {}", count(split.longest)),
        _ => format!(", {tokens}, longest prompt {}", count(split.longest)),
    };
    let cases =
        [(split.truncated, "truncated"), (split.dropped, "dropped"), (split.untrained, "with nothing to train")];
    for (number, what) in cases.into_iter().filter(|(number, _)| *number > 0) {
        line += &format!("; {} {what}", count(number));
    }
    if split.lost_tokens > 0 {
        let share = percent(split.lost_tokens, split.tokens.saturating_add(split.lost_tokens));
        line += &format!("; {} lost ({share})", plural(split.lost_tokens, "token"));
    }
    line
}

fn describe_lengths(lengths: Lengths) -> String {
    let Lengths { shortest, median, percentile_95, longest } = lengths;
    let [shortest, median, most, longest] = [shortest, median, percentile_95, longest].map(count);
    format!("from {shortest} to {longest}, median {median}, 95% within {most}")
}

/// Lines of a name and a size, with the sizes aligned.
fn sizes(rows: impl IntoIterator<Item = (String, usize)>) -> Vec<String> {
    rows.into_iter().map(|(name, size)| format!("{:>10}  {name}", bytes(size))).collect()
}

impl Summary<'_> {
    /// The object of `ftc compile --json`.
    #[doc(hidden)]
    pub fn to_json(&self) -> String {
        let plan = self.0;
        let by_kind = |rows: Vec<(String, usize)>| {
            rows.into_iter().map(|(name, size)| (name, json!(size))).collect::<serde_json::Map<_, _>>()
        };
        let group = |group: &Group| {
            json!({
                "name": group.name,
                "dtype": group.dtype.to_string(),
                "trainable": group.state.is_some(),
                "sharded": group.sharded,
                "offloaded": plan.offloads(group),
                "bytes": group.bytes(),
            })
        };
        let facts = plan.data.facts.as_ref();
        json!({
            "parameters": {"total": plan.base_parameters(), "trainable": plan.trainable_parameters()},
            "memory": {
                "peak_bytes_per_rank": plan.peak_bytes_per_rank(),
                "least_bytes_per_rank": plan.explanation.least_peak,
                "budget_bytes_per_rank": plan.target.budget,
                "host_bytes_per_rank": plan.memory.host_arena,
                "host_bytes_per_node": plan.host_bytes_per_node(),
                "host_budget_bytes_per_node": plan.target.host_budget,
                "device_by_kind": by_kind(self.device_memory()),
                "host_by_kind": by_kind(self.host_memory()),
            },
            "groups": plan.groups.iter().map(group).collect::<Vec<_>>(),
            "communication": {
                "bytes_per_rank_per_step": plan.explanation.traffic_per_step,
                "host_copy_bytes_per_rank_per_step": plan.explanation.copies_per_step,
            },
            "sharding": {"ranks": plan.target.ranks, "strategy": plan.target.strategy.to_string(), "offload": plan.memory.host_arena > 0},
            "decisions": plan.explanation.decisions,
            "data": facts.map(|facts| json!({"train": facts.train, "eval": facts.eval, "unread_keys": facts.unread_keys})),
            "steps": plan.steps(),
            "estimated_step_seconds": plan.explanation.estimated_step_seconds,
        })
        .to_string()
    }

    fn model(&self) -> Vec<String> {
        let model = &self.0.model;
        vec![format!(
            "{}: {}, {}, in {}",
            model.source.name(),
            model.family,
            plural(self.0.base_parameters(), "parameter"),
            model.precision
        )]
    }

    fn quantized(&self) -> Vec<String> {
        let weights = self.0.parameters.iter().filter_map(|parameter| match parameter.storage {
            Storage::Quantized { weight, .. } => Some(weight),
            Storage::Dense(_) => None,
        });
        let line = |scheme| {
            let own = weights.clone().filter(|weight| weight.scheme == scheme);
            let layers = own.clone().map(|weight| weight.matrices).sum();
            let elements = own.map(|weight| weight.matrices * weight.elements()).sum();
            format!("{} in {}, as {scheme}", plural(elements, "weight"), plural(layers, "linear layer"))
        };
        BTreeSet::from_iter(weights.clone().map(|weight| weight.scheme)).into_iter().map(line).collect()
    }

    fn trains(&self) -> Vec<String> {
        let trainable = self.0.trainable_parameters();
        let size = format!("{} ({})", plural(trainable, "parameter"), percent(trainable, self.0.base_parameters()));
        let size = match &self.0.training.objective {
            Objective::Sft => size,
            objective => format!("{size}, by {objective}"),
        };
        let Some(lora) = &self.0.adapter else {
            let only = self.0.training.arithmetic.get("train.only");
            return vec![only.map_or(format!("{size}: the whole model"), |names| format!("{size}: only {names}"))];
        };
        let whole =
            (!lora.modules_to_save.is_empty()).then(|| format!("and all of {}", lora.modules_to_save.join(", ")));
        let rows = Some(self.0.model.added.unlearned.len()).filter(|rows| *rows > 0);
        let rows = rows.map(|rows| format!("and the rows of {} that the model never learned", plural(rows, "token")));
        [format!("{size}: {} of rank {} on {}", lora.kind(), lora.rank, lora.target_modules.join(", "))]
            .into_iter()
            .chain(whole)
            .chain(rows)
            .collect()
    }

    fn data(&self) -> Vec<String> {
        let Some(facts) = &self.0.data.facts else {
            return vec![format!("not read; sized for {} a sequence", plural(self.0.data.recipe.max_len, "token"))];
        };
        let pinned = facts.pinned.values().map(|source| format!("from {source}"));
        std::iter::once(describe_split(&facts.train, &self.0.data.recipe)).chain(pinned).collect()
    }

    fn evaluation(&self) -> Vec<String> {
        let eval = self.0.data.facts.iter().flat_map(|facts| &facts.eval);
        eval.map(|split| describe_split(split, &self.0.data.recipe)).collect()
    }

    fn unread_keys(&self) -> Vec<String> {
        let keys = self.0.data.facts.iter().map(|facts| &facts.unread_keys).filter(|keys| !keys.is_empty());
        keys.map(|keys| Vec::from_iter(keys.iter().map(|key| format!("`{key}`"))).join(", ")).collect()
    }

    fn lengths(&self) -> Vec<String> {
        let Some(facts) = &self.0.data.facts else { return Vec::new() };
        let eval = facts.eval.iter().map(|eval| format!("{} (evaluation)", describe_lengths(eval.lengths)));
        std::iter::once(describe_lengths(facts.train.lengths)).chain(eval).collect()
    }

    fn rate(&self) -> Vec<String> {
        let training = &self.0.training;
        let warmup = match training.warmup {
            Warmup::Steps(0) => String::new(),
            Warmup::Steps(steps) => format!(", after a warm-up of {}", plural(steps, "step")),
            Warmup::Ratio(ratio) => format!(", after a warm-up of {}% of the steps", (ratio * 1e4).round() / 1e2),
        };
        let schedule = format!("{:?}", training.schedule).to_lowercase();
        vec![format!("{:e}, {schedule}{warmup}", training.learning_rate)]
    }

    fn steps(&self) -> Vec<String> {
        let (training, ranks) = (&self.0.training, self.0.target.ranks);
        let per_epoch = self.0.data.facts.as_ref().map(|facts| training.steps_per_epoch(ranks, facts.train.sequences));
        vec![format!(
            "{}{}, each of {}: {} × {} × {}",
            self.0.steps().map_or("as many as the data gives".to_owned(), count),
            per_epoch
                .filter(|steps| Some(*steps) != self.0.steps())
                .map(|steps| format!(" ({} an epoch)", count(steps)))
                .unwrap_or_default(),
            plural(training.sequences_per_step(ranks), "sequence"),
            plural(ranks, "rank"),
            plural(training.accumulate, "pass"),
            plural(training.micro_batch, "sequence"),
        )]
    }

    fn target(&self) -> Vec<String> {
        let target = &self.0.target;
        let machines =
            format!("{}, {} on {}", target.device.name(), plural(target.ranks, "rank"), plural(target.nodes, "node"));
        let sharding = if target.ranks > 1 { format!(", {}", target.strategy) } else { String::new() };
        let offloaded = Some(self.0.offloaded().join(", ")).filter(|what| !what.is_empty());
        vec![format!(
            "{machines}{sharding}{}",
            offloaded.map(|what| format!(", offloading {what}")).unwrap_or_default()
        )]
    }

    fn decisions(&self) -> Vec<String> {
        let decisions = self.0.explanation.decisions.iter();
        decisions.map(|decision| format!("{}: {} ({})", decision.subject, decision.choice, decision.reason)).collect()
    }

    fn groups(&self) -> Vec<String> {
        let mut alike = BTreeMap::new();
        for group in &self.0.groups {
            let offloaded = self.0.offloads(group);
            let (number, size) = alike.entry((group.role, group.dtype, group.sharded, offloaded)).or_insert((0, 0));
            (*number, *size) = (*number + 1, *size + group.bytes());
        }
        sizes(alike.into_iter().map(|((role, dtype, sharded, offloaded), (number, size))| {
            let [sharded, offloaded] =
                [(sharded, ", sharded"), (offloaded, ", on the host")].map(|(is, text)| if is { text } else { "" });
            (
                format!(
                    "{}: {} of {dtype}{sharded}{offloaded}",
                    role.name().replace('_', " "),
                    plural(number, "group")
                ),
                size,
            )
        }))
    }

    /// The arena at its fullest, then the reserves.
    pub(crate) fn device_memory(&self) -> Vec<(String, usize)> {
        let memory = &self.0.memory;
        let kinds = memory.at_peak.iter().map(|(kind, size)| (kind.label().to_owned(), *size));
        let reserves = memory.reserves.iter().map(|(name, size)| (format!("reserve for {name}"), *size));
        kinds
            .chain([("gaps in the arena".to_owned(), memory.gaps())])
            .chain(reserves)
            .filter(|(_, size)| *size > 0)
            .collect()
    }

    fn host_memory(&self) -> Vec<(String, usize)> {
        let mut by_kind = BTreeMap::<BufferKind, usize>::new();
        for buffer in self.0.buffers.iter().filter(|buffer| buffer.space == Space::Host) {
            *by_kind.entry(buffer.kind).or_default() += buffer.bytes;
        }
        let reserves = self.0.memory.host_reserves.iter().map(|(name, size)| (format!("reserve for {name}"), *size));
        by_kind.into_iter().map(|(kind, size)| (kind.label().to_owned(), size)).chain(reserves).collect()
    }

    fn memory(&self) -> Vec<String> {
        let (peak, budget) = (self.0.peak_bytes_per_rank(), self.0.target.budget);
        let least = Some(self.0.explanation.least_peak).filter(|least| *least > 0 && bytes(*least) != bytes(peak));
        let least = least.map(|least| format!("; a slower plan takes {}", bytes(least))).unwrap_or_default();
        let on_host = (self.0.target.device != Device::Cpu && self.0.memory.host_arena > 0).then(|| {
            let budget = self.0.target.host_budget.map(|budget| format!(", of a budget of {}", bytes(budget)));
            format!("{} on the host of each node{}", bytes(self.0.host_bytes_per_node()), budget.unwrap_or_default())
        });
        [format!("peak {} for each rank, of a budget of {}{least}", bytes(peak), bytes(budget))]
            .into_iter()
            .chain(on_host)
            .collect()
    }

    /// The cost model prices full passes, and the time goes with the tokens.
    fn time(&self) -> Vec<String> {
        let (plan, hardware) = (self.0, &self.0.explanation.rates.hardware);
        let fullness = plan.data.facts.as_ref().map_or(1.0, |facts| {
            let room = plan.programs.train.capacity.tokens as f64 / plan.training.micro_batch as f64;
            facts.train.tokens as f64 / (facts.train.sequences as f64 * room).max(1.0)
        });
        let (step, estimate) =
            (plan.explanation.estimated_step_seconds * fullness, format!("(an estimate, for {hardware})"));
        vec![match plan.steps() {
            Some(steps) => {
                format!("about {} in all, {} a step {estimate}", duration(step * steps as f64), duration(step))
            }
            None => format!("about {} a step {estimate}", duration(step)),
        }]
    }

    fn step(&self) -> Vec<String> {
        let explanation = &self.0.explanation;
        let moved = [
            (explanation.traffic_per_step, "sent by each rank"),
            (explanation.copies_per_step, "copied to or from the host"),
        ];
        let moved =
            moved.into_iter().filter(|(size, _)| *size > 0).map(|(size, what)| format!("{} {what}", bytes(size)));
        let time = format!("about {} with full passes", duration(explanation.estimated_step_seconds));
        [time].into_iter().chain(moved).collect()
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sections = vec![
            ("model", self.model()),
            ("quantized", self.quantized()),
            ("trains", self.trains()),
            ("data", self.data()),
            ("evaluation", self.evaluation()),
            ("keys unread", self.unread_keys()),
            ("steps", self.steps()),
            ("rate", self.rate()),
            ("target", self.target()),
            ("memory", self.memory()),
            ("time", self.time()),
        ];
        if f.alternate() {
            sections.extend([
                ("lengths", self.lengths()),
                ("decisions", self.decisions()),
                ("groups", self.groups()),
                ("at the peak", sizes(self.device_memory())),
                ("on the host", sizes(self.host_memory())),
                ("each step", self.step()),
            ]);
        }
        for (title, lines) in sections {
            for (number, line) in lines.iter().enumerate() {
                writeln!(f, "{:<12}{}", if number == 0 { title } else { "" }, printable(line))?;
            }
        }
        Ok(())
    }
}
