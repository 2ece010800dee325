//! The time of one op: a roofline of its arithmetic, at the rate of its kind of kernel, and the bytes that it moves.

use ftc_ir::op::{Op, Product, ProductOperands, Start, TermOperands};
use ftc_ir::plan::Rates;
use ftc_ir::{Extent, Rows, Type};

/// A GPU's library takes a term only if no size of it is below this.
const LEAST_LIBRARY_SIZE: usize = 64;
/// The share of a launch that each pass of a product costs. The rest is the op's, so a tie goes to fewer ops.
const PASS_LAUNCH: f64 = 0.9;

fn bytes<'a>(types: impl IntoIterator<Item = &'a Type>, extent: Extent) -> f64 {
    types.into_iter().map(|ty| ty.bytes(extent) as f64).sum()
}

pub(crate) fn op_seconds(op: &Op, inputs: &[Type], results: &[Type], extent: Extent, rates: &Rates) -> f64 {
    let share = match op {
        Op::MatMul(op) if rates.overlaps => {
            let each = op.split_operands(inputs).zip(results).map(|(own, result)| on_gpu(&own, result, extent, rates));
            return (1.0 - PASS_LAUNCH) * rates.launch + each.sum::<f64>();
        }
        Op::Assemble(op) if op.in_place => return rates.launch + 2.0 * bytes(&inputs[1..], extent) / rates.memory,
        // An op's own count is for a pass that is one sequence.
        Op::Attention(_) | Op::AttentionGrad(_) | Op::AttentionRopeGrad(_) => rates.attention * rates.sequences as f64,
        Op::LinearAttention(_) | Op::LinearAttentionGrad(_) => rates.recurrence,
        Op::AdapterGrad(_) => rates.own_products,
        _ => 1.0,
    };
    rates.launch + roofline(op.flops(inputs, extent) / share, bytes(inputs.iter().chain(results), extent), rates)
}

fn roofline(flops: f64, bytes: f64, rates: &Rates) -> f64 {
    let (arithmetic, traffic) = (flops / rates.flops, bytes / rates.memory);
    if rates.overlaps { arithmetic.max(traffic) } else { arithmetic + traffic }
}

/// The library makes a pass over the result for each large plain term, deepest last, after one of ftc's own kernel for
/// all the rest.
fn on_gpu(own: &ProductOperands<Type>, result: &Type, extent: Extent, rates: &Rates) -> f64 {
    let is_large = |ty: &Type| ty.cols >= LEAST_LIBRARY_SIZE && !matches!(ty.rows, Rows::Fixed(..LEAST_LIBRARY_SIZE));
    let suits_library = |it: &TermOperands<Type>| {
        own.spans.is_none()
            && it.keys.is_none()
            && it.term.quantized.is_none()
            && is_large(it.lhs)
            && is_large(&it.rhs[0])
    };
    let work = |it: &TermOperands<Type>| {
        let factors = Vec::from_iter([it.lhs].into_iter().chain(it.rhs).chain(it.keys).copied());
        let product = &Product { terms: vec![it.term], ..own.product.clone() };
        (ProductOperands { product, factors: &factors, ..*own }.flops(extent), bytes(&factors, extent))
    };
    let (large, small): (Vec<_>, Vec<_>) = own.terms().partition(suits_library);
    let first = (!small.is_empty() || own.bias.is_some()).then(|| {
        small
            .iter()
            .map(work)
            .fold((0.0, 0.0), |sum, (flops, bytes)| (sum.0 + flops / rates.own_products, sum.1 + bytes))
    });
    let pass = |(number, (flops, read)): (usize, (f64, f64))| {
        let adds = number > 0 || own.product.start != Start::Zero;
        PASS_LAUNCH * rates.launch + roofline(flops, read + (1.0 + f64::from(adds)) * bytes([result], extent), rates)
    };
    let mut large = Vec::from_iter(large.iter().map(work));
    large.sort_by(|a, b| a.0.total_cmp(&b.0));
    first.into_iter().chain(large).enumerate().map(pass).sum()
}
