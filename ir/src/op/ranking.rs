//! Objectives that compare a record's responses: RRHF and DPO. They sit between the head's scores and its gradient.
//!
//! `responses` gives each scored row the number of its response within its record. A run of equal numbers is one
//! response, and a number below the last starts a record. `scores` repeats each response's score in all its rows.

use std::ops::Range;

use super::typing::{exactly, expect, indices};
use super::{Definition, Tape, Typing, settings, text};
use crate::{DType, Real, Rows, Type};

settings! {
    pub enum Ranking {
        /// With `p` a response's log-probability over its length to the `length_penalty`: `weight · Σ max(0, p_worse -
        /// p_better)` over pairs of unequal score, plus the mean negative log-probability of the first best response.
        Rrhf { weight: Real, length_penalty: Real },
        /// For a chosen and a rejected response, whose scores are their log-probabilities under the starting model:
        /// `-log σ(beta · (gain_chosen - gain_rejected))`.
        Dpo { beta: Real },
    }

    /// `(totals, logp, responses, scores) -> totals + loss_weight · Σ over records of [loss, margin, accuracy]`.
    pub struct RankLoss(pub Ranking);

    /// `(logp, responses, scores) -> dlogp`, the gradient of the first total.
    pub struct RankLossGrad(pub Ranking);
}

text! {
    Ranking: |ranking| match ranking {
        Ranking::Rrhf { weight, length_penalty } => format!("rrhf, weight {weight}, length penalty {length_penalty}"),
        Ranking::Dpo { beta } => format!("dpo, beta {beta}"),
    };
    RankLoss: |op| format!("rank_loss<{}>", op.0);
    RankLossGrad: |_| "rank_loss_grad";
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

    /// Shows `visit` each record's responses, with its loss, margin and accuracy. `None` if the numbers are invalid.
    ///
    /// It is a few operations for each row, so the CPU's kernel and the evaluation both use it as it is.
    pub fn judge(
        self,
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
                (Self::Dpo { beta }, [chosen, rejected]) => dpo(chosen, rejected, beta.0.into()),
                (Self::Dpo { .. }, _) => return None,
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

fn dpo(chosen: &mut Response, rejected: &mut Response, beta: f64) -> [f64; 3] {
    let margin = beta * ((chosen.log_prob - chosen.score) - (rejected.log_prob - rejected.score));
    rejected.slope = beta / (1.0 + margin.exp());
    chosen.slope = -rejected.slope;
    [(-margin.abs()).exp().ln_1p() - margin.min(0.0), margin, f64::from(margin > 0.0)]
}

impl RankLoss {
    pub const TOTALS: Type = crate::port::Port::Loss.ty(0);
}

impl Definition for RankLoss {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [totals, operands @ ..] = exactly::<4>(inputs)?;
        expect("the totals", totals, Self::TOTALS)?;
        RankLossGrad(self.0).infer(&operands).map(|_| vec![totals])
    }

    fn overwrites(&self, _output: usize) -> Option<usize> {
        Some(0)
    }

    fn keeps_f32(&self, _input: usize) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.derive(1, RankLossGrad(self.0), &tape.inputs()[1..]);
        Some(())
    }
}

impl Definition for RankLossGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([logp, responses, scores], per_row) = (exactly(inputs)?, Type::new(DType::F32, Rows::Scored, 1));
        expect("the log-probabilities", logp, per_row)?;
        expect("the response numbers", responses, indices(Rows::Scored))?;
        expect("the scores", scores, per_row)?;
        Ok(vec![per_row])
    }
}
