//! A folder with a job in it, on a machine that the stand-in plays.

use std::process::Command;

use serde_json::json;

use crate::support::{Folder, Output, Random, Run, VOCABULARY, model};

/// The two back ends add in different orders.
pub const F32_TOLERANCE: f64 = 2e-5;

pub struct Machine<'a> {
    pub folder: &'a Folder,
    /// Variables, which are mostly the stand-in's knobs.
    pub variables: &'a [(&'a str, &'a str)],
}

pub const FOUR_GPUS: &[(&str, &str)] = &[("FTC_SIM_DEVICES", "4")];

/// A model whose products are large enough for cuBLASLt, and records of these lengths.
pub fn wide_job(lengths: &[usize]) -> Folder {
    let (folder, mut random) = (Folder::empty(), Random(3));
    model::write_sized(&folder, [64, 72, 2], &json!({"max_position_embeddings": 128}));
    let record = |len: &usize| json!({"input_ids": Vec::from_iter((0..*len).map(|_| random.below(VOCABULARY)))});
    folder.write_records(&Vec::from_iter(lengths.iter().map(record)));
    folder
}

/// Fails if the stand-in objected to anything.
#[track_caller]
pub fn lawful(output: std::process::Output) -> Output {
    let output = Output::of(output);
    assert!(!output.stderr.contains("cuda-sim:"), "{}", output.stderr);
    output
}

impl Machine<'_> {
    /// All tests share their compiled kernels.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.folder.ftc_command(arguments);
        command.env("FTC_CACHE", env!("CARGO_TARGET_TMPDIR")).env("FTC_CUDA_PATH", ftc_sim_harness::library_path());
        command.envs(self.variables.iter().copied());
        command
    }

    #[track_caller]
    pub fn ftc(&self, arguments: &[&str]) -> Output {
        lawful(self.command(arguments).output().unwrap())
    }

    pub fn write_spec(&self, name: &str, settings: &[&str]) -> String {
        self.folder.write_spec(name, &[&["target.device: Gpu", r#"target.memory: "8GiB""#], settings].concat())
    }

    #[track_caller]
    pub fn train(&self, name: &str, settings: &[&str], flags: &[&str]) -> Run {
        self.ftc(&[&["run", &self.write_spec(name, settings)], flags].concat()).succeeded();
        Run::read(&self.folder.path(name))
    }
}
