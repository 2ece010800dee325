//! The promised API, spelt out. This file has no test to run: it stops building if a change would break an embedder.
//! Add to it with each new item, and take nothing away.

#![expect(dead_code, reason = "only the types matter")]

use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use ftc::{
    CompileOptions, Error, Evaluation, Event, Example, Figures, MergeOptions, Outcome, Plan, Prompt, Result,
    RunOptions, Session, Setting, Spec, Step, Summary,
};

fn specs(path: &Path, options: &CompileOptions) -> Result<Plan> {
    let [mut spec, ..]: [Spec; 3] = [Spec::new("", path)?, Spec::parse("", path)?, Spec::load(path)?];
    spec.set("", Setting::ron(""))?.set("", true)?.set("", 1)?.set("", 1_usize)?.set("", 1.0)?.set("", "")?;
    spec.set("", path)?.set("", [""])?.set("", vec![String::new()])?;
    spec.compile(options, |_: Event| ())
}

fn plans(path: &Path, options: &RunOptions) -> Result<()> {
    let (plan, prompt): (Plan, _) = (Plan::from_bytes(&Plan::load(path)?.to_bytes(), path)?, Prompt::new(""));
    let _: (Figures, Summary, ()) = (plan.figures(), plan.summary(), plan.save(path)?);
    let _: (Outcome, Session) = (plan.train(options, drop)?, plan.start(options, drop)?);
    let _: [Evaluation; 2] = [plan.evaluate(options, drop)?, plan.evaluate_base(options, drop)?];
    let _: [String; 2] = [plan.generate(&prompt, options, drop)?, plan.generate_base(&prompt, options, drop)?];
    plan.merge(path, &MergeOptions::default(), drop)
}

fn sessions(session: &mut Session, ids: &[u32]) -> Result<PathBuf> {
    let batch = &[Example::new(ids, [Some(0)]), Example::completion(ids, ids), Example::ranked(ids, [(ids, 0_f32)])];
    let _: [usize; 2] = [session.steps(), session.done_steps()];
    let _: (Option<Step>, Evaluation) = (session.step(batch)?, session.evaluate(batch)?);
    let _: [(); 2] = [session.score_reference(batch)?, session.save()?];
    session.export()
}

fn options(prompt: Prompt) {
    let (compile, run, merge) = (CompileOptions::default(), RunOptions::default(), MergeOptions::default());
    let _: [bool; 5] = [compile.no_data, run.resume, run.overwrite, merge.overwrite, merge.f32];
    let _: [Option<usize>; 4] = [compile.threads, run.threads, merge.threads, run.stop_after];
    let _: [Option<PathBuf>; 2] = [compile.cache_dir, run.cache_dir];
    let _: [Arc<AtomicBool>; 2] = [run.stop, merge.stop];
    let _: (Duration, fn(&Error), usize) = (run.stall_timeout, run.on_stuck, merge.shard_bytes);
    let _: (String, Option<String>, usize, f32) = (prompt.text, prompt.system, prompt.max_tokens, prompt.temperature);
}

fn figures(all: Figures) {
    let _: [usize; 5] = [all.parameters, all.trainable_parameters, all.vocabulary, all.ranks, all.nodes];
    let _: [usize; 3] = [all.sequences_per_step, all.tokens_per_record, all.tokens_per_sequence];
    let _: [usize; 3] = [all.peak_bytes_per_rank, all.budget_bytes_per_rank, all.host_bytes_per_rank];
    let _: (Option<usize>, usize, f64) = (all.steps, all.sent_bytes_per_step, all.estimated_step_seconds);
}

fn measures(step: Step, scored: Evaluation) {
    let _: [usize; 5] = [step.step, step.tokens, scored.step, scored.records, scored.trained_tokens];
    let _: [f64; 5] = [step.loss, step.grad_norm, step.lr, step.seconds, scored.loss];
    let _: [Option<f64>; 4] = [step.reward_margin, step.ranking_accuracy, scored.perplexity, scored.token_accuracy];
    let _: [Option<f64>; 4] = [scored.reward_margin, scored.ranking_accuracy, step.reward, scored.reward];
}

fn is<T>(_: T) {}

fn reports(event: Event, outcome: Outcome) {
    match event {
        Event::Progress { what, done, total, .. } => is::<(String, u64, u64)>((what, done, total)),
        Event::Started { done_steps, steps, threads, kernels, .. } => {
            is::<([usize; 3], String)>(([done_steps, steps, threads], kernels));
        }
        Event::Step(step) => is::<Step>(step),
        Event::Evaluated(evaluation) => is::<Evaluation>(evaluation),
        Event::Saved { step, .. } => is::<usize>(step),
        Event::Sample { prompt, reply, trained, .. } => is::<(String, String, bool)>((prompt, reply, trained)),
        Event::Note(text) => is::<String>(text),
        Event::Warning(Error { cause, remedy, place, field, .. }) => {
            is::<([String; 2], [Option<String>; 2])>(([cause, remedy], [place, field]));
        }
        _ => {}
    }
    match outcome {
        Outcome::Finished { export, steps, .. } => is::<(PathBuf, usize)>((export, steps)),
        Outcome::Stopped { step, .. } => is::<usize>(step),
        _ => {}
    }
}

fn traits<'a>(error: Error, summary: Summary<'a>, session: Session<'a>) {
    fn shared<T: Clone + Debug + Send + Sync>() {}
    shared::<(Spec, Setting, CompileOptions, Plan, RunOptions, MergeOptions, Prompt, Summary)>();
    shared::<(Error, Evaluation, Event, Example, Figures, Outcome, Step)>();
    is::<(&dyn std::error::Error, &dyn Display, &(dyn Debug + Send))>((&error, &summary, &session));
}
