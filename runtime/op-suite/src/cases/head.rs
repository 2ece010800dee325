//! The output head and the loss.

use ftc_ir::op::{HeadGrad, HeadLogProbs, HeadLoss, LogitMargins, Op, SftLoss, SftLossGrad};
use ftc_ir::{DType, Rows, Type};

use crate::case::{Case, Operands, per_scored, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::{narrowing, softmax, sum};

/// `(scored rows, hidden size, vocabulary, chunk, the logits' deviation)`. At 40, `exp` of a bare logit overflows.
const HEADS: Sizes<(usize, usize, usize, usize, f32)> = Sizes {
    quick: &[(19, 64, 72, 16, 2.0)],
    more: &[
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
    ],
};

/// Each forward case with its op. Every other one has a bias, and every third a cap.
fn heads(dtype: DType, scope: Scope) -> impl Iterator<Item = (Case, HeadLogProbs)> {
    HEADS.of(scope).enumerate().map(move |(number, (scored, hidden, vocabulary, chunk, logit))| {
        let op = HeadLogProbs {
            chunk,
            bias: number % 2 == 1,
            cap: (number % 3 == 0).then_some([3.0, 30.0][number / 6 % 2].into()),
        };
        // A unit weight gives the hidden state a unit gradient.
        let operands = Operands::new(scored + 3, scored).spread(per_scored(dtype, hidden), logit * share_of(hidden));
        let operands = operands.unit(Type::matrix(dtype, vocabulary, hidden)).ids(Rows::Scored, vocabulary);
        (Case { exponent: logit.into(), ..operands.unit_if(op.bias, Type::vector(dtype, vocabulary)).to(op) }, op)
    })
}

pub fn scores(dtype: DType, scope: Scope) -> Vec<Case> {
    heads(dtype, scope).map(|(case, _)| case).collect()
}

/// Random targets seldom lead, so in each case's twin the first row's target has the hidden state's signs for weights.
pub fn leads(dtype: DType, scope: Scope) -> Vec<Case> {
    let twins = |(case, op): (Case, HeadLogProbs)| {
        let case = Case { op: LogitMargins(op).into(), ..case };
        let (hidden, width) = (case.inputs[0].to_f32(), case.inputs[0].cols());
        let leading = case.inputs[2].indices().first().map(|target| {
            let signs = hidden[..width].iter().map(|value| value.signum());
            case.edited(1, |weight| {
                weight[*target as usize * width..].iter_mut().zip(signs).for_each(|(to, sign)| *to = sign)
            })
        });
        leading.into_iter().chain([case])
    };
    heads(dtype, scope).flat_map(twins).collect()
}

/// For a frozen and for a trained head: the operands that `start` gives, the forward ones, and the sums.
fn variants(
    dtype: DType,
    scope: Scope,
    start: impl Fn(&Case) -> Operands,
    op: impl Fn(HeadLogProbs, bool) -> Op,
) -> Vec<Case> {
    let cases = heads(dtype, scope).flat_map(|(forward, scores)| {
        [false, true].map(|trains| {
            let sums = forward.types[1..].iter().step_by(2).filter(|_| trains).map(|ty| ty.with_dtype(DType::F32));
            let operands = sums.fold(start(&forward).all_of(&forward), Operands::unit);
            Case { exponent: forward.exponent, ..operands.to(op(scores, trains)) }
        })
    });
    cases.collect()
}

pub fn gradient(dtype: DType, scope: Scope) -> Vec<Case> {
    let per_row = per_scored(DType::F32, 1);
    let start = |forward: &Case| forward.sequel().unit(per_row).array(per_row, forward.evaluate().remove(1));
    variants(dtype, scope, start, |HeadLogProbs { chunk, bias, cap }, trains_weight| {
        HeadGrad { chunk, bias, cap, trains_weight }.into()
    })
}

pub fn fused(dtype: DType, scope: Scope) -> Vec<Case> {
    let op = |HeadLogProbs { chunk, bias, cap }, trains_weight| HeadLoss { chunk, bias, cap, trains_weight }.into();
    variants(dtype, scope, Case::sequel, op)
}

/// The loss is f32 at every precision, so the type only varies the rows.
fn scored_rows(dtype: DType, scope: Scope) -> impl Iterator<Item = Operands> {
    const SCORED: Sizes<usize> = Sizes { quick: &[67], more: &[0, 1, 7, 4099] };
    SCORED.of(scope).map(move |scored| scored * dtype.size() / 2).map(|scored| Operands::new(scored + 2, scored))
}

pub fn sft_loss(dtype: DType, scope: Scope) -> Vec<Case> {
    let case = |operands: Operands| {
        let loss = operands.unit(ftc_ir::op::RankLoss::TOTALS);
        loss.floats(per_scored(DType::F32, 1), |_, random| random.between(-9.0, 0.0)).to(SftLoss)
    };
    scored_rows(dtype, scope).map(case).collect()
}

pub fn sft_loss_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    scored_rows(dtype, scope).map(|operands| operands.unit(per_scored(DType::F32, 1)).to(SftLossGrad)).collect()
}

/// `weight` is the number of that operand.
fn noise(case: &Case, weight: usize, gradient: bool) -> Option<f64> {
    let (weight, scored) = (&case.inputs[weight], case.scalars.extent.scored);
    Some(
        softmax(case, weight.cols(), weight.rows())
            + if gradient { sum(scored) + narrowing(weight.dtype()) } else { 0.0 },
    )
}

pub fn scores_noise(case: &Case, _: usize) -> Option<f64> {
    noise(case, 1, false)
}

pub fn gradient_noise(case: &Case, _: usize) -> Option<f64> {
    noise(case, 3, true)
}

pub fn fused_noise(case: &Case, output: usize) -> Option<f64> {
    noise(case, 1, output > 0)
}
