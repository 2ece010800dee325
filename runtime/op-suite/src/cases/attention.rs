//! Rotary positions and attention, over ragged records.

use ftc_ir::op::{Attention, AttentionGrad, AttentionRopeGrad, Dropout, Op, Rope};
use ftc_ir::plan::Port;
use ftc_ir::{DType, Rows, Type};
use ftc_reference::Array;

use crate::case::{Case, Operands, per_token, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::{narrowing, softmax};

/// Two records, the first longer than a GPU's tile of attention and two of a scan's chunks.
pub(super) const RECORDS: &[usize] = &[67, 4];

pub(super) fn positions(records: &[usize]) -> Vec<u32> {
    records.iter().flat_map(|&len| 0..len as u32).collect()
}

/// `(records' lengths, heads, head size, rotated channels)`.
const ROTATIONS: Sizes<(&[usize], usize, usize, usize)> = Sizes {
    quick: &[(RECORDS, 2, 32, 32)],
    more: &[
        (&[], 2, 8, 8),
        (&[1], 1, 2, 2),
        (&[3, 1, 5], 3, 8, 8),
        (&[7, 11], 2, 20, 20),
        (&[7, 4], 3, 21, 6),
        (&[5, 13], 2, 128, 34),
        (&[3, 2], 1, 256, 256),
        (&[131, 1, 67], 9, 64, 64),
        (&[5, 2], 11, 128, 48),
    ],
};

pub fn rope(dtype: DType, scope: Scope) -> Vec<Case> {
    let cases = ROTATIONS.of(scope).flat_map(|(records, heads, head_size, rotated)| {
        let (positions, longest) = (positions(records), records.iter().copied().max().unwrap_or(1));
        // Any table will do, and a scaled one is no pure rotation anyway.
        let operands = Operands::tokens(positions.len()).unit(per_token(dtype, heads * head_size));
        let operands =
            operands.spread(Type::matrix(DType::F32, longest, rotated), 0.7).indices(Rows::Tokens, &positions);
        [(false, false), (false, true), (true, false), (true, true)]
            .map(|(interleaved, inverse)| operands.clone().to(Rope { head_size, interleaved, inverse }))
    });
    cases.collect()
}

/// `(records' lengths, heads, key and value heads, head size, window)`. A GPU has kernels for four widths
/// of head.
pub(super) type Shape = (&'static [usize], usize, usize, usize, Option<usize>);

const SHAPES: Sizes<Shape> = Sizes {
    quick: &[
        (RECORDS, 2, 1, 64, Some(20)),
        // Long enough for the largest tiles to use their buffers again.
        (&[139, 4], 1, 1, 128, None),
        (RECORDS, 2, 1, 160, None),
        (RECORDS, 1, 1, 512, None),
    ],
    more: &[
        (&[], 2, 1, 8, None),
        (&[1], 1, 1, 1, None),
        (&[1, 1, 1], 2, 2, 8, None),
        (&[5, 1, 9, 2], 4, 2, 8, None),
        (&[7, 4], 2, 1, 3, Some(3)),
        (&[17, 33], 3, 1, 20, None),
        (&[19, 6], 2, 2, 20, Some(1)),
        (&[16, 32, 64], 2, 1, 16, Some(16)),
        (&[65, 3, 31], 6, 2, 64, None),
        (&[3, 131], 1, 1, 33, Some(usize::MAX)),
        (&[129, 47], 2, 1, 64, Some(65)),
        (&[37, 49], 2, 1, 128, None),
        (&[2, 67], 2, 2, 256, Some(37)),
        (&[23], 1, 1, 255, None),
        (&[97, 2], 10, 2, 8, None),
        (&[257, 11], 6, 2, 64, None),
        (&[7, 523], 2, 1, 8, Some(259)),
        (&[769], 1, 1, 20, None),
        (&[139, 163], 2, 1, 80, None),
        (&[101, 13], 2, 1, 192, None),
        (&[69, 2], 2, 1, 512, None),
        (&[3, 133], 1, 1, 259, Some(131)),
    ],
};

pub fn attend(dtype: DType, (records, heads, kv_heads, head_size, window): Shape, rate: Option<f32>) -> Case {
    let (positions, kv) = (positions(records), per_token(dtype, kv_heads * head_size));
    let dropout = rate.map(|rate| Dropout { rate: rate.into(), site: 2 });
    // Not the usual scale, which a kernel might assume.
    let op = Attention {
        heads,
        kv_heads,
        head_size,
        scale: (1.2 * share_of(head_size)).into(),
        cap: None,
        window,
        dropout,
        sinks: false,
        gaps: false,
    };
    let operands = Operands::tokens(positions.len()).unit(per_token(dtype, heads * head_size)).unit(kv).unit(kv);
    operands.indices(Rows::Tokens, &positions).keys_if(dropout.is_some()).to(op)
}

/// Scores all near 120 or all near -120, where a bare `exp` gives infinity or 0; and scores that climb along the record,
/// so that each tile of keys has a new maximum.
fn extreme_scores(dtype: DType) -> [Case; 3] {
    const HEAD_SIZE: usize = 9;
    let case = attend(dtype, (&[150, 20], 1, 1, HEAD_SIZE, None), None);
    let first_channels = |case: &Case, input: usize, value: fn(usize) -> f32| {
        case.edited(input, |x| x.iter_mut().step_by(HEAD_SIZE).enumerate().for_each(|(token, x)| *x = value(token)))
    };
    let case = Case { exponent: 120.0, ..first_channels(&case, 0, |_| 16.0) };
    [|_| 18.0, |_| -18.0, |token| token as f32 / 8.0].map(|key| first_channels(&case, 1, key))
}

/// The same case with its scores under a cap.
pub fn capped(case: Case, cap: f32) -> Case {
    let Op::Attention(op) = case.op else { panic!("{case} is not attention") };
    Case { op: Attention { cap: Some(cap.into()), ..op }.into(), ..case }
}

/// The same case with a sink for each head, some of which take most of the weight.
pub fn with_sinks(case: &Case) -> Case {
    let Op::Attention(op) = case.op else { panic!("{case} is not attention") };
    case.sequel()
        .all_of(case)
        .spread(Type::vector(case.types[0].dtype, op.heads), 2.0)
        .to(Attention { sinks: true, ..op })
}

/// Each token's position and gap, for records that are each a shared prompt and then responses of these lengths.
pub(super) fn shared(records: &[&[u32]]) -> (Vec<u32>, Vec<[u32; 2]>) {
    let (mut positions, mut gaps) = (Vec::new(), Vec::new());
    for (prompt, responses) in records.iter().filter_map(|record| record.split_first()) {
        let fork = positions.len() as u32 + prompt;
        positions.extend(0..*prompt);
        gaps.resize(positions.len(), [fork; 2]);
        for len in responses {
            let gap = [fork, positions.len() as u32];
            positions.extend(*prompt..prompt + len);
            gaps.resize(positions.len(), gap);
        }
    }
    (positions, gaps)
}

/// The same case, which has no sinks or dropout, with other positions and with gaps.
pub(super) fn with_gaps(case: &Case, (positions, gaps): (&[u32], &[[u32; 2]])) -> Case {
    let Op::Attention(op) = case.op else { panic!("{case} is not attention") };
    let operands = (0..3).fold(case.sequel(), |operands, input| operands.one_of(case, input));
    let bytes = Vec::from_iter(gaps.as_flattened().iter().flat_map(|row| row.to_ne_bytes()));
    let gaps = Array::from_bytes(DType::Index, gaps.len(), 2, &bytes);
    operands.indices(Rows::Tokens, positions).array(Port::Gaps.ty(0), gaps).to(Attention { gaps: true, ..op })
}

/// A shape's one length is the sum of its records'.
const SHARED: Sizes<(Shape, &[&[u32]])> = Sizes {
    quick: &[
        ((&[71], 2, 1, 64, Some(20)), &[&[27, 25, 9, 6], &[1, 2, 1]]),
        ((&[290], 1, 1, 128, None), &[&[9, 260, 21]]),
        // The last tile of queries skips the gap.
        ((&[263], 1, 1, 64, None), &[&[3, 253, 7]]),
        ((&[11], 2, 1, 256, None), &[&[4, 3, 4]]),
        ((&[11], 1, 1, 512, None), &[&[4, 3, 4]]),
    ],
    more: &[
        ((&[9], 2, 1, 8, None), &[&[0, 2, 3], &[1, 1, 1, 1]]),
        ((&[700], 2, 1, 8, None), &[&[3, 1, 1], &[130, 400, 140, 25]]),
        ((&[830], 1, 1, 64, None), &[&[5, 300, 70, 290, 140], &[25]]),
        // Windows leave tiles of their own responses behind.
        ((&[900], 1, 1, 64, Some(40)), &[&[20, 450, 430]]),
        ((&[560], 2, 2, 20, Some(70)), &[&[200, 150, 150, 3], &[7, 20, 30]]),
        ((&[150], 3, 1, 64, Some(1)), &[&[50, 50, 50]]),
    ],
};

fn shared_case(dtype: DType, (shape, records): (Shape, &[&[u32]])) -> Case {
    let (positions, gaps) = shared(records);
    with_gaps(&attend(dtype, shape, None), (&positions, &gaps))
}

/// With the dropout rate.
const WITH_SINKS: Sizes<(Shape, Option<f32>)> = Sizes {
    quick: &[
        ((RECORDS, 2, 1, 64, Some(20)), None),
        ((&[9, 2], 2, 1, 128, None), None),
        ((&[9, 2], 2, 1, 256, None), None),
        ((&[9, 2], 2, 1, 512, None), None),
    ],
    more: &[((&[], 2, 1, 8, None), None), ((&[17, 133], 6, 2, 20, None), Some(0.25))],
};

/// With the dropout rate and the cap. The low caps bend most scores, and the high one is far above them all.
const CAPPED: Sizes<(Shape, Option<f32>, f32)> = Sizes {
    quick: &[((RECORDS, 2, 1, 64, None), None, 1.5)],
    more: &[
        ((&[17, 33], 3, 1, 20, None), Some(0.25), 0.7),
        ((&[37, 49], 2, 1, 128, None), None, 50.0),
        ((&[2, 67], 2, 2, 256, Some(37)), None, 2.0),
    ],
};

fn ordinary(dtype: DType, scope: Scope) -> impl Iterator<Item = Case> {
    let capped = CAPPED.of(scope).map(move |(shape, rate, cap)| capped(attend(dtype, shape, rate), cap));
    let sunk = WITH_SINKS.of(scope).map(move |(shape, rate)| with_sinks(&attend(dtype, shape, rate)));
    SHAPES
        .of(scope)
        .flat_map(move |shape| [None, Some(0.25)].map(|rate| attend(dtype, shape, rate)))
        .chain(capped)
        .chain(sunk)
        .chain(SHARED.of(scope).map(move |sizes| shared_case(dtype, sizes)))
        .chain([with_sinks(&self::capped(shared_case(dtype, SHARED.quick[0]), 1.5))])
}

pub fn forward(dtype: DType, scope: Scope) -> Vec<Case> {
    ordinary(dtype, scope).chain(scope.if_full(|| extreme_scores(dtype))).collect()
}

/// The gradient of a forward case, for a random `dy`.
pub fn gradient_of(forward: &Case) -> Case {
    let Op::Attention(op) = forward.op else { panic!("{forward} is not attention") };
    let results = forward.outputs().into_iter().zip(forward.evaluate());
    let operands =
        results.fold(forward.sequel().unit(forward.types[0]), |operands, (ty, result)| operands.array(ty, result));
    Case { exponent: forward.exponent, ..operands.all_of(forward).to(AttentionGrad(op)) }
}

pub fn backward(dtype: DType, scope: Scope) -> Vec<Case> {
    // Large keys magnify the scores' gradients, which cancel; rounded to bf16 they would not, and no bound would be tight.
    let extremes = scope.if_full(|| extreme_scores(dtype)).filter(|_| dtype == DType::F32);
    ordinary(dtype, scope).chain(extremes).map(|forward| gradient_of(&forward)).collect()
}

/// With the rotated channels.
const ROTATED: Sizes<(Shape, usize)> = Sizes {
    quick: &[((RECORDS, 2, 1, 64, None), 64), ((&[9, 2], 2, 1, 128, None), 32)],
    more: &[
        (SHARED.quick[0].0, 64),
        ((&[], 2, 1, 8, None), 8),
        ((&[17, 5], 3, 1, 21, Some(4)), 6),
        ((&[131, 3], 2, 2, 80, None), 80),
    ],
};

pub fn rotated_backward(dtype: DType, scope: Scope) -> Vec<Case> {
    let case = |(shape @ (records, ..), rotated): (Shape, usize)| {
        let forward = match shape.4 {
            Some(20) => shared_case(dtype, SHARED.quick[0]),
            _ => attend(dtype, shape, None),
        };
        let plain = gradient_of(&if rotated == 6 { with_sinks(&forward) } else { forward });
        let Op::AttentionGrad(AttentionGrad(op)) = plain.op else { panic!("{plain} is not attention's gradient") };
        let table = Type::matrix(DType::F32, records.iter().copied().max().unwrap_or(1), rotated);
        plain.sequel().floats(table, |_, random| random.between(-0.7, 0.7)).all_of(&plain).to(AttentionRopeGrad(op))
    };
    ROTATED.of(scope).map(case).collect()
}

/// A gradient is rounded before it is rotated.
pub fn rotated_noise(case: &Case, output: usize) -> Option<f64> {
    let Op::AttentionRopeGrad(AttentionRopeGrad(op)) = case.op else { panic!("{case} is not a rotated gradient") };
    let (types, inputs) = (case.types[1..].to_vec(), case.inputs[1..].to_vec());
    Some(
        backward_noise(&Case { op: AttentionGrad(op).into(), types, inputs, ..*case }, output)?
            + narrowing(case.types[1].dtype),
    )
}

pub fn forward_noise(case: &Case, output: usize) -> Option<f64> {
    let Op::Attention(op) = case.op else { panic!("{case} is not attention") };
    Some(softmax(case, op.head_size, case.tokens()) + if output == 0 { narrowing(case.types[0].dtype) } else { 0.0 })
}

/// Twice the forward op's chain: the scores again, then the probabilities' gradients. A query's score gradients sum to
/// 0, so what the keys share drops out of `dq` but still multiplies its error.
pub fn backward_noise(case: &Case, output: usize) -> Option<f64> {
    let Op::AttentionGrad(AttentionGrad(op)) = case.op else { panic!("{case} is not attention's gradient") };
    let largest_key = case.inputs[4].to_f32().into_iter().map(f32::abs).fold(0.0, f32::max);
    let gain = if output == 0 { f64::from(op.scale.0 * largest_key).max(1.0) } else { 1.0 };
    Some(2.0 * gain * softmax(case, op.head_size, case.tokens()) + narrowing(case.types[0].dtype))
}
