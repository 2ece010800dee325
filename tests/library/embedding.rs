//! `examples/embed.rs`, and the library's silence.

#[path = "../../examples/embed.rs"]
#[expect(dead_code, reason = "its `main` would write into the repository")]
mod embed;

use ftc::Spec;

use crate::batches::without_data;
use crate::support::{Folder, Output, repository};

#[test]
fn the_embedded_plan_is_fresh() {
    let spec = Spec::load(repository().join("examples/embed/job.ron")).unwrap();
    assert!(
        spec.compile(&without_data(), |_| ()).unwrap().to_bytes() == embed::PLAN,
        "examples/embed/job.plan is stale; run `cargo run -- compile examples/embed/job.ron --no-data`"
    );
}

#[test]
fn the_example_learns_to_count() {
    let folder = Folder::empty();
    std::os::unix::fs::symlink(repository().join("tests"), folder.path("tests")).unwrap();
    std::fs::create_dir_all(folder.path("examples/embed")).unwrap();
    let (before, after, adapter) = embed::train(&folder.path("examples/embed")).unwrap();
    assert!(after < before / 10.0, "from {before} to {after}");
    assert!(adapter.starts_with(folder.path("")) && adapter.join("adapter_model.safetensors").exists());
}

#[test]
fn the_library_prints_nothing() {
    let mut command = Folder::empty().command(std::env::current_exe().unwrap());
    let tests = ["stepping::a_plan_that", "sessions::a_checkpoint_that", "sessions::a_failed_export"];
    command.current_dir(repository()).args(tests).args(["--nocapture", "--quiet"]);
    let output = Output::of(command.output().unwrap()).succeeded();
    assert_eq!(output.stderr, "");
    assert!(output.stdout.starts_with("\nrunning 3 tests\n...\ntest result: ok."), "{}", output.stdout);
}
