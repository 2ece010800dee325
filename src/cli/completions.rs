//! `ftc completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::arguments::Arguments;
use super::{Result, terminal};

#[derive(Args)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(&self) -> Result {
        // Written straight to a closed pipe, the generator would panic.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "ftc", &mut script);
        terminal::result(&String::from_utf8_lossy(&script))
    }
}
