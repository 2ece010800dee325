//! Objectives that compare a record's responses. They sit between the head's scores and its gradient.
//!
//! `responses` gives each scored row the number of its response within its record. A run of equal numbers is one
//! response, and a number below the last starts a record. `scores` repeats each response's score in all its rows.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::typing::{exactly, expect, indices, require};
use super::{Definition, Effect, Tape, Typing, text};
use crate::formula::{Expr, Formula};
use crate::{DType, Real, Rows, Type};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Ranking {
    /// With `p` a response's log-probability over its length to the `length_penalty`: `weight · Σ max(0, p_worse -
    /// p_better)` over pairs of unequal score, plus the mean negative log-probability of the first best response.
    Rrhf { weight: Real, length_penalty: Real },
    /// From the [`ResponseSums`] of a chosen and a rejected response to the loss, the margin, and the loss's derivative
    /// by the log-probability of each. Their scores are their log-probabilities under the reference model.
    Pair(Formula),
}

/// `(totals, logp, responses, scores) -> totals + loss_weight · Σ over records of [loss, margin, accuracy]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RankLoss(pub Ranking);

/// `(logp, responses, scores) -> dlogp`, the gradient of the first total.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RankLossGrad(pub Ranking);

text! {
    Ranking: |ranking| match ranking {
        Ranking::Rrhf { weight, length_penalty } => format!("Rrhf(weight: {weight}, length_penalty: {length_penalty})"),
        Ranking::Pair(formula) => formula.name.clone(),
    };
    RankLoss: |op| format!("rank_loss<{}>", op.0);
    RankLossGrad: |_| "rank_loss_grad";
}

/// What a loss on pairs knows of a response's trained tokens.
#[derive(Clone, Copy)]
pub struct ResponseSums<'a> {
    pub log_prob: Expr<'a>,
    /// `log_prob` less that under the reference model, which is only scored for a loss that reads this.
    pub log_ratio: Expr<'a>,
    pub tokens: Expr<'a>,
}

impl<'a> ResponseSums<'a> {
    /// The log-probability of a token.
    pub fn mean(self) -> Expr<'a> {
        self.log_prob / self.tokens
    }
}

/// One response, and what its record's loss makes of it.
#[derive(Clone, Debug, Default)]
pub struct Response {
    pub rows: Range<usize>,
    pub log_prob: f64,
    score: f64,
    /// The loss's derivative by `log_prob`.
    pub slope: f64,
}

impl Ranking {
    /// Responses in one record, at most.
    pub const MAX_RESPONSES: usize = 32;

    /// `define` gives the loss and the margin of a chosen and a rejected response. `name` is as a spec has it.
    pub fn pair(
        name: String,
        define: impl for<'a> FnOnce(ResponseSums<'a>, ResponseSums<'a>) -> [Expr<'a>; 2],
    ) -> Self {
        let forward = Formula::new("", |inputs: [_; 6]| {
            let sums =
                |at: usize| ResponseSums { log_prob: inputs[at], log_ratio: inputs[at + 1], tokens: inputs[at + 2] };
            define(sums(0), sums(3))
        });
        Self::Pair(Formula::new(name, |inputs: [_; 6]| {
            let (results, derivatives) = forward.with_derivatives(&inputs);
            // A log-ratio moves with its log-probability.
            let slope = |at: usize| derivatives[at..at + 2].iter().flatten().copied().reduce(|a, b| a + b);
            let [chosen, rejected] = [0, 3].map(|at| slope(at).unwrap_or_else(|| inputs[0].constant(0.0)));
            [results[0], results[1], chosen, rejected]
        }))
    }

    pub fn check(&self) -> Result<(), String> {
        let Self::Pair(formula) = self else { return Ok(()) };
        formula.check()?;
        require((formula.inputs, formula.results.len()) == (6, 4), "the formula is not one of a pair")
    }

    /// Whether the responses must be scored under the model as it starts.
    pub fn needs_reference(&self) -> bool {
        matches!(self, Self::Pair(formula) if formula.reads(1) || formula.reads(4))
    }

    /// Shows `visit` each record's responses, with its loss, margin and accuracy. `None` if the numbers are invalid.
    ///
    /// It is a few operations for each row, so the CPU's kernel and the evaluation both use it as it is.
    pub fn loss_and_grad(
        &self,
        (log_probs, numbers, scores): (&[f32], &[u32], &[f32]),
        mut visit: impl FnMut(&[Response], [f64; 3]),
    ) -> Option<()> {
        let (mut responses, mut end) = (<[Response; Self::MAX_RESPONSES]>::default(), 0);
        for record in numbers.chunk_by(|a, b| a <= b) {
            let mut count = 0;
            for run in record.chunk_by(|a, b| a == b) {
                ((run[0] as usize) < Self::MAX_RESPONSES).then_some(())?;
                let rows = end..end + run.len();
                let log_prob = log_probs[rows.clone()].iter().copied().map(f64::from).sum();
                responses[count] = Response { log_prob, score: scores[end].into(), slope: 0.0, rows };
                (count, end) = (count + 1, end + run.len());
            }
            let figures = match (self, &mut responses[..count]) {
                (Self::Rrhf { weight, length_penalty }, all) => rrhf(all, weight.0.into(), length_penalty.0.into()),
                (Self::Pair(formula), [chosen, rejected]) => pair(formula, chosen, rejected),
                (Self::Pair(_), _) => return None,
            };
            visit(&responses[..count], figures);
        }
        Some(())
    }
}

/// The margin is the mean lead of the better response of a pair, and the accuracy the share of pairs that it leads.
fn rrhf(responses: &mut [Response], weight: f64, length_penalty: f64) -> [f64; 3] {
    let share = |response: &Response| (response.rows.len() as f64).powf(-length_penalty);
    let (mut loss, mut leads, mut right, mut pairs, mut best) = (0.0, 0.0, 0.0, 0.0, 0);
    for better in 0..responses.len() {
        for worse in 0..responses.len() {
            let (high, low) = (&responses[better], &responses[worse]);
            if low.score < high.score {
                let (high_share, low_share) = (share(high), share(low));
                let lead = high.log_prob * high_share - low.log_prob * low_share;
                (leads, right, pairs) = (leads + lead, right + f64::from(lead > 0.0), pairs + 1.0);
                if lead < 0.0 || lead.is_nan() {
                    loss -= weight * lead;
                    responses[better].slope -= weight * high_share;
                    responses[worse].slope += weight * low_share;
                }
            }
        }
        best = if responses[better].score > responses[best].score { better } else { best };
    }
    let best = &mut responses[best];
    best.slope -= 1.0 / best.rows.len() as f64;
    let pairs = f64::max(pairs, 1.0);
    [loss - best.log_prob / best.rows.len() as f64, leads / pairs, right / pairs]
}

fn pair(formula: &Formula, chosen: &mut Response, rejected: &mut Response) -> [f64; 3] {
    let sums = [&chosen, &rejected].map(|it| [it.log_prob, it.log_prob - it.score, it.rows.len() as f64]);
    let mut results = formula.evaluate(sums.as_flattened());
    let (loss, margin);
    [loss, margin, chosen.slope, rejected.slope] = std::array::from_fn(|_| results.next().unwrap_or(f64::NAN));
    [loss, margin, f64::from(margin > 0.0)]
}

impl RankLoss {
    pub const TOTALS: Type = crate::port::Port::Loss.ty(0);
}

impl Definition for RankLoss {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [totals, operands @ ..] = exactly::<4>(inputs)?;
        expect("the totals", totals, Self::TOTALS)?;
        RankLossGrad(self.0.clone()).infer(&operands).map(|_| vec![totals])
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::LOSS
    }

    fn keeps_f32(&self, _input: usize) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.derive(1, RankLossGrad(self.0.clone()), &tape.inputs()[1..]);
        Some(())
    }
}

impl Definition for RankLossGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        self.0.check()?;
        let ([logp, responses, scores], per_row) = (exactly(inputs)?, Type::new(DType::F32, Rows::Scored, 1));
        expect("the log-probabilities", logp, per_row)?;
        expect("the response numbers", responses, indices(Rows::Scored))?;
        expect("the scores", scores, per_row)?;
        Ok(vec![per_row])
    }
}
