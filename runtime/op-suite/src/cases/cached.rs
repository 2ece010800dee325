//! The mixers of tokens with a cache, at the start of a record and further on.

use ftc_ir::op::{Cached, Op};
use ftc_ir::{DType, Rows};
use ftc_reference::Array;

use super::attention::{self, attend};
use super::linear_attention::{self, recurrence};
use super::mamba::{self, convolution, selective_scan};
use crate::case::{Case, Operands};
use crate::scope::{Scope, Sizes};
use crate::tolerance::softmax;

/// The cached form of a case of one record, whose tokens start at position `first`, with a random cache.
fn resumed(plain: &Case, first: u32, spare_rows: usize) -> Case {
    let positions = Vec::from_iter((first..).take(plain.tokens()));
    match plain.op {
        Op::Attention(_) => placed(plain, &positions, &positions, first as usize + plain.tokens() + spare_rows),
        _ => placed(plain, &positions, &vec![0; plain.tokens()], 1),
    }
}

fn placed(plain: &Case, positions: &[u32], places: &[u32], room: usize) -> Case {
    let op = Cached::of(&plain.op).expect("a mixer");
    let operands = Operands::tokens(plain.tokens()).unit(op.cache(&plain.types, room)).indices(Rows::Tokens, places);
    let mut case = operands.all_of(plain).to(op);
    let input = plain.types.iter().position(|ty| ty.dtype == DType::Index).expect("the positions");
    case.inputs[2 + input] = Array::from_indices(positions);
    case
}

/// A case of 40 tokens as three sequences in four slots: one goes on, one starts, and one is in its prompt.
fn batched(plain: &Case) -> Case {
    let positions = Vec::from_iter([17, 0, 1].into_iter().chain(2..39));
    placed(plain, &positions, &[&[2, 3, 3][..], &[0; 37]].concat(), 4)
}

/// Two sequences, then three replies to one prompt of 70 tokens, whose end is in the same pass.
fn batched_attention(dtype: DType, window: Option<usize>) -> Case {
    let (positions, rows) = ([3, 0, 1, 69, 70, 71, 70, 75], [203, 190, 191, 74, 75, 76, 85, 170]);
    let gaps = [[0, 0], [0, 0], [0, 0], [75, 75], [75, 75], [75, 75], [75, 85], [75, 165]];
    let plain = attention::with_gaps(&attend(dtype, (&[8], 4, 2, 24, window), None), (&positions, &gaps));
    placed(&plain, &positions, &rows, 204)
}

/// `(shape, first position, spare rows)`.
const ATTENTIONS: Sizes<(attention::Shape, u32, usize)> = Sizes {
    quick: &[((&[71], 4, 1, 16, Some(40)), 5, 0), ((&[1], 2, 1, 128, None), 139, 20)],
    more: &[
        ((&[], 2, 1, 8, None), 0, 3),
        ((&[1], 1, 1, 1, None), 0, 0),
        ((&[5], 4, 2, 8, None), 0, 2),
        ((&[1], 6, 2, 20, None), 67, 0),
        ((&[7], 2, 1, 3, Some(3)), 1, 5),
        ((&[3], 2, 2, 64, Some(65)), 131, 1),
        ((&[35], 1, 1, 33, Some(usize::MAX)), 31, 0),
        ((&[2], 2, 1, 256, None), 259, 4),
        ((&[2], 2, 1, 512, None), 19, 0),
        ((&[1], 1, 1, 259, None), 3, 1),
    ],
};

/// `(shape, bias, first position)`.
const CONVOLUTIONS: Sizes<(mamba::Shape, bool, u32)> = Sizes {
    quick: &[((&[71], 64, 4), true, 5)],
    more: &[
        ((&[], 8, 4), true, 0),
        ((&[1], 1, 1), false, 0),
        ((&[2], 12, 4), true, 0),
        ((&[1], 21, 4), false, 2),
        ((&[1], 67, 2), true, 9),
        ((&[35], 261, 3), true, 1),
    ],
};

/// `(shape, first position)`.
const SCANS: Sizes<(mamba::Shape, u32)> = Sizes {
    quick: &[((&[71], 64, 16), 5)],
    more: &[((&[], 8, 4), 0), ((&[1], 1, 1), 0), ((&[3], 12, 8), 0), ((&[1], 67, 16), 1), ((&[35], 261, 5), 9)],
};

/// `(shape, first position)`.
const LINEAR_ATTENTIONS: Sizes<(linear_attention::Shape, u32)> = Sizes {
    quick: &[((&[35], [1, 2], [40, 24]), 5)],
    more: &[((&[], [1, 1], [4, 4]), 0), ((&[3], [2, 2], [5, 3]), 0), ((&[1], [1, 1], [128, 100]), 1)],
};

pub fn attention(dtype: DType, scope: Scope) -> Vec<Case> {
    let case = |(shape, first, spare_rows)| resumed(&attend(dtype, shape, None), first, spare_rows);
    // Scores near 120, where a bare `exp` gives infinity.
    let extreme = case(((&[2][..], 1, 1, 9, None), 40, 0));
    let extreme = extreme.edited(2, |q| q.iter_mut().step_by(9).for_each(|q| *q = 16.0));
    let extreme = extreme.edited(0, |cache| cache.iter_mut().step_by(18).skip(20).for_each(|key| *key = 18.0));
    let capped = resumed(&attention::capped(attend(dtype, (&[3], 2, 1, 20, None), None), 1.5), 37, 0);
    let sunk = resumed(&attention::with_sinks(&attend(dtype, (&[3], 4, 2, 20, Some(9)), None)), 37, 0);
    ATTENTIONS
        .of(scope)
        .map(case)
        .chain([capped, sunk, batched_attention(dtype, None), batched_attention(dtype, Some(9))])
        .chain(scope.if_full(|| [Case { exponent: 120.0, ..extreme }]))
        .collect()
}

pub fn convolve(dtype: DType, scope: Scope) -> Vec<Case> {
    let plain = resumed(&mamba::without_silu(convolution(dtype, (&[5], 21, 3), false)), 2, 0);
    CONVOLUTIONS
        .of(scope)
        .map(|(shape, bias, first)| resumed(&convolution(dtype, shape, bias), first, 0))
        .chain([plain, batched(&convolution(dtype, (&[40], 21, 4), true))])
        .collect()
}

pub fn scan(dtype: DType, scope: Scope) -> Vec<Case> {
    SCANS
        .of(scope)
        .map(|(shape, first)| resumed(&selective_scan(dtype, shape), first, 0))
        .chain([batched(&selective_scan(dtype, (&[40], 12, 8)))])
        .collect()
}

pub fn linear_attention(dtype: DType, scope: Scope) -> Vec<Case> {
    // A state that the rule has made gives results of about size 1, and one of unit noise would not.
    let scaled = |case: Case| case.edited(0, |cache| cache.iter_mut().for_each(|x| *x *= 0.25));
    LINEAR_ATTENTIONS
        .of(scope)
        .flat_map(|(shape, first)| {
            [true, false].map(|delta_rule| scaled(resumed(&recurrence(dtype, shape, delta_rule), first, 0)))
        })
        .chain([scaled(batched(&recurrence(dtype, (&[40], [1, 2], [40, 24]), true)))])
        .collect()
}

pub fn no_such_place(case: &Case, _: usize) -> usize {
    let Op::Cached(op) = case.op else { panic!("{case} has no cache") };
    op.room(&case.types)
}

/// The cache, which is the second result, only takes copies.
pub fn attention_noise(case: &Case, output: usize) -> Option<f64> {
    let Op::Cached(Cached::Attention(op)) = case.op else { panic!("{case} is not cached attention") };
    (output == 0).then(|| softmax(case, op.head_size, case.inputs[0].rows()))
}

pub fn convolve_noise(case: &Case, output: usize) -> Option<f64> {
    mamba::convolve_noise(case, output).filter(|_| output == 0)
}
