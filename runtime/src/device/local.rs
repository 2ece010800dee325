//! What a process's ranks run on, and the making of an executor for each.

use std::thread;
use std::time::Duration;

use ftc_cuda::kernels::{Variant, Variants};
use ftc_cuda::{Admission, Choice, Cuda, DeviceContext, Gpu, NCCL_SETTINGS};
use ftc_ir::plan::Device;
use ftc_ir::{Diagnostic, Result, Verified};

use super::Executor;
use super::cpu::CpuBackend;
use super::cuda::CudaBackend;
use crate::RunOptions;
use crate::collectives::{AcrossNodes, Collectives, Introductions};
use crate::event::{Event, Observer};
use crate::options::Kernels;

/// Far more than a variant's trial takes, unless it hangs.
const TRIAL_LIMIT: Duration = Duration::from_mins(3);

pub struct LocalDevices<'a> {
    plan: &'a Verified,
    options: &'a RunOptions,
    /// One for each of this process's ranks, or none on a CPU.
    device_contexts: Vec<DeviceContext>,
}

impl<'a> LocalDevices<'a> {
    /// Checks that this machine's devices, libraries and kernels can run `ranks` of the plan's ranks.
    pub fn open(plan: &'a Verified, ranks: usize, options: &'a RunOptions, observer: Observer) -> Result<Self> {
        Self::resuming(plan, ranks, options, None, observer)
    }

    /// `saved` are the variants that a run has used so far. It goes on with those, so that its bits do not depend on a timing.
    pub fn resuming(
        plan: &'a Verified,
        ranks: usize,
        options: &'a RunOptions,
        saved: Option<Vec<String>>,
        observer: Observer,
    ) -> Result<Self> {
        let mut device_contexts = match &plan.target.device {
            Device::Cpu if matches!(options.kernels, Kernels::Plain | Kernels::Fast) => {
                let cause = format!("the {} kernels are a GPU's, and the plan is for a CPU", options.kernels);
                return Err(Diagnostic::new(cause, "leave out `--kernels`, or compile with `--device gpu`"));
            }
            Device::Cpu => Vec::new(),
            Device::Cuda { .. } if matches!(options.kernels, Kernels::Isa(_) | Kernels::Reference) => {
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
        let choice = match (options.kernels, saved) {
            (Kernels::Plain, _) => Choice::Among(Variants::new()),
            (Kernels::Fast, _) => Choice::Among(Variant::ALL.into()),
            (_, Some(names)) => Choice::Among(names.iter().filter_map(|name| Variant::named(name)).collect()),
            (_, None) => Choice::Fastest,
        };
        let (prober, time_limit) = (options.prober.as_deref(), options.stall_timeout.min(TRIAL_LIMIT));
        let admission = Admission { choice, prober, time_limit, note: &|note| observer(Event::Note(note)) };
        // Cards of one model run the same code.
        for at in 0..device_contexts.len() {
            let (earlier, own) = (&device_contexts[..at], &device_contexts[at]);
            let twin = earlier.iter().find(|other| other.card.name == own.card.name);
            device_contexts[at].variants =
                twin.map_or_else(|| admission.admit(own, plan), |it| Ok(it.variants.clone()))?;
        }
        let (nvls, off) = NCCL_SETTINGS[0];
        if plan.target.ranks > 1
            && device_contexts.iter().any(|it| it.card.architecture >= 90)
            && std::env::var_os(nvls).is_none()
        {
            let cause = "NCCL may add in a varying order on these cards, so runs may differ in their last bits";
            observer(Event::Warning(Diagnostic::new(cause, format!("start the program with {nvls}={off}"))));
        }
        Ok(Self { plan, options, device_contexts })
    }

    /// The fast variants that run, or `None` on a CPU.
    pub fn variants(&self) -> Option<Vec<String>> {
        Some(self.device_contexts.first()?.variants.iter().map(Variant::to_string).collect())
    }

    /// Names the kernels that run.
    pub fn kernels(&self) -> String {
        self.device_contexts.first().map_or_else(
            || self.options.kernels.to_string(),
            |first| {
                format!(
                    "CUDA ({})",
                    [vec![first.card.name.clone()], self.variants().unwrap_or_default()].concat().join(", ")
                )
            },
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
        let mut gpu = Gpu::new(device_context, plan, settings.profile)?;
        device_context.join(&plan.target, &Introductions(collectives), self.options.stall_timeout, |network| {
            let spans_nodes = self.device_contexts.len() < plan.target.ranks;
            let across = network.filter(|_| spans_nodes).map(|network| AcrossNodes { local: collectives, network });
            let collectives = across.as_ref().map_or(collectives, |across| across);
            network.into_iter().for_each(|network| gpu.connect(network));
            let backend = CudaBackend::new(plan, &mut gpu, rank, settings)?;
            let value = work(Executor::new(plan, collectives, Box::new(backend), settings))?;
            collectives.exchange(&[]).map(|_| value)
        })
    }
}
