//! Ops over flat groups. Their operands are f32, so the activations' type picks the working copy's, or the data's size.

use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::op::{MomentFormat, SquareSum, Update, Zero};
use ftc_ir::{DType, Type};
use ftc_reference::Array;
use ftc_reference::moments::{self, Moment};

use crate::case::{Case, Operands, per_scored, per_token};
use crate::random::Random;
use crate::scope::{Scope, Sizes};

const LENGTHS: Sizes<usize> = Sizes { quick: &[4112], more: &[1, 7, 64, 1031, 16_385, 150_001] };

pub fn zero(dtype: DType, scope: Scope) -> Vec<Case> {
    let types =
        LENGTHS.of(scope).map(|len| Type::vector(dtype, len)).chain([per_token(dtype, 3), per_scored(dtype, 3)]);
    types.map(|ty| Operands::new(7, 0).to(Zero(ty))).collect()
}

pub fn square_sum(dtype: DType, scope: Scope) -> Vec<Case> {
    let deviation = if dtype == DType::F32 { 1.0 } else { 0.01 };
    let sum = Operands::tokens(0).floats(Type::vector(DType::F32, 2), |part, _| [0.75, 0.25][part]);
    LENGTHS.of(scope).map(|len| sum.clone().spread(Type::vector(DType::F32, len), deviation).to(SquareSum)).collect()
}

/// On moments that earlier steps could have left.
pub(super) fn later_step(op: Update) -> Case {
    let len = if op.moments == MomentFormat::F32 { LENGTHS.quick[0] } else { 65 * MomentFormat::BLOCK };
    let (state, mut random) = (Type::vector(DType::F32, len), Random::new(len));
    let moment = |operands: Operands, moment: Moment| {
        let least = if moment == Moment::Mean { -2.0 } else { 0.1 };
        // The first block is as it is before any step.
        let values = Vec::from_iter((0..len).map(|i| f32::from(i >= MomentFormat::BLOCK) * random.between(least, 2.0)));
        let ty = op.moments.ty(len);
        operands.array(
            ty,
            match op.moments {
                MomentFormat::F32 => Array::from_f32(ty.dtype, 1, len, &values),
                MomentFormat::EightBit => {
                    Array::from_bytes(ty.dtype, 1, ty.cols, &moments::encoded(moment, &values, 0))
                }
            },
        )
    };
    Moment::BOTH[..op.states() - 2].iter().copied().fold(Operands::tokens(0).unit(state).unit(state), moment).to(op)
}

pub fn update(dtype: DType, scope: Scope) -> Vec<Case> {
    let (beta, weight_decay, moments) = (0.9.into(), 0.1.into(), MomentFormat::F32);
    let adamw = Optimizer::AdamW { betas: [beta, 0.999.into()], eps: 0.1.into(), weight_decay };
    let others = [
        (adamw, MomentFormat::EightBit),
        (Optimizer::Momentum { beta, nesterov: true }, moments),
        (Optimizer::Momentum { beta, nesterov: false }, moments),
        (Optimizer::Descent { weight_decay }, moments),
    ];
    // Decay ends within shard 2.
    let later =
        |(optimizer, moments)| later_step(Update { optimizer, decay_end: 10_240, working: Some(dtype), moments });
    let mut cases = Vec::from(others.map(later));
    for (len, working) in LENGTHS.of(scope).flat_map(|len| [(len, None), (len, Some(dtype))]) {
        let state = Type::vector(DType::F32, len);
        // Some weights have no gradient, as the rows of unseen tokens do.
        let operands = Operands::tokens(0).unit(state).floats(state, |i, random| (i % 5).min(1) as f32 * random.bell());
        cases.push(operands.clone().to(Update { optimizer: Optimizer::Sgd, decay_end: 0, working, moments }));
        // Decay ends before shard 2, within it, or after it. A large `eps` shows on which side of the root it is.
        for (step, eps, decay_end) in [(1, 1e-8, 2 * len + len / 3), (3, 0.1, len), (100_000, 1e-3, 4 * len)] {
            let (beta1, beta2, weight_decay) = (0.9.into(), 0.999.into(), 0.1.into());
            let optimizer = Optimizer::AdamW { betas: [beta1, beta2], eps: eps.into(), weight_decay };
            let history = f32::from(step > 1);
            let mut operands =
                operands.clone().spread(state, history).floats(state, |_, random| history * random.between(0.1, 2.0));
            operands.scalars.step = step;
            cases.push(operands.to(Update { optimizer, decay_end, working, moments }));
        }
    }
    cases
}
