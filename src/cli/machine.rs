//! The flags of every command that runs a plan.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::RunOptions;
use clap::Args;
use ftc_runtime::Kernels;

/// The file that starts this command. Under Python that is a script, and not the running executable.
pub static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

#[derive(Args)]
pub struct Machine {
    /// Compute threads, shared among this process's ranks [default: the cores]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// Which kernels run: best; on a GPU, plain or fast; on a CPU, reference or an instruction set such as avx2
    #[arg(long, default_value = "best", value_parser = kernels, help_heading = "Debugging")]
    kernels: Kernels,
    /// Fill dead memory with NaNs, to expose any read of it
    #[arg(long, help_heading = "Debugging")]
    poison: bool,
}

impl Machine {
    pub fn threads(&self) -> Option<usize> {
        self.threads.map(NonZero::get)
    }

    pub fn options(&self) -> RunOptions {
        let mut options = RunOptions::default();
        (options.threads, options.kernels, options.poison) = (self.threads(), self.kernels, self.poison);
        options.prober = PROGRAM.get().cloned();
        options.on_stuck = |error| {
            super::terminal::fail(error);
            // The exit handlers of a stuck library may never return.
            signal_hook::low_level::exit(1)
        };
        options
    }
}

fn kernels(name: &str) -> Result<Kernels, String> {
    match name {
        "best" => Ok(Kernels::Best),
        "plain" => Ok(Kernels::Plain),
        "fast" => Ok(Kernels::Fast),
        "reference" => Ok(Kernels::Reference),
        isa => isa.parse().map(Kernels::Isa).map_err(|error| error.to_string()),
    }
}
