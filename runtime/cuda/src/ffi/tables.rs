//! The entry points that ftc uses, all of which CUDA 12.0 and NCCL 2.18 have. A library that lacks one is passed over.

#![expect(non_snake_case, reason = "the names are NVIDIA's")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};

use cudarc::cublaslt::sys as lt;
use cudarc::driver::sys as cu;
use cudarc::nccl::sys as nccl;
use cudarc::nvrtc::sys as rtc;
use libloading::os::unix::Library;

use super::{Status, Table};

/// Declares a table. The arguments are checked, at compile time, against the prototypes in cudarc's module `$sys`,
/// except for the entry points after `unchecked`, which take a status as a number or which that module lacks.
macro_rules! table {
    (
        $table:ident from $sys:ident {
            $($name:ident($($argument:ty),*);)*
        } unchecked {
            $($other:ident($($other_argument:ty),*) -> $result:ty;)*
        }
    ) => {
        pub struct $table {
            /// With no folder, if the loader found it.
            pub path: PathBuf,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            $(pub $other: unsafe extern "C" fn($($other_argument),*) -> $result,)*
        }

        const _: () = {
            $(let _: unsafe fn($($argument),*) -> _ = $sys::$name;)*
        };

        impl Table for $table {
            fn bind(library: &Library, path: &Path) -> Result<Self, String> {
                // SAFETY: each field has the type of the C function of its name, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        path: path.to_owned(),
                        $($name: symbol(library, path, stringify!($name))?,)*
                        $($other: symbol(library, path, stringify!($other))?,)*
                    })
                }
            }
        }
    };
}

/// # Safety
///
/// `F` is the type of the function `name`.
unsafe fn symbol<F: Copy>(library: &Library, path: &Path, name: &str) -> Result<F, String> {
    // SAFETY: the caller's promise.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|symbol| *symbol).map_err(|_| format!("{} is too old: it lacks {name}", path.display()))
}

table! {
    Driver from cu {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut cu::CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, cu::CUdevice);
        cuDeviceGetAttribute(*mut c_int, cu::CUdevice_attribute, cu::CUdevice);
        cuDeviceTotalMem_v2(*mut usize, cu::CUdevice);
        cuDevicePrimaryCtxRetain(*mut cu::CUcontext, cu::CUdevice);
        cuDevicePrimaryCtxRelease_v2(cu::CUdevice);
        cuCtxSetCurrent(cu::CUcontext);
        cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemAlloc_v2(*mut cu::CUdeviceptr, usize);
        cuMemFree_v2(cu::CUdeviceptr);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemcpyHtoDAsync_v2(cu::CUdeviceptr, *const c_void, usize, cu::CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, cu::CUdeviceptr, usize, cu::CUstream);
        cuMemsetD8Async(cu::CUdeviceptr, u8, usize, cu::CUstream);
        cuStreamCreateWithPriority(*mut cu::CUstream, c_uint, c_int);
        cuStreamDestroy_v2(cu::CUstream);
        cuStreamSynchronize(cu::CUstream);
        cuStreamWaitEvent(cu::CUstream, cu::CUevent, c_uint);
        cuStreamBeginCapture_v2(cu::CUstream, cu::CUstreamCaptureMode);
        cuStreamEndCapture(cu::CUstream, *mut cu::CUgraph);
        cuEventCreate(*mut cu::CUevent, c_uint);
        cuEventDestroy_v2(cu::CUevent);
        cuEventRecord(cu::CUevent, cu::CUstream);
        cuEventSynchronize(cu::CUevent);
        cuGraphInstantiateWithFlags(*mut cu::CUgraphExec, cu::CUgraph, u64);
        cuGraphLaunch(cu::CUgraphExec, cu::CUstream);
        cuGraphDestroy(cu::CUgraph);
        cuGraphExecDestroy(cu::CUgraphExec);
        cuModuleLoadData(*mut cu::CUmodule, *const c_void);
        cuModuleUnload(cu::CUmodule);
        cuModuleGetFunction(*mut cu::CUfunction, cu::CUmodule, *const c_char);
        cuFuncSetAttribute(cu::CUfunction, cu::CUfunction_attribute, c_int);
        cuLaunchKernel(
            cu::CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, cu::CUstream,
            *mut *mut c_void, *mut *mut c_void
        );
    } unchecked {
        cuGetErrorName(Status, *mut *const c_char) -> Status;
        cuEventElapsedTime(*mut f32, cu::CUevent, cu::CUevent) -> Status;
    }
}

table! {
    Nvrtc from rtc {
        nvrtcVersion(*mut c_int, *mut c_int);
        nvrtcGetNumSupportedArchs(*mut c_int);
        nvrtcGetSupportedArchs(*mut c_int);
        nvrtcCreateProgram(
            *mut rtc::nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
        );
        nvrtcDestroyProgram(*mut rtc::nvrtcProgram);
        nvrtcCompileProgram(rtc::nvrtcProgram, c_int, *const *const c_char);
        nvrtcGetProgramLogSize(rtc::nvrtcProgram, *mut usize);
        nvrtcGetProgramLog(rtc::nvrtcProgram, *mut c_char);
        nvrtcGetCUBINSize(rtc::nvrtcProgram, *mut usize);
        nvrtcGetCUBIN(rtc::nvrtcProgram, *mut c_char);
    } unchecked {
        nvrtcGetErrorString(Status) -> *const c_char;
    }
}

table! {
    Blas from lt {
        cublasLtCreate(*mut lt::cublasLtHandle_t);
        cublasLtDestroy(lt::cublasLtHandle_t);
        cublasLtMatmulDescCreate(*mut lt::cublasLtMatmulDesc_t, lt::cublasComputeType_t, lt::cudaDataType_t);
        cublasLtMatmulDescDestroy(lt::cublasLtMatmulDesc_t);
        cublasLtMatmulDescSetAttribute(
            lt::cublasLtMatmulDesc_t, lt::cublasLtMatmulDescAttributes_t, *const c_void, usize
        );
        cublasLtMatrixLayoutCreate(*mut lt::cublasLtMatrixLayout_t, lt::cudaDataType, u64, u64, i64);
        cublasLtMatrixLayoutDestroy(lt::cublasLtMatrixLayout_t);
        cublasLtMatmulPreferenceCreate(*mut lt::cublasLtMatmulPreference_t);
        cublasLtMatmulPreferenceDestroy(lt::cublasLtMatmulPreference_t);
        cublasLtMatmulPreferenceSetAttribute(
            lt::cublasLtMatmulPreference_t, lt::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
        );
        cublasLtMatmulAlgoGetHeuristic(
            lt::cublasLtHandle_t, lt::cublasLtMatmulDesc_t,
            lt::cublasLtMatrixLayout_t, lt::cublasLtMatrixLayout_t, lt::cublasLtMatrixLayout_t,
            lt::cublasLtMatrixLayout_t, lt::cublasLtMatmulPreference_t,
            c_int, *mut lt::cublasLtMatmulHeuristicResult_t, *mut c_int
        );
        cublasLtMatmul(
            lt::cublasLtHandle_t, lt::cublasLtMatmulDesc_t, *const c_void,
            *const c_void, lt::cublasLtMatrixLayout_t, *const c_void, lt::cublasLtMatrixLayout_t, *const c_void,
            *const c_void, lt::cublasLtMatrixLayout_t, *mut c_void, lt::cublasLtMatrixLayout_t,
            *const lt::cublasLtMatmulAlgo_t, *mut c_void, usize, lt::cudaStream_t
        );
    } unchecked {
        cublasLtGetVersion() -> usize;
        cublasLtGetStatusName(Status) -> *const c_char;
    }
}

table! {
    Nccl from nccl {
        ncclGetVersion(*mut c_int);
        ncclGetUniqueId(*mut nccl::ncclUniqueId);
        ncclCommInitRank(*mut nccl::ncclComm_t, c_int, nccl::ncclUniqueId, c_int);
        ncclCommSplit(nccl::ncclComm_t, c_int, c_int, *mut nccl::ncclComm_t, *mut nccl::ncclConfig_t);
        ncclCommDestroy(nccl::ncclComm_t);
        ncclCommAbort(nccl::ncclComm_t);
        ncclAllGather(*const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclComm_t, nccl::cudaStream_t);
        ncclReduceScatter(
            *const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclRedOp_t, nccl::ncclComm_t,
            nccl::cudaStream_t
        );
        ncclAllReduce(
            *const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclRedOp_t, nccl::ncclComm_t,
            nccl::cudaStream_t
        );
    } unchecked {
        ncclCommGetAsyncError(nccl::ncclComm_t, *mut Status) -> Status;
        ncclGetErrorString(Status) -> *const c_char;
        ncclGetLastError(nccl::ncclComm_t) -> *const c_char;
    }
}
