//! Matrix products, and the decoding of 4-bit weights.

use std::ops::Range;

use ftc_ir::op::{Assemble, Filling, Layout, ProductOperands, Quantized, Scheme, TermOperands};
use ftc_ir::{DType, Extent};

use crate::{Array, Matrix, experts, pointwise};
use crate::{BadIndex, codec};

pub(crate) fn product(operands: &ProductOperands<&Array>, block: u32) -> Result<Matrix, BadIndex> {
    let spans = operands.spans.map(|spans| experts::spans(spans, operands.factors[0].rows())).transpose()?;
    let terms = operands.terms().map(|operands| term(&operands, spans.as_deref(), block));
    let sum = terms.reduce(|sum, term| sum.plus(&term)).expect("a well-typed product has a term");
    let mut result = sum.map(|sum| f64::from(operands.product.scale.0) * sum);
    if let Some(bias) = operands.bias {
        result = result.plus_row(&bias.matrix());
    }
    if let Some(start) = operands.start {
        result = result.plus(&start.matrix());
    }
    Ok(result)
}

fn term(
    &TermOperands { term, lhs, rhs, keys }: &TermOperands<&Array>,
    spans: Option<&[Range<usize>]>,
    block: u32,
) -> Matrix {
    let rhs = match term.quantized {
        Some(weight) => decode(weight, rhs, lhs.dtype()),
        None => rhs[0].matrix(),
    };
    let rhs = term.corner.map(|[rows, cols]| Matrix::from_fn(rows, cols, |row, col| rhs[(row, col)])).unwrap_or(rhs);
    let lhs = lhs.matrix();
    let masked = |x: Matrix| match term.dropout.zip(keys) {
        Some((dropout, keys)) => pointwise::dropout(dropout, &x, keys.indices(), block),
        None => x,
    };
    // An ordinary product is that of one expert with all the rows.
    let all = 0..lhs.rows();
    let spans = spans.unwrap_or(std::slice::from_ref(&all));
    let each = |lhs: Matrix, rhs: Matrix, times: fn(Matrix, Matrix) -> Matrix| {
        let height = rhs.rows() / spans.len();
        let parts = spans.iter().enumerate().map(|(expert, rows)| {
            let own = if term.layout == Layout::Tn { rows.clone() } else { expert * height..(expert + 1) * height };
            times(lhs.some_rows(rows.clone()), rhs.some_rows(own))
        });
        parts.reduce(Matrix::above).expect("there is an expert")
    };
    match term.layout {
        Layout::Nt => each(masked(lhs), rhs, |x, w| x.times(&w.transposed())),
        Layout::Nn => masked(each(lhs, rhs, |dy, w| dy.times(&w))),
        Layout::Tn => each(lhs, masked(rhs), |dy, x| dy.transposed().times(&x)),
    }
}

pub(crate) fn assemble(op: &Assemble, inputs: &[&Array]) -> Matrix {
    let zeros = || Matrix::zeros(Extent::default().rows(op.result.rows), op.result.cols);
    let mut whole = if op.in_place { inputs[0].matrix() } else { zeros() };
    for (own, operands) in op.split_operands(inputs) {
        let part = match own.filling {
            Filling::Zeros => Matrix::zeros(own.size[0], own.size[1]),
            Filling::Dense => operands[0].matrix(),
            Filling::Decoded(weight) => decode(weight, operands, op.result.dtype),
        };
        (0..part.rows())
            .for_each(|row| whole.row_mut(own.at[0] + row)[own.at[1]..][..part.cols()].copy_from_slice(part.row(row)));
    }
    whole
}

/// The format fixes every rounding, so this alone works in f32.
pub(crate) fn decode(weight: Quantized, parts: &[&Array], dtype: DType) -> Matrix {
    let (codes, scales, nested) = (parts[0].bytes(), parts[1], parts.get(2).map(|nested| nested.to_f32()));
    let (blocks, table) = (weight.blocks(), codec::table(weight.scheme.codebook));
    let scales = match nested {
        None if weight.scheme.has_exponents() => {
            scales.bytes().iter().map(|byte| Scheme::power_of_two(*byte)).collect()
        }
        None => scales.to_f32(),
        Some(nested) => (nested.chunks(nested.len() / weight.matrices).zip(scales.bytes().chunks(blocks)))
            .flat_map(|(nested, bytes)| {
                let mean = nested[nested.len() - 1];
                let bytes = bytes.iter().enumerate();
                bytes.map(move |(i, &byte)| {
                    codec::scale_map()[usize::from(byte)] * nested[i / Scheme::NESTED_BLOCK] + mean
                })
            })
            .collect(),
    };
    let value = |i: usize| table[usize::from(codes[i / 2] >> (4 - 4 * (i % 2)) & 15)] * scales[i / weight.scheme.block];
    let starts = (0..weight.matrices).map(|matrix| matrix * blocks * weight.scheme.block);
    let values: Vec<f32> = starts.flat_map(|start| start..start + weight.elements()).map(value).collect();
    Array::from_f32(dtype, weight.matrices * weight.rows, weight.cols, &values).matrix()
}
