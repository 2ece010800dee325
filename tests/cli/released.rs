//! Version 1's plans, specs and checkpoints, which every later version must run and resume.
//!
//! `tests/released/make` wrote them, once. If a test here fails, change the product and not the files.

use crate::support::{Folder, Run, copy_tree, repository};

/// Each with room for another instruction set's rounding. Each was stopped after step 3 of 6.
const JOBS: [(&str, f64); 3] = [("qlora", 1e-4), ("sharded-dpo", 1e-4), ("full-bf16", 2e-2)];

/// Runs every job from its file with this ending, and compares the result with version 1's.
fn check_all(ending: &str, flag: &str, first_step: usize) {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/released/v1"), &folder.path(""));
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
fn released_plans_for_gpus_verify_and_find_their_kernels() {
    for name in ["gpu", "gpu-jamba-mini-qlora", "gpu-gpt2-xl-rrhf", "gpu-opt-1.3b-full"] {
        let plan = repository().join(format!("tests/released/v1/{name}.plan"));
        let table = Folder::empty().ftc(&["explain", plan.to_str().unwrap(), "--kernels"]).succeeded().stdout;
        assert!(table.contains("adamw") && (name != "gpu" || table.contains("A100-80GB")), "{table}");
    }
}
