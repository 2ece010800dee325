//! What signals do to a command that writes a result.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::Error;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

use super::terminal;

/// Ctrl-C, SIGTERM and SIGHUP set `stop`. A second Ctrl-C does not wait, and under `nohup` SIGHUP does nothing.
/// If they cannot be caught, it warns with `remedy`.
pub fn stop_on_signals(stop: &Arc<AtomicBool>, remedy: &str) {
    let register = || -> io::Result<()> {
        flag::register_conditional_shutdown(SIGINT, 130, Arc::clone(stop))?;
        let hangup = (!ftc_runtime::ignores_hangups()).then_some(SIGHUP);
        let mut signals = [SIGINT, SIGTERM].into_iter().chain(hangup);
        signals.try_for_each(|signal| flag::register(signal, Arc::clone(stop)).map(drop))
    };
    if let Err(error) = register() {
        terminal::warn(&Error::new(format!("cannot catch signals: {error}"), remedy));
    }
}

/// Past a limit on file size, a write should fail as on a full disk instead of killing the process.
pub fn survive_file_limit() {
    // Without it, such a limit is no worse than a kill.
    _ = flag::register(SIGXFSZ, Arc::default());
}
