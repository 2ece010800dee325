//! Where the host's collectives and NCCL's meet.

use ftc_cuda::{Network, Peers};
use ftc_ir::plan::Scope;
use ftc_ir::{Diagnostic, Result};

use super::Collectives;

/// What NCCL needs of a rank's collectives to start, and to stop.
pub struct Introductions<'a>(pub &'a dyn Collectives);

impl Peers for Introductions<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn introduce(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.0.exchange(mine)
    }

    fn check(&self) -> Result<()> {
        self.0.check()
    }

    fn abort(&self, cause: &Diagnostic) {
        self.0.abort(cause);
    }
}

/// The host's collectives for GPUs on several nodes, which have no other link than NCCL.
pub struct AcrossNodes<'a> {
    pub local: &'a dyn Collectives,
    pub network: &'a Network,
}

impl Collectives for AcrossNodes<'_> {
    fn rank(&self) -> usize {
        self.local.rank()
    }

    fn all_gather(&self, _: &[u8], _: &mut [u8]) -> Result<()> {
        Err(Diagnostic::bug("a GPU's weights are gathered on the device"))
    }

    fn reduce_scatter(&self, _: &[f32], _: &mut [f32]) -> Result<()> {
        Err(Diagnostic::bug("a GPU's gradients are scattered on the device"))
    }

    fn all_reduce(&self, values: &mut [f32], among: Scope) -> Result<()> {
        self.network.all_reduce(values, among)
    }

    fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.network.exchange(mine)
    }

    fn check(&self) -> Result<()> {
        self.local.check()
    }

    fn abort(&self, cause: &Diagnostic) {
        self.local.abort(cause);
    }
}
