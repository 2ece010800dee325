//! Bad batches, and plans that a session cannot honour.

use ftc::{Example, RunOptions};

use crate::batches::{example, examples};
use crate::support::{Folder, model, snapshot};

/// The errors of `bad` batches, which must leave the run on `good` as it would have been without them.
fn refuse(settings: &[&str], good: &[Example], bad: &[Vec<Example>]) -> String {
    let (folder, settings) = (Folder::with_job(0), [settings, &["target.ranks: 2", "train.micro_batch: 2"]].concat());
    let mut session = folder.session("job", &settings);
    session.step(&good[..4]).unwrap();
    let errors = bad.iter().map(|batch| format!("{}\n\n", session.step(batch).unwrap_err())).collect();
    assert_eq!(session.done_steps(), 1);
    let expected = folder.finish("unbroken", folder.session("unbroken", &settings), good);
    expected.assert_identical(&folder.finish("job", session, good), "after refusals");
    errors
}

#[test]
fn bad_batches_are_refused_and_nothing_is_lost() {
    let good = examples(12);
    let alone = [
        Example::new([], []),
        Example::new([1, 2, 3], [None, Some(2)]),
        Example::completion(&[1], &[2; 16]),
        Example::completion(&[48], &[2]),
        Example::new([1, 2], [None, Some(u32::MAX)]),
        Example::ranked(&[1], [([2], 1.0), ([3], 0.0)]),
    ];
    let mut bad = Vec::from(alone.map(|example| vec![good[0].clone(), example]));
    bad.extend([vec![], good[..5].to_vec(), vec![Example::new([1, 2], [Some(1), None])]]);
    let mut errors = refuse(&[], &good, &bad);

    let bad = [
        good[0].clone(),
        Example::ranked(&[1], [([2], 1.0)]),
        Example::ranked(&[1], [([2], 1.0); 6]),
        Example::ranked(&[1], [([2], 1.0), ([3], f32::NAN)]),
        Example::ranked(&[1], [(vec![2], 1.0), (vec![], 0.0)]),
        Example::ranked(&[], [([2], 1.0), ([3], 0.0)]),
    ];
    let good = Vec::from_iter(model::ranked_records(12).iter().map(example));
    errors += &refuse(&["objective: Rrhf()", "data.candidates: 5"], &good, &bad.map(|example| vec![example]));

    let folder = Folder::with_job(0);
    let mut session = folder.session("job", &["objective: Dpo()"]);
    for responses in [2, 3] {
        let tied = Example::ranked(&[1], (0..responses).map(|id| ([id], 1.0)));
        errors += &format!("{}\n\n", session.score_reference(&[tied]).unwrap_err());
    }
    snapshot("library_bad_batches", &errors);
}

#[test]
fn a_finished_run_takes_no_more_steps() {
    let (folder, examples) = (Folder::with_job(0), examples(4));
    let mut session = folder.session("job", &["train.steps: 1"]);
    assert_eq!(session.score_reference(&examples).unwrap_err().field.as_deref(), Some("objective"));
    session.step(&examples).unwrap();
    assert_eq!(session.step(&examples).unwrap_err().field.as_deref(), Some("train.steps"));
    assert!(session.export().unwrap().exists());
}

#[test]
fn settings_that_a_session_cannot_honour_are_refused_before_it_touches_the_folder() {
    let folder = Folder::with_job(0);
    let evaluating = r#"data.eval_source: "records.jsonl""#;
    let cases: [&[&str]; 6] = [
        &["train.steps: None"],
        &["output.saves_per_epoch: 2"],
        &["train.eval_every: 2", evaluating],
        &["train.evals_per_epoch: 2", evaluating],
        &["train.eval_at_start: true", evaluating],
        &["target.nodes: 2"],
    ];
    for settings in cases {
        let error = folder.plan("job", settings).start(&RunOptions::default(), |_| ()).unwrap_err();
        assert_eq!(error.field.as_deref(), settings[0].split(':').next(), "{error}");
        assert!(!folder.path("job").exists());
    }
}

#[test]
fn only_a_session_does_without_data() {
    let folder = Folder::with_job(0);
    folder.plan("job", &[]).save(folder.path("job.plan")).unwrap();
    for [command, file] in [["run", "job.plan"], ["compile", "job.ron"], ["data", "job.ron"]] {
        assert!(folder.ftc(&[command, file]).refusal().contains("the spec names no data"));
    }
}

#[test]
fn a_missing_model_is_an_error_on_any_ranks() {
    let folder = Folder::with_job(0);
    let plans = ["target.ranks: 1", "target.ranks: 3"].map(|ranks| folder.plan("job", &[ranks]));
    std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    for plan in plans {
        let error = plan.start(&RunOptions::default(), |_| ()).unwrap_err();
        assert!(error.cause.contains("weights"), "{error}");
    }
}
