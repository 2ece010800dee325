//! Ops over flat groups. Their operands are f32, so the activations' type picks the working copy's, or the data's size.

use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::op::{SquareSum, Update, Zero};
use ftc_ir::{DType, Type};

use crate::case::{Case, Operands, per_scored, per_token};
use crate::scope::{Scope, Sizes};

const LENGTHS: Sizes<usize> = Sizes { quick: &[4112], more: &[1, 7, 64, 1031, 16_385, 150_001] };

pub fn zero(dtype: DType, scope: Scope) -> Vec<Case> {
    let types =
        LENGTHS.of(scope).map(|len| Type::vector(dtype, len)).chain([per_token(dtype, 3), per_scored(dtype, 3)]);
    types.map(|ty| Operands::new(7, 0).to(Zero(ty))).collect()
}

pub fn square_sum(dtype: DType, scope: Scope) -> Vec<Case> {
    let deviation = if dtype == DType::F32 { 1.0 } else { 0.01 };
    let sum = Operands::tokens(0).floats(Type::vector(DType::F32, 1), |_, _| 0.75);
    LENGTHS.of(scope).map(|len| sum.clone().spread(Type::vector(DType::F32, len), deviation).to(SquareSum)).collect()
}

/// On moments that earlier steps could have left.
pub(super) fn later_step(op: Update) -> Case {
    let state = Type::vector(DType::F32, LENGTHS.quick[0]);
    let moment = |operands: Operands, _| operands.floats(state, |_, random| random.between(0.1, 2.0));
    (2..op.states()).fold(Operands::tokens(0).unit(state).unit(state), moment).to(op)
}

pub fn update(dtype: DType, scope: Scope) -> Vec<Case> {
    let mut cases = vec![];
    for (len, working) in LENGTHS.of(scope).flat_map(|len| [(len, None), (len, Some(dtype))]) {
        let state = Type::vector(DType::F32, len);
        // Some weights have no gradient, as the rows of unseen tokens do.
        let operands = Operands::tokens(0).unit(state).floats(state, |i, random| (i % 5).min(1) as f32 * random.bell());
        cases.push(operands.clone().to(Update { optimizer: Optimizer::Sgd, decay_end: 0, working }));
        // Decay ends before shard 2, within it, or after it. A large `eps` shows on which side of the root it is.
        for (step, eps, decay_end) in [(1, 1e-8, 2 * len + len / 3), (3, 0.1, len), (100_000, 1e-3, 4 * len)] {
            let (beta1, beta2, weight_decay) = (0.9.into(), 0.999.into(), 0.1.into());
            let optimizer = Optimizer::AdamW { betas: [beta1, beta2], eps: eps.into(), weight_decay };
            let history = f32::from(step > 1);
            let mut operands =
                operands.clone().spread(state, history).floats(state, |_, random| history * random.between(0.1, 2.0));
            operands.scalars.step = step;
            cases.push(operands.to(Update { optimizer, decay_end, working }));
        }
    }
    cases
}
