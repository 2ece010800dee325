//! Matrix products, and the decoding of 4-bit weights.

use ftc_ir::DType;
use ftc_ir::op::{Layout, ProductOperands, Quantized, Scheme, TermOperands};

use super::{Array, Matrix, pointwise};
use crate::codec;

pub(super) fn product(operands: &ProductOperands<&Array>, block: u32) -> Matrix {
    let terms = operands.terms().map(|operands| term(&operands, block));
    let sum = terms.reduce(|sum, term| sum.plus(&term)).expect("a well-typed product has a term");
    let mut result = sum.map(|sum| f64::from(operands.product.scale.0) * sum);
    if let Some(bias) = operands.bias {
        result = result.plus_row(&bias.matrix());
    }
    if let Some(start) = operands.start {
        result = result.plus(&start.matrix());
    }
    result
}

fn term(&TermOperands { term, lhs, rhs, keys }: &TermOperands<&Array>, block: u32) -> Matrix {
    let rhs = match term.quantized {
        Some(weight) => decode(weight, rhs, lhs.dtype()),
        None => rhs[0].matrix(),
    };
    let lhs = lhs.matrix();
    let masked = |x: Matrix| match term.dropout.zip(keys) {
        Some((dropout, keys)) => pointwise::dropout(dropout, &x, keys.indices(), block),
        None => x,
    };
    match term.layout {
        Layout::Nt => masked(lhs).times(&rhs.transposed()),
        Layout::Nn => masked(lhs.times(&rhs)),
        Layout::Tn => lhs.transposed().times(&masked(rhs)),
    }
}

/// The format fixes every rounding, so this alone works in f32.
pub(super) fn decode(weight: Quantized, parts: &[&Array], dtype: DType) -> Matrix {
    let scales = if weight.scheme.double {
        let nested = parts[2].to_f32();
        let mean = nested[nested.len() - 1];
        let bytes = parts[1].bytes().iter().enumerate();
        bytes
            .map(|(i, &byte)| codec::scale_map()[usize::from(byte)] * nested[i / Scheme::NESTED_BLOCK] + mean)
            .collect()
    } else {
        parts[1].to_f32()
    };
    let table = codec::table(weight.scheme.codebook);
    let codes = parts[0].bytes().iter().flat_map(|byte| [byte >> 4, byte & 15]).take(weight.elements());
    let values: Vec<f32> =
        codes.enumerate().map(|(i, code)| table[usize::from(code)] * scales[i / weight.scheme.block]).collect();
    Array::from_f32(dtype, weight.rows, weight.cols, &values).matrix()
}
