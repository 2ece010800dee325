//! Every case under `tests/fixtures` trains as it did in PyTorch.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{Folder, Run, copy_tree, read_tensors, repository};

/// PyTorch's own f32 results are up to 1e-6 from its f64 ones.
const TOLERANCE: f64 = 2e-5;

fn expected(case: &Path, found: &Run) -> Run {
    let metrics: Value = serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap();
    Run {
        steps: metrics["steps"].as_array().unwrap().clone(),
        evaluations: Vec::from_iter(metrics["eval_loss"].as_f64().map(|loss| (found.steps.len() as u64, loss))),
        tensors: read_tensors(&case.join("expected.safetensors")),
    }
}

fn check_all(flags: &[&str]) {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/fixtures"), &folder.path(""));
    let entries = fs::read_dir(folder.path("")).unwrap().map(|entry| entry.unwrap().path());
    let cases: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    assert!(cases.len() >= 15, "fixtures are missing");
    for case in cases {
        folder.ftc(&[&["run", case.join("job.ron").to_str().unwrap()], flags].concat()).succeeded();
        let found = Run::read(&case.join("out"));
        expected(&case, &found).assert_close(&found, TOLERANCE, case.to_str().unwrap());
    }
}

#[test]
fn the_tuned_kernels_match_pytorch_with_dead_memory_poisoned() {
    check_all(&["--poison"]);
}

#[test]
fn the_reference_kernels_match_pytorch() {
    check_all(&["--kernels", "reference"]);
}
