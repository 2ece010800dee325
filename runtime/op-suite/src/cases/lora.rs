//! The ops with which a GPU runs LoRA.

use ftc_ir::op::Layout::{Nn, Nt};
use ftc_ir::op::{AdapterGrad, Assemble, Filling, Product, Quantized, Submatrix, Term};
use ftc_ir::{DType, Type};

use super::matmul::SCHEMES;
use crate::case::{Case, Operands, per_token, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::sum;

/// The heights of a block matrix's rows of submatrices, and the widths of its columns.
const GRIDS: Sizes<(&[usize], &[usize])> = Sizes {
    quick: &[(&[72, 5], &[128, 8])],
    more: &[(&[1], &[8]), (&[3, 67, 1], &[24, 8, 136, 16]), (&[131], &[520])],
};

pub fn assemble(dtype: DType, scope: Scope) -> Vec<Case> {
    let case = |(heights, widths): (&[usize], &[usize]), in_place: bool| {
        let result = Type::matrix(dtype, heights.iter().sum(), widths.iter().sum());
        let (mut operands, mut submatrices) = (Operands::tokens(0).unit_if(in_place, result), Vec::new());
        let cells = (0..heights.len()).flat_map(|row| (0..widths.len()).map(move |col| (row, col)));
        // In place, every other one stays as it is.
        for (turn, (row, col)) in cells.step_by(1 + usize::from(in_place)).enumerate() {
            let size @ [rows, cols] = [heights[row], widths[col]];
            let weight = Quantized::matrix(SCHEMES[turn % SCHEMES.len()], rows, cols);
            let filling = [Filling::Decoded(weight), Filling::Dense, Filling::Zeros][turn % 3];
            operands = match filling {
                Filling::Decoded(weight) => operands.quantized(weight, 1.0),
                Filling::Dense | Filling::Zeros => {
                    operands.unit_if(filling == Filling::Dense, Type::matrix(dtype, rows, cols))
                }
            };
            submatrices.push(Submatrix {
                at: [heights[..row].iter().sum(), widths[..col].iter().sum()],
                size,
                filling,
            });
        }
        operands.to(Assemble { result, in_place, submatrices })
    };
    GRIDS.of(scope).flat_map(|grid| [false, true].map(|in_place| case(grid, in_place))).collect()
}

/// Products with a corner of a matrix: a large one for the library, and a small one.
pub fn corners(dtype: DType, _: Scope) -> Vec<Case> {
    let cases = [(71, [72, 88]), (9, [5, 19])].into_iter().flat_map(|(tokens, corner @ [rows, cols])| {
        [(Nt, cols), (Nn, rows)].map(|(layout, depth)| {
            let operands = Operands::tokens(tokens)
                .unit(per_token(dtype, depth))
                .spread(Type::matrix(dtype, rows + 8, 128), share_of(depth));
            operands.to(Product {
                terms: vec![Term { corner: Some(corner), ..Term::plain(layout) }],
                ..Product::plain(layout)
            })
        })
    });
    cases.collect()
}

/// The tokens, and each adapter's outputs and rank.
const ADAPTERS: Sizes<(usize, &[(usize, usize)])> = Sizes {
    quick: &[(71, &[(584, 16), (64, 16)])],
    more: &[
        (0, &[(8, 8)]),
        (1, &[(1, 1)]),
        (9, &[(33, 8), (7, 24)]),
        (13, &[(40, 4)]),
        (131, &[(192, 32), (64, 8), (64, 8), (136, 16)]),
        (523, &[(1031, 16)]),
    ],
};

pub fn gradients(dtype: DType, scope: Scope) -> Vec<Case> {
    let case = |(tokens, adapters): (usize, &[(usize, usize)])| {
        let operands = adapters.iter().fold(Operands::tokens(tokens), |operands, &(outputs, rank)| {
            let operands = operands.unit(Type::matrix(DType::F32, outputs, rank)).unit(per_token(dtype, outputs));
            operands
                .spread(per_token(dtype, rank), share_of(tokens))
                .spread(Type::matrix(dtype, outputs, rank), share_of(outputs))
        });
        operands.to(AdapterGrad { scales: (0..adapters.len()).map(|number| (0.6 + number as f32).into()).collect() })
    };
    ADAPTERS.of(scope).map(case).collect()
}

pub fn gradient_noise(case: &Case, output: usize) -> Option<f64> {
    // A result of the second kind is scaled.
    Some(if output.is_multiple_of(2) { sum(case.tokens()) } else { 4.0 * sum(case.inputs[2 * output - 1].cols()) })
}
