//! Compares every kernel, on a real card, with the CPU's reference. It looks for faults, not for the last bit.

use ftc_ir::op::{Cast, Codebook, Scheme};
use ftc_ir::{DType, Extent, Result, Scalars, Type};
use ftc_op_suite::case::{Case, Operands};
use ftc_op_suite::{FLOATS, quick_cases};
use ftc_reference::{Array, codec};

use super::{Bench, Layout, POISON};
use crate::device_context::DeviceContext;
use crate::kernels::{self, Family, Launch, Module, Shape, Step, Variant, Variants};
use crate::lowering::bucket;

const SCHEME: Scheme = Scheme { codebook: Codebook::Nf4, block: 64, double: false };

/// A module and one of its entries. The library counts as an entry of `Sweeps`.
pub(super) type Kernel = (Module, &'static str);

/// The outcome of one op at one precision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub name: String,
    /// How the result differs from the reference, if it does.
    pub fault: Option<String>,
}

/// The error allowed, relative to a result's largest element. It is far below that of a lost term, and at f32, of TF32.
const fn tolerance(dtype: DType) -> f32 {
    if dtype.size() == 4 { 2e-5 } else { 2e-2 }
}

fn room(scalars: Scalars) -> Extent {
    bucket(scalars.extent, Extent { tokens: usize::MAX, scored: usize::MAX })
}

pub(super) fn kernel(step: &Step) -> Kernel {
    match step {
        Step::Kernel(launch) => (launch.module.clone(), launch.entry),
        Step::Library(gemm) => (Module { family: Family::Sweeps, float: gemm.operands }, step.name()),
    }
}

/// One thing to run, in the activations' type.
pub(super) struct Trial {
    dtype: DType,
    subject: Subject,
    pub steps: Vec<Step>,
}

enum Subject {
    /// With the shapes of its operands and results.
    Op(Box<Case>, [Vec<Shape>; 2]),
    Quantizing(Scheme),
    Search,
}

const QUANTIZED: usize = 1001;
const SEARCHED: usize = 100;

impl Trial {
    /// A case as it runs with no variant, then on our own GEMM, on views, and with the variants, where those differ.
    pub fn of_case(dtype: DType, case: &Case, variants: &Variants) -> Vec<Self> {
        let trial = |views, variants: &Variants| {
            let [inputs, outputs] = Shape::all(&case.op, [&case.types, &case.outputs()], views);
            let steps = kernels::lower(&case.op, &inputs, &outputs, room(case.scalars), case.scalars.block, variants);
            Self { dtype, subject: Subject::Op(Box::new(case.clone()), [inputs, outputs]), steps }
        };
        let (plain, on_views) = (trial(false, &Variants::new()), trial(true, &Variants::new()));
        let own = on_views.steps.iter().flat_map(Step::launches).cloned().map(Step::Kernel).collect();
        let (own, mut trials) = (Self { steps: own, ..trial(true, &Variants::new()) }, Vec::<Self>::new());
        for trial in [plain, on_views, own, trial(true, variants)] {
            if trials.iter().all(|known| known.steps != trial.steps) {
                trials.push(trial);
            }
        }
        trials
    }

    pub fn all(dtype: DType, variants: &Variants) -> Vec<Self> {
        let quantizing = [Codebook::Nf4, Codebook::Fp4].map(|codebook| {
            let scheme = Scheme { codebook, ..SCHEME };
            Self { dtype, subject: Subject::Quantizing(scheme), steps: kernels::quantize(scheme, dtype, QUANTIZED) }
        });
        let steps = kernels::not_finite(Type::vector(dtype, SEARCHED).into(), Extent::default());
        let of_ops = quick_cases(dtype).into_iter().flat_map(|case| Self::of_case(dtype, &case, variants));
        of_ops.chain(quantizing).chain([Self { dtype, subject: Subject::Search, steps }]).collect()
    }

    fn run(&self, bench: &mut Bench) -> Result<Check> {
        let (Self { dtype, steps, .. }, variant) = (self, self.steps.iter().find_map(|step| kernel(step).0.variant()));
        let (name, outcome) = match &self.subject {
            Subject::Op(case, shapes) => {
                (format!("{} in {dtype}", case.op), check_op(bench, steps, *dtype, case, shapes))
            }
            Subject::Quantizing(scheme) => {
                (format!("quantizing {dtype} to {scheme}"), check_quantizing(bench, steps, *dtype, *scheme))
            }
            Subject::Search => (format!("finding NaNs in {dtype}"), check_search(bench, steps, *dtype)),
        };
        let name = variant.map_or(name.clone(), |variant| format!("{name}, by `{variant}`"));
        outcome.map_err(|error| error.within(&name)).map(|fault| Check { name, fault })
    }
}

/// The operand of a kernel that is no op's.
fn random(ty: Type) -> (Array, Scalars) {
    let mut case = Operands::tokens(0).unit(ty).to(Cast(ty.dtype));
    (case.inputs.remove(0), case.scalars)
}

fn padded(bytes: &[u8], len: usize) -> Vec<u8> {
    bytes.iter().copied().chain(std::iter::repeat(POISON)).take(len).collect()
}

fn compare(found: &[u8], wanted: &Array, tolerance: f32) -> Option<String> {
    if !wanted.dtype().is_float() {
        return (!found.starts_with(wanted.bytes())).then(|| "a routing table differs".to_owned());
    }
    let found =
        Array::from_bytes(wanted.dtype(), wanted.rows(), wanted.cols(), &found[..wanted.bytes().len()]).to_f32();
    let (cols, wanted) = (wanted.cols(), wanted.to_f32());
    let allowed = tolerance * wanted.iter().copied().filter(|x| x.is_finite()).map(f32::abs).fold(0.0, f32::max);
    // A plan's formula may be undefined for a random operand.
    let differs =
        |(found, wanted): (&f32, &f32)| wanted.is_finite() && (found.is_nan() || (found - wanted).abs() > allowed);
    let at = found.iter().zip(&wanted).position(differs)?;
    Some(format!("element [{}, {}] is {}, not {}", at / cols, at % cols, found[at], wanted[at]))
}

fn check_op(
    bench: &mut Bench,
    steps: &[Step],
    dtype: DType,
    case: &Case,
    [inputs, outputs]: &[Vec<Shape>; 2],
) -> Result<Option<String>> {
    let (room, wanted) = (room(case.scalars), case.evaluate());
    // A producer leaves zeros beyond the count, and the host leaves anything.
    let staged = |(shape, array): (&Shape, &Array)| {
        let mut bytes = array.bytes().to_vec();
        bytes.resize(shape.ty.bytes(room), if shape.ty.dtype.is_float() { 0 } else { POISON });
        shape.spread(&bytes, POISON)
    };
    let blank = outputs.iter().map(|shape| vec![POISON; shape.bytes(room)]);
    let mut buffers: Vec<_> = inputs.iter().zip(&case.inputs).map(staged).chain(blank).collect();
    let layout = Layout::of(&case.op, &case.types, room);
    // SAFETY: the op accepts the types, and every size is that of the bucket which the steps are for.
    if unsafe { bench.run(steps, case.scalars, &mut buffers, &layout) }?.is_err() {
        return Ok(Some("a good index was refused".to_owned()));
    }
    let fault = |((at, shape), wanted): ((&usize, &Shape), &Array)| match shape.gather(&buffers[*at], POISON) {
        Some(found) => compare(&found, wanted, tolerance(dtype)),
        None => Some("it writes between the rows of a result".to_owned()),
    };
    Ok(layout.outputs.iter().zip(outputs).zip(&wanted).find_map(fault))
}

fn check_quantizing(bench: &mut Bench, steps: &[Step], dtype: DType, scheme: Scheme) -> Result<Option<String>> {
    let (weights, scalars) = random(Type::vector(dtype, QUANTIZED));
    let (mut codes, mut absmax) = (vec![0; QUANTIZED.div_ceil(2)], vec![0f32; QUANTIZED.div_ceil(scheme.block)]);
    codec::quantize(scheme, &weights.to_f32(), &mut codes, &mut absmax);
    let wanted = [weights.bytes(), &codes, bytemuck::cast_slice(&absmax)];
    let mut buffers = [wanted[0].to_vec(), vec![POISON; wanted[1].len()], vec![POISON; wanted[2].len()]];
    let layout = Layout { inputs: vec![0], outputs: vec![1, 2], workspace_bytes: 0 };
    // SAFETY: the buffers have the sizes that the CPU's codec has just accepted.
    _ = unsafe { bench.run(steps, scalars, &mut buffers, &layout) }?;
    Ok((buffers != wanted).then(|| "the codes or scales differ from the CPU's".to_owned()))
}

fn check_search(bench: &mut Bench, steps: &[Step], dtype: DType) -> Result<Option<String>> {
    let layout = Layout { inputs: vec![0], outputs: vec![1], workspace_bytes: 0 };
    let (values, scalars) = random(Type::vector(dtype, SEARCHED));
    for finite in [SEARCHED, SEARCHED - 1] {
        let mut buffers = [padded(&values.bytes()[..finite * dtype.size()], values.bytes().len()), vec![0; 4]];
        // SAFETY: the buffers are the tensor and a `u32`.
        _ = unsafe { bench.run(steps, scalars, &mut buffers, &layout) }?;
        if (buffers[1] == [0; 4]) != (finite == SEARCHED) {
            return Ok(Some(format!("wrong about a tensor with {finite} finite values of {SEARCHED}")));
        }
    }
    Ok(None)
}

pub(super) fn run_all<'a>(device_context: &'a DeviceContext, trials: &[&Trial]) -> Result<(Vec<Check>, Bench<'a>)> {
    let mut bench = Bench::new(device_context)?;
    bench.prepare(trials.iter().flat_map(|trial| trial.steps.clone()))?;
    Ok((trials.iter().map(|trial| trial.run(&mut bench)).collect::<Result<_>>()?, bench))
}

fn doctors_trials(architecture: u32) -> Vec<Trial> {
    FLOATS.into_iter().flat_map(|dtype| Trial::all(dtype, &Variant::all_for(architecture))).collect()
}

/// What [`check_kernels`] launches on a card of this architecture.
pub fn checked_kernels(architecture: u32) -> Vec<Launch> {
    doctors_trials(architecture).iter().flat_map(|trial| &trial.steps).flat_map(Step::launches).cloned().collect()
}

/// Every kernel, and every variant that the card can run. An error means that the checks could not be run.
pub fn check_kernels(device_context: &DeviceContext) -> Result<Vec<Check>> {
    let trials = doctors_trials(device_context.architecture);
    let (mut checks, bench) = run_all(device_context, &Vec::from_iter(&trials))?;
    let fault =
        (!bench.has_used_library()).then(|| "it declines every product, so training would be far too slow".to_owned());
    checks.push(Check { name: "cuBLASLt".to_owned(), fault });
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_cases_reach_every_row_of_the_op_suite() {
        let reached: BTreeSet<_> = quick_cases(DType::Bf16).iter().map(|case| ftc_op_suite::row_of(&case.op)).collect();
        let missing = Vec::from_iter(ftc_op_suite::ROWS.iter().filter(|row| !reached.contains(*row)));
        assert!(missing.is_empty(), "`ftc doctor` has no case for {missing:?}");
    }

    #[test]
    fn a_wrong_element_or_a_nan_is_a_fault() {
        let array = |values: [f32; 4]| Array::from_f32(DType::F32, 2, 2, &values);
        let fault = |values| compare(array(values).bytes(), &array([1.0, 2.0, 3.0, 4.0]), tolerance(DType::F32));
        assert_eq!(fault([1.00001, 2.0, 3.0, 4.0]), None);
        assert_eq!(fault([1.0, 2.0, 3.001, 4.0]).unwrap(), "element [1, 0] is 3.001, not 3");
        assert!(fault([1.0, f32::NAN, 3.0, 4.0]).is_some());
    }
}
