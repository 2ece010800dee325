//! A job compiled again for one device of this machine, to try a result that was trained on another target.

use ftc_compiler::spec::{Objective, Optimizer, Recompute};
use ftc_ir::job::{EvalRecords, ModelSource};

use crate::internal::Observer;
use crate::{CompileOptions, Error, Plan, Result, Spec};

impl Spec {
    /// A plan for one rank on `options.device`, which is only to evaluate or, with `options.no_data`, to generate.
    #[doc(hidden)]
    pub fn retarget(mut self, options: &CompileOptions, observer: Observer) -> Result<Plan> {
        // A plan has room to train in, so that is made as small as it can be.
        let settings = &mut self.settings;
        (settings.target, settings.sharding) = Default::default();
        (settings.target.ranks, settings.train.micro_batch, settings.train.recompute) = (Some(1), 1, Recompute::Auto);
        settings.train.optimizer = Optimizer::Sgd { lr: settings.learning_rate() };
        if options.no_data {
            (settings.objective, settings.data.candidates) = (Objective::Sft, None);
        }
        self.compile_without_start(options, observer).map_err(|mut error| {
            if error.field.as_deref() == Some("target.memory") {
                error.remedy = "use a machine with more memory, or `ftc merge` and another runtime".to_owned();
            }
            error
        })
    }
}

impl Plan {
    /// As [`Spec::retarget`], of the spec that the plan carries, and on the same model and data.
    #[doc(hidden)]
    pub fn retarget(&self, options: &CompileOptions, observer: Observer) -> Result<Self> {
        let (old, mut spec) = (&*self.verified, Spec::parse(&self.verified.spec, &self.root)?);
        if let ModelSource::Hub { revision, .. } = &old.model.source {
            spec.set("model.revision", revision)?;
        }
        let recipe = old.data.pinned_recipe();
        spec.set("data.source", recipe.sources)?;
        if let (Some(_), EvalRecords::Sources(sources)) = (&spec.settings.data.eval_source, recipe.eval) {
            spec.set("data.eval_source", sources)?;
        }
        let plan = spec.retarget(options, observer)?;
        let stale = |what: &str| {
            let cause = format!("the plan is stale: {what} has changed since it was compiled");
            Err(Error::new(cause, "pass the spec instead of the plan"))
        };
        match (&old.data.facts, &plan.verified.data.facts) {
            _ if old.model.fingerprint != plan.verified.model.fingerprint => stale("the model's config.json"),
            (Some(then), Some(now)) if then.fingerprint != now.fingerprint => {
                stale("the data, tokenizer or chat template")
            }
            _ => Ok(plan),
        }
    }
}
