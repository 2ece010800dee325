//! The output folder: nothing of a user's is lost in it, and a result says what trained.

use std::fs;

use serde_json::json;

use crate::support::model::write_numbered_words;
use crate::support::{Folder, Run, read_tensors, write_tensors};

const EVAL: &str = r#"data.eval_source: "records.jsonl""#;

fn text(folder: &Folder, name: &str) -> String {
    fs::read_to_string(folder.path(name)).unwrap()
}

#[test]
fn added_files_stay_and_edited_ones_are_set_aside_only_for_a_new_result() {
    let folder = Folder::with_job(3);
    folder.train_with("job", &[], &["--profile"]);
    folder.ftc(&["merge", "job.ron", "-o", "merged"]).succeeded();
    let added = ["job/adapter/a.gguf", "job/adapter/.git/HEAD", "job/checkpoints/step-3/notes", "merged/a.gguf"];
    let edited = ["job/adapter/README.md", "job/trace.json", "job/metrics.jsonl", "merged/config.json"];
    added.iter().chain(&edited).for_each(|name| folder.write(name, "mine\n"));
    folder.ftc(&["run", "job.ron", "--resume"]).succeeded();
    assert!(added.iter().chain(&edited).all(|name| text(&folder, name) == "mine\n"));

    let log =
        folder.ftc(&["run", &folder.write_spec("job", &["train.steps: 2"]), "--overwrite", "--profile"]).succeeded();
    assert!(log.stderr.contains("is kept as job/adapter/README.md.kept"), "{}", log.stderr);
    folder.ftc(&["merge", "job.ron", "-o", "merged", "--overwrite"]).succeeded();
    assert!(added.iter().all(|name| text(&folder, name) == "mine\n"));
    for name in edited {
        assert!(text(&folder, name) != "mine\n" && text(&folder, &format!("{name}.kept")) == "mine\n", "{name}");
    }
    assert_eq!(folder.list("job/checkpoints/step-3"), ["notes"]);

    folder.train_with("job", &["adapter: Full"], &["--overwrite"]);
    assert_eq!(folder.list("job/adapter"), [".git", "README.md.kept", "a.gguf"]);
}

#[test]
fn an_export_with_no_list_of_its_files_loses_only_those_that_the_new_one_has_too() {
    let folder = Folder::with_job(3);
    let old = folder.train("job", &[]).tensors;
    let mut mark = folder.read_json("job/adapter/.ftc-export");
    ["files", "all_weights"].iter().for_each(|key| drop(mark.as_object_mut().unwrap().remove(*key).unwrap()));
    folder.write("job/adapter/.ftc-export", mark.to_string());
    fs::remove_file(folder.path("job/adapter/.ftc-config.json")).unwrap();
    folder.ftc(&["merge", "job.ron", "-o", "merged"]).succeeded();

    assert!(folder.train_with("job", &["train.steps: 1"], &["--overwrite"]).tensors != old);
    let kept = Vec::from_iter(folder.list("job/adapter").into_iter().filter(|name| name.ends_with(".kept")));
    assert_eq!(kept, ["README.md.kept", "adapter_model.safetensors.kept"]);
    assert!(read_tensors(&folder.path("job/adapter/adapter_model.safetensors.kept")) == old);
}

#[test]
fn an_overwritten_run_stays_until_the_new_one_has_saved_and_its_export_until_that_has_ended() {
    let folder = Folder::with_job(3);
    let old = folder.train("job", &[EVAL]);
    let diverging = folder.write_spec("job", &["precision: F16", "train.optimizer: Sgd(lr: 1e20)"]);
    assert!(folder.ftc(&["run", &diverging, "--overwrite"]).refusal().contains("not finite"));
    assert!(Run::read(&folder.path("job")).tensors == old.tensors);
    old.assert_identical(&folder.train_with("job", &[EVAL], &["--resume"]), "with its checkpoint and its log");

    let other = [EVAL, "adapter: Lora(rank: 2)"];
    assert!(folder.train_with("job", &other, &["--overwrite", "--stop-after", "1"]).tensors == old.tensors);
    assert_eq!(folder.list("job/checkpoints"), ["step-1"]);
    assert!(folder.ftc(&["eval", "job.ron"]).succeeded().stderr.contains("using the checkpoint of step 1"));
    folder.train("new", &other).assert_identical(&folder.train_with("job", &other, &["--resume"]), "the new run");
    assert_eq!(folder.list("job"), folder.list("new"));
}

#[test]
fn every_result_has_the_template_and_generation_config_that_the_run_started_with() {
    let folder = Folder::with_job(4);
    write_numbered_words(&folder);
    let template = |word: &str| format!("{{% for m in messages %}}{{{{ m.content }}}} {word} {{% endfor %}}");
    folder.write("t.jinja", template("w3"));
    folder.write("model/generation_config.json", r#"{"top_k": 7}"#);
    let settings = [r#"data.chat_template: "t.jinja""#, r#"output.samples: ["w5"]"#];
    let sample = |log: String| log[log.find("after training").unwrap()..].to_owned();
    let expected = sample(folder.ftc(&["run", &folder.write_spec("whole", &settings)]).succeeded().stdout);
    let ask = |spec| folder.ftc(&["generate", spec, "--prompt", "w5", "--max-tokens", "6"]).succeeded().stdout;
    let reply = ask("whole.ron");
    folder.train_with("job", &settings, &["--stop-after", "2"]);

    // Records of token ids do not change with these.
    folder.write("t.jinja", template("w40 w41"));
    folder.write("model/generation_config.json", r#"{"top_k": 9}"#);
    folder.ftc(&["export", "job.ron", "-o", "exported"]).succeeded();
    std::os::unix::fs::symlink("model", folder.path("moved")).unwrap();
    let resumed = folder.ftc(&["run", "job.ron", "--resume", "--set", "model.source=moved"]).succeeded();
    assert_eq!(sample(resumed.stdout), expected);
    assert_eq!(folder.read_json("job/adapter/adapter_config.json")["base_model_name_or_path"], "moved");
    folder.ftc(&["merge", "job.ron", "-o", "merged"]).succeeded();
    for result in ["exported", "job/adapter", "merged"] {
        assert_eq!(text(&folder, &format!("{result}/chat_template.jinja")), template("w3"), "{result}");
        assert_eq!(folder.read_json(&format!("{result}/generation_config.json"))["top_k"], 7, "{result}");
    }
    assert_eq!(ask("job.ron"), reply);
}

#[test]
fn one_changed_weight_of_the_base_is_noticed() {
    let folder = Folder::with_job(3);
    folder.train("job", &[]);
    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    weights.get_mut("lm_head.weight").unwrap().1[100] += 1e-3;
    write_tensors(&folder.path("model/model.safetensors"), &weights);
    for flags in [&[][..], &["--checkpoint", "last"]] {
        let error = folder.ftc(&[&["merge", "job.ron", "-o", "merged"], flags].concat()).refusal();
        assert!(error.contains("weights have changed"), "{error}");
    }
    assert!(folder.ftc(&["run", "job.ron", "--resume"]).refusal().contains("the model's weights"));
}

#[test]
fn a_log_that_cannot_be_written_costs_no_weights() {
    let folder = Folder::with_job(3);
    let expected = folder.train("whole", &[]).tensors;
    folder.write("a/tensorboard", "a file in the folder's way");
    folder.write("b/notes", "");
    std::os::unix::fs::symlink("/dev/full", folder.path("b/metrics.jsonl")).unwrap();
    for name in ["a", "b"] {
        let log = folder.ftc(&["run", &folder.write_spec(name, &[])]).succeeded().stderr;
        assert_eq!(log.matches("training goes on").count(), 1, "{log}");
        assert!(read_tensors(&folder.path(name).join("adapter/adapter_model.safetensors")) == expected);
    }
}

#[test]
fn a_step_with_no_trained_token_changes_nothing_and_logs_nothing() {
    let (folder, settings) = (Folder::with_job(0), ["train.optimizer: AdamW(lr: 0.01, weight_decay: 0.1)"]);
    let trained = json!({"input_ids": [5, 6, 7]});
    folder.write_records(std::slice::from_ref(&trained));
    let expected = folder.train("one", &settings);
    folder.write_records(&[trained, json!({"input_ids": [5, 6, 7], "labels": [-100, -100, -100]})]);
    expected.assert_identical(&folder.train("two", &settings), "a step more");
}
