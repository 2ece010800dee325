//! Every target's seeds, and the inputs that once showed a fault.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};

use ftc_fuzz::TARGETS;

fn run(target: impl AsRef<OsStr>, arguments: &[impl AsRef<OsStr>]) -> Output {
    let (mut command, scratch) = (Command::new(env!("CARGO_BIN_EXE_fuzz")), tempfile::tempdir().unwrap());
    command.args(arguments).env("FTC_FUZZ_TARGET", target).env("HF_HUB_OFFLINE", "1").current_dir(&scratch);
    command.envs(["TMPDIR", "HF_HOME", "HF_HUB_CACHE", "FTC_CACHE"].map(|name| (name, scratch.path())));
    command.output().unwrap()
}

#[track_caller]
fn passed(output: Output) -> String {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{}: {text}", output.status);
    text
}

#[test]
fn every_seed_is_accepted() {
    for target in TARGETS {
        let report = passed(run(target.name, &[""; 0]));
        assert!(!report.starts_with("0 seeds"), "{} has no seeds", target.name);
        assert!(target.name != "execute" || !report.contains(" 0 arenas"), "the runtime's arenas are not guarded");
    }
}

#[test]
fn old_faults_stay_mended() {
    let entries = |folder: &Path| Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    for target in entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("regressions")) {
        passed(run(target.file_name().unwrap(), &entries(&target)));
    }
}

#[test]
fn a_stray_read_a_caught_panic_and_too_much_heap_each_end_the_program() {
    for (fault, signal) in [
        ("--read-before-arena", libc::SIGSEGV),
        ("--read-past-arena", libc::SIGSEGV),
        ("--panic-on-a-thread", libc::SIGABRT),
        ("--take-too-much", libc::SIGABRT),
    ] {
        assert_eq!(run("", &[fault]).status.signal(), Some(signal), "{fault}");
    }
}
