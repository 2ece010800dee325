//! `ftc diff`.

use std::path::PathBuf;

use clap::Args;
use ftc::internal::Observer;

use super::{Result, open, terminal};

#[derive(Args)]
pub struct Diff {
    /// A plan, or a spec to compile first
    a: PathBuf,
    /// The plan or spec to compare it with
    b: PathBuf,
}

impl Diff {
    pub fn run(&self, observer: Observer) -> Result {
        let (a, b) = (open(&self.a, None, observer)?, open(&self.b, None, observer)?);
        terminal::result(&a.diff(&b).to_string())
    }
}
