//! Compares every kernel, on a real card, with the CPU's reference. It looks for faults, not for the last bit.

use ftc_ir::op::{Cast, Codebook, Scheme};
use ftc_ir::{DType, Extent, Result, Scalars, Type};
use ftc_op_suite::case::{Case, Operands};
use ftc_op_suite::{FLOATS, quick_cases};
use ftc_reference::{Array, codec};

use crate::bench::{Bench, Layout};
use crate::device_context::DeviceContext;
use crate::kernels::{self, Step};
use crate::lowering::bucket;

/// A NaN in every float type. Results, and operands' rows beyond the count, start as these.
const POISON: u8 = 0xff;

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

/// A case's steps: as they run, and again with our own GEMM if the library has a part.
fn lower(case: &Case) -> Vec<Vec<Step>> {
    let steps = kernels::lower(&case.op, &case.types, &case.outputs(), room(case.scalars), case.scalars.block);
    let own: Vec<_> = steps.iter().flat_map(Step::launches).cloned().map(Step::Kernel).collect();
    if own == steps { vec![steps] } else { vec![steps, own] }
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
    let allowed = tolerance * wanted.iter().copied().map(f32::abs).fold(0.0, f32::max);
    let at =
        found.iter().zip(&wanted).position(|(found, wanted)| found.is_nan() || (found - wanted).abs() > allowed)?;
    Some(format!("element [{}, {}] is {}, not {}", at / cols, at % cols, found[at], wanted[at]))
}

fn check_op(bench: &mut Bench, dtype: DType, case: &Case) -> Result<Option<String>> {
    let (Case { op, types, .. }, room) = (case, room(case.scalars));
    let (outputs, wanted) = (case.outputs(), case.evaluate());
    // A producer leaves zeros beyond the count, and the host leaves anything.
    let staged = |(ty, array): (&Type, &Array)| {
        let mut bytes = array.bytes().to_vec();
        bytes.resize(ty.bytes(room), if ty.dtype.is_float() { 0 } else { POISON });
        bytes
    };
    let blank = outputs.iter().map(|ty| vec![POISON; ty.bytes(room)]);
    let start: Vec<_> = types.iter().zip(&case.inputs).map(staged).chain(blank).collect();
    let layout = Layout {
        inputs: (0..types.len()).collect(),
        outputs: (0..outputs.len()).map(|output| op.overwrites(output).unwrap_or(types.len() + output)).collect(),
        workspace_bytes: op.workspace(types, room),
    };
    for steps in lower(case) {
        let mut buffers = start.clone();
        // SAFETY: the op accepts the types, and every size is that of the bucket which the steps are for.
        if unsafe { bench.run(&steps, case.scalars, &mut buffers, &layout) }?.is_err() {
            return Ok(Some("a good index was refused".to_owned()));
        }
        let mut results = layout.outputs.iter().zip(&wanted);
        if let Some(fault) = results.find_map(|(at, wanted)| compare(&buffers[*at], wanted, tolerance(dtype))) {
            return Ok(Some(fault));
        }
    }
    Ok(None)
}

fn check_quantizing(bench: &mut Bench, dtype: DType, codebook: Codebook) -> Result<Option<String>> {
    const LEN: usize = 1001;
    let (scheme, (weights, scalars)) =
        (Scheme { codebook, block: 64, double: false }, random(Type::vector(dtype, LEN)));
    let (mut codes, mut absmax) = (vec![0; LEN.div_ceil(2)], vec![0f32; LEN.div_ceil(scheme.block)]);
    codec::quantize(scheme, &weights.to_f32(), &mut codes, &mut absmax);
    let wanted = [weights.bytes(), &codes, bytemuck::cast_slice(&absmax)];
    let mut buffers = [wanted[0].to_vec(), vec![POISON; wanted[1].len()], vec![POISON; wanted[2].len()]];
    let layout = Layout { inputs: vec![0], outputs: vec![1, 2], workspace_bytes: 0 };
    // SAFETY: the buffers have the sizes that the CPU's codec has just accepted.
    _ = unsafe { bench.run(&kernels::quantize(scheme, dtype, LEN), scalars, &mut buffers, &layout) }?;
    Ok((buffers != wanted).then(|| "the codes or scales differ from the CPU's".to_owned()))
}

fn check_search(bench: &mut Bench, dtype: DType) -> Result<Option<String>> {
    let (ty, layout) = (Type::vector(dtype, 100), Layout { inputs: vec![0], outputs: vec![1], workspace_bytes: 0 });
    let (values, scalars) = random(ty);
    for finite in [100, 99] {
        let mut buffers = [padded(&values.bytes()[..finite * dtype.size()], values.bytes().len()), vec![0; 4]];
        // SAFETY: the buffers are the tensor and a `u32`.
        _ = unsafe { bench.run(&kernels::not_finite(ty, scalars.extent), scalars, &mut buffers, &layout) }?;
        if (buffers[1] == [0; 4]) != (finite == ty.cols) {
            return Ok(Some(format!("wrong about a tensor with {finite} finite values of {}", ty.cols)));
        }
    }
    Ok(None)
}

/// An error means that the checks could not be run.
pub fn check_kernels(device_context: &DeviceContext) -> Result<Vec<Check>> {
    let (mut bench, mut checks) = (Bench::new(device_context)?, Vec::new());
    let all: Vec<_> =
        FLOATS.into_iter().flat_map(|dtype| quick_cases(dtype).into_iter().map(move |case| (dtype, case))).collect();
    bench.prepare(all.iter().flat_map(|(_, case)| lower(case).concat()))?;
    let mut record = |name: String, outcome: Result<Option<String>>| {
        outcome.map_err(|error| error.within(&name)).map(|fault| checks.push(Check { name, fault }))
    };
    for (dtype, case) in &all {
        record(format!("{} in {dtype}", case.op), check_op(&mut bench, *dtype, case))?;
    }
    for dtype in FLOATS {
        for codebook in [Codebook::Nf4, Codebook::Fp4] {
            record(format!("quantizing {dtype} to {codebook:?}"), check_quantizing(&mut bench, dtype, codebook))?;
        }
        record(format!("finding NaNs in {dtype}"), check_search(&mut bench, dtype))?;
    }
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::kernels::{Family, Float, Module};

    #[test]
    fn the_cases_reach_every_module() {
        let steps = FLOATS.into_iter().flat_map(quick_cases).flat_map(|case| lower(&case).concat());
        let reached: BTreeSet<_> =
            steps.flat_map(|step| step.launches().to_vec()).map(|launch| launch.module).collect();
        let all = Module::all().into_iter().filter(|module| FLOATS.map(Float::of).contains(&module.float));
        assert!(reached.is_superset(&all.collect()));
        assert!(reached.iter().any(|module| matches!(module.family, Family::PairLoss(_))));
    }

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
