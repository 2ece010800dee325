//! Runs a case on the stand-in, in a bucket with more rows than the pass has.

use std::path::Path;

use ftc_cuda::kernels::{self, Argument, Base, Shape, Step, Variant, Variants};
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
    on_sim(&[("FTC_SIM_CAPABILITY", "9.0")], || {
        let cuda = Cuda::find().expect("the stand-in has a device");
        body(&cuda.device_contexts(1, 1, cache()).unwrap()[0]);
    });
}

pub fn with_back_ends(cases: &[Case], check: impl FnOnce(Vec<BackEnd>)) {
    with_seat(|device_context| {
        let modes = [Mode::Plain, Mode::Library, Mode::Fast]
            .into_iter()
            .filter(|mode| cases.iter().any(|case| mode.suits(case)));
        let back_end = |mode| BackEnd {
            name: format!("{mode:?}"),
            runners: vec![Box::new(OnDevice { bench: Bench::new(device_context).unwrap(), mode })],
        };
        check(modes.map(back_end).collect());
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    /// Our own kernels alone.
    Plain,
    Library,
    Fast,
}

impl Mode {
    /// Whether it differs from the first.
    fn suits(self, case: &Case) -> bool {
        self == Self::Plain || self.steps(case) != Self::Plain.steps(case)
    }

    fn steps(self, case: &Case) -> Vec<Step> {
        let ([inputs, outputs], variants) =
            (shapes(case), if self == Self::Fast { Variant::ALL.into() } else { Variants::new() });
        let steps =
            kernels::lower(&case.op, &inputs, &outputs, bucket(case.scalars.extent), case.scalars.block, &variants);
        if self == Self::Library {
            steps
        } else {
            steps.iter().flat_map(Step::launches).cloned().map(Step::Kernel).collect()
        }
    }
}

/// About half of the cases run on views.
fn shapes(case: &Case) -> [Vec<Shape>; 2] {
    Shape::all(&case.op, [&case.types, &case.outputs()], case.tokens() % 4 >= 2)
}

/// Some buckets are full, some end in the pass's last tile, and some have whole tiles with no live row.
fn bucket(extent: Extent) -> Extent {
    let spare = |count: usize| count + [3, 0, 9, 1, 3, 141, 2][count % 7];
    Extent { tokens: spare(extent.tokens), scored: spare(extent.scored) }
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
    mode: Mode,
}

impl Runner for OnDevice<'_> {
    fn suits(&self, case: &Case) -> bool {
        self.mode.suits(case)
    }

    /// Each tensor has an allocation of its own, so the stand-in sees any overrun.
    fn run(&mut self, case: &Case) -> Result<Vec<Array>, BadIndex> {
        let (mut steps, extent, [operands, results]) = (self.mode.steps(case), case.scalars.extent, shapes(case));
        for step in &mut steps {
            // Otherwise a library that declined everything would pass.
            if let Step::Library(gemm) = step {
                gemm.fallback.clear();
            }
        }
        let bucket = bucket(extent);
        // Only the library may count on the zeros that a producer leaves beyond the count.
        let tail = |ty: Type| if ty.dtype.is_float() && uses_library(&steps) { 0 } else { POISON };
        let padded = |(input, shape): (&Array, &Shape)| {
            let mut bytes = input.bytes().to_vec();
            bytes.resize(shape.ty.bytes(bucket), tail(shape.ty));
            shape.spread(&bytes, POISON)
        };
        let inputs: Vec<Vec<u8>> = case.inputs.iter().zip(&operands).map(padded).collect();
        let mut buffers = inputs.clone();
        buffers.extend(results.iter().map(|shape| vec![POISON; shape.bytes(bucket)]));
        let layout = Layout::of(&case.op, &case.types, bucket);

        // SAFETY: each buffer has its type's size at the bucket that the steps were lowered for.
        let outcome = unsafe { self.bench.run(&steps, case.scalars, &mut buffers, &layout) };
        let outcome = outcome.unwrap_or_else(|error| panic!("{case}: {error}"));
        for input in (0..inputs.len()).filter(|input| !layout.outputs.contains(input)) {
            assert!(buffers[input] == inputs[input], "{case} changed operand {input}");
        }
        outcome?;

        // The library makes 0 · NaN of the rows beyond the count, in a step that is lost anyway.
        let tainted = || uses_library(&steps) && has_nan(case);
        let result = |(&buffer, shape @ Shape { ty, .. }): (&usize, &Shape)| {
            let rows = shape.gather(&buffers[buffer], POISON).unwrap_or_else(|| panic!("{case} wrote between rows"));
            let (live, tail) = rows.split_at(ty.bytes(extent));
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
            Mode::Library.steps(case).iter().filter(stores).count().saturating_sub(1)
        } else {
            0
        }
    }
}

fn has_nan(case: &Case) -> bool {
    case.inputs.iter().filter(|input| input.dtype().is_float()).flat_map(Array::to_f32).any(f32::is_nan)
}
