//! What a back end shows the suite.

use ftc_reference::Array;
use ftc_reference::BadIndex;

use crate::case::Case;

pub trait Runner {
    /// The case's results. Everything around the operands should be poisoned, and a stray write should panic.
    fn run(&mut self, case: &Case) -> Result<Vec<Array>, BadIndex>;

    /// `false` for a case that it has no kernel for, or that would run just as it does on another back end.
    fn suits(&self, _case: &Case) -> bool {
        true
    }

    /// How often it stores a partial sum of a matrix product in the result's type, and then adds to it.
    fn partial_stores(&self, _case: &Case, _output: usize) -> usize {
        0
    }
}

pub struct BackEnd<'a> {
    pub name: String,
    /// Set-ups that must agree bit for bit. Each serves many cases, so stale scratch memory shows.
    pub runners: Vec<Box<dyn Runner + 'a>>,
}

impl BackEnd<'_> {
    /// The outcome on the first set-up.
    pub fn run(&mut self, case: &Case) -> Result<Vec<Array>, BadIndex> {
        self.run_on(0, case)
    }

    pub fn run_on(&mut self, setup: usize, case: &Case) -> Result<Vec<Array>, BadIndex> {
        self.runners[setup].run(case)
    }
}
