//! The output head, a chunk of rows at a time, and the loss.

use ftc_ir::op::{HeadLogProbs, Layout};
use ftc_ir::{ALIGNMENT, DType};

use super::norm::add_column_sums;
use crate::BadIndex;
use crate::gemm::Gemm;
use crate::indices::checked_indices;
use crate::view::{View, even_size, pieces};
use crate::workers::Workers;

/// What the head ops have in common. Each asks for its own part of the work.
pub struct Head {
    pub chunk: usize,
    pub cap: Option<f32>,
    pub hidden: View,
    pub weight: View,
    pub targets: View,
    pub bias: Option<View>,
    pub workspace: *mut u8,
    pub softmax: Softmax,
    pub gradient: Option<Gradient>,
}

#[derive(Clone, Copy)]
pub enum Softmax {
    /// Each row's log-sum-exp, from the forward pass.
    Known(View),
    Wanted {
        logp: View,
        lse: Option<View>,
        lead: Option<View>,
    },
}

#[derive(Clone, Copy)]
pub struct Gradient {
    /// An f32 for each row.
    pub dlogp: View,
    pub dhidden: View,
    pub weight_sum: Option<View>,
    pub bias_sum: Option<View>,
}

impl Head {
    pub unsafe fn sweep(self, workers: &mut Workers, gemm: &mut Gemm) -> Result<(), BadIndex> {
        let Self { chunk, cap, hidden, weight, softmax, gradient, .. } = self;
        // SAFETY: the targets are an operand.
        let targets = unsafe { checked_indices(self.targets, weight.rows)? };
        let table = workers.kernels.of(weight.dtype);
        // Every chunk streams the whole weight, which a short last one would not repay.
        let chunk = even_size(hidden.rows, chunk, 1);
        let pitch = HeadLogProbs::pitch(weight.rows);
        let logits = View::dense(self.workspace, DType::F32, chunk, pitch);
        let after_logits = self.workspace.wrapping_add((chunk * logits.row_bytes()).next_multiple_of(ALIGNMENT));
        let dlogits = View::dense(after_logits, weight.dtype, chunk, pitch);

        for rows in pieces(0..hidden.rows, chunk) {
            let [logits, dlogits] = [logits, dlogits].map(|matrix| matrix.cut(0..rows.len(), 0..weight.rows));
            let hidden = hidden.cut_rows(rows.clone());
            // SAFETY: the workspace holds a chunk of logits and, if there is a gradient, one of theirs. The targets
            // are checked, and each row is one task's alone.
            unsafe {
                gemm.single(workers, Layout::Nt, [hidden, weight], (None, self.bias), logits);
                workers.split_rows(logits, &|own| {
                    for (own, row) in own.map(|own| (own, rows.start + own)) {
                        let (logits, target) = (logits.cut_row(own), targets[row] as usize);
                        cap.into_iter().for_each(|cap| (table.softmax.cap)(logits, cap));
                        let lse = match softmax {
                            Softmax::Known(lse) => *lse.row(row),
                            Softmax::Wanted { logp, lse, lead } => {
                                let exact = (table.softmax.log_sum_exp)(logits);
                                *logp.row(row) = (f64::from(*logits.row::<f32>(0).add(target)) - exact) as f32;
                                if let Some(lse) = lse {
                                    *lse.row(row) = exact as f32;
                                }
                                if let Some(lead) = lead {
                                    *lead.row(row) = lead_of(logits.elements(), target);
                                }
                                exact as f32
                            }
                        };
                        if let Some(Gradient { dlogp, .. }) = gradient {
                            (table.typed.logits_grad)(logits, cap, lse, target, *dlogp.row(row), dlogits.cut_row(own));
                        }
                    }
                });
                if let Some(Gradient { dhidden, weight_sum, bias_sum, .. }) = gradient {
                    gemm.single(workers, Layout::Nn, [dlogits, weight], (None, None), dhidden.cut_rows(rows));
                    if let Some(sum) = weight_sum {
                        gemm.single(workers, Layout::Tn, [dlogits, hidden], (Some(sum), None), sum);
                    }
                    if let Some(sum) = bias_sum {
                        add_column_sums(workers, dlogits, None, sum);
                    }
                }
            }
        }
        Ok(())
    }
}

/// It may lose a NaN, which the row's log-probability shows.
fn lead_of(logits: &[f32], target: usize) -> f32 {
    const LANES: usize = 16;
    let larger = |largest: f32, logit: &f32| if *logit > largest { *logit } else { largest };
    // Maxima side by side vectorize, where one long chain does not.
    let mut lanes = [f32::MIN; LANES];
    for others in [&logits[..target], &logits[target + 1..]] {
        let (whole, rest) = others.as_chunks::<LANES>();
        for logits in whole {
            lanes = std::array::from_fn(|lane| larger(lanes[lane], &logits[lane]));
        }
        lanes[0] = rest.iter().fold(lanes[0], larger);
    }
    logits[target] - lanes.iter().fold(f32::MIN, larger)
}

pub unsafe fn sft_loss(loss_weight: f32, logp: View, loss: View) {
    // SAFETY: the operand is a column of f32, and the loss is the first of three.
    unsafe {
        let total: f64 = logp.elements::<f32>().iter().map(|&logp| f64::from(logp)).sum();
        *loss.row::<f32>(0) = (f64::from(*loss.row::<f32>(0)) - f64::from(loss_weight) * total) as f32;
    }
}

pub unsafe fn sft_loss_grad(loss_weight: f32, dlogp: View) {
    // SAFETY: the result is a column of f32.
    (0..dlogp.rows).for_each(|row| unsafe { *dlogp.row(row) = -loss_weight });
}
