//! Runs tests and child processes on the CUDA stand-in. The knobs are listed in `tests/cuda-sim/README.md`.

use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// Set in the process that runs the body of a test.
const INSIDE: &str = "FTC_SIM_INSIDE_TEST";

/// The folders of the stand-in and of NVRTC, as a search path. Builds and installs them if need be.
pub fn library_path() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../install");
        let output = Command::new(script).stderr(Stdio::inherit()).output().expect("the script starts");
        assert!(output.status.success(), "{script} failed");
        String::from_utf8(output.stdout).expect("the path is UTF-8").trim_end().to_owned()
    })
}

/// The variables that put a process on the stand-in: `command.envs(environment())`.
pub fn environment() -> [(&'static str, &'static str); 2] {
    [("FTC_CUDA_PATH", library_path()), ("LD_LIBRARY_PATH", library_path())]
}

/// Runs the calling test again in a process of its own, on the stand-in with these knobs, and there runs `body`.
///
/// Gives that process's stderr, which has the stand-in's messages, or `None` within that process.
/// Call it once in a test, from the test's own thread.
pub fn run_on_sim(knobs: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    if std::env::var_os(INSIDE).is_some() {
        body();
        return None;
    }
    let output = this_test().envs(environment()).envs(knobs.iter().copied()).output().expect("the test starts");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success() && stdout.contains(" 1 passed"), "on the stand-in:\n{stdout}{stderr}");
    Some(stderr)
}

/// As [`run_on_sim`], for a test that must break none of the stand-in's rules.
pub fn on_sim(knobs: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(stderr) = run_on_sim(knobs, body) {
        assert!(!stderr.contains("cuda-sim:"), "the stand-in objected:\n{stderr}");
    }
}

/// A command that runs the body of the calling test.
pub fn this_test() -> Command {
    let thread = std::thread::current();
    let name = thread.name().expect("a test's thread has the test's name");
    let mut command = Command::new(std::env::current_exe().expect("the test binary exists"));
    command.args([name, "--exact", "--include-ignored", "--nocapture"]).env(INSIDE, "1");
    command
}
