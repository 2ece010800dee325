//! Runs a case on the stand-in, in a bucket with more rows than the pass has.

use std::path::Path;

use ftc_cuda::kernels::{self, Argument, Base, Step};
use ftc_cuda::{Bench, Cuda, DeviceContext, Layout};
use ftc_ir::op::Op;
use ftc_ir::{Extent, Type};
use ftc_op_suite::case::Case;
use ftc_op_suite::{BackEnd, Runner};
use ftc_reference::Array;
use ftc_reference::BadIndex;
use ftc_sim_harness::on_sim;

/// Any run of these bytes is a NaN in every float type, and an index beyond every table.
pub const POISON: u8 = 0xff;

pub fn cache() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

pub fn with_seat(body: impl FnOnce(&DeviceContext)) {
    on_sim(&[], || {
        let cuda = Cuda::find().expect("the stand-in has a device");
        body(&cuda.device_contexts(1, 1, cache()).unwrap()[0]);
    });
}

/// Only the ops with a matrix product can tell the two back ends apart.
pub fn with_back_ends(cases: &[Case], check: impl FnOnce(Vec<BackEnd>)) {
    with_seat(|device_context| {
        let back_end = |name: &str, library| {
            let runner = OnDevice { bench: Bench::new(device_context).unwrap(), library };
            BackEnd { name: name.to_owned(), runners: vec![Box::new(runner)] }
        };
        let multiplies = cases.iter().any(|case| uses_library(&steps(case, true)));
        check(
            [back_end("own kernels", false)]
                .into_iter()
                .chain(multiplies.then(|| back_end("cuBLASLt", true)))
                .collect(),
        );
    });
}

/// Some buckets are full, some end in the pass's last tile, and some have whole tiles with no live row.
fn bucket(extent: Extent) -> Extent {
    let spare = |count: usize| count + [3, 0, 9, 1, 3, 141, 2][count % 7];
    Extent { tokens: spare(extent.tokens), scored: spare(extent.scored) }
}

fn steps(case: &Case, library: bool) -> Vec<Step> {
    let steps = kernels::lower(&case.op, &case.types, &case.outputs(), bucket(case.scalars.extent), case.scalars.block);
    if library { steps } else { steps.iter().flat_map(Step::launches).cloned().map(Step::Kernel).collect() }
}

fn uses_library(steps: &[Step]) -> bool {
    steps.iter().any(|step| matches!(step, Step::Library(_)))
}

fn mentions(argument: &Argument, base: Base) -> bool {
    match argument {
        Argument::Pointer(address) => address.is_some_and(|address| address.base == base),
        Argument::Word(_) | Argument::Long(_) => false,
        Argument::Record(fields) => fields.iter().any(|field| mentions(field, base)),
    }
}

struct OnDevice<'a> {
    bench: Bench<'a>,
    library: bool,
}

impl Runner for OnDevice<'_> {
    fn suits(&self, case: &Case) -> bool {
        !self.library || uses_library(&steps(case, true))
    }

    /// Each tensor has an allocation of its own, so the stand-in sees any overrun.
    fn run(&mut self, case: &Case) -> Result<Vec<Array>, BadIndex> {
        let (mut steps, extent, results) = (steps(case, self.library), case.scalars.extent, case.outputs());
        for step in &mut steps {
            // Otherwise a library that declined everything would pass.
            if let Step::Library(gemm) = step {
                gemm.fallback.clear();
            }
        }
        let bucket = bucket(extent);
        // Only the library may count on the zeros that a producer leaves beyond the count.
        let tail = |ty: Type| if ty.dtype.is_float() && uses_library(&steps) { 0 } else { POISON };
        let padded = |(input, &ty): (&Array, &Type)| {
            let mut bytes = input.bytes().to_vec();
            bytes.resize(ty.bytes(bucket), tail(ty));
            bytes
        };
        let inputs: Vec<Vec<u8>> = case.inputs.iter().zip(&case.types).map(padded).collect();
        let mut buffers = inputs.clone();
        let outputs = results.iter().enumerate().map(|(output, ty)| {
            case.op.overwrites(output).unwrap_or_else(|| {
                buffers.push(vec![POISON; ty.bytes(bucket)]);
                buffers.len() - 1
            })
        });
        let (outputs, workspace_bytes) = (outputs.collect(), case.op.workspace(&case.types, bucket));
        let layout = Layout { inputs: (0..inputs.len()).collect(), outputs, workspace_bytes };

        // SAFETY: each buffer has its type's size at the bucket that the steps were lowered for.
        let outcome = unsafe { self.bench.run(&steps, case.scalars, &mut buffers, &layout) };
        let outcome = outcome.unwrap_or_else(|error| panic!("{case}: {error}"));
        for input in (0..inputs.len()).filter(|input| !layout.outputs.contains(input)) {
            assert!(buffers[input] == inputs[input], "{case} changed operand {input}");
        }
        outcome?;

        // The library makes 0 · NaN of the rows beyond the count, in a step that is lost anyway.
        let tainted = || uses_library(&steps) && has_nan(case);
        let result = |(&buffer, ty): (&usize, &Type)| {
            let (live, tail) = buffers[buffer].split_at(ty.bytes(extent));
            let floats = || Array::from_bytes(ty.dtype, 1, tail.len() / ty.dtype.size(), tail).to_f32();
            let clear = tail.iter().all(|&byte| byte == 0) || floats().iter().all(|&x| x == 0.0);
            assert!(clear || tainted(), "{case} left rows beyond the count that are not 0");
            Array::from_bytes(ty.dtype, extent.rows(ty.rows), ty.cols, live)
        };
        Ok(layout.outputs.iter().zip(&results).map(result).collect())
    }

    fn partial_stores(&self, case: &Case, output: usize) -> usize {
        let stores = |step: &&Step| {
            step.launches()
                .iter()
                .flat_map(|launch| &launch.arguments)
                .any(|field| mentions(field, Base::Output(output)))
        };
        if matches!(case.op, Op::MatMul(_)) {
            steps(case, true).iter().filter(stores).count().saturating_sub(1)
        } else {
            0
        }
    }
}

fn has_nan(case: &Case) -> bool {
    case.inputs.iter().filter(|input| input.dtype().is_float()).flat_map(Array::to_f32).any(f32::is_nan)
}
