//! Stopping, saving, resuming and failing.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::time::Duration;

use ftc::{Event, Example, RunOptions};

use crate::batches::{examples, resuming};
use crate::support::{Folder, Run, read_tensors, write_tensors};

const JOB: [&str; 5] = [
    "adapter: Lora(rank: 4, dropout: 0.2)",
    "train.optimizer: AdamW(lr: 0.01)",
    "target.ranks: 2",
    "train.micro_batch: 2",
    "sharding.strategy: Full",
];

fn unbroken(folder: &Folder, settings: &[&str]) -> Run {
    folder.finish("unbroken", folder.session("unbroken", settings), &examples(12))
}

#[test]
fn a_callback_cancels_and_a_new_session_goes_on_exactly() {
    let (folder, examples, options) = (Folder::with_job(0), examples(12), RunOptions::default());
    let (plan, caller, mut saved) = (folder.plan("job", &JOB), std::thread::current().id(), Vec::new());
    let observer = |event| {
        assert_eq!(std::thread::current().id(), caller);
        match event {
            Event::Step(step) => options.stop.store(step.step == 2, Ordering::Relaxed),
            Event::Saved { step, .. } => saved.push(step),
            _ => {}
        }
    };
    let mut session = plan.start(&options, observer).unwrap();
    let taken = Vec::from_iter(examples.chunks(4).map(|batch| session.step(batch).unwrap().is_some()));
    assert_eq!(taken, [true, true, false]);
    assert!(plan.start(&resuming(), |_| ()).unwrap_err().cause.contains("another run is writing"));
    drop(session);
    assert_eq!(saved, [2]);

    assert!(plan.start(&RunOptions::default(), |_| ()).unwrap_err().cause.contains("saved at step 2"));
    let session = plan.start(&resuming(), |_| ()).unwrap();
    assert_eq!((session.done_steps(), session.steps()), (2, 3));
    unbroken(&folder, &JOB).assert_identical(&folder.finish("job", session, &examples), "cancelled");
}

#[test]
fn a_session_resumes_on_other_ranks() {
    let (folder, examples, mut options) = (Folder::with_job(0), examples(12), RunOptions::default());
    options.stop_after = Some(1);
    let mut session = folder.plan("job", &JOB).start(&options, |_| ()).unwrap();
    assert!(session.step(&examples[..4]).unwrap().is_some());
    drop(session);
    let session = folder.plan("job", &JOB[..2]).start(&resuming(), |_| ()).unwrap();
    assert_eq!(session.done_steps(), 1);
    unbroken(&folder, &JOB).assert_close(&folder.finish("job", session, &examples), 1e-3, "one rank");
}

#[test]
fn exporting_evaluating_waiting_and_changing_threads_between_steps_change_nothing() {
    let (folder, examples, mut options) = (Folder::with_job(0), examples(12), RunOptions::default());
    options.stall_timeout = Duration::from_secs(2);
    let plan = folder.plan("job", &JOB);
    let mut session = plan.start(&options, |_| ()).unwrap();
    let file = session.export().unwrap().join("adapter_model.safetensors");
    let untrained = read_tensors(&file);
    drop(session);

    options.resume = true;
    let mut session = plan.start(&options, |_| ()).unwrap();
    session.step(&examples[..4]).unwrap();
    assert_eq!(session.evaluate(&examples).unwrap(), session.evaluate(&examples).unwrap());
    session.export().unwrap();
    assert!(read_tensors(&file) != untrained);
    std::thread::sleep(options.stall_timeout + Duration::from_millis(200));
    let mut run = std::thread::scope(|scope| scope.spawn(|| folder.finish("job", session, &examples)).join().unwrap());
    assert_eq!(run.evaluations.drain(..).count(), 2);
    unbroken(&folder, &JOB).assert_identical(&run, "interleaved");
}

#[test]
fn a_card_gives_no_evaluation_of_earlier_weights() {
    let (folder, examples) = (Folder::with_job(0), examples(4));
    let mut session = folder.session("job", &[]);
    let card = |session: &mut ftc::Session| fs::read_to_string(session.export().unwrap().join("README.md")).unwrap();
    session.step(&examples).unwrap();
    let loss = session.evaluate(&examples).unwrap().loss;
    assert!(card(&mut session).contains(&format!("- Steps: 1\n- Evaluation loss: {loss:.4}\n")));
    session.step(&examples).unwrap();
    assert!(card(&mut session).contains("- Steps: 2\n\n"));
    assert_eq!(folder.list("job/tensorboard").len(), 1);
}

#[test]
fn a_step_that_is_not_finite_leaves_no_trace() {
    for precision in ["precision: F32", "precision: F16"] {
        let (folder, settings) = (Folder::with_job(0), [&JOB[..], &[precision]].concat());
        let mut weights = read_tensors(&folder.path("model/model.safetensors"));
        weights.get_mut("model.embed_tokens.weight").unwrap().1[0] = f32::NAN;
        write_tensors(&folder.path("model/model.safetensors"), &weights);
        let examples = Vec::from_iter((1..13).map(|id| Example::completion(&[id], &[id + 1, id + 7])));
        let expected = folder.finish("unbroken", folder.session("unbroken", &settings), &examples);

        let mut session = folder.session("job", &settings);
        session.step(&examples[..4]).unwrap();
        let poisoned = [examples[0].clone(), Example::completion(&[0], &[3, 4])];
        let error = session.step(&poisoned).unwrap_err();
        assert!(error.cause.contains("step 2 is not finite"), "{error}");
        assert!(session.evaluate(&poisoned).unwrap_err().cause.contains("not finite"));
        expected.assert_identical(&folder.finish("job", session, &examples), precision);
    }
}

#[test]
fn a_checkpoint_that_cannot_be_written_loses_nothing() {
    let (folder, examples, mut warnings) = (Folder::with_job(0), examples(12), Vec::new());
    let observer = |event| warnings.extend(if let Event::Warning(warning) = event { Some(warning) } else { None });
    let plan = folder.plan("job", &[&JOB[..], &["output.save_every: 1"]].concat());
    let mut session = plan.start(&RunOptions::default(), observer).unwrap();
    folder.write("job/checkpoints", "a file in the folder's way");
    session.step(&examples[..4]).unwrap().unwrap();
    let error = session.save().unwrap_err();
    assert!(error.cause.starts_with("step 1 was not saved"), "{error}");
    fs::remove_file(folder.path("job/checkpoints")).unwrap();
    unbroken(&folder, &JOB).assert_identical(&folder.finish("job", session, &examples), "unsaved");
    assert_eq!(warnings, [error]);
}

#[test]
fn a_failed_export_ends_the_session_behind_a_checkpoint() {
    let (folder, examples) = (Folder::with_job(0), examples(12));
    let mut session = folder.session("job", &JOB);
    session.step(&examples[..4]).unwrap();
    folder.write("job/adapter.ftc-draft", "a file in the folder's way");
    let error = session.export().unwrap_err();
    assert!(error.cause.contains("adapter.ftc-draft"), "{error}");
    assert_eq!(session.step(&examples[4..8]), Err(error));

    fs::remove_file(folder.path("job/adapter.ftc-draft")).unwrap();
    let session = folder.plan("job", &JOB).start(&resuming(), |_| ()).unwrap();
    assert_eq!(session.done_steps(), 1);
    unbroken(&folder, &JOB).assert_identical(&folder.finish("job", session, &examples), "failed export");
}

#[test]
fn a_panic_in_the_observer_is_the_callers_and_frees_the_folder() {
    let (folder, examples) = (Folder::with_job(0), examples(4));
    let plan = folder.plan("job", &JOB);
    let observer = |event| {
        if let Event::Step(_) = event {
            std::panic::resume_unwind(Box::new(()));
        }
    };
    let mut session = plan.start(&RunOptions::default(), observer).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| session.step(&examples))).is_err());
    assert!(session.save().unwrap_err().cause.contains("observer"));
    assert_eq!(plan.start(&resuming(), |_| ()).unwrap().done_steps(), 0);
}

#[test]
fn a_session_leaves_its_profile_when_it_saves() {
    let (folder, mut options) = (Folder::with_job(0), RunOptions::default());
    options.profile = true;
    folder.finish("job", folder.plan("job", &JOB).start(&options, |_| ()).unwrap(), &examples(12));
    assert_eq!(folder.profile("job")["steps"], 1);
}
