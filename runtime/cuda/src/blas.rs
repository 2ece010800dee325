//! Matrix products on cuBLASLt, each with an algorithm that is chosen once.

use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use cudarc::cublaslt::sys as lt;
use ftc_ir::{ALIGNMENT, Diagnostic, Result};

use crate::driver::{Context, DeviceMemory, Pointer, Stream};
use crate::ffi::{Blas, Status, call, text};
use crate::kernels::{Address, Factor, Float, LibraryGemm};
use crate::survey::Version;

/// What NVIDIA recommends from Hopper on.
const WORKSPACE_BYTES: usize = 32 << 20;
const NOT_SUPPORTED: Status = lt::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as Status;

impl Blas {
    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the name is a static string.
        let cause = format!("{function} failed with {}", unsafe { text((self.cublasLtGetStatusName)(status)) });
        Err(Diagnostic::new(
            cause,
            format!("check that the GPU has free memory, and that {} suits the driver", self.path.display()),
        ))
    }

    pub fn version(&self) -> Version {
        // SAFETY: it takes nothing.
        let number = unsafe { (self.cublasLtGetVersion)() } as u32;
        Version(number / 10_000, number % 10_000 / 100)
    }
}

/// One of the library's objects, which is destroyed with this.
struct Handle<T>(*mut T, unsafe extern "C" fn(*mut T) -> Status);

impl<T> Handle<T> {
    fn new(
        destroy: unsafe extern "C" fn(*mut T) -> Status,
        create: impl FnOnce(*mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        create(&mut raw).map(|()| Self(raw, destroy))
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is its only owner.
        unsafe { (self.1)(self.0) };
    }
}

/// A matrix as the library sees it: column-major, so that ours is its transpose.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Matrix {
    float: Float,
    rows: usize,
    cols: usize,
    pitch: usize,
    transposed: bool,
    alignment: u32,
}

/// All that the choice of an algorithm depends on: the library's A, B, C and D.
///
/// `out = lhs · rhs` in row-major order is `outᵀ = rhsᵀ · lhsᵀ` in column-major order, so A is `rhs` and B is `lhs`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Problem([Matrix; 4]);

impl Problem {
    pub fn of(gemm: &LibraryGemm) -> Self {
        let matrix = |float, Factor { address, pitch, transposed }, rows, cols| {
            let (rows, cols) = if transposed { (cols, rows) } else { (rows, cols) };
            Matrix {
                float,
                rows,
                cols,
                pitch,
                transposed,
                alignment: 1 << (address.offset | ALIGNMENT).trailing_zeros(),
            }
        };
        let result =
            |address| matrix(gemm.result, Factor { address, pitch: gemm.out_pitch, transposed: false }, gemm.n, gemm.m);
        Self([
            matrix(gemm.operands, gemm.rhs, gemm.n, gemm.k),
            matrix(gemm.operands, gemm.lhs, gemm.k, gemm.m),
            result(gemm.addend.unwrap_or(gemm.out)),
            result(gemm.out),
        ])
    }
}

/// A problem, with the algorithm for it.
pub struct Solution {
    operation: Handle<lt::cublasLtMatmulDescOpaque_t>,
    layouts: [Handle<lt::cublasLtMatrixLayoutOpaque_t>; 4],
    algorithm: lt::cublasLtMatmulAlgo_t,
}

/// For one stream, as all products share the workspace.
pub struct Library {
    blas: &'static Blas,
    handle: Handle<lt::cublasLtContext>,
    workspace: DeviceMemory,
}

impl Library {
    pub fn new(blas: &'static Blas, context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the pointer is to a local.
        let handle = Handle::new(blas.cublasLtDestroy, |raw| unsafe { call!(blas, cublasLtCreate(raw)) })?;
        Ok(Self { blas, handle, workspace: context.allocate(WORKSPACE_BYTES)? })
    }

    fn layout(
        &self,
        Matrix { float, rows, cols, pitch, .. }: Matrix,
    ) -> Result<Handle<lt::cublasLtMatrixLayoutOpaque_t>> {
        let ty = match float {
            Float::F32 => lt::cudaDataType::CUDA_R_32F,
            Float::Bf16 => lt::cudaDataType::CUDA_R_16BF,
            Float::F16 => lt::cudaDataType::CUDA_R_16F,
        };
        // SAFETY: the pointer is to a local.
        Handle::new(self.blas.cublasLtMatrixLayoutDestroy, |raw| unsafe {
            call!(self.blas, cublasLtMatrixLayoutCreate(raw, ty, rows as u64, cols as u64, pitch as i64))
        })
    }

    fn operation(&self, Problem([a, b, ..]): Problem) -> Result<Handle<lt::cublasLtMatmulDescOpaque_t>> {
        use lt::cublasLtMatmulDescAttributes_t::{CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB};
        // Plain 32F never takes TF32 for f32 operands.
        let (compute, scale) = (lt::cublasComputeType_t::CUBLAS_COMPUTE_32F, lt::cudaDataType::CUDA_R_32F);
        // SAFETY: the pointer is to a local.
        let operation = Handle::new(self.blas.cublasLtMatmulDescDestroy, |raw| unsafe {
            call!(self.blas, cublasLtMatmulDescCreate(raw, compute, scale))
        })?;
        for (attribute, matrix) in [(CUBLASLT_MATMUL_DESC_TRANSA, a), (CUBLASLT_MATMUL_DESC_TRANSB, b)] {
            // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
            let value = i32::from(matrix.transposed);
            // SAFETY: both attributes are 32-bit integers.
            unsafe { call!(self.blas, cublasLtMatmulDescSetAttribute(operation.0, attribute, erase(&value), 4)) }?;
        }
        Ok(operation)
    }

    fn preference(&self, Problem([a, b, c, d]): Problem) -> Result<Handle<lt::cublasLtMatmulPreferenceOpaque_t>> {
        use lt::cublasLtMatmulPreferenceAttributes_t as Attribute;
        // SAFETY: the pointer is to a local.
        let preference = Handle::new(self.blas.cublasLtMatmulPreferenceDestroy, |raw| unsafe {
            call!(self.blas, cublasLtMatmulPreferenceCreate(raw))
        })?;
        // A sum that is split along `k` must stay f32 to its end.
        let reduction = lt::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let settings: [(_, &[u8]); 6] = [
            (Attribute::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(WORKSPACE_BYTES as u64).to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduction.to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &a.alignment.to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &b.alignment.to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &c.alignment.to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &d.alignment.to_ne_bytes()),
        ];
        for (attribute, value) in settings {
            let (bytes, len) = (value.as_ptr().cast(), value.len());
            // SAFETY: the library reads `len` bytes.
            unsafe { call!(self.blas, cublasLtMatmulPreferenceSetAttribute(preference.0, attribute, bytes, len)) }?;
        }
        Ok(preference)
    }

    /// The library's first choice, or `None` if it declines. Nothing is timed, so that two runs choose alike.
    pub fn solve(&self, problem: Problem) -> Result<Option<Solution>> {
        let (operation, preference) = (self.operation(problem)?, self.preference(problem)?);
        let [a, b, c, d] = problem.0.map(|matrix| self.layout(matrix));
        let layouts = [a?, b?, c?, d?];
        let [a, b, c, d] = layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the struct is numbers, and a status of which 0 is a value.
        let (mut best, mut count) = (unsafe { std::mem::zeroed::<lt::cublasLtMatmulHeuristicResult_t>() }, 0);
        let choose = self.blas.cublasLtMatmulAlgoGetHeuristic;
        // SAFETY: the objects are live, and there is room for the one result that is asked for.
        let status = unsafe { choose(self.handle.0, operation.0, a, b, c, d, preference.0, 1, &mut best, &mut count) };
        if status == NOT_SUPPORTED {
            return Ok(None);
        }
        self.blas.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        let usable = count > 0 && best.state == lt::cublasStatus_t::CUBLAS_STATUS_SUCCESS;
        Ok(usable.then_some(Solution { operation, layouts, algorithm: best.algo }))
    }

    /// Queues the product. `false` means that the library has declined it after all, and queued nothing.
    ///
    /// # Safety
    ///
    /// `solution` is for `gemm`, whose matrices meet the requirements of [`Stream`] where `locate` says they are.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        solution: &Solution,
        gemm: &LibraryGemm,
        locate: impl Fn(Address) -> Pointer,
    ) -> Result<bool> {
        let addresses = [gemm.rhs.address, gemm.lhs.address, gemm.addend.unwrap_or(gemm.out), gemm.out];
        let [a, b, c, d] = addresses.map(|address| locate(address) as *mut c_void);
        let [a_layout, b_layout, c_layout, d_layout] = solution.layouts.each_ref().map(|layout| layout.0);
        // In place, C and D are to have one descriptor.
        let c_layout = if c == d { d_layout } else { c_layout };
        let beta = f32::from(gemm.addend.is_some());
        // SAFETY: the caller's promise. The factors are read from the host before the call returns.
        let status = unsafe {
            (self.blas.cublasLtMatmul)(
                self.handle.0,
                solution.operation.0,
                erase(&gemm.scale),
                a,
                a_layout,
                b,
                b_layout,
                erase(&beta),
                c,
                c_layout,
                d,
                d_layout,
                &solution.algorithm,
                self.workspace.at(0) as *mut c_void,
                WORKSPACE_BYTES,
                stream.raw(),
            )
        };
        if status == NOT_SUPPORTED { Ok(false) } else { self.blas.check("cublasLtMatmul", status).map(|()| true) }
    }
}

fn erase<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}
