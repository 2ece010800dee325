//! A checkpoint as a result: evaluated, asked, merged, exported, started from and trained further.

use std::fs;

use serde_json::{Value, json};

use crate::added_tokens::{ADD, EMBEDDING_ROWS, WIDTH, job};
use crate::support::model::write_numbered_words;
use crate::support::{Folder, Run, VOCABULARY, copy_tree, read_tensors, repository, write_tensors};

const EVAL: &str = r#"data.eval_source: "records.jsonl""#;
const ADAMW: &str = "train.optimizer: AdamW(lr: 0.01)";

#[test]
fn a_checkpoint_of_any_ranks_is_the_result_of_a_run_that_ended_there() {
    let sharded = [EVAL, ADAMW, "target.ranks: 3", "sharding.strategy: Full", "output.save_every: 2"];
    for (method, export) in [(["quantize: Nf4()"; 2], "adapter"), (["adapter: Full", "precision: Bf16"], "model")] {
        let (folder, settings) = (Folder::with_job(6), [&sharded[..], &method].concat());
        write_numbered_words(&folder);
        folder.train("short", &[&settings[..], &["train.steps: 2"]].concat());
        folder.train_with("job", &[&settings[..], &["train.steps: 9"]].concat(), &["--stop-after", "2"]);
        let tried = |spec: &str, flags: &[&str]| {
            let ftc = |words: &[&str]| folder.ftc(&[words, &[spec], flags].concat()).succeeded().stdout;
            let read = |name: &str| fs::read(folder.path(name)).unwrap();
            ftc(&["merge", "-o", "merged", "--overwrite"]);
            let reply = ftc(&["generate", "--prompt", "w3 w4", "--max-tokens", "4"]);
            (ftc(&["eval", "--device", "cpu"]), reply, read("merged/model.safetensors"), read("merged/config.json"))
        };
        let expected = tried("short.ron", &[]);
        assert!(tried("job.ron", &[]) == expected, "a stopped run needs no flag: {export}");
        folder.ftc(&["run", "job.ron", "--resume", "--stop-after", "4"]).succeeded();
        assert!(tried("job.ron", &["--checkpoint", "2"]) == expected, "{export}");
        assert_ne!(folder.json(&["eval", "job.ron", "--device", "cpu"]), expected.0.parse::<Value>().unwrap());
        let error = folder.ftc(&["eval", "job.ron", "--checkpoint", "3"]).refusal();
        assert!(error.contains("choose one of 2, 4"), "{error}");
        assert!(folder.ftc(&["eval", "job.ron", "--checkpoint", "best"]).refusal().contains("train.eval_every"));

        fs::remove_file(folder.path("records.jsonl")).unwrap();
        folder.ftc(&["generate", "job.ron", "--prompt", "w3", "--max-tokens", "1"]).succeeded();
        fs::remove_file(folder.path("model/model.safetensors")).unwrap();
        folder.ftc(&["export", "job.ron", "--checkpoint", "2", "-o", "two"]).succeeded();
        assert_eq!(folder.list("two"), folder.list(&format!("short/{export}")));
        for name in folder.list("two").iter().filter(|name| !["README.md", ".ftc-export"].contains(&name.as_str())) {
            let [ours, theirs] = ["two".to_owned(), format!("short/{export}")].map(|it| folder.path(&it).join(name));
            assert!(fs::read(ours).unwrap() == fs::read(theirs).unwrap(), "{name}");
        }
        assert!(folder.ftc(&["export", "job.ron", "-o", "two"]).refusal().contains("--overwrite"));
    }
}

#[test]
fn experts_and_rows_of_added_tokens_are_read_from_a_checkpoint() {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/fixtures"), &folder.path(""));
    for case in ["qwen3-moe-qlora-experts", "added-tokens-tied", "train-also-tied"] {
        let spec = format!("{case}/job.ron");
        folder.ftc(&["run", &spec]).succeeded();
        folder.ftc(&["export", &spec, "-o", "exported", "--overwrite"]).succeeded();
        let exported = read_tensors(&folder.path("exported/adapter_model.safetensors"));
        assert!(exported == Run::read(&folder.path(case).join("out")).tensors, "{case}");
        let [of_export, of_checkpoint] = [&[][..], &["--checkpoint", "last"]].map(|flags| {
            folder.ftc(&[&["merge", &spec, "-o", "merged", "--overwrite"], flags].concat()).succeeded();
            read_tensors(&folder.path("merged/model.safetensors"))
        });
        assert!(of_export == of_checkpoint, "{case}");
    }
}

#[test]
fn a_checkpoint_says_which_unlearned_rows_it_has_trained() {
    let folder = job(VOCABULARY);
    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    // The row of the end of a turn.
    weights.get_mut("model.embed_tokens.weight").unwrap().1[..WIDTH].fill(0.0);
    write_tensors(&folder.path("model/model.safetensors"), &weights);
    let template = r#"data.chat_template: "{% for m in messages %}{{ m.content }} </s> {% endfor %}""#;
    folder.train_with("first", &[ADAMW, template], &["--stop-after", "1"]);
    fs::remove_file(folder.path("records.jsonl")).unwrap();
    folder.ftc(&["generate", "first.ron", "--prompt", "hello", "--max-tokens", "1"]).succeeded();
    folder.ftc(&["merge", "first.ron", "-o", "merged"]).succeeded();
    folder.ftc(&["export", "first.ron", "-o", "exported"]).succeeded();

    // These records do not have the token.
    folder.write_records(&[json!({"input_ids": [3, 4, 5]})]);
    let start = r#"adapter: Lora(rank: 4, init_from: "first/checkpoints/step-1")"#;
    let still = folder.train("next", &[start, "train.optimizer: Sgd(lr: 0.0)"]).tensors;
    assert_eq!(still[EMBEDDING_ROWS].0, [1, WIDTH]);
    assert!(still == read_tensors(&folder.path("exported/adapter_model.safetensors")));
}

/// The evaluation loss falls while the model learns the records' common start, and rises as it learns their end.
fn overfitting_job() -> (Folder, Vec<&'static str>) {
    let folder = Folder::with_job(0);
    folder.write_records(&[json!({"input_ids": [3, 4, 5, 6, 7, 8]})]);
    folder.write("eval.jsonl", json!({"input_ids": [3, 4, 5, 6, 9, 10]}).to_string());
    let eval = r#"data.eval_source: "eval.jsonl""#;
    (folder, vec![eval, "adapter: Full", ADAMW, "train.steps: 24", "train.eval_every: 1", "output.keep: 1"])
}

fn best(run: &Run) -> (u64, f64) {
    run.evaluations.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
}

#[test]
fn the_best_checkpoint_outlives_pruning_and_patience_exports_it() {
    let (folder, settings) = overfitting_job();
    let (step, loss) = best(&folder.train("job", &[&settings[..], &["output.save_every: 1"]].concat()));
    assert!((2..20).contains(&step), "{step}");
    let mut expected = [format!("step-{step}"), "step-24".to_owned()];
    expected.sort();
    assert_eq!(folder.list("job/checkpoints"), expected);
    assert_eq!(folder.json(&["eval", "job.ron", "--checkpoint", "best"])["loss"], loss);

    let patient = [&settings[..], &["train.patience: 3"]].concat();
    let log = folder.ftc(&["run", &folder.write_spec("patient", &patient)]).succeeded().stderr;
    let run = Run::read(&folder.path("patient"));
    let (step, loss) = best(&run);
    assert_eq!(run.steps.len() as u64, step + 3);
    assert!(log.contains("stopping early") && log.contains(&format!("the result holds step {step},")), "{log}");
    assert_eq!(folder.json(&["eval", "patient.ron"])["loss"], loss);
    let card = fs::read_to_string(folder.path("patient/model/README.md")).unwrap();
    assert!(card.contains(&format!("- Steps: {step}\n- Evaluation loss: {loss:.4}\n")), "{card}");

    folder.train_with("broken", &patient, &["--stop-after", &(step + 1).to_string()]);
    for context in ["the count survives a resume", "an ended run takes no further step"] {
        run.assert_identical(&folder.train_with("broken", &patient, &["--resume"]), context);
    }
    let error = folder.ftc(&["compile", &folder.write_spec("bad", &[EVAL, "train.patience: 2"])]).refusal();
    assert!(error.contains("train.eval_every"), "{error}");
}

#[test]
fn the_last_step_can_be_the_best() {
    let folder = Folder::with_job(1);
    let run = folder.train("job", &[EVAL, "train.steps: 4", "train.eval_every: 2", "output.keep: 1"]);
    assert_eq!((best(&run).0, folder.list("job/checkpoints")), (4, vec!["step-4".to_owned()]));
    assert_eq!(folder.json(&["eval", "job.ron", "--checkpoint", "best"])["loss"], best(&run).1);
}

#[test]
fn a_finished_run_goes_on_with_more_epochs_and_its_optimizer_state() {
    let folder = Folder::with_job(3);
    let settings = |epochs| [ADAMW, "data.shuffle: true", "adapter: Lora(rank: 4, dropout: 0.1)", epochs];
    let whole = folder.train("whole", &settings("train.epochs: 3"));
    folder.train("job", &settings("train.epochs: 1"));
    whole.assert_identical(&folder.train_with("job", &settings("train.epochs: 3"), &["--resume"]), "a constant rate");
    assert!(folder.ftc(&["run", "job.ron", "--resume", "--set", "train.epochs=2"]).refusal().contains("only grow"));

    folder.train("linear", &[EVAL, "train.steps: 2", "train.schedule: Linear"]);
    let exported = folder.json(&["eval", "linear.ron"]);
    let longer = ["run", "linear.ron", "--resume", "--set", "train.steps=10", "--stop-after", "4"];
    let log = folder.ftc(&longer).succeeded().stderr;
    assert!(log.contains("from 2 to 10 steps") && log.contains("2.50e-2 at step 2, is 4.00e-2 at step 3"), "{log}");
    assert_eq!(Run::read(&folder.path("linear")).column("lr")[2], 0.05 * 0.8);
    let newest = folder.json(&["eval", "linear.ron"]);
    assert!(newest != exported && newest == folder.json(&["eval", "linear.ron", "--checkpoint", "4"]));
}

#[test]
fn a_run_starts_from_a_checkpoint_as_from_its_export() {
    let folder = job(20);
    folder.train("first", &[ADD, "target.ranks: 2", "sharding.strategy: Full"]);
    let from = |folder: &str| format!("adapter: Lora(rank: 4, init_from: {folder:?})");
    let (export, checkpoint) = (from("first/adapter"), from("first/checkpoints/step-1"));
    folder.train("a", &[ADD, &export]).assert_identical(&folder.train("b", &[ADD, &checkpoint]), "init_from");
    let error = folder.refuse(&[ADD, &checkpoint.replace("rank: 4", "rank: 4, alpha: 8.0")]);
    assert!(error.contains("adapter.alpha: 32 in the checkpoint, 8 now"), "{error}");
    let own = folder.write_spec("first", &[ADD, &checkpoint]);
    assert!(folder.ftc(&["run", &own, "--overwrite"]).refusal().contains("which it would replace"));

    folder.train("full", &["adapter: Full"]);
    assert!(folder.refuse(&[&from("full/checkpoints/step-2")]).contains("`ftc export`"));
}

#[test]
fn a_run_outlives_the_checkpoint_that_it_started_from() {
    let (folder, start) = (Folder::with_job(8), r#"adapter: Lora(init_from: "first/checkpoints/step-2")"#);
    folder.train_with("first", &["adapter: Lora()"], &["--stop-after", "2"]);
    let whole = folder.train("whole", &[start]);
    folder.train_with("run", &[start], &["--stop-after", "1"]);
    std::fs::remove_dir_all(folder.path("first")).unwrap();
    assert!(folder.ftc(&["run", "run.ron", "--overwrite"]).refusal().contains("first/checkpoints/step-2"));
    whole.assert_identical(&folder.train_with("run", &[start], &["--resume"]), "with no start");
}

#[test]
fn the_base_is_not_scored_in_silence_once_its_adapter_has_changed() {
    let folder = Folder::with_job(8);
    let job = [r#"adapter: Lora(init_from: "first/adapter")"#, r#"data.eval_source: "records.jsonl""#];
    folder.train("first", &["adapter: Lora()"]);
    folder.train("run", &job);
    let warns = || folder.ftc(&["eval", "run.ron", "--base"]).succeeded().stderr.contains("started from");
    assert!(!warns());
    folder.ftc(&["run", "first.ron", "--resume", "--set", "train.epochs=2"]).succeeded();
    assert!(warns());
}

#[test]
fn no_export_goes_where_the_run_would_remove_it() {
    let folder = Folder::with_job(8);
    folder.train_with("run", &[], &["--stop-after", "1"]);
    for place in ["run/model", "run/adapter", "run/adapter/best"] {
        assert!(folder.ftc(&["export", "run.ron", "-o", place]).refusal().contains("the run's result"), "{place}");
    }
}

#[test]
fn epochs_are_not_set_to_no_effect() {
    let folder = Folder::with_job(8);
    let compile = ["compile", &folder.write_spec("run", &["train.steps: 2"]), "--json", "--set", "train.epochs=3"];
    assert!(folder.ftc(&compile).refusal().contains("no effect"));
    assert_eq!(folder.json(&[&compile[..], &["--set", "train.steps=None"]].concat())["steps"], 24);
}
