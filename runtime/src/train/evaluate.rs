//! Scores the evaluation records outside a run, with the trained model or the base.

use std::path::Path;

use ftc_formats::data::Dataset;
use ftc_formats::text::TextCodec;
use ftc_ir::job::EvalRecords;
use ftc_ir::{Diagnostic, Extent, Plan, Result, Scalars, Verified, units};

use super::finite;
use super::grpo::Sampler;
use super::job::{check_fresh, read_data};
use super::objective::Records;
use super::reference::Reference;
use crate::batch::Batch;
use crate::device::{Executor, LocalDevices};
use crate::event::{Evaluation, Event, Observer, first_only};
use crate::export::Trained;
use crate::load::{self, Load, Sources};
use crate::{RunOptions, machine};

/// What the ranks of one process share.
struct Evaluator<'a> {
    plan: &'a Plan,
    threads: Vec<usize>,
    devices: LocalDevices<'a>,
    data: Dataset,
    sources: Sources,
    sampler: Option<Sampler<'a>>,
    /// For DPO and KTO, the model as the run started.
    reference: Option<Sources>,
    /// Of all that the nodes must have alike.
    fingerprint: String,
}

fn no_records() -> Diagnostic {
    let remedy = "set `data.eval_source`, `data.eval_split` or `data.eval_fraction` in the spec";
    Diagnostic::new("the plan has no evaluation records with a trained token", remedy)
}

/// Refuses a stale plan. A migrated one only gets a warning, as long as it has room for the records.
fn check_data(plan: &Plan, data: &Dataset, observer: Observer) -> Result<()> {
    let Some(Err(stale)) = plan.data.facts.as_ref().map(|compiled| check_fresh(compiled, data.facts(), plan)) else {
        return Ok(());
    };
    if !plan.migrated {
        return Err(stale);
    }
    let [_, longest] = plan.data.recipe.sequence_tokens_of(Some(data.facts()), plan.shares_prompts());
    let batch = plan.training.micro_batch;
    let pass =
        Extent { tokens: longest.saturating_mul(batch), scored: longest.saturating_sub(1).saturating_mul(batch) };
    if !plan.programs.score.capacity.holds(pass) {
        return Err(stale.with_remedy("the records are now longer than the plan has room for; add `--device`"));
    }
    observer(Event::Warning(
        stale.with_remedy("the loss is of today's tokens, and may not compare with the run's own"),
    ));
    Ok(())
}

impl<'a> Evaluator<'a> {
    fn open(plan: &'a Verified, root: &Path, base: bool, options: &'a RunOptions, observer: Observer) -> Result<Self> {
        if plan.data.recipe.eval == EvalRecords::None {
            return Err(no_records());
        }
        let threads = machine::admit(plan, plan.target.ranks_per_node(), options.threads)?;
        let (devices, model) =
            (LocalDevices::open(plan, threads.len(), options, observer)?, load::open_model(plan, root)?);
        let sampler = Sampler::of(plan, options, || TextCodec::of(&model, root, &plan.data.recipe))?;
        let trained = Trained::to_try(plan, root, base, options, observer)?;
        let sources = trained.sources_to_try(plan, root, &model, options, observer)?;
        let data = read_data(plan, root, &model, options, observer)?;
        check_data(plan, &data, observer)?;
        let start = || Sources::open(plan, &model, load::starting_adapter(plan, root).as_deref(), observer);
        let reference = plan.training.objective.needs_reference().then(start).transpose()?;
        if let Some(start) = reference.as_ref().filter(|_| !base) {
            crate::export::warn_of_other_start(plan, root, start, options, observer)?;
        }
        let (weights, adapter) = (sources.fingerprint()?, sources.adapter_fingerprint()?);
        let fingerprint = [plan.fingerprint(), data.facts().fingerprint.clone(), weights, adapter].concat();
        Ok(Self { plan, threads, devices, data, sources, sampler, reference, fingerprint })
    }

    /// One rank's part. All ranks get the same result.
    fn run(&self, executor: &mut Executor, observer: Observer) -> Result<Evaluation> {
        let all = executor.collectives().exchange(self.fingerprint.as_bytes())?;
        if all.iter().any(|theirs| *theirs != all[0]) {
            let remedy = "give every node the same plan, files and command line";
            return Err(Diagnostic::new("the nodes differ in their plan, data or weights", remedy));
        }
        let facts = self.data.facts().eval.as_ref().filter(|facts| facts.trained_tokens > 0 || self.sampler.is_some());
        let (split, facts) = self.data.eval().zip(facts).ok_or_else(no_records)?;
        let mut batch = Batch::new(self.plan);
        let take_up = |executor: &mut Executor, sources, which| {
            load::load(executor, sources, which, observer)?;
            executor.run(|programs| &programs.prepare, Scalars::default())
        };
        take_up(executor, self.reference.as_ref().unwrap_or(&self.sources), Load::All)?;
        observer(Event::Note(format!("scoring {}", units::plural(facts.records, "record"))));
        let mut reference = Vec::new();
        if self.reference.is_some() {
            reference = Reference::of_all(split, executor, &mut batch)?;
            take_up(executor, &self.sources, Load::Trainable)?;
        }

        let records = Records { split, reference: &reference, sampler: self.sampler.as_ref() };
        let scored = records.evaluate((0, None), executor, &mut batch)?;
        let (evaluation, _) = scored.ok_or_else(|| Diagnostic::bug("an evaluation was interrupted unasked"))?;
        if !evaluation.loss.is_finite() {
            let passes = records.passes(executor, 0);
            let cause = format!("the loss is not finite: {}", finite::blame_evaluation(executor, &mut batch, &passes)?);
            return Err(Diagnostic::new(cause, "check the model's weights, or compile with a wider `precision`"));
        }
        Ok(evaluation)
    }
}

/// Scores what the plan's run has trained, or its `base` model, on this node's ranks. Every node gets the result, and
/// the first also gets [`Event::Evaluated`], with step 0.
pub fn evaluate(
    plan: &Verified,
    root: &Path,
    base: bool,
    options: &RunOptions,
    observer: Observer,
) -> Result<Evaluation> {
    let cluster = super::join(plan, root, options)?;
    let observer = first_only(cluster.node(), observer);
    let evaluator = match Evaluator::open(plan, root, base, options, observer) {
        Err(error) if plan.target.nodes == 1 => return Err(error),
        // The other nodes learn of a failure from this one's ranks.
        opened => opened,
    };
    let results = cluster.run(|collectives| {
        let (evaluator, observer) =
            (evaluator.as_ref().map_err(Clone::clone)?, first_only(collectives.rank(), observer));
        evaluator
            .devices
            .with_executor(collectives, &evaluator.threads, |mut executor| evaluator.run(&mut executor, observer))
    })?;
    let result = results.into_iter().next().ok_or_else(|| Diagnostic::bug("a node has no ranks"))?;
    observer(Event::Evaluated(result));
    Ok(result)
}
