//! Version 1's plans, specs and checkpoints, which every later version must run and resume.
//!
//! `tests/released/make` wrote them, once. If a test here fails, change the product and not the files.

use crate::support::{Folder, Run, copy_tree, read_tensors, repository};

/// Each with room for another instruction set's rounding. Each was stopped after step 3 of 6.
const JOBS: [(&str, f64); 3] = [("qlora", 1e-4), ("sharded-dpo", 1e-4), ("full-bf16", 2e-2)];

fn released() -> Folder {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/released/v1"), &folder.path(""));
    folder
}

/// Runs every job from its file with this ending, and compares the result with version 1's.
fn check_all(ending: &str, flag: &str, first_step: usize) {
    let folder = released();
    for (name, tolerance) in JOBS {
        let log = folder.ftc(&["run", &format!("{name}.{ending}"), flag]).succeeded().stderr;
        // A run that passed over its checkpoint would end with the same result.
        assert_eq!(log.lines().filter(|line| line.starts_with("step ")).count(), 7 - first_step, "{name}: {log}");
        let finished = Run::read(&folder.path(&format!("{name}-finished")));
        finished.assert_close(&Run::read(&folder.path(name)), tolerance, name);
    }
}

#[test]
fn released_plans_run() {
    check_all("plan", "--overwrite", 1);
}

#[test]
fn released_checkpoints_resume() {
    check_all("plan", "--resume", 4);
}

#[test]
fn released_checkpoints_resume_under_their_specs_compiled_again() {
    check_all("ron", "--resume", 4);
}

#[test]
fn a_released_checkpoint_whose_tokens_have_changed_is_still_of_use() {
    let folder = released();
    let before = folder.json(&["eval", "qlora.plan"]);
    // It stands in for a mended fault in how records become tokens.
    let records = std::fs::read_to_string(folder.path("records.jsonl")).unwrap();
    folder.write("records.jsonl", Vec::from_iter(records.lines().rev()).join("\n"));
    for (file, named) in [("qlora.plan", "makes other tokens"), ("qlora.ron", "the tokenized data")] {
        let error = folder.ftc(&["run", file, "--resume"]).refusal();
        assert!(error.contains(named) && error.contains("`ftc export`"), "{error}");
        assert_eq!(folder.json(&["eval", file]), before);
        assert_eq!(folder.json(&["eval", file, "--device", "cpu"]), before);
        folder.ftc(&["merge", file, "-o", "merged", "--overwrite"]).succeeded();
        folder.ftc(&["export", file, "-o", "exported", "--overwrite"]).succeeded();
    }
    let start = ["--set", "adapter.init_from=qlora/checkpoints/step-3", "--set", "output.dir=next"];
    folder.ftc(&[&["run", "qlora.ron", "--set", "train.optimizer.lr=0.0"], &start[..]].concat()).succeeded();
    assert_eq!(folder.json(&[&["eval", "qlora.ron", "--base"], &start[..]].concat()), before);
    let exported = read_tensors(&folder.path("exported/adapter_model.safetensors"));
    assert!(Run::read(&folder.path("next")).tensors == exported);
    for name in ["sharded-dpo", "full-bf16"] {
        folder.ftc(&["export", &format!("{name}.plan"), "-o", &format!("{name}-3")]).succeeded();
    }
}

#[test]
fn a_released_plan_is_migrated_once_by_compile() {
    let folder = released();
    let old = std::fs::read(folder.path("qlora.plan")).unwrap();
    assert!(ftc_ir::Plan::from_bytes(&old).unwrap_err().remedy.contains("ftc compile OLD.plan"));
    folder.ftc(&["compile", "qlora.plan"]).succeeded();
    let new = ftc_ir::Plan::from_bytes(&std::fs::read(folder.path("qlora.plan")).unwrap()).unwrap();
    assert!(new.spec.contains("prompt_format: Plain") && new.target.budget == 256 << 20, "{}", new.spec);
    folder.ftc(&["run", "qlora.plan", "--resume"]).succeeded();
    Run::read(&folder.path("qlora-finished")).assert_close(&Run::read(&folder.path("qlora")), 1e-4, "qlora");

    let config = std::fs::read_to_string(folder.path("model/config.json")).unwrap();
    folder.write("model/config.json", config.replacen('{', r#"{"sliding_window": 4,"#, 1));
    assert!(folder.ftc(&["run", "full-bf16.plan"]).refusal().contains("config.json has changed"));
}

#[test]
fn released_plans_for_gpus_verify_and_find_their_kernels() {
    let folder = released();
    // Three were compiled from the examples' configs, cut to five layers.
    for (model, key) in
        [("jamba-1.5-mini", "num_hidden_layers"), ("gpt2-xl", "n_layer"), ("opt-1.3b", "num_hidden_layers")]
    {
        let file = format!("models/{model}/config.json");
        let config = std::fs::read_to_string(repository().join("examples").join(&file)).unwrap();
        let (before, rest) = config.split_once(&format!(r#""{key}": "#)).unwrap();
        std::fs::create_dir_all(folder.path(&file).parent().unwrap()).unwrap();
        folder.write(&file, format!(r#"{before}"{key}": 5{}"#, rest.trim_start_matches(char::is_numeric)));
    }
    for name in ["gpu", "gpu-jamba-mini-qlora", "gpu-gpt2-xl-rrhf", "gpu-opt-1.3b-full"] {
        let table = folder.ftc(&["explain", &format!("{name}.plan"), "--kernels"]).succeeded().stdout;
        assert!(table.contains("adamw") && table.contains("A100-80GB"), "{table}");
    }
}
