//! Which modules the spec adapts, trains and quantizes, by PEFT's rules for names.

mod entries;
mod experts;

use std::collections::BTreeSet;

use entries::Entries;
use experts::is_expert;
use ftc_ir::op::Scheme;
use ftc_ir::{Diagnostic, Result, job, nearest};

use super::{Module, TakesLora};
use crate::model::{Architecture, Linear};
use crate::spec::{Lora, Quantize, Spec};

pub(super) struct Policy<'a> {
    pub spec: &'a Spec,
    pub ties: &'a [(&'static str, &'static str)],
    /// Whether the model has towers, whose modules an adapter's short names would match too.
    has_towers: bool,
    adapts_experts: bool,
    targets: Entries<'a>,
    train_also: Entries<'a>,
    only: Entries<'a>,
    skip: [Entries<'a>; 2],
}

/// The distinct last parts of the modules' names.
fn short_names<'a>(modules: impl Iterator<Item = &'a Module>) -> Vec<&'a str> {
    let mut names = Vec::new();
    for name in modules.filter_map(|module| module.name.rsplit('.').next()) {
        if name.starts_with(char::is_alphabetic) && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

fn unmatched(field: &str, entry: &str, what: &str, choices: &[&str]) -> Diagnostic {
    let hint = nearest(entry, choices.iter().copied()).map(|name| format!("did you mean `{name}`? "));
    let remedy = format!("{}this model has: {}", hint.unwrap_or_default(), choices.join(", "));
    Diagnostic::new(format!("`{entry}` in `{field}` matches no {what}"), remedy).in_field(field)
}

impl<'p> Policy<'p> {
    pub fn new(spec: &'p Spec, Architecture { ties, dialect, adapts_experts, .. }: &'p Architecture) -> Self {
        let targets = Entries::with_patterns(spec.lora().map_or(&[], |lora| &lora.targets));
        let train_also = Entries::new(spec.lora().map_or(&[], |lora| &lora.train_also));
        let skip = spec.unquantized().map(Entries::new);
        Self {
            spec,
            ties,
            has_towers: dialect.language_model.is_some(),
            adapts_experts: *adapts_experts,
            targets,
            train_also,
            only: Entries::with_patterns(&spec.train.only),
            skip,
        }
    }

    fn is_target(&self, linear: &str) -> bool {
        self.targets.has(Lora::ALL_LINEAR)
            || (self.targets.has(Lora::ALL_EXPERTS) && is_expert(linear))
            || self.targets.matches(linear)
    }

    /// The module whose weight `module` uses.
    pub fn owner<'a>(&self, module: &'a str) -> &'a str {
        self.ties.iter().find(|(borrower, _)| *borrower == module).map_or(module, |(_, owner)| owner)
    }

    pub fn borrowers(&self, owner: &str) -> impl Iterator<Item = &'static str> {
        self.ties.iter().filter(move |(_, tied)| *tied == owner).map(|(borrower, _)| *borrower)
    }

    /// Whether the module's own tensors train. Naming either end of a tie trains the one weight.
    pub fn trains(&self, module: &str) -> bool {
        let named = if self.spec.lora().is_some() { &self.train_also } else { &self.only };
        (self.spec.lora().is_none() && named.is_empty())
            || named.covers(module)
            || self.borrowers(module).any(|other| named.covers(other))
    }

    pub fn adapter(&self, linear: &str) -> Option<&'p Lora> {
        let targeted = |lora: &&Lora| self.is_target(linear) && (lora.experts || !is_expert(linear));
        self.spec.lora().filter(targeted).filter(|_| !self.trains(self.owner(linear)))
    }

    /// The adapter of the token embedding or the head.
    pub fn table_adapter(&self, module: &str) -> Option<&'p Lora> {
        self.spec.lora().filter(|_| self.targets.matches(module) && !self.trains(self.owner(module)))
    }

    /// Whether any module that uses this one's table has an adapter.
    pub fn adapts_table(&self, owner: &str) -> bool {
        self.table_adapter(owner).is_some() || self.borrowers(owner).any(|other| self.table_adapter(other).is_some())
    }

    pub fn scheme(&self, linear: &str) -> Option<Scheme> {
        let is_skipped = self.skip.iter().any(|list| list.covers(linear));
        self.spec.scheme_for(is_expert(linear)).filter(|_| !is_skipped && !self.trains(linear))
    }

    /// Checks that every entry of the spec's lists has an effect, and describes the adapter as PEFT would.
    pub fn confirm(&self, modules: &[Module], adds_rows: bool) -> Result<Option<job::Adapter>> {
        let must_match = |field, entries: &[String]| {
            let matched = Entries::new(entries).matched(modules);
            let idle = entries.iter().find(|entry| !matched.contains_key(entry.as_str()));
            idle.map_or(Ok(()), |entry| Err(unmatched(field, entry, "module", &short_names(modules.iter()))))
        };
        // A checkpoint's own list may name modules of other models.
        if let Quantize::Nf4(settings) | Quantize::Fp4(settings) = &self.spec.quantize {
            must_match("quantize.skip", &settings.skip)?;
        }
        let Some(lora) = self.spec.lora() else { return self.confirm_only(modules, adds_rows).map(|()| None) };
        must_match("adapter.train_also", &lora.train_also)?;

        self.confirm_tables(lora, modules, adds_rows)?;

        let mut matched = self.targets.matched(modules);
        matched
            .insert(Lora::ALL_LINEAR, modules.iter().filter(|module| module.takes_lora == TakesLora::Always).collect());
        matched.insert(Lora::ALL_EXPERTS, modules.iter().filter(|module| is_expert(&module.name)).collect());
        let (mut target_modules, mut entries, mut names) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for entry in lora.targets.iter().filter(|entry| entries.insert(*entry)) {
            let expanded = self.expand(entry, matched.get(entry.as_str()).map_or(&[], Vec::as_slice), modules)?;
            target_modules.extend(expanded.into_iter().filter(|name| names.insert(*name)).map(str::to_owned));
        }
        let whole = modules.iter().filter(|module| self.train_also.matches(&module.name));
        let modules_to_save =
            if self.has_towers { whole.map(|module| module.name.clone()).collect() } else { lora.train_also.clone() };
        Ok(Some(job::Adapter {
            rank: lora.rank,
            alpha: lora.alpha,
            dropout: lora.dropout,
            rslora: lora.rslora,
            dora: lora.dora,
            fan_in_fan_out: modules.iter().any(|module| module.class == Linear::Conv1D.class()),
            target_modules,
            modules_to_save,
            expert_layers: self.adapted_expert_layers(modules).into_iter().map(str::to_owned).collect(),
            init_from: lora.init_from.clone(),
        }))
    }

    fn confirm_only(&self, modules: &[Module], adds_rows: bool) -> Result<()> {
        const FIELD: &str = "train.only";
        let covering = self.only.covering(modules);
        if let Some(entry) = self.spec.train.only.iter().find(|entry| !covering.contains(entry.as_str())) {
            return Err(unmatched(FIELD, entry, "module", &short_names(modules.iter())));
        }
        let is_frozen_table = |it: &&Module| it.takes_lora == TakesLora::IfNamed && !self.trains(self.owner(&it.name));
        modules.iter().find(is_frozen_table).filter(|_| adds_rows).map_or(Ok(()), |Module { name, .. }| {
            let cause = format!("`{name}` is frozen, so the rows of the new tokens would never be learned");
            Err(Diagnostic::new(cause, "add it to `train.only`").in_field(FIELD))
        })
    }

    /// Refuses what PEFT could not load beside a LoRA on the embedding or the head.
    fn confirm_tables(&self, lora: &Lora, modules: &[Module], adds_rows: bool) -> Result<()> {
        let mut tables = modules.iter().filter(|module| module.takes_lora == TakesLora::IfNamed);
        let Some(Module { name, .. }) = tables.find(|module| self.table_adapter(&module.name).is_some()) else {
            return Ok(());
        };
        let cause = match (lora.dora, self.spec.model.add_tokens.is_empty() && !adds_rows) {
            (true, _) => format!("`{name}` takes a plain LoRA, but no DoRA"),
            (false, false) => format!("`{name}` cannot take both a LoRA and the rows of `model.add_tokens`"),
            (false, true) => return Ok(()),
        };
        Err(Diagnostic::new(cause, "move it from `targets` to `train_also`").in_field("adapter.targets"))
    }

    /// What stands in `target_modules` for a target, which has `matched` some of the `modules`.
    fn expand<'a>(&self, entry: &'a str, matched: &[&'a Module], modules: &[Module]) -> Result<Vec<&'a str>> {
        const FIELD: &str = "adapter.targets";
        let all = [Lora::ALL_LINEAR, Lora::ALL_EXPERTS].contains(&entry);
        let matched = || matched.iter().copied();
        let adapted = || matched().filter(|module| self.adapter(&module.name).is_some());
        let left_out =
            short_names(matched().filter(|module| is_expert(&module.name) && self.adapter(&module.name).is_none()));
        let linear_names = || short_names(modules.iter().filter(|module| module.takes_lora != TakesLora::Never));
        if let Some(Module { name, .. }) = matched().find(|module| module.takes_lora == TakesLora::Never) {
            let cause = format!("the target `{entry}` matches `{name}`, which cannot take a LoRA");
            let remedy =
                format!("train it whole with `train_also: [\"{entry}\"]`, or target: {}", linear_names().join(", "));
            Err(Diagnostic::new(cause, remedy).in_field(FIELD))
        } else if matched().next().is_none() {
            Err(unmatched(FIELD, entry, "linear layer", &linear_names()))
        } else if adapted().next().is_none() && !left_out.is_empty() {
            let cause = format!("the target `{entry}` matches only layers of experts, which the adapter leaves out");
            Err(Diagnostic::new(cause, "add `experts: true`, or remove the target").in_field(FIELD))
        } else if adapted().next().is_none() {
            let cause = format!("the target `{entry}` matches only modules that `train_also` trains whole");
            Err(Diagnostic::new(cause, "remove it from one of the two lists").in_field(FIELD))
        } else if self.targets.is_pattern(entry) {
            Ok(adapted().map(|module| module.name.as_str()).collect())
        } else {
            // By its last name alone, PEFT would take a layer to mean the experts' layers of that name too.
            let qualified = |module: &'a Module| {
                let mut tails = module.name.rmatch_indices('.').map(|(dot, _)| &module.name[dot + 1..]);
                tails.find(|tail| !left_out.contains(tail)).unwrap_or(&module.name)
            };
            Ok(if all || !left_out.is_empty() { adapted().map(qualified).collect() } else { vec![entry] })
        }
    }
}
