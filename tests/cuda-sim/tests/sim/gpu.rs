//! The little that the tests need around the C API.

use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

pub use cudarc::driver::sys::CUresult::*;
pub use cudarc::driver::sys::*;
use cudarc::nvrtc::sys as rtc;
pub use ftc_sim_harness::on_sim;

/// Runs `body` on the stand-in, which must say all of `words`.
pub fn objects(knobs: &[(&str, &str)], words: &[&str], body: impl FnOnce()) {
    if let Some(stderr) = ftc_sim_harness::run_on_sim(knobs, body) {
        words.iter().for_each(|words| assert!(stderr.contains(words), "`{words}` is not in:\n{stderr}"));
    }
}

#[track_caller]
pub fn ok(result: CUresult) {
    assert_eq!(result, CUDA_SUCCESS);
}

/// What a successful call writes through its pointer.
#[track_caller]
pub fn out<T>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut value = MaybeUninit::uninit();
    ok(call(value.as_mut_ptr()));
    unsafe { value.assume_init() }
}

pub fn open(device: i32) {
    ok(unsafe { cuInit(0) });
    ok(unsafe { cuCtxSetCurrent(out(|context| cuDevicePrimaryCtxRetain(context, device))) });
}

pub fn stream() -> CUstream {
    out(|stream| unsafe { cuStreamCreate(stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32) })
}

pub fn record(stream: CUstream) -> CUevent {
    let event = out(|event| unsafe { cuEventCreate(event, 0) });
    ok(unsafe { cuEventRecord(event, stream) });
    event
}

/// Orders `later` after all that is in `earlier`.
pub fn order(earlier: CUstream, later: CUstream) {
    ok(unsafe { cuStreamWaitEvent(later, record(earlier), 0) });
}

pub fn finish() -> CUresult {
    unsafe { cuCtxSynchronize() }
}

pub fn allocate(bytes: usize) -> u64 {
    out(|address| unsafe { cuMemAlloc_v2(address, bytes) })
}

pub fn pinned(len: usize) -> *mut f32 {
    out(|pointer| unsafe { cuMemHostAlloc(pointer, 4 * len, 0) }).cast()
}

pub fn upload<T>(values: &[T]) -> u64 {
    let address = allocate(size_of_val(values));
    ok(unsafe { cuMemcpyHtoD_v2(address, values.as_ptr().cast(), size_of_val(values)) });
    ok(finish());
    address
}

pub fn download(address: u64, len: usize) -> Vec<f32> {
    let mut values = vec![0.0f32; len];
    ok(finish());
    ok(unsafe { cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), address, 4 * len) });
    values
}

/// `kernels.cu`, from the real NVRTC.
pub fn cubin() -> Vec<u8> {
    let source = CString::new(include_str!("kernels.cu")).unwrap();
    let options = [c"--gpu-architecture=sm_80".as_ptr(), c"-lineinfo".as_ptr()];
    let (mut program, mut size) = (null_mut(), 0);
    unsafe {
        rtc::nvrtcCreateProgram(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())
            .result()
            .unwrap();
        rtc::nvrtcCompileProgram(program, 2, options.as_ptr()).result().unwrap();
        rtc::nvrtcGetCUBINSize(program, &mut size).result().unwrap();
        let mut cubin = vec![0u8; size];
        rtc::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().unwrap();
        cubin
    }
}

#[derive(Clone, Copy)]
pub struct Kernel(pub CUfunction);

impl Kernel {
    pub fn load(name: &CStr) -> Self {
        let module = out(|module| unsafe { cuModuleLoadData(module, cubin().as_ptr().cast()) });
        Self(out(|function| unsafe { cuModuleGetFunction(function, module, name.as_ptr()) }))
    }

    /// Each parameter is the low bytes of its number.
    pub fn launch(self, stream: CUstream, threads: u32, shared: u32, parameters: &[u64]) -> CUresult {
        let mut pointers: Vec<_> = parameters.iter().map(|value| std::ptr::from_ref(value) as *mut c_void).collect();
        unsafe { cuLaunchKernel(self.0, 1, 1, 1, threads, 1, 1, shared, stream, pointers.as_mut_ptr(), null_mut()) }
    }

    pub fn add(self, stream: CUstream, to: u64, from: u64, amount: f32, count: u32) {
        ok(self.launch(stream, count, 0, &[to, from, amount.to_bits().into(), count.into()]));
    }
}
