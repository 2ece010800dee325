//! The output head and the loss.

use ftc_ir::op::{HeadGrad, HeadLoss, HeadScores, SftLoss, SftLossGrad};
use ftc_ir::{DType, Rows, Type};

use crate::case::{Case, Operands, per_scored, share_of};

/// `(scored rows, hidden size, vocabulary, chunk, the logits' deviation)`. At 40, `exp` of a bare logit overflows.
const HEADS: [(usize, usize, usize, usize, f32); 12] = [
    (0, 8, 11, 4, 2.0),
    (1, 1, 1, 1, 2.0),
    (1, 20, 257, 64, 2.0),
    (5, 7, 3, 1, 2.0),
    (16, 32, 64, 8, 2.0),
    (23, 17, 101, 7, 2.0),
    (13, 24, 131, 5, 40.0),
    (67, 65, 1031, 32, 2.0),
    (7, 1031, 37, 3, 2.0),
    (11, 16, 8209, 4, 2.0),
    (263, 33, 259, 257, 2.0),
    (37, 64, 264, 16, 2.0),
];

pub fn scores(dtype: DType) -> Vec<Case> {
    let case = |(scored, hidden, vocabulary, chunk, logit): (usize, usize, usize, usize, f32)| {
        // A unit weight gives the hidden state a unit gradient.
        let operands = Operands::new(scored + 3, scored).spread(per_scored(dtype, hidden), logit * share_of(hidden));
        let operands = operands.unit(Type::matrix(dtype, vocabulary, hidden)).ids(Rows::Scored, vocabulary);
        Case { exponent: logit.into(), ..operands.to(HeadScores { chunk }) }
    };
    HEADS.map(case).into()
}

/// Each forward case with its chunk, for a frozen and for a trained weight.
fn variants(dtype: DType) -> impl Iterator<Item = (Case, usize, bool)> {
    scores(dtype)
        .into_iter()
        .zip(HEADS)
        .flat_map(|(case, (.., chunk, _))| [(case.clone(), chunk, false), (case, chunk, true)])
}

pub fn gradient(dtype: DType) -> Vec<Case> {
    let case = |(forward, chunk, trains_weight): (Case, usize, bool)| {
        let (per_row, sum) = (per_scored(DType::F32, 1), forward.types[1].with_dtype(DType::F32));
        let operands = forward.sequel().unit(per_row).array(per_row, forward.evaluate().remove(1)).all_of(&forward);
        Case {
            exponent: forward.exponent,
            ..operands.unit_if(trains_weight, sum).to(HeadGrad { chunk, trains_weight })
        }
    };
    variants(dtype).map(case).collect()
}

pub fn fused(dtype: DType) -> Vec<Case> {
    let case = |(forward, chunk, trains_weight): (Case, usize, bool)| {
        let operands =
            forward.sequel().all_of(&forward).unit_if(trains_weight, forward.types[1].with_dtype(DType::F32));
        Case { exponent: forward.exponent, ..operands.to(HeadLoss { chunk, trains_weight }) }
    };
    variants(dtype).map(case).collect()
}

/// The loss is f32 at every precision, so the type only varies the rows.
fn scored_rows(dtype: DType) -> [Operands; 5] {
    [0, 1, 7, 67, 4099].map(|scored| scored * dtype.size() / 2).map(|scored| Operands::new(scored + 2, scored))
}

pub fn sft_loss(dtype: DType) -> Vec<Case> {
    let case = |operands: Operands| {
        let loss = operands.unit(ftc_ir::op::RankLoss::TOTALS);
        loss.floats(per_scored(DType::F32, 1), |_, random| random.between(-9.0, 0.0)).to(SftLoss)
    };
    scored_rows(dtype).map(case).into()
}

pub fn sft_loss_grad(dtype: DType) -> Vec<Case> {
    scored_rows(dtype).map(|operands| operands.unit(per_scored(DType::F32, 1)).to(SftLossGrad)).into()
}
