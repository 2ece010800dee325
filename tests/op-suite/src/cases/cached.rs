//! The mixers of tokens with a cache, at the start of a record and further on.

use ftc_ir::DType;
use ftc_ir::op::{Cached, Op};
use ftc_reference::Array;

use super::attention::attend;
use super::mamba::{convolution, selective_scan};
use crate::case::{Case, Operands};
use crate::tolerance::softmax;

/// The cached form of a case of one record, whose tokens start at position `first`, with a random cache.
fn resumed(plain: &Case, first: u32, spare_rows: usize) -> Case {
    let (op, tokens) = (Cached::of(&plain.op).expect("a mixer"), plain.scalars.extent.tokens);
    let cache = op.cache(&plain.types, first as usize + tokens + spare_rows);
    let mut case = Operands::tokens(tokens).unit(cache).all_of(plain).to(op);
    let positions = case.types.iter().position(|ty| ty.dtype == DType::Index).expect("the positions");
    case.inputs[positions] = Array::from_indices(&Vec::from_iter((first..).take(tokens)));
    case
}

pub fn attention(dtype: DType) -> Vec<Case> {
    let case = |shape, first, spare_rows| resumed(&attend(dtype, shape, None), first, spare_rows);
    // Scores near 120, where a bare `exp` gives infinity.
    let extreme = case((&[2], 1, 1, 9, None), 40, 0).edited(1, |q| q.iter_mut().step_by(9).for_each(|q| *q = 16.0));
    let extreme = extreme.edited(0, |cache| cache.iter_mut().step_by(18).skip(20).for_each(|key| *key = 18.0));
    vec![
        case((&[], 2, 1, 8, None), 0, 3),
        case((&[1], 1, 1, 1, None), 0, 0),
        case((&[5], 4, 2, 8, None), 0, 2),
        case((&[1], 6, 2, 20, None), 67, 0),
        case((&[7], 2, 1, 3, Some(3)), 1, 5),
        case((&[3], 2, 2, 64, Some(65)), 131, 1),
        case((&[35], 1, 1, 33, Some(usize::MAX)), 31, 0),
        case((&[2], 2, 1, 256, None), 259, 4),
        Case { exponent: 120.0, ..extreme },
    ]
}

pub fn convolve(dtype: DType) -> Vec<Case> {
    let case = |shape, bias, first| resumed(&convolution(dtype, shape, bias), first, 0);
    vec![
        case((&[], 8, 4), true, 0),
        case((&[1], 1, 1), false, 0),
        case((&[2], 12, 4), true, 0),
        case((&[1], 21, 4), false, 2),
        case((&[1], 67, 2), true, 9),
        case((&[35], 261, 3), true, 1),
    ]
}

pub fn scan(dtype: DType) -> Vec<Case> {
    let case = |shape, first| resumed(&selective_scan(dtype, shape), first, 0);
    vec![
        case((&[], 8, 4), 0),
        case((&[1], 1, 1), 0),
        case((&[3], 12, 8), 0),
        case((&[1], 67, 16), 1),
        case((&[35], 261, 5), 9),
    ]
}

/// The cache, which is the second result, only takes copies.
pub fn attention_noise(case: &Case, output: usize) -> Option<f64> {
    let Op::Cached(Cached::Attention(op)) = case.op else { panic!("{case} is not cached attention") };
    (output == 0).then(|| softmax(case, op.head_size, case.inputs[0].rows()))
}

pub fn convolve_noise(case: &Case, output: usize) -> Option<f64> {
    super::mamba::convolve_noise(case, output).filter(|_| output == 0)
}
