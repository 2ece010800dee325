//! The GPUs that a process uses, and each rank's place on one of them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ftc_ir::plan::Target;
use ftc_ir::{Diagnostic, Plan, Result, units};

use crate::compiler::Compiler;
use crate::driver::Context;
use crate::ffi::{Blas, Nccl};
use crate::kernels::Variants;
use crate::network::{Network, Peers};
use crate::survey::{Card, Cuda};

/// The most that a bare context takes. It is part of the plan's reserve, and is gone before free memory can be read.
const CONTEXT_BYTES: usize = 640 << 20;

/// A card that is ready for work.
#[derive(Clone)]
pub struct DeviceContext {
    pub card: Card,
    /// Those that plans use. There are none until they have been admitted.
    pub variants: Variants,
    pub(crate) context: Arc<Context>,
    pub(crate) compiler: Arc<Compiler>,
    /// What kernels are compiled for.
    pub(crate) architecture: u32,
    pub(crate) blas: &'static Blas,
    pub(crate) cuda: crate::Version,
}

impl Cuda {
    /// Opens the first `local` cards, for a job of `ranks`. Cubins are kept under `cache`.
    pub fn device_contexts(&self, local: usize, ranks: usize, cache: &Path) -> Result<Vec<DeviceContext>> {
        self.admit(local, ranks)?;
        let compiler = Arc::new(Compiler::new(self.version.0, cache)?);
        self.cards[..local].iter().map(|card| self.device_context(card, Arc::clone(&compiler))).collect()
    }

    pub fn device_context(&self, card: &Card, compiler: Arc<Compiler>) -> Result<DeviceContext> {
        card.check_age()?;
        let (architecture, blas) = (compiler.architecture_for(card, self.version.0)?, Blas::get(self.version.0)?);
        Ok(DeviceContext {
            card: card.clone(),
            variants: Variants::new(),
            context: self.open(card)?,
            compiler,
            architecture,
            blas,
            cuda: self.version,
        })
    }
}

impl DeviceContext {
    pub fn free_memory(&self) -> Result<usize> {
        self.context.bind().and_then(|()| self.context.free_memory())
    }

    pub fn check_room(&self, plan: &Plan) -> Result<()> {
        let (needed, room) = (plan.peak_bytes_per_rank(), (self.free_memory()? + CONTEXT_BYTES).min(self.card.memory));
        if needed <= room {
            return Ok(());
        }
        let [needed, free, total] = [needed, room, self.card.memory].map(units::bytes);
        let cause = format!("the plan needs {needed} of memory, and {} has {free} free of {total}", self.card);
        let remedy = format!("end other programs that use it, or compile with `--memory {}MiB`", room >> 20);
        Err(Diagnostic::new(cause, remedy).in_field("target.memory"))
    }

    /// Runs `work` on this thread as one of the target's ranks, connected to the others if there are any.
    pub fn join<T>(
        &self,
        target: &Target,
        peers: &dyn Peers,
        timeout: Duration,
        work: impl FnOnce(Option<&Arc<Network>>) -> Result<T>,
    ) -> Result<T> {
        self.context.bind()?;
        if target.ranks == 1 {
            return work(None);
        }
        Network::run(Nccl::get(self.cuda.0)?, &self.context, target, peers, timeout, |network| work(Some(network)))
    }
}
