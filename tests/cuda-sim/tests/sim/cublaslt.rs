use std::mem::{size_of_val, zeroed};
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::sys as lt;
use half::bf16;
use lt::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32};
use lt::cublasLtMatmulDescAttributes_t::*;
use lt::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
use lt::cublasStatus_t::{self as Status, *};
use lt::cudaDataType_t::{self as Type, *};

use crate::capture::graph;
use crate::gpu::*;

const WORKSPACE: usize = 1024;

/// `D[2, 2] = 2 · A[3, 2]ᵀ · B[3, 2] + C + bias`, from bf16 to f32, in column order.
#[derive(Clone, Copy)]
struct Matmul {
    handle: lt::cublasLtHandle_t,
    stream: CUstream,
    compute: lt::cublasComputeType_t,
    scale: Type,
    /// The type, rows, columns and leading dimension of A, B, C and D.
    layouts: [(Type, u64, u64, i64); 4],
    addresses: [u64; 4],
    bias: u64,
    workspace: (u64, usize),
}

fn made<T>(create: impl FnOnce(*mut *mut T) -> Status) -> *mut T {
    let mut object = null_mut();
    create(&mut object).result().unwrap();
    object
}

impl Matmul {
    fn new() -> Self {
        open(0);
        let factor = |values: [f32; 8]| upload(&values.map(bf16::from_f32));
        let (a, b) = (factor([1., 2., 3., f32::NAN, 4., 5., 6., f32::NAN]), factor([1., 0., 1., 0., 1., 0., 0., 0.]));
        let c = upload(&[100f32, 200., 300., 400., 0.]);
        Self {
            handle: made(|handle| unsafe { lt::cublasLtCreate(handle) }),
            stream: stream(),
            compute: CUBLAS_COMPUTE_32F,
            scale: CUDA_R_32F,
            layouts: [(CUDA_R_16BF, 3, 2, 4), (CUDA_R_16BF, 3, 2, 3), (CUDA_R_32F, 2, 2, 2), (CUDA_R_32F, 2, 2, 2)],
            addresses: [a, b, c, c],
            bias: upload(&[0.5f32, 0.25]),
            workspace: (allocate(2 * WORKSPACE), WORKSPACE),
        }
    }

    fn describe(&self) -> (lt::cublasLtMatmulDesc_t, [lt::cublasLtMatrixLayout_t; 4]) {
        let operation = made(|it| unsafe { lt::cublasLtMatmulDescCreate(it, self.compute, self.scale) });
        let set = |attribute, value: &[u8]| unsafe {
            lt::cublasLtMatmulDescSetAttribute(operation, attribute, value.as_ptr().cast(), value.len())
                .result()
                .unwrap()
        };
        set(CUBLASLT_MATMUL_DESC_TRANSA, &1i32.to_ne_bytes());
        set(CUBLASLT_MATMUL_DESC_EPILOGUE, &(lt::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32).to_ne_bytes());
        set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, &self.bias.to_ne_bytes());
        let layout =
            |(ty, rows, columns, ld)| made(|it| unsafe { lt::cublasLtMatrixLayoutCreate(it, ty, rows, columns, ld) });
        (operation, self.layouts.map(layout))
    }

    fn choose(&self) -> Result<lt::cublasLtMatmulAlgo_t, Status> {
        let (operation, [a, b, c, d]) = self.describe();
        unsafe {
            let preference = made(|it| lt::cublasLtMatmulPreferenceCreate(it));
            let (attribute, value) = (CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &WORKSPACE);
            lt::cublasLtMatmulPreferenceSetAttribute(preference, attribute, from_ref(value).cast(), size_of_val(value))
                .result()
                .unwrap();
            let (mut found, mut count) = (zeroed(), 0);
            let status = lt::cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                operation,
                a,
                b,
                c,
                d,
                preference,
                1,
                &mut found,
                &mut count,
            );
            if status == CUBLAS_STATUS_SUCCESS && count == 1 { Ok(found.algo) } else { Err(status) }
        }
    }

    fn run(&self, algorithm: &lt::cublasLtMatmulAlgo_t) -> Status {
        let ((operation, [la, lb, lc, ld]), [a, b, c, d]) = (self.describe(), self.addresses);
        let ([alpha, beta], (workspace, bytes)) = ([&2f32, &1f32].map(|scale| from_ref(scale).cast()), self.workspace);
        let (handle, stream) = (self.handle, self.stream.cast());
        unsafe {
            lt::cublasLtMatmul(
                handle,
                operation,
                alpha,
                a as _,
                la,
                b as _,
                lb,
                beta,
                c as _,
                lc,
                d as _,
                ld,
                algorithm,
                workspace as _,
                bytes,
                stream,
            )
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}

#[test]
fn a_product_is_right_and_can_be_captured() {
    on_sim(&[], || {
        let matmul = Matmul::new();
        let algorithm = matmul.choose().unwrap();
        assert_eq!(matmul.run(&algorithm), CUBLAS_STATUS_SUCCESS);
        let instance = graph(matmul.stream, || assert_eq!(matmul.run(&algorithm), CUBLAS_STATUS_SUCCESS));
        assert_eq!(download(matmul.addresses[3], 4), [108.5, 220.25, 304.5, 410.25]);
        ok(unsafe { cuGraphLaunch(instance, matmul.stream) });
        assert_eq!(download(matmul.addresses[3], 4), [117.0, 240.5, 309.0, 420.5]);
    });
}

#[test]
fn bad_descriptors_are_refused() {
    objects(&[], &["not true f32", "scale type", "types of A", "leading dimension of A", "shapes of"], || {
        let good = Matmul::new();
        let refusal = |change: fn(&mut Matmul)| good.with(change).choose().unwrap_err();
        assert_eq!(refusal(|it| it.compute = CUBLAS_COMPUTE_32F_FAST_TF32), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(refusal(|it| it.scale = CUDA_R_16BF), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(refusal(|it| it.layouts[1].0 = CUDA_R_16F), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(refusal(|it| it.layouts[0].3 = 2), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(refusal(|it| it.layouts[1].1 = 2), CUBLAS_STATUS_INVALID_VALUE);
    });
}

#[test]
fn an_algorithm_holds_its_caller_to_the_promises() {
    let words =
        ["another problem", "alignment of 256", "needs a workspace", "workspace is not aligned", "D overlaps C"];
    objects(&[], &words, || {
        let good = Matmul::new();
        let algorithm = good.choose().unwrap();
        let refusal = |change: fn(&mut Matmul)| good.with(change).run(&algorithm);
        assert_eq!(refusal(|it| it.layouts[0].3 = 3), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(refusal(|it| it.addresses[1] += 2), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(refusal(|it| it.workspace.1 -= 1), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(refusal(|it| it.workspace.0 += 64), CUBLAS_STATUS_INVALID_VALUE);
        let shifted = good.with(|it| it.layouts[2].3 = 3);
        assert_eq!(shifted.run(&shifted.choose().unwrap()), CUBLAS_STATUS_INVALID_VALUE);
    });
}

#[test]
fn two_streams_cannot_share_a_workspace() {
    objects(&[], &["race between streams"], || {
        let first = Matmul::new();
        let second = first.with(|it| (it.stream, it.addresses[3]) = (stream(), allocate(16)));
        let first = first.with(|it| it.addresses[3] = allocate(16));
        [first, second].iter().for_each(|it| assert_eq!(it.run(&it.choose().unwrap()), CUBLAS_STATUS_SUCCESS));
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn the_library_can_decline_every_shape() {
    on_sim(&[("FTC_SIM_CUBLASLT", "decline")], || assert_eq!(Matmul::new().choose(), Err(CUBLAS_STATUS_NOT_SUPPORTED)));
}
