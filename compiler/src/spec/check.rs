//! Refuses values out of range, and settings that contradict each other.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::RangeBounds;

use ftc_ir::job::{AddedTokens, Schedule, Source, Warmup};
use ftc_ir::op::Scheme;
use ftc_ir::plan::{Body, Target};
use ftc_ir::{Diagnostic, Result};

use super::data::MAX_LEN;
use super::{Adapter, MAX_PATTERNS, Spec, Strategy, Tiles, Wrap, pattern};

const MAX_COUNT: usize = 1 << 31;
pub(crate) const MAX_PASSES: usize = 1 << 16;

/// The outcome of the checks so far: the first fault found.
pub(super) struct Checks(Result<()>);

impl Checks {
    pub fn refuse(&mut self, field: &str, faulty: bool, cause: &str, remedy: &str) {
        if faulty && self.0.is_ok() {
            self.0 = Err(Diagnostic::new(cause, remedy).in_field(field));
        }
    }

    pub fn within<T: PartialOrd + Debug>(&mut self, field: &str, value: T, range: impl RangeBounds<T>, allowed: &str) {
        let cause = format!("`{field}` is {value:?}, which is out of range");
        self.refuse(field, !range.contains(&value), &cause, &format!("give a value {allowed}"));
    }

    fn count(&mut self, field: &str, value: impl Into<Option<usize>>, most: usize) {
        self.within(field, value.into().unwrap_or(1), 1..=most, &format!("from 1 to {most}"));
    }

    pub fn positive(&mut self, field: &str, value: f64) {
        self.within(field, value, 1e-37..1e37, "above 0");
    }

    pub fn not_negative(&mut self, field: &str, value: f64) {
        self.within(field, value, 0.0..1e37, "of 0 or more");
    }

    pub fn probability(&mut self, field: &str, value: f64) {
        self.within(field, value as f32, 0.0..1.0, "of at least 0 and below 1");
    }

    fn patterns(&mut self, field: &str, entries: &[String]) {
        let mut patterns = entries.iter().filter_map(|entry| Some((entry, pattern(entry)?)));
        for (entry, error) in patterns.by_ref().take(MAX_PATTERNS).filter_map(|(entry, it)| Some((entry, it.err()?))) {
            let fault = error.to_string();
            let cause = format!("`{entry}` is neither a name nor a pattern: {}", fault.lines().last().unwrap_or(""));
            self.refuse(field, true, &cause, "write a regular expression for the whole name, without look-around");
        }
        let cause = format!("`{field}` has more than {MAX_PATTERNS} patterns");
        self.refuse(field, patterns.next().is_some(), &cause, "join some with `|`");
    }

    fn at_most_one(&mut self, (first, one): (&str, bool), (second, other): (&str, bool)) {
        self.refuse(second, one && other, &format!("`{first}` and `{second}` are both set"), "keep one of the two");
    }
}

impl Spec {
    pub fn check(&self) -> Result<()> {
        let mut checks = Checks(Ok(()));
        self.check_model(&mut checks);
        self.check_data(&mut checks);
        self.check_objective(&mut checks);
        self.check_training(&mut checks);
        self.check_target(&mut checks);
        checks.0
    }

    fn check_model(&self, c: &mut Checks) {
        let model = &self.model;
        c.refuse("model.source", model.source.is_empty(), "the spec names no model", "set it to a folder or a hub id");
        c.probability("model.dropout", model.dropout.unwrap_or(0.0));
        let mut seen = BTreeSet::new();
        for token in &model.add_tokens {
            c.refuse("model.add_tokens", token.is_empty(), "a token to add is empty", "remove it");
            c.refuse("model.add_tokens", !seen.insert(token), &format!("`{token}` is added twice"), "list it once");
        }
        for (role, token) in &model.special_tokens {
            let (field, remedy) = ("model.special_tokens", format!("name one of {}", AddedTokens::ROLES.join(", ")));
            c.refuse(field, !AddedTokens::ROLES.contains(&role.as_str()), &format!("`{role}` is no role"), &remedy);
            c.refuse(field, token.is_empty(), &format!("the `{role}` is empty"), "give its text, or remove it");
        }
        c.patterns("train.only", &self.train.only);
        c.refuse(
            "train.only",
            !self.train.only.is_empty() && self.lora().is_some(),
            "`train.only` chooses among the model's own weights, which an adapter leaves frozen",
            "set `adapter: Full`; or name the modules in `adapter.targets` or `adapter.train_also`",
        );
        c.not_negative("model.router_loss", model.router_loss.unwrap_or(0.0));
        if let Some((scheme, _)) = self.scheme() {
            let cause = format!("a 4-bit block cannot hold {} weights", scheme.block);
            let remedy = "give a power of two from 32 to 4096";
            c.refuse("quantize.block", !Scheme::BLOCKS.contains(&scheme.block), &cause, remedy);
            let cause = "`adapter: Full` trains every weight, but 4-bit weights cannot train";
            c.refuse("quantize", self.adapter == Adapter::Full, cause, "use `adapter: Lora()`, or `quantize: Off`");
        }
        if let Some(lora) = self.lora() {
            c.count("adapter.rank", lora.rank, 4096);
            c.patterns("adapter.targets", &lora.targets);
            c.positive("adapter.alpha", lora.alpha);
            c.probability("adapter.dropout", lora.dropout);
            let cause = "PEFT could not load DoRA on the layers of experts";
            c.refuse("adapter.dora", lora.dora && lora.experts, cause, "remove `dora` or `experts`");
            let remedy = r#"name some linear layers, or `["all-linear"]`"#;
            c.refuse("adapter.targets", lora.targets.is_empty(), "the adapter has no targets to train", remedy);
        }
    }

    fn check_data(&self, c: &mut Checks) {
        let data = &self.data;
        let no_files = data.eval_source.as_ref().is_some_and(|sources| sources.0.is_empty());
        c.refuse("data.eval_source", no_files, "`data.eval_source` is an empty list", "name a file, or remove it");
        c.at_most_one(
            ("data.eval_split", data.eval_split.is_some()),
            ("data.eval_fraction", data.eval_fraction.is_some()),
        );
        c.at_most_one(
            ("data.eval_source", data.eval_source.is_some()),
            ("data.eval_fraction", data.eval_fraction.is_some()),
        );
        c.within("data.eval_fraction", data.eval_fraction.unwrap_or(0.5), f64::MIN_POSITIVE..1.0, "between 0 and 1");
        let evaluated = data.eval_source.iter().flat_map(|sources| &sources.0).map(|it| ("data.eval_source", it));
        for (field, source) in data.source.0.iter().map(|it| ("data.source", it)).chain(evaluated) {
            let Source { path, weight, .. } = source;
            let is_wrong = weight.is_some_and(|weight| !(weight > 0.0 && weight <= Source::MAX_WEIGHT));
            let remedy = format!("give one above 0 and at most {}", Source::MAX_WEIGHT);
            c.refuse(field, is_wrong, &format!("the weight of `{path}` is out of range"), &remedy);
            let cause = format!("`{path}` has a weight, but each evaluation record counts once");
            c.refuse(field, weight.is_some() && field == "data.eval_source", &cause, "remove it");
            let cause = format!("`{path}` has both `files` and a `config`, which would choose others");
            c.refuse(field, !source.files.is_empty() && source.config.is_some(), &cause, "keep one of the two");
        }
        let cause = "`data.min_len` is above `data.max_len`";
        c.refuse("data.min_len", data.min_len > data.max_len.unwrap_or(MAX_LEN), cause, "lower it");
        for name in data.template_arguments.keys() {
            let is_name =
                name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_alphanumeric() || c == '_');
            let is_free = !["messages", "tools", "add_generation_prompt"].contains(&name.as_str());
            let (cause, remedy) = (format!("`{name}` cannot be set here"), "name a variable that the template reads");
            c.refuse("data.template_arguments", !is_name || !is_free, &cause, remedy);
        }
        c.within("data.max_len", data.max_len.unwrap_or(2), 2..=MAX_LEN, &format!("from 2 to {MAX_LEN}"));
    }

    fn check_training(&self, c: &mut Checks) {
        let (train, output) = (&self.train, &self.output);
        c.count("train.epochs", train.epochs, MAX_COUNT);
        c.count("train.steps", train.steps, MAX_COUNT);
        c.count("train.micro_batch", train.micro_batch, MAX_PASSES);
        c.count("train.accumulate", train.accumulate, MAX_PASSES);
        c.not_negative("train.optimizer.lr", self.learning_rate());
        train.optimizer.check(c);
        if let Warmup::Ratio(ratio) = train.warmup {
            c.within("train.warmup", ratio, 0.0..=1.0, "from 0 to 1, or use `Steps(n)`");
        }
        c.within("train.min_lr_ratio", train.min_lr_ratio, 0.0..=1.0, "from 0 to 1");
        let is_idle = train.min_lr_ratio > 0.0 && train.schedule == Schedule::Constant;
        c.refuse("train.min_lr_ratio", is_idle, "a `Constant` rate does not fall", "remove it, or use `Cosine`");
        c.not_negative("train.clip", train.clip);
        if let Tiles::Rows(rows) = train.tiles {
            let (cause, grain) = (format!("a tile cannot have {rows} rows"), Body::TILE_GRAIN);
            let remedy = format!("give a multiple of {grain}, such as 4096");
            c.refuse("train.tiles", rows == 0 || !rows.is_multiple_of(grain), &cause, &remedy);
        }

        let cadences = [
            [("train.eval_every", train.eval_every), ("train.evals_per_epoch", train.evals_per_epoch)],
            [("output.save_every", output.save_every), ("output.saves_per_epoch", output.saves_per_epoch)],
        ];
        for pair in cadences {
            pair.iter().for_each(|(field, count)| c.count(field, *count, MAX_COUNT));
            let [every, per_epoch] = pair.map(|(field, count)| (field, count.is_some()));
            c.at_most_one(every, per_epoch);
        }
        let data = &self.data;
        let no_records = data.eval_source.is_none() && data.eval_split.is_none() && data.eval_fraction.is_none();
        let asked = cadences[0].map(|(field, count)| (field, count.is_some()));
        for (field, set) in asked.into_iter().chain([("train.eval_at_start", train.eval_at_start)]) {
            let cause = format!("`{field}` is set, but there are no evaluation records");
            c.refuse(field, set && no_records, &cause, "set `data.eval_source` or `data.eval_fraction`");
        }
        c.count("train.patience", train.patience, MAX_COUNT);
        c.refuse(
            "train.patience",
            train.patience.is_some() && asked.iter().all(|(_, set)| !set),
            "`train.patience` counts evaluations, but the run evaluates only at its end",
            "set `train.eval_every` or `train.evals_per_epoch`",
        );
        c.count("output.keep", output.keep, MAX_COUNT);
        c.refuse("output.dir", output.dir.is_empty(), "`output.dir` is empty", "name a folder");
    }

    fn check_target(&self, c: &mut Checks) {
        c.count("target.ranks", self.target.ranks, Target::MAX_RANKS);
        c.count("target.nodes", self.target.nodes, Target::MAX_RANKS);
        c.count("target.threads", self.target.threads, Target::MAX_THREADS);
        let (ranks, nodes) = (self.ranks(), self.target.nodes.max(1));
        let cause = format!("{ranks} ranks cannot be spread evenly over {nodes} nodes");
        c.refuse(
            "target.ranks",
            !ranks.is_multiple_of(nodes),
            &cause,
            "it counts all ranks: give a multiple of the nodes",
        );
        if let Strategy::Hybrid { group } = self.sharding.strategy {
            let local = ranks / nodes;
            let fits = ranks.is_multiple_of(group) && (local.is_multiple_of(group) || group.is_multiple_of(local));
            let cause = format!("groups of {group} do not fit `target.ranks: {ranks}`, with {local} on each node");
            let remedy = format!("give a group that divides {local}, or a whole number of nodes that divides {ranks}");
            c.refuse("sharding.strategy", !fits, &cause, &remedy);
        }
        let no_classes = self.sharding.wrap == Wrap::Classes(Vec::new());
        c.refuse("sharding.wrap", no_classes, "`Classes` names no class", "name one, or use `Auto`");
    }
}
