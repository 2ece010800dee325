//! A short run of every target, and the inputs that once showed a fault.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

fn fuzz() -> Command {
    Command::new(env!("CARGO_BIN_EXE_fuzz"))
}

#[track_caller]
fn passes(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn no_mutant_shows_a_fault() {
    let report = passes(&mut fuzz());
    println!("{report}");
    assert!(!report.contains(" 0 accepted"), "a target does not get past its parser");
    let executed = report.lines().find(|line| line.starts_with("execute:")).unwrap();
    assert!(!executed.contains(" 0 between guards"), "the runtime's arenas are not guarded");
}

#[test]
fn old_faults_stay_mended() {
    let entries = |folder: &Path| Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    for target in entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("regressions")) {
        passes(fuzz().arg(target.file_name().unwrap()).args(entries(&target)));
    }
}

#[test]
fn the_guards_catch_one_byte_on_either_side_of_an_arena() {
    for side in ["--read-before-arena", "--read-past-arena"] {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(fuzz().arg(side).current_dir(&folder).status().unwrap().signal(), Some(libc::SIGSEGV), "{side}");
    }
}
