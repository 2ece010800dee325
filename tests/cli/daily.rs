//! Changing a spec from the command line, comparing runs, and what plans and exports keep of a spec.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::support::{Folder, Output, Run};

#[test]
fn set_changes_a_field_as_the_spec_would() {
    let folder = Folder::with_job(6);
    let written = folder.train("written", &["train.optimizer: Sgd(lr: 0.01)"]);
    let spec = folder.write_spec("job", &[]);
    folder.ftc(&["run", &spec, "--set", "train.optimizer.lr=0.01", "--set", "output.dir=other"]).succeeded();
    written.assert_identical(&Run::read(&folder.path("other")), "--set");
    assert!(folder.ftc(&["data", &spec, "--set", "data.maxlen=9"]).refusal().contains("did you mean `max_len`?"));
    folder.ftc(&["compile", &spec]).succeeded();
    assert!(folder.ftc(&["run", "job.plan", "--set", "train.steps=1"]).refusal().contains("give `--set` the spec"));
}

#[test]
fn a_spec_comes_from_a_pipe() {
    let folder = Folder::with_job(6);
    let text = fs::read(folder.path(&folder.write_spec("job", &[]))).unwrap();
    let piped = |arguments: &[&str]| {
        let mut child = folder.ftc_command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(&text).unwrap();
        Output::of(child.wait_with_output().unwrap())
    };
    assert!(piped(&["compile", "-"]).refusal().contains("`-o`"));
    piped(&["run", "/dev/stdin"]).succeeded();
    piped(&["merge", "-", "-o", "merged"]).succeeded();
    assert_eq!(Run::read(&folder.path("job")).steps.len(), 6);
}

#[test]
fn a_plan_whose_spec_was_edited_is_refused_by_the_field() {
    let folder = Folder::with_job(6);
    let spec = folder.write_spec("job", &[]);
    folder.ftc(&["compile", &spec, "--set", "train.steps=2"]).succeeded();
    let text = fs::read_to_string(folder.path(&spec)).unwrap();
    folder.write(&spec, text.replace("lr: 0.05", "lr: 0.5").replace("(rank: 4)", "(rank: 4, alpha: 8)"));
    assert!(folder.ftc(&["run", "job.plan"]).refusal().contains("`adapter.alpha`, `train.optimizer.lr` changed"));
    folder.write(&spec, text.replace("(rank: 4)", "( // small\n rank:4,\n)"));
    folder.ftc(&["run", "job.plan"]).succeeded();
    assert_eq!(Run::read(&folder.path("job")).steps.len(), 2);
}

#[test]
fn no_comment_and_no_absolute_path_reaches_a_plan_or_an_export() {
    let folder = Folder::with_job(3);
    let root = folder.path("").canonicalize().unwrap().display().to_string();
    let data =
        format!(r#"source: ["{root}/records.jsonl"] /* hush */, eval_source: "{root}/rec*.jsonl", split: "train[:2]""#);
    let spec = format!(r#"Spec(model: (source: "{root}/model"), data: ({data}), output: (dir: "{root}/out")) // hush"#);
    folder.write("specs/job.ron", spec.replace("rec*", "eval*"));
    folder.write("eval.jsonl", r#"{"input_ids": [1, 2, 3]}"#);
    for command in
        [&["compile", "specs/job.ron"][..], &["run", "specs/job.plan"], &["merge", "specs/job.plan", "-o", "merged"]]
    {
        folder.ftc(command).succeeded();
    }
    let within = |name: &'static str| folder.list(name).into_iter().map(move |file| format!("{name}/{file}"));
    for file in within("out/adapter").chain(within("merged")).chain(["specs/job.plan".to_owned()]) {
        let text = String::from_utf8_lossy(&fs::read(folder.path(&file)).unwrap()).into_owned();
        assert!(!text.contains(&root) && !text.contains("hush"), "{file}");
    }
    assert_eq!(folder.read_json("out/adapter/adapter_config.json")["base_model_name_or_path"], "../model");
}

#[test]
fn users_text_never_drives_the_terminal() {
    let folder = Folder::with_job(0);
    let spec = folder.write_spec("job", &[]);
    for record in [json!({"input_ids": [1, 2], "\u{1b}[2J\u{9b}": 1}), json!({"\u{1b}[2J\u{9b}": 1})] {
        folder.write_records(&[record]);
        let Output { stdout, stderr, .. } = folder.ftc(&["compile", &spec]);
        let said = stdout + &stderr;
        assert!(said.contains(r"\u001b[2j\u009b") && !said.contains(['\u{1b}', '\u{9b}']), "{said}");
    }
}

#[test]
fn the_default_rate_suits_the_method() {
    let folder = Folder::with_job(0);
    let cases =
        [("Lora()", "Sft", "2e-4"), ("Full", "Sft", "2e-5"), ("Lora()", "Dpo()", "5e-6"), ("Full", "Dpo()", "1e-6")];
    for (adapter, objective, rate) in cases {
        folder.write(
            "job.ron",
            format!(r#"Spec(model: (source: "model"), adapter: {adapter}, objective: {objective}, data: ())"#),
        );
        let summary = folder.ftc(&["compile", "job.ron", "--no-data"]).succeeded().stdout;
        assert!(summary.contains(&format!("rate        {rate}, cosine\n")), "{summary}");
        assert!(summary.lines().count() <= 12, "{summary}");
    }
}

#[test]
fn a_record_beyond_the_default_length_trains_whole() {
    let folder = Folder::with_job(0);
    folder.write_model(&json!({"max_position_embeddings": 4096}));
    folder.write_records(&[json!({"input_ids": Vec::from_iter((0..2100).map(|at| at % 47))})]);
    let (whole, set) = (folder.train("whole", &[]), folder.train("set", &["data.max_len: 2100"]));
    assert_eq!(whole.column("tokens"), [2100.0]);
    whole.assert_identical(&set, "with and without `max_len`");
    folder.ftc(&["compile", &folder.write_spec("blind", &[]), "--no-data"]).succeeded();
    assert!(folder.ftc(&["run", "blind.plan"]).refusal().contains("room for 2,048"));
}

#[test]
fn two_output_folders_compare_by_their_results() {
    let folder = Folder::with_job(8);
    let runs = [("slow", "0.01"), ("fast", "0.1")].map(|(name, rate)| {
        folder.train(name, &[&format!("train.optimizer: Sgd(lr: {rate})"), "data.eval_fraction: 0.25"])
    });
    let table = folder.ftc(&["diff", "slow", "fast"]).succeeded().stdout;
    let cells = |name| {
        table.lines().find_map(|line| line.strip_prefix(name)).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let [slow, fast] = runs.map(|run| run.evaluations[0].1);
    assert_eq!(cells("last evaluation loss"), format!("{slow:.4} at step 6 {fast:.4} at step 6"));
    assert_eq!(cells("train.optimizer.lr"), "0.01 0.1");
    assert!(folder.ftc(&["diff", "slow", "model"]).refusal().contains("holds no run"));
}
