//! A child's peak resident memory.
//!
//! `ru_maxrss` will not do: it starts at the parent's, which all the tests of this binary add to. `VmHWM` starts afresh
//! at `exec` but is gone after the exit, so the child is traced, and stopped just before that.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use libc::{c_int, c_long, pid_t};

use crate::support::Output;

const EXITING: c_int = libc::SIGTRAP | libc::PTRACE_EVENT_EXIT << 8;
const EXECUTING: c_int = libc::SIGTRAP | libc::PTRACE_EVENT_EXEC << 8;

fn checked(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn wait(child: pid_t) -> c_int {
    let mut status = 0;
    // SAFETY: `status` is a live integer, which is all that the call writes.
    checked(unsafe { libc::waitpid(child, &mut status, 0) }.into()).unwrap();
    status
}

fn high_water(child: pid_t) -> u64 {
    let status = fs::read_to_string(format!("/proc/{child}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
}

/// Runs the command to its end, with its standard error in the file `log`. Gives what it did, and its peak in bytes.
pub fn measure(mut command: Command, log: &Path) -> (Output, u64) {
    command.stdout(Stdio::null()).stderr(File::create(log).unwrap());
    // SAFETY: between fork and exec it makes one system call, which takes no pointer, and allocates nothing.
    unsafe { command.pre_exec(|| checked(libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize))) };
    let child = command.spawn().expect("the child starts, and may be traced").id() as pid_t;
    // SAFETY: the two requests below take a number, and touch no memory of this process.
    let order = |request, number: c_int| checked(unsafe { libc::ptrace(request, child, 0usize, number as usize) });

    assert!(libc::WIFSTOPPED(wait(child)), "a traced child stops at its exec");
    order(libc::PTRACE_SETOPTIONS, libc::PTRACE_O_TRACEEXIT | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL)
        .unwrap();
    let (mut peak, mut signal) = (None, 0);
    let status = loop {
        order(libc::PTRACE_CONT, signal).unwrap();
        match wait(child) {
            status if !libc::WIFSTOPPED(status) => break ExitStatus::from_raw(status),
            status if status >> 8 == EXITING => (peak, signal) = (Some(high_water(child)), 0),
            // A script has handed over to the binary.
            status if status >> 8 == EXECUTING => signal = 0,
            status => signal = libc::WSTOPSIG(status),
        }
    };
    let output = Output::of(std::process::Output { status, stdout: Vec::new(), stderr: fs::read(log).unwrap() });
    (output, peak.expect("a traced child stops before its exit"))
}
