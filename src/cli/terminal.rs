//! Results go to standard output and all else to standard error. A closed pipe on either is no error.

use std::io::{ErrorKind, Write};
use std::ops::ControlFlow;

use crate::Error;
use console::style;
use ftc_ir::printable;

use super::Result;

/// Left to itself, `console` lets `CLICOLOR_FORCE` win, while the help text does not.
pub fn honour_no_color() {
    if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        console::set_colors_enabled(false);
        console::set_colors_enabled_stderr(false);
    }
}

/// For text that has styles, and whose parts from users' files are [`printable`]. Breaks once nobody reads any more.
pub fn stream(text: &str) -> Result<ControlFlow<()>> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Ok(()) => Ok(ControlFlow::Continue(())),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
        Err(error) => Err(Error::io("write to", "standard output".as_ref(), &error)),
    }
}

pub fn result(text: &str) -> Result {
    stream(&printable(text)).map(drop)
}

pub fn note(text: &str) {
    write_line(&printable(text));
}

fn write_line(text: &str) {
    // With standard error gone there is nowhere to complain, and the run is worth more than its log.
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn warn(warning: &Error) {
    write_line(&format!("{}: {warning}", style("warning").for_stderr().yellow().bold()));
}

pub fn fail(error: &Error) -> u8 {
    write_line(&format!("{}: {error}", style("error").for_stderr().red().bold()));
    1
}
