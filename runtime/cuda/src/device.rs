//! One GPU's compute stream, with all that steps need to run on it. It knows nothing of plans.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::bytes_of;
use ftc_ir::{Result, Scalars};

use crate::blas::{Library, Problem, Solution};
use crate::count::label;
use crate::device_context::DeviceContext;
use crate::driver::{DeviceMemory, Function, LoadedModule, PinnedMemory, Pointer, Stream};
use crate::kernels::{Address, Base, DeviceScalars, Launch, LibraryGemm, Module, SCRATCH_BYTES, Step};
use crate::network::Network;
use crate::staging::Staging;
use crate::timer::Timer;

/// The most that one wait brings back.
const INBOX_BYTES: usize = 4 << 20;
const FLAG_BYTES: usize = size_of::<u32>();

/// Where an op's operands are.
#[derive(Default)]
pub struct Operands {
    pub inputs: Vec<Pointer>,
    pub outputs: Vec<Pointer>,
    pub workspace: Pointer,
}

pub struct Device<'a> {
    pub device_context: &'a DeviceContext,
    pub network: Option<Arc<Network>>,
    pub compute: Rc<Stream>,
    pub scratch: DeviceMemory,
    pub timer: Option<Timer>,
    /// Whether, as of the last wait, any kernel has met an index beyond its table.
    pub bad_index: bool,
    scalars: DeviceMemory,
    uploaded: DeviceScalars,
    staging: Staging,
    /// Downloads, then the flag of bad indices.
    inbox: PinnedMemory,
    /// `None` where the library declines.
    solutions: HashMap<Problem, Option<Solution>>,
    library: Library,
    modules: HashMap<Module, (LoadedModule, HashMap<&'static str, Function>)>,
}

impl<'a> Device<'a> {
    pub fn new(device_context: &'a DeviceContext) -> Result<Self> {
        let context = &device_context.context;
        context.bind()?;
        let mut device = Self {
            device_context,
            network: None,
            compute: Rc::new(context.stream(false)?),
            scratch: context.allocate(SCRATCH_BYTES)?,
            timer: None,
            bad_index: false,
            scalars: context.allocate(size_of::<DeviceScalars>())?,
            uploaded: DeviceScalars::default(),
            staging: Staging::new(context)?,
            inbox: context.pin(INBOX_BYTES + FLAG_BYTES)?,
            solutions: HashMap::new(),
            library: Library::new(device_context.blas, context)?,
            modules: HashMap::new(),
        };
        device.reset_scalars().map(|()| device)
    }

    /// Clears the flag of bad indices too.
    pub fn reset_scalars(&mut self) -> Result<()> {
        self.uploaded = DeviceScalars::default();
        // SAFETY: only the compute stream uses the scalars.
        unsafe { self.compute.fill(self.scalars.at(0), 0, size_of::<DeviceScalars>()) }
    }

    pub fn set_scalars(&mut self, scalars: Scalars) -> Result<()> {
        let scalars = DeviceScalars::from(scalars);
        if bytes_of(&std::mem::replace(&mut self.uploaded, scalars)) == bytes_of(&scalars) {
            return Ok(());
        }
        // SAFETY: only the compute stream uses the scalars.
        unsafe { self.upload(self.scalars.at(0), &bytes_of(&scalars)[..DeviceScalars::SETTINGS_BYTES]) }
    }

    /// Makes a call that may block. A stream holds only so much, so even queueing may wait for another rank.
    pub fn guard<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match self.network.clone() {
            Some(network) => network.guard(|| call(self)),
            None => call(self),
        }
    }

    /// # Safety
    ///
    /// As for a [`Stream`], with `bytes.len()` bytes at `to`.
    pub unsafe fn upload(&mut self, to: Pointer, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.guard(|device| unsafe { device.staging.upload(&device.compute, to, bytes) })
    }

    /// Waits for all queued work and fills each slice from its address. Small slices share one wait.
    ///
    /// # Safety
    ///
    /// As for a [`Stream`], with each slice's length at its address.
    pub unsafe fn download<'b>(&mut self, parts: impl IntoIterator<Item = (Pointer, &'b mut [u8])>) -> Result<()> {
        let chunks =
            |(from, bytes): (Pointer, &'b mut [u8])| (from..).step_by(INBOX_BYTES).zip(bytes.chunks_mut(INBOX_BYTES));
        let mut chunks = parts.into_iter().flat_map(chunks).peekable();
        loop {
            let (mut used, mut queued) = (0, Vec::new());
            while let Some((from, chunk)) = chunks.next_if(|(_, chunk)| used + chunk.len() <= INBOX_BYTES) {
                let at = self.inbox.at(used);
                // SAFETY: the chunk fits the inbox, which is idle between waits. The rest is the caller's promise.
                unsafe { self.compute.download(at, from, chunk.len()) }?;
                used += chunk.len();
                queued.push((at, chunk));
            }
            self.wait()?;
            for (at, chunk) in queued {
                // SAFETY: the download of these bytes is done.
                unsafe { at.copy_to_nonoverlapping(chunk.as_mut_ptr(), chunk.len()) };
            }
            if chunks.peek().is_none() {
                return Ok(());
            }
        }
    }

    /// Waits for all that the compute stream holds.
    pub fn wait(&mut self) -> Result<()> {
        let flag = self.inbox.at(INBOX_BYTES);
        // SAFETY: the flag follows the settings, and has its own place in the inbox.
        unsafe { self.compute.download(flag, self.scalars.at(DeviceScalars::SETTINGS_BYTES), FLAG_BYTES) }?;
        match &self.network {
            Some(network) => network.await_collectives(|| self.compute.synchronize()),
            None => self.compute.synchronize(),
        }?;
        // SAFETY: the download is done, and its place is aligned.
        self.bad_index = unsafe { flag.cast::<u32>().read() } != 0;
        self.staging.reset();
        self.timer.as_mut().map_or(Ok(()), Timer::collect)
    }

    /// Lets a stream finish with memory that is about to be freed. A failure has been reported, or no longer matters.
    pub fn drain(&mut self, stream: &Stream) {
        // Once the job has failed, the collectives are being aborted and the wait needs no watching.
        _ = self.guard(|_| stream.synchronize()).or_else(|_| stream.synchronize());
    }

    pub fn has_solution(&self) -> bool {
        self.solutions.values().any(Option::is_some)
    }

    fn solve(&mut self, gemm: &LibraryGemm) -> Result<bool> {
        let problem = Problem::of(gemm);
        Ok(match self.solutions.entry(problem) {
            Entry::Occupied(known) => known.get().is_some(),
            Entry::Vacant(unknown) => unknown.insert(self.library.solve(problem)?).is_some(),
        })
    }

    /// Chooses the steps' algorithms, and compiles and loads their kernels, all at once.
    pub fn prepare(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        let mut launches: Vec<Launch> = Vec::new();
        for step in steps {
            if let Step::Library(gemm) = &step
                && self.solve(gemm)?
            {
                continue;
            }
            for launch in step.launches() {
                if !launches.iter().any(|known| known.entry == launch.entry && known.module == launch.module) {
                    launches.push(launch.clone());
                }
            }
        }
        let mut modules: Vec<_> = launches.iter().map(|launch| launch.module.clone()).collect();
        modules.sort_unstable();
        modules.dedup();
        modules.retain(|module| !self.modules.contains_key(module));
        self.device_context.compiler.build_all(&modules, self.device_context.architecture)?;
        launches.iter().try_for_each(|launch| self.function(launch).map(drop))
    }

    fn function(&mut self, launch: &Launch) -> Result<Function> {
        let (module, functions) = match self.modules.entry(launch.module.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let cubin = self.device_context.compiler.build(&launch.module, self.device_context.architecture)?;
                // SAFETY: it is NVRTC's output, or has the digest of that.
                unknown.insert((unsafe { self.device_context.context.load(&cubin.code) }?, HashMap::new()))
            }
        };
        Ok(match functions.entry(launch.entry) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown.insert(module.function(launch.entry, launch.shared_bytes)?),
        })
    }

    fn locate(&self, base: Base, operands: &Operands) -> Pointer {
        match base {
            Base::Input(index) => operands.inputs[index],
            Base::Output(index) => operands.outputs[index],
            Base::Workspace => operands.workspace,
            Base::Scratch => self.scratch.at(0),
            Base::Scalars => self.scalars.at(0),
        }
    }

    /// # Safety
    ///
    /// The operands are what the launch was made for, and meet the requirements of a [`Stream`].
    pub unsafe fn launch(&mut self, stream: &Stream, launch: &Launch, operands: &Operands) -> Result<()> {
        let (function, mut parameters) =
            (self.function(launch)?, launch.parameters(|base| self.locate(base, operands)));
        // SAFETY: the caller's promise.
        unsafe { stream.launch(function, launch.grid, launch.threads, launch.shared_bytes, &mut parameters) }
            .map_err(|error| error.within(launch.entry))
    }

    /// Whether the library took the product.
    unsafe fn multiply(&mut self, gemm: &LibraryGemm, operands: &Operands) -> Result<bool> {
        self.solve(gemm)?;
        let Some(solution) = &self.solutions[&Problem::of(gemm)] else { return Ok(false) };
        let locate = |address: Address| self.locate(address.base, operands) + address.offset as Pointer;
        // SAFETY: the solution is this product's. The rest is the promise of `issue`'s caller.
        let taken = unsafe { self.library.multiply(&self.compute, solution, gemm, locate) }?;
        if !taken {
            self.solutions.insert(Problem::of(gemm), None);
        }
        Ok(taken)
    }

    /// Queues steps on the compute stream.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn issue(&mut self, steps: &[Step], operands: &Operands) -> Result<()> {
        let stream = Rc::clone(&self.compute);
        for step in steps {
            let start = self.timer.as_mut().map(|timer| timer.start(&stream)).transpose()?;
            // SAFETY: the caller's promise.
            let taken = unsafe { if let Step::Library(gemm) = step { self.multiply(gemm, operands)? } else { false } };
            if !taken {
                // SAFETY: the caller's promise.
                step.launches().iter().try_for_each(|launch| unsafe { self.launch(&stream, launch, operands) })?;
            }
            if let Some((timer, start)) = self.timer.as_mut().zip(start) {
                let declined = matches!(step, Step::Library(_)) && !taken;
                timer.end(start, &stream, step, label(step) + if declined { " (declined)" } else { "" })?;
            }
        }
        Ok(())
    }
}

impl Drop for Device<'_> {
    fn drop(&mut self) {
        _ = self.device_context.context.bind();
        let stream = Rc::clone(&self.compute);
        self.drain(&stream);
    }
}
