//! A session on a file's batches is bit-identical to `ftc run` on the file.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use ftc::{Checkpoint, CompileOptions, Event, Example, ExportOptions, Outcome, RunOptions, Spec};
use serde_json::{Value, json};

use crate::batches::{example, examples, resuming};
use crate::support::{Folder, Run, model};

const ADAMW: &str = "train.optimizer: AdamW(lr: 0.01)";
const DROPOUT: &str = "adapter: Lora(rank: 4, dropout: 0.2)";
const SHARDED: &str = "sharding.strategy: Full";

fn run_on_file(folder: &Folder, records: &[Value], settings: &[&str]) -> Run {
    folder.write_records(records);
    let run = folder.train("command", &[settings, &[r#"data.eval_source: "records.jsonl""#]].concat());
    std::fs::remove_file(folder.path("records.jsonl")).unwrap();
    run
}

/// `settings` make three steps of `records`, the last of which may be short.
fn assert_same_bits(records: &[Value], settings: &[&str]) {
    let folder = Folder::with_job(0);
    let settings = [&["data.max_len: 16", "train.steps: 3", "train.schedule: Cosine", ADAMW], settings].concat();
    let expected = run_on_file(&folder, records, &settings);

    let (plan, examples) = (folder.plan("library", &settings), Vec::from_iter(records.iter().map(example)));
    let mut session = plan.start(&RunOptions::default(), |_| ()).unwrap();
    let batches = examples.chunks(plan.figures().sequences_per_step);
    let steps = Vec::from_iter(batches.map(|batch| session.step(batch).unwrap().unwrap()));
    let evaluation = session.evaluate(&examples).unwrap();
    session.export().unwrap();

    expected.assert_identical(&Run::read(&folder.path("library")), &settings.join(", "));
    assert_eq!(expected.evaluations, [(evaluation.step as u64, evaluation.loss)]);
    for (step, line) in steps.iter().zip(&expected.steps) {
        assert_eq!(
            (Some(step.loss), step.reward_margin, step.ranking_accuracy),
            (line["loss"].as_f64(), line["reward_margin"].as_f64(), line["ranking_accuracy"].as_f64())
        );
    }
}

#[test]
fn one_rank_with_dropout() {
    assert_same_bits(&model::records(10), &[DROPOUT, "train.micro_batch: 2", "train.accumulate: 2"]);
}

#[test]
fn qlora_on_three_ranks_of_which_two_end_with_no_record() {
    let method = [DROPOUT, "quantize: Nf4()", "precision: Bf16"];
    assert_same_bits(
        &model::records(13),
        &[&method[..], &["target.ranks: 3", "train.micro_batch: 2", SHARDED]].concat(),
    );
}

#[test]
fn the_whole_model_in_f16() {
    assert_same_bits(
        &model::records(6),
        &["adapter: Full", "precision: F16", "target.ranks: 2", "train.micro_batch: 1"],
    );
}

#[test]
fn ranked_records_on_two_ranks() {
    let settings = ["objective: Rrhf()", "data.candidates: 5", "target.ranks: 2", "train.micro_batch: 2", SHARDED];
    assert_same_bits(&model::ranked_records(9), &settings);
}

/// A tokenizer whose word `wN` is token N, and that ends a completion with token 0.
fn write_tokenizer(folder: &Folder) {
    let words = Value::from_iter((0..model::VOCABULARY).map(|id| (format!("w{id}"), id)));
    let model = json!({"type": "WordLevel", "vocab": words, "unk_token": "w1"});
    let splitter = json!({"type": "WhitespaceSplit"});
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": splitter, "model": model});
    folder.write("model/tokenizer.json", tokenizer.to_string());
}

#[test]
fn preference_pairs_whenever_their_reference_is_scored() {
    let folder = Folder::with_job(0);
    write_tokenizer(&folder);
    let pairs = Vec::from_iter((2..14).map(|n| (vec![n, n + 9], vec![n + 1, 40 - n, 5], vec![n + 20])));
    let text = |ids: &[u32]| String::from_iter(ids.iter().map(|id| format!(" w{id}")));
    let records = pairs.iter().map(|(p, c, r)| json!({"prompt": text(p), "chosen": text(c), "rejected": text(r)}));
    let settings = ["objective: Dpo()", DROPOUT, ADAMW, "target.ranks: 2", "train.micro_batch: 2", SHARDED];
    let expected = run_on_file(&folder, &Vec::from_iter(records), &settings);

    // The scores say which is chosen, and not the order.
    let ended = |ids: &[u32]| [ids, &[0]].concat();
    let examples =
        Vec::from_iter(pairs.iter().map(|(p, c, r)| Example::ranked(p, [(ended(r), -3.0), (ended(c), 2.0)])));
    let plan = folder.plan("library", &settings);
    let mut session = plan.start(&RunOptions::default(), |_| ()).unwrap();
    session.score_reference(&examples[..4]).unwrap();
    session.step(&examples[..4]).unwrap();
    let unscored = session.step(&examples[3..7]).unwrap_err();
    assert_eq!(unscored.place.as_deref(), Some("batch[1]"));
    assert!(unscored.remedy.contains("score_reference"), "{unscored}");
    session.score_reference(&examples[4..8]).unwrap();
    session.step(&examples[4..8]).unwrap();
    session.save().unwrap();
    drop(session);

    let mut session = plan.start(&resuming(), |_| ()).unwrap();
    session.score_reference(&examples).unwrap();
    session.step(&examples[8..]).unwrap();
    session.evaluate(&examples).unwrap();
    expected.assert_identical(&folder.finish("library", session, &[]), "Dpo");
}

#[test]
fn a_plan_that_was_compiled_with_its_data_trains_on_it_or_on_the_same_batches() {
    let folder = Folder::with_job(7);
    let settings = [DROPOUT, "train.epochs: 2", "train.micro_batch: 4", "output.saves_per_epoch: 1"];
    let expected = folder.train("command", &settings);
    let (mut compiling, mut running) = (CompileOptions::default(), RunOptions::default());
    (compiling.cache_dir, running.cache_dir) = (Some(folder.path(".cache")), Some(folder.path(".cache")));
    let plan = Spec::load(folder.path(&folder.write_spec("library", &settings))).unwrap();
    let plan = plan.compile(&compiling, |_| ()).unwrap();

    let events = Mutex::new(Vec::new());
    let observer = |event| match event {
        Event::Step(step) => events.lock().unwrap().push(format!("step {}", step.step)),
        Event::Saved { step, .. } => events.lock().unwrap().push(format!("saved {step}")),
        _ => {}
    };
    assert!(matches!(plan.train(&running, observer).unwrap(), Outcome::Finished { steps: 4, .. }));
    expected.assert_identical(&Run::read(&folder.path("library")), "Plan::train");

    let foreign = plan.start(&resuming(), |_| ()).unwrap_err();
    assert!(foreign.cause.contains("a program's batches now"), "{foreign}");
    running.overwrite = true;
    let (mut session, examples) = (plan.start(&running, observer).unwrap(), examples(7));
    let too_long = session.step(&[Example::completion(&[1], &[2; 40])]).unwrap_err();
    assert!(too_long.remedy.contains("no_data"), "{too_long}");
    examples.chunks(4).cycle().take(4).for_each(|batch| assert!(session.step(batch).unwrap().is_some()));
    expected.assert_identical(&folder.finish("library", session, &[]), "two epochs");
    assert_eq!(*events.lock().unwrap(), ["step 1", "step 2", "saved 2", "step 3", "step 4", "saved 4"].repeat(2));
}

#[test]
fn an_evaluation_that_is_told_to_stop_is_made_on_resuming() {
    let folder = Folder::with_job(6);
    let settings = [r#"data.eval_source: "records.jsonl""#, "target.ranks: 2", "train.eval_every: 2", ADAMW];
    let expected = folder.train("command", &settings);
    let (mut compiling, mut running) = (CompileOptions::default(), resuming());
    (compiling.cache_dir, running.cache_dir) = (Some(folder.path(".cache")), Some(folder.path(".cache")));
    let plan = Spec::load(folder.path(&folder.write_spec("library", &settings))).unwrap();
    let plan = plan.compile(&compiling, |_| ()).unwrap();

    // The second is the last step, which is saved ahead of its evaluation.
    for (last, evaluations) in [(2, 0), (3, 1)] {
        let stop = |event| {
            if matches!(event, Event::Step(step) if step.step == last) {
                running.stop.store(true, Ordering::Relaxed);
            }
        };
        assert!(matches!(plan.train(&running, stop).unwrap(), Outcome::Stopped { step, .. } if step == last));
        assert_eq!(Run::read(&folder.path("library")).evaluations.len(), evaluations);
        running.stop.store(false, Ordering::Relaxed);
    }
    assert!(matches!(plan.train(&running, |_| ()).unwrap(), Outcome::Finished { steps: 3, exported_step: 3, .. }));
    expected.assert_identical(&Run::read(&folder.path("library")), "both evaluations");

    let mut exporting = ExportOptions::default();
    (exporting.checkpoint, running.checkpoint) = (Some(Checkpoint::Step(2)), Some(Checkpoint::Step(2)));
    assert_eq!(plan.export(folder.path("two"), &exporting, |_| ()), Ok(2));
    assert_eq!(plan.evaluate(&running, |_| ()).unwrap().loss, expected.evaluations[0].1);
    assert!(plan.train(&running, |_| ()).is_err() && plan.evaluate_base(&running, |_| ()).is_err());
}

#[test]
fn a_session_with_no_cadence_saves_by_the_clock() {
    let (folder, mut options) = (Folder::with_job(0), RunOptions::default());
    options.save_period = std::time::Duration::ZERO;
    folder.plan("job", &[]).start(&options, |_| ()).unwrap().step(&examples(4)).unwrap();
    assert_eq!(folder.list("job/checkpoints"), ["step-1"]);
}

#[test]
fn packing_fits_more_examples_into_a_step_and_changes_nothing_else() {
    let (folder, examples) = (Folder::with_job(0), examples(12));
    let plain = folder.finish("plain", folder.session("plain", &[DROPOUT]), &examples);
    let mut session = folder.session("packed", &["data.packing: true", "data.max_len: 40", "train.micro_batch: 2"]);
    assert!(session.step(&examples).unwrap_err().cause.contains("a step takes 2"));
    let loss = session.step(&examples[..4]).unwrap().unwrap().loss;
    assert!((loss - plain.column("loss")[0]).abs() < 1e-5, "{loss}");
}
