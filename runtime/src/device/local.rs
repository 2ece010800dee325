//! What a process's ranks run on, and the making of an executor for each.

use std::thread;

use ftc_cuda::{Cuda, DeviceContext};
use ftc_ir::plan::Device;
use ftc_ir::{Diagnostic, Result, Verified};

use super::Executor;
use super::cpu::CpuBackend;
use super::cuda::CudaBackend;
use crate::RunOptions;
use crate::collectives::{AcrossNodes, Collectives, Introductions};
use crate::options::Kernels;

pub struct LocalDevices<'a> {
    plan: &'a Verified,
    options: &'a RunOptions,
    /// One for each of this process's ranks, or none on a CPU.
    device_contexts: Vec<DeviceContext>,
}

impl<'a> LocalDevices<'a> {
    /// Checks that this machine's devices and libraries can run `ranks` of the plan's ranks.
    pub fn open(plan: &'a Verified, ranks: usize, options: &'a RunOptions) -> Result<Self> {
        let device_contexts = match &plan.target.device {
            Device::Cpu => Vec::new(),
            Device::Cuda { .. } if options.kernels != Kernels::Best => {
                let cause = format!("the {} kernels are a CPU's, and the plan is for a GPU", options.kernels);
                return Err(Diagnostic::new(cause, "leave out `--kernels`, or compile with `--device cpu`"));
            }
            Device::Cuda { card } => {
                let cuda = Cuda::find().map_err(|reason| {
                    Diagnostic::from(reason).within(format!("the plan is for a GPU ({card})")).in_field("target.device")
                })?;
                cuda.device_contexts(ranks, plan.target.ranks, &options.cache())?
            }
        };
        device_contexts.iter().try_for_each(|device_context| device_context.check_room(plan))?;
        Ok(Self { plan, options, device_contexts })
    }

    /// Names the kernels that run.
    pub fn kernels(&self) -> String {
        self.device_contexts.first().map_or_else(
            || self.options.kernels.to_string(),
            |device_context| format!("CUDA ({})", device_context.card.name),
        )
    }

    /// Gives `work` the executor of the rank that `collectives` belongs to. `threads` are those of each local rank.
    pub fn with_executor<T>(
        &self,
        collectives: &dyn Collectives,
        threads: &[usize],
        work: impl FnOnce(Executor) -> Result<T>,
    ) -> Result<T> {
        let (plan, rank) = (self.plan, collectives.rank());
        let settings = self.options.settings(threads, rank);
        let Some(device_context) = self.device_contexts.get(rank % threads.len()) else {
            return thread::scope(|scope| {
                let backend = CpuBackend::new(scope, plan, collectives, settings)?;
                work(Executor::new(plan, collectives, Box::new(backend), settings))
            });
        };
        device_context.join(&plan.target, &Introductions(collectives), self.options.stall_timeout, |network| {
            let spans_nodes = self.device_contexts.len() < plan.target.ranks;
            let across = network.filter(|_| spans_nodes).map(|network| AcrossNodes { local: collectives, network });
            let collectives = across.as_ref().map_or(collectives, |across| across);
            let backend = CudaBackend::new(plan, device_context, network, rank, settings)?;
            // Allocating can hold up all of a process's devices, so it must not meet another rank's collective.
            collectives.exchange(&[])?;
            let value = work(Executor::new(plan, collectives, Box::new(backend), settings))?;
            collectives.exchange(&[]).map(|_| value)
        })
    }
}
