//! A machine that cannot run a plan says so, with a remedy, before any weight loads.

use std::env::split_paths;
use std::os::unix::fs::symlink;

use crate::machine::Machine;
use crate::support::Folder;

/// The error of a plan for `ranks` A100s. The weights are gone, so an error that came after looking for them would differ.
#[track_caller]
fn refusal(ranks: usize, variables: &[(&str, &str)]) -> String {
    let folder = &Folder::with_job(4);
    let settings =
        [r#"target.device: Cuda("A100-80GB")"#, r#"target.memory: "8GiB""#, &format!("target.ranks: {ranks}")];
    folder.ftc(&["compile", &folder.write_spec("job", &settings)]).succeeded();
    std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    let error = Machine { folder, variables }.ftc(&["run", "job.plan"]).refusal();
    assert!(!folder.path("job").exists(), "{error}");
    error
}

#[track_caller]
fn assert_says(error: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

/// A search path with all the stand-in's libraries but those whose names start with one of `missing`.
fn without(folder: &Folder, missing: &[&str]) -> String {
    let libraries = folder.path(&missing.concat());
    std::fs::create_dir(&libraries).unwrap();
    for file in split_paths(ftc_sim_harness::library_path()).flat_map(|folder| folder.read_dir().unwrap().flatten()) {
        if !missing.iter().any(|name| file.file_name().to_string_lossy().starts_with(name)) {
            symlink(file.path(), libraries.join(file.file_name())).unwrap();
        }
    }
    libraries.display().to_string()
}

#[test]
fn an_unfit_gpu_is_refused() {
    assert_says(&refusal(1, &[("FTC_SIM_DEVICES", "0")]), &["finds no GPU", "CUDA_VISIBLE_DEVICES"]);
    assert_says(&refusal(4, &[("FTC_SIM_DEVICES", "2")]), &["needs 4 GPUs", "which has 2", "--ranks 2"]);
    assert_says(&refusal(1, &[("FTC_SIM_CAPABILITY", "7.5")]), &["too old", "sm_75"]);
    assert_says(&refusal(1, &[("FTC_SIM_CAPABILITY", "15.0")]), &["NVRTC 13.0 is too old", "pip install --upgrade"]);
    assert_says(&refusal(1, &[("FTC_SIM_DRIVER_VERSION", "11080")]), &["CUDA 11.8", "525 or newer"]);
    assert_says(&refusal(1, &[("FTC_SIM_FREE_MEMORY", "104857600")]), &["free of 80.00 GiB", "--memory 740MiB"]);
}

#[test]
fn a_missing_library_comes_with_its_pip_line() {
    let folder = Folder::empty();
    let lacking =
        |ranks, missing| refusal(ranks, &[("FTC_SIM_DEVICES", "2"), ("FTC_CUDA_PATH", &without(&folder, missing))]);
    assert_says(&lacking(2, &["libnccl"]), &["libnccl.so.2", "pip install nvidia-nccl-cu13"]);
    assert_says(
        &lacking(1, &["libnvrtc", "libcublas"]),
        &["pip install 'nvidia-cuda-nvrtc==13.*'", "pip install 'nvidia-cublas==13.*'"],
    );
    // The libraries are there, but for a newer CUDA than the driver's.
    assert_says(&refusal(1, &[("FTC_SIM_DRIVER_VERSION", "12040")]), &["pip install nvidia-cuda-nvrtc-cu12"]);
}

#[test]
fn auto_takes_the_cpu_only_where_there_is_no_gpu() {
    let folder = &Folder::with_job(2);
    let none = Machine { folder, variables: &[("FTC_SIM_DEVICES", "0")] };
    let [auto, gpu] = ["Auto", "Gpu"].map(|device| none.write_spec(device, &[&format!("target.device: {device}")]));
    assert!(!none.ftc(&["run", &auto]).succeeded().stderr.contains("CUDA"));
    assert_says(&none.ftc(&["run", &gpu]).refusal(), &["finds no GPU", "device: Cpu"]);
    assert_says(&none.ftc(&["doctor"]).succeeded().stdout, &["none: the CUDA driver finds no GPU"]);

    let lacking = Machine { folder, variables: &[("FTC_CUDA_PATH", &without(folder, &["libnvrtc"]))] };
    assert_says(&lacking.ftc(&["run", &auto, "--overwrite"]).refusal(), &["cannot load NVRTC", "pip install"]);
    assert_says(&lacking.ftc(&["doctor"]).refusal(), &["cannot load NVRTC", "pip install"]);
}

/// On a machine that has a real driver, its GPUs are hidden instead.
#[test]
fn with_no_cuda_at_all_auto_trains_and_gpu_is_refused() {
    let folder = &Folder::with_job(2);
    let bare = Machine { folder, variables: &[("FTC_CUDA_PATH", "nowhere"), ("CUDA_VISIBLE_DEVICES", "")] };
    let [auto, gpu] = ["Auto", "Gpu"].map(|device| bare.write_spec(device, &[&format!("target.device: {device}")]));
    assert!(!bare.ftc(&["run", &auto]).succeeded().stderr.contains("CUDA"));
    assert_says(&bare.ftc(&["run", &gpu]).refusal(), &["CUDA driver", "device: Cpu", "target.device"]);
}

#[test]
fn options_of_the_other_device_are_refused() {
    let folder = &Folder::with_job(2);
    let gpu = Machine { folder, variables: &[] };
    let [for_gpu, for_cpu] = [gpu.write_spec("gpu", &[]), folder.write_spec("cpu", &[])];
    assert_says(&gpu.ftc(&["run", &for_gpu, "--kernels", "reference"]).refusal(), &["a CPU's"]);
    assert_says(&gpu.ftc(&["explain", &for_cpu, "--kernels"]).refusal(), &["only in a plan for a GPU"]);
}
