//! Plans of an earlier format version, which are migrated by compiling the spec that they carry again.

use std::path::Path;

use ftc_compiler::Job;
use ftc_ir::Verified;
use ftc_ir::job::{DataFacts, ModelSource, Overlong};
use ftc_ir::plan::{Device, PlanFile};
use serde::Deserialize;

use crate::{Error, Result, Setting, Spec};

/// All that is read of a plan of version 1.
#[derive(Deserialize)]
struct Version1 {
    spec: String,
    model: Model,
    data: Data,
    training: Training,
    target: Target,
}

#[derive(Deserialize)]
struct Model {
    source: ModelSource,
    fingerprint: String,
}

#[derive(Deserialize)]
struct Data {
    recipe: Recipe,
    facts: Option<DataFacts>,
}

#[derive(Deserialize)]
struct Recipe {
    max_len: usize,
    overlong: Overlong,
}

#[derive(Deserialize)]
struct Training {
    learning_rate: f64,
}

#[derive(Deserialize)]
struct Target {
    device: Device,
    ranks: usize,
    thread_cap: usize,
    budget: usize,
}

/// Reads the model's config and tokenizer in `root`, but no data: a run checks that against the old plan's facts.
pub(crate) fn migrate(file: &PlanFile, root: &Path) -> Result<Verified> {
    compile_again(&file.read()?, root).map_err(|error| {
        let cause = format!("a plan of version {} is compiled again as it is read, but {}", file.version, error.cause);
        Error::new(cause, error.remedy)
    })
}

fn compile_again(old: &Version1, root: &Path) -> Result<Verified> {
    let mut spec = old.spec_with_its_defaults(root)?;
    let Target { device, ranks, thread_cap, budget } = &old.target;
    let machine = spec.pin_target(device, *ranks, *thread_cap, *budget);
    let model = spec.model()?;
    if model.fingerprint != old.model.fingerprint {
        return Err(Error::new("the model's config.json has changed", "restore it, or compile the spec instead"));
    }
    let text = spec.carried_text();
    let (job, _) = spec.job(&text, &model, machine)?;
    ftc_compiler::compile(&Job { data: old.data.facts.as_ref(), ..job }).map(Verified::marked_migrated)
}

impl Version1 {
    fn spec_with_its_defaults(&self, root: &Path) -> Result<Spec> {
        let mut spec = Spec::parse(&self.spec, root)?.with_relative_paths()?;
        if let ModelSource::Hub { revision, .. } = &self.model.source {
            spec.set("model.revision", revision)?;
        }
        spec.set("data.max_len", self.data.recipe.max_len)?
            .set("data.overlong", Setting::ron(format!("{:?}", self.data.recipe.overlong)))?
            .set("data.text_files", Setting::ron("Lines"))?
            .set("data.prompt_format", Setting::ron("Plain"))?
            .set("train.optimizer.lr", self.training.learning_rate)?;
        Ok(spec)
    }
}
