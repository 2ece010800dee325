//! What goes wrong in the middle of a run ends all its ranks, with the cause.

use crate::machine::Machine;
use crate::support::{Folder, Output, read_tensors, write_tensors};

fn failure_with(trouble: &str, flags: &[&str]) -> String {
    let gpus =
        Machine { folder: &Folder::with_job(12), variables: &[("FTC_SIM_DEVICES", "3"), ("FTC_SIM_NCCL", trouble)] };
    let mut run = gpus.command(&[&["run", &gpus.write_spec("job", &["sharding.strategy: Full"])], flags].concat());
    // Kernels that were queued behind an aborted gather read its unwritten result, and the stand-in says so.
    Output::of(run.output().unwrap()).refusal()
}

#[test]
fn an_nccl_error_ends_every_rank() {
    let error = failure_with("error:7", &[]);
    assert!(error.contains("NCCL failed in") && error.contains("--resume"), "{error}");
}

#[test]
fn a_collective_that_never_ends_times_out() {
    let error = failure_with("hang:0", &["--timeout", "2"]);
    assert!(error.contains("stalled"), "{error}");
}

#[test]
fn a_nan_is_traced_to_the_same_op_as_on_the_cpu() {
    let folder = &Folder::with_job(2);
    let file = folder.path("model/model.safetensors");
    let mut tensors = read_tensors(&file);
    tensors.get_mut("model.layers.1.mlp.down_proj.weight").unwrap().1[5] = f32::NAN;
    write_tensors(&file, &tensors);
    let gpu = Machine { folder, variables: &[] };
    for error in [folder.ftc(&["run", &folder.write_spec("cpu", &[])]), gpu.ftc(&["run", &gpu.write_spec("gpu", &[])])]
    {
        let error = error.refusal();
        assert!(error.contains("in model.layers.1") && error.contains("down_proj.weight` is not finite"), "{error}");
    }
}
