//! A session on the stand-in for a GPU.

use ftc::RunOptions;

use crate::batches::examples;
use crate::support::{Folder, Output, Run};

#[test]
fn two_gpus_give_the_bits_of_the_command() {
    ftc_sim_harness::on_sim(&[("FTC_SIM_DEVICES", "2")], || {
        let (folder, mut options) = (Folder::with_job(7), RunOptions::default());
        let job = ["data.max_len: 16", "train.steps: 2", "train.micro_batch: 2", "sharding.strategy: Full"];
        let settings =
            [job.as_slice(), &["target.device: Gpu", "target.ranks: 2", r#"target.memory: "8GiB""#]].concat();
        // All tests share their compiled kernels.
        options.cache_dir = Some(env!("CARGO_TARGET_TMPDIR").into());
        folder.ftc(&["compile", &folder.write_spec("command", &settings), "--no-data"]).succeeded();
        let mut command = folder.ftc_command(&["run", "command.plan"]);
        Output::of(command.env("FTC_CACHE", env!("CARGO_TARGET_TMPDIR")).output().unwrap()).succeeded();

        let session = folder.plan("library", &settings).start(&options, |_| ()).unwrap();
        Run::read(&folder.path("command")).assert_identical(&folder.finish("library", session, &examples(7)), "GPUs");
    });
}
