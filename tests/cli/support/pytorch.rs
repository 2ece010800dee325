//! What PyTorch made of a case under `tests/fixtures`, and how near a run must come to it.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::results::{Run, distance, masters, read_tensors};

/// PyTorch's own f32 results are up to 1e-6 from its f64 ones.
const F32_TOLERANCE: f64 = 2e-5;
/// In distances between PyTorch's own bf16 and f32 runs. Two runs that round as much, but independently, lie √2 apart;
/// the rest is for chance, since a case logs few numbers and has small tensors.
const BF16_TOLERANCE: f64 = 3.0;

fn expected(case: &Path) -> Run {
    let metrics: Value = serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap();
    let steps = metrics["steps"].as_array().unwrap().clone();
    Run {
        evaluations: Vec::from_iter(metrics["eval_loss"].as_f64().map(|loss| (steps.len() as u64, loss))),
        tensors: read_tensors(&case.join("expected.safetensors")),
        steps,
    }
}

/// The f32 case that a bf16 one repeats.
pub fn f32_twin(case: &Path) -> Option<&Path> {
    case.to_str()?.strip_suffix("-bf16").map(Path::new)
}

/// The logged numbers as one vector, since a few alone may agree by chance; then each tensor.
fn vectors(run: &Run) -> Vec<(&str, Vec<f64>)> {
    let evaluations = run.evaluations.iter().map(|(_, loss)| *loss).collect();
    let logged = [run.column("loss"), run.column("grad_norm"), evaluations].concat();
    let tensors = run.tensors.iter().map(|(name, (_, values))| (&**name, values.iter().map(|&x| x.into()).collect()));
    [("the log", logged)].into_iter().chain(tensors).collect()
}

/// Asserts that the run in the case's `out` folder trained as PyTorch did.
#[track_caller]
pub fn assert_matches(case: &Path, context: &str) {
    let (wanted, mut found) = (expected(case), Run::read(&case.join("out")));
    let Some(twin) = f32_twin(case) else { return wanted.assert_close(&found, F32_TOLERANCE, context) };
    wanted.assert_same_form(&found, F32_TOLERANCE, context);
    // A whole model is exported in bf16, which is coarser than the differences that matter here.
    if case.join("out/model").exists() {
        let mut masters = masters(&case.join("out"), found.steps.len());
        found.tensors.iter_mut().for_each(|(name, (_, values))| *values = masters.remove(name).unwrap());
    }
    for (((name, wanted), (_, found)), (_, exact)) in
        vectors(&wanted).into_iter().zip(vectors(&found)).zip(vectors(&expected(twin)))
    {
        let ratio = distance(&wanted, &found) / distance(&wanted, &exact);
        assert!(ratio <= BF16_TOLERANCE, "{name} is {ratio} times as far off as PyTorch's f32 run: {context}");
    }
}
