//! Why a call fails, and the number that each library gives for it.

use std::ffi::CStr;
use std::io::Write;

pub type Result<T = ()> = std::result::Result<T, Refusal>;

macro_rules! codes {
    ($($variant:ident = $number:literal, $name:literal, $text:literal;)*) => {
        /// The driver's errors. Those of cuBLASLt and NCCL are derived from them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($variant = $number,)*
        }

        /// The name and the description of a `CUresult`.
        pub fn describe(number: u32) -> Option<(&'static CStr, &'static CStr)> {
            match number {
                0 => Some((c"CUDA_SUCCESS", c"no error")),
                $($number => Some(($name, $text)),)*
                _ => None,
            }
        }
    };
}

codes! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"the driver is not initialized";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"there is no CUDA device";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"no device has this ordinal";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"the module's image is invalid";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"the module has no code for this device";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"the module's PTX is invalid";
    OperatingSystem = 304, c"CUDA_ERROR_OPERATING_SYSTEM", c"a system call failed";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"the operation is not allowed in this state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"no symbol has this name";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"the work has not finished";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"work on the device failed";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"the operation is not supported";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not allowed during a capture";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier error spoiled the capture";
    CaptureMerge = 902, c"CUDA_ERROR_STREAM_CAPTURE_MERGE", c"two captures would be merged";
    CaptureUnmatched = 903, c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", c"the capture began in another stream";
    CaptureUnjoined = 904, c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED", c"the capture has work that was not joined";
    CaptureIsolation = 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"a dependency would cross the capture's boundary";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", c"the legacy stream would depend on a capture";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"the event was last recorded in a capture";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"the capture began on another thread";
}

/// A failed call.
#[derive(Debug)]
pub struct Refusal {
    pub code: Code,
    /// The rule that the caller broke. None if a correct program can meet this failure, or it has been reported.
    pub why: Option<String>,
}

impl Code {
    pub fn because(self, why: impl Into<String>) -> Refusal {
        Refusal { code: self, why: Some(why.into()) }
    }

    pub fn quietly(self) -> Refusal {
        Refusal { code: self, why: None }
    }
}

/// Fails the call with a code and a message unless the condition holds.
macro_rules! require {
    ($condition:expr, $code:ident, $($why:tt)+) => {
        if !$condition {
            return Err($crate::status::Code::$code.because(format!($($why)+)));
        }
    };
}
pub(crate) use require;

pub fn report(message: impl std::fmt::Display) {
    // One write, so that the lines of several ranks do not mix. The error code still tells if stderr is closed.
    std::io::stderr().write_all(format!("cuda-sim: {message}\n").as_bytes()).ok();
}

/// Reports the outcome of the function `name`, and gives its status in the numbering of its library.
pub fn conclude(name: &str, outcome: Result, number: fn(Code) -> u32) -> u32 {
    if let Some(mut calls) = crate::knobs::KNOBS.calls.as_ref() {
        calls.write_all(format!("{name}\n").as_bytes()).unwrap_or_else(report);
    }
    let Err(refusal) = outcome else { return 0 };
    if let Some(why) = refusal.why {
        report(format_args!("{name}: {why}"));
    }
    number(refusal.code)
}
