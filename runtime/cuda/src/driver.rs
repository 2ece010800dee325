//! The driver's objects, each freed when it is dropped.
//!
//! Calls need their context to be current on the thread. [`Context::open`] makes it so; another thread calls `bind`.

use std::ffi::{CString, c_void};
use std::ptr::{self, null_mut};
use std::sync::Arc;

use cudarc::driver::sys as cu;
use ftc_ir::{Diagnostic, Result, units};

use crate::ffi::{Driver, Status, call, text};

/// An address on the device.
pub type Pointer = cu::CUdeviceptr;

const OUT_OF_MEMORY: Status = cu::CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;

impl Driver {
    pub fn error_name(&self, status: Status) -> String {
        let mut name = ptr::null();
        // SAFETY: the driver leaves `name` null, or points it to a static string.
        match unsafe { (self.cuGetErrorName)(status, &mut name) } {
            // SAFETY: as above.
            0 => unsafe { text(name) },
            _ => format!("CUDA error {status}"),
        }
    }

    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        let remedy = match status {
            0 => return Ok(()),
            OUT_OF_MEMORY => "end other programs that use the GPU, or compile with a smaller `target.memory`",
            _ => "run `ftc doctor`, and look for faults in `nvidia-smi -q`; if both are clean, report this as a bug",
        };
        Err(Diagnostic::new(format!("{function} failed with {}", self.error_name(status)), remedy))
    }
}

/// A device's primary context, which is the one that cuBLASLt and NCCL work in.
pub struct Context {
    pub driver: &'static Driver,
    device: cu::CUdevice,
    raw: cu::CUcontext,
}

// SAFETY: any number of threads may use a context.
unsafe impl Send for Context {}
// SAFETY: likewise.
unsafe impl Sync for Context {}

struct Owned<T: Copy> {
    raw: T,
    free: unsafe extern "C" fn(T) -> Status,
    context: Arc<Context>,
}

// SAFETY: the driver's handles belong to no thread, and it serializes the calls made here on a shared one.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: likewise.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // A context that has faulted refuses both calls, and frees everything when it is released.
        _ = self.context.bind();
        // SAFETY: the handle is live, and this is its only owner.
        unsafe { (self.free)(self.raw) };
    }
}

pub struct DeviceMemory(Owned<Pointer>);
/// Page-locked host memory, which the device reads and writes while the host goes on.
pub struct PinnedMemory(Owned<*mut c_void>);
pub struct Stream(Owned<cu::CUstream>);
pub struct Event(Owned<cu::CUevent>);
pub struct Graph(Owned<cu::CUgraphExec>);
pub struct LoadedModule(Owned<cu::CUmodule>);

/// Valid for as long as its module is.
#[derive(Clone, Copy)]
pub struct Function(cu::CUfunction);

impl Context {
    pub fn open(driver: &'static Driver, device: cu::CUdevice) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        let context = Arc::new(Self { driver, device, raw });
        context.bind().map(|()| context)
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { call!(self.driver, cuCtxSetCurrent(self.raw)) }
    }

    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }

    fn own<T: Copy>(self: &Arc<Self>, raw: T, free: unsafe extern "C" fn(T) -> Status) -> Owned<T> {
        Owned { raw, free, context: Arc::clone(self) }
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<DeviceMemory> {
        let mut raw = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut raw, bytes.max(1))) }
            .map_err(|error| error.within(format!("cannot allocate {} on the GPU", units::bytes(bytes))))?;
        Ok(DeviceMemory(self.own(raw, self.driver.cuMemFree_v2)))
    }

    /// Zeroed, and not write-combined, since the host reads it too.
    pub fn pin(self: &Arc<Self>, bytes: usize) -> Result<PinnedMemory> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuMemHostAlloc(&mut raw, bytes.max(1), 0)) }.map_err(|error| {
            let remedy = "free some of the machine's memory, or compile with a smaller `target.host_memory`";
            error.within(format!("cannot pin {} of host memory", units::bytes(bytes))).with_remedy(remedy)
        })?;
        // SAFETY: these bytes have just been allocated.
        unsafe { raw.cast::<u8>().write_bytes(0, bytes) };
        Ok(PinnedMemory(self.own(raw, self.driver.cuMemFreeHost)))
    }

    /// The blocks of an `urgent` stream's kernels are scheduled before those of others.
    pub fn stream(self: &Arc<Self>, urgent: bool) -> Result<Stream> {
        let (mut raw, mut least, mut greatest) = (null_mut(), 0, 0);
        let flags = cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(self.driver, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            call!(self.driver, cuStreamCreateWithPriority(&mut raw, flags, if urgent { greatest } else { least }))?;
        }
        Ok(Stream(self.own(raw, self.driver.cuStreamDestroy_v2)))
    }

    pub fn event(self: &Arc<Self>, timed: bool) -> Result<Event> {
        let flags = if timed { 0 } else { cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuEventCreate(&mut raw, flags)) }?;
        Ok(Event(self.own(raw, self.driver.cuEventDestroy_v2)))
    }

    /// # Safety
    ///
    /// `cubin` is whole, as NVRTC made it: the driver takes no length.
    pub unsafe fn load(self: &Arc<Self>, cubin: &[u8]) -> Result<LoadedModule> {
        let mut raw = null_mut();
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuModuleLoadData(&mut raw, cubin.as_ptr().cast())) }?;
        Ok(LoadedModule(self.own(raw, self.driver.cuModuleUnload)))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the one retention in `open`.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

impl DeviceMemory {
    pub const fn at(&self, offset: usize) -> Pointer {
        self.0.raw + offset as Pointer
    }
}

impl PinnedMemory {
    pub const fn at(&self, offset: usize) -> *mut u8 {
        self.0.raw.cast::<u8>().wrapping_add(offset)
    }
}

impl LoadedModule {
    pub fn function(&self, entry: &str, shared_bytes: u32) -> Result<Function> {
        let (driver, name, mut raw) =
            (self.0.context.driver, CString::new(entry).map_err(Diagnostic::bug)?, null_mut());
        let limit = cu::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the pointers are to locals.
        unsafe {
            call!(driver, cuModuleGetFunction(&mut raw, self.0.raw, name.as_ptr()))?;
            // Needed beyond 48 KiB, toward which static shared memory counts too.
            if shared_bytes > 0 {
                call!(driver, cuFuncSetAttribute(raw, limit, shared_bytes as i32))?;
            }
        }
        Ok(Function(raw))
    }
}

impl Event {
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.0.context.driver, cuEventSynchronize(self.0.raw)) }
    }

    /// Both events are timed, and have happened.
    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: the events are live, and the pointer is to a local.
        unsafe { call!(self.0.context.driver, cuEventElapsedTime(&mut milliseconds, start.0.raw, self.0.raw)) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

/// What is queued runs later. Each unsafe method requires that the memory it names stay allocated until then, and
/// that nothing unordered with it write that memory, or read what it writes.
impl Stream {
    pub const fn raw<T>(&self) -> *mut T {
        self.0.raw.cast()
    }

    fn driver(&self) -> &'static Driver {
        self.0.context.driver
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.driver(), cuStreamSynchronize(self.0.raw)) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(self.driver(), cuEventRecord(event.0.raw, self.0.raw)) }
    }

    /// Holds later work until the event's latest record. Recording it again does not move this wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(self.driver(), cuStreamWaitEvent(self.0.raw, event.0.raw, 0)) }
    }

    pub unsafe fn upload(&self, to: Pointer, from: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver(), cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.0.raw)) }
    }

    pub unsafe fn download(&self, to: *mut u8, from: Pointer, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver(), cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.0.raw)) }
    }

    pub unsafe fn fill(&self, to: Pointer, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        if len == 0 { Ok(()) } else { unsafe { call!(self.driver(), cuMemsetD8Async(to, byte, len, self.0.raw)) } }
    }

    /// `parameters` are those that the function declares.
    pub unsafe fn launch(
        &self,
        Function(function): Function,
        [x, y, z]: [u32; 3],
        threads: u32,
        shared_bytes: u32,
        parameters: &mut [Vec<u8>],
    ) -> Result<()> {
        let mut pointers: Vec<*mut c_void> = parameters.iter_mut().map(|bytes| bytes.as_mut_ptr().cast()).collect();
        let (stream, pointers) = (self.0.raw, pointers.as_mut_ptr());
        // SAFETY: the caller's promise. The driver copies the parameters before it returns.
        unsafe {
            call!(
                self.driver(),
                cuLaunchKernel(function, x, y, z, threads, 1, 1, shared_bytes, stream, pointers, null_mut())
            )
        }
    }

    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver(), cuGraphLaunch(graph.0.raw, self.0.raw)) }
    }

    /// Records what `queue` puts on the stream, instead of running it. Other ranks' threads go on meanwhile.
    /// `None` if there is no memory for the graph.
    pub fn capture(&self, queue: impl FnOnce() -> Result<()>) -> Result<Option<Graph>> {
        let (driver, context, mut graph, mut raw) = (self.driver(), &self.0.context, null_mut(), null_mut());
        let mode = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { call!(driver, cuStreamBeginCapture_v2(self.0.raw, mode)) }?;
        let queued = queue();
        // SAFETY: this thread began the capture, and the pointer is to a local.
        let ended = unsafe { call!(driver, cuStreamEndCapture(self.0.raw, &mut graph)) };
        let graph = queued.and(ended.map(|()| context.own(graph, driver.cuGraphDestroy)))?;
        // SAFETY: the graph is live, and the pointer is to a local.
        match unsafe { (driver.cuGraphInstantiateWithFlags)(&mut raw, graph.raw, 0) } {
            OUT_OF_MEMORY => Ok(None),
            status => driver
                .check("cuGraphInstantiateWithFlags", status)
                .map(|()| Some(Graph(context.own(raw, driver.cuGraphExecDestroy)))),
        }
    }
}
