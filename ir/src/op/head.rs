//! The output head and the loss. Logits exist only for a chunk of rows at a time, in the op's workspace.
//!
//! An objective sits between two ops: the head gives each row's log-probability, the objective turns those into a
//! loss and row weights, and the head's gradient recomputes the chunks. Where the row weights are known beforehand,
//! as in SFT, [`HeadLoss`] does both in one sweep.

use super::typing::{exactly, expect, float, indices, require, table, with_optional};
use super::{Definition, Tape, Typing, settings, text};
use crate::{ALIGNMENT, DType, Extent, Rows, Type};

settings! {
    /// `(hidden, weight, targets) -> (log p(target), log-sum-exp)`, both f32, from f32 logits.
    pub struct HeadScores {
        /// Rows whose logits exist at one time.
        pub chunk: usize,
    }

    /// `(dlogp, lse, hidden, weight, targets, [sum]) -> (dhidden, [sum + dweight])`.
    pub struct HeadGrad {
        pub chunk: usize,
        pub trains_weight: bool,
    }

    /// `(hidden, weight, targets, [sum]) -> (log p(target), dhidden, [sum + dweight])` for `dlogp = -loss_weight`.
    pub struct HeadLoss {
        pub chunk: usize,
        pub trains_weight: bool,
    }

    /// `(totals, logp) -> totals`, with `loss_weight · Σ logp` taken from the first, which is the loss.
    pub struct SftLoss;

    /// `(logp) -> -loss_weight` in every row.
    pub struct SftLossGrad;
}

text! {
    HeadScores: |op| format!("head_scores<chunks of {}>", op.chunk);
    HeadGrad: |op| format!("head_grad<chunks of {}>", op.chunk);
    HeadLoss: |op| format!("head_loss<chunks of {}>", op.chunk);
    SftLoss: |_| "sft_loss";
    SftLossGrad: |_| "sft_loss_grad";
}

const PER_ROW: Type = Type::new(DType::F32, Rows::Scored, 1);

fn check_head(chunk: usize, [hidden, weight, targets]: [Type; 3], sum: Option<Type>) -> Result<(), String> {
    require(chunk > 0, "the chunk is empty")?;
    require(float("the hidden state", hidden)?.rows == Rows::Scored, "the head takes scored rows only")?;
    expect("the weight", weight, Type::matrix(hidden.dtype, table("the weight", weight)?, hidden.cols))?;
    expect("the targets", targets, indices(Rows::Scored))?;
    sum.map_or(Ok(()), |sum| expect("the gradient sum", sum, weight.with_dtype(DType::F32)))
}

impl HeadScores {
    /// The room for a row of logits in a workspace. Tensor cores need each row to start on 16 bytes.
    pub const fn pitch(vocabulary: usize) -> usize {
        vocabulary.div_ceil(8).saturating_mul(8)
    }
}

/// One chunk of logits in `dtype`.
fn chunk_bytes(chunk: usize, weight: Type, dtype: DType, capacity: Extent) -> usize {
    let logits = Type::matrix(dtype, chunk.min(capacity.scored), HeadScores::pitch(capacity.rows(weight.rows)));
    logits.bytes(capacity).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// The f32 logits of a chunk, then their gradient in the weight's type.
fn gradient_workspace(chunk: usize, weight: Type, capacity: Extent) -> usize {
    chunk_bytes(chunk, weight, DType::F32, capacity).saturating_add(chunk_bytes(chunk, weight, weight.dtype, capacity))
}

fn sweep_flops(weight: Type, extent: Extent) -> f64 {
    2.0 * extent.scored as f64 * weight.elements(extent) as f64
}

impl Definition for HeadScores {
    fn infer(&self, inputs: &[Type]) -> Typing {
        check_head(self.chunk, exactly(inputs)?, None)?;
        Ok(vec![PER_ROW, PER_ROW])
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        sweep_flops(inputs[1], extent)
    }

    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        chunk_bytes(self.chunk, inputs[1], DType::F32, capacity)
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (inputs, sum) = (tape.inputs(), tape.sum(1));
        let operands = [&[tape.upstream(), tape.output().sibling(1, PER_ROW)], &inputs[..], sum.as_slice()].concat();
        let gradients = tape.emit(HeadGrad { chunk: self.chunk, trains_weight: sum.is_some() }.into(), &operands);
        tape.send(0, gradients);
        if let Some(sum) = sum {
            tape.set_sum(1, gradients.sibling(1, sum.ty));
        }
        Some(())
    }
}

impl Definition for HeadGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([dlogp, lse, hidden, weight, targets], sum) = with_optional(inputs, self.trains_weight)?;
        check_head(self.chunk, [hidden, weight, targets], sum)?;
        expect("the row weights", dlogp, PER_ROW)?;
        expect("the log-sum-exp", lse, PER_ROW)?;
        Ok([hidden].into_iter().chain(sum).collect())
    }

    fn overwrites(&self, output: usize) -> Option<usize> {
        (output == 1).then_some(5)
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        sweep_flops(inputs[3], extent) * f64::from(2 + u8::from(self.trains_weight))
    }

    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        gradient_workspace(self.chunk, inputs[3], capacity)
    }
}

impl Definition for HeadLoss {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (operands, sum) = with_optional(inputs, self.trains_weight)?;
        check_head(self.chunk, operands, sum)?;
        Ok([PER_ROW, operands[0]].into_iter().chain(sum).collect())
    }

    fn overwrites(&self, output: usize) -> Option<usize> {
        (output == 2).then_some(3)
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        sweep_flops(inputs[1], extent) * f64::from(2 + u8::from(self.trains_weight))
    }

    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        gradient_workspace(self.chunk, inputs[1], capacity)
    }
}

impl Definition for SftLoss {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [loss, logp] = exactly(inputs)?;
        expect("the totals", loss, super::RankLoss::TOTALS)?;
        expect("the log-probabilities", logp, PER_ROW)?;
        Ok(vec![loss])
    }

    fn overwrites(&self, _output: usize) -> Option<usize> {
        Some(0)
    }

    fn keeps_f32(&self, _input: usize) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.derive(1, SftLossGrad, &[tape.inputs()[1]]);
        Some(())
    }
}

impl Definition for SftLossGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [logp] = exactly(inputs)?;
        expect("the log-probabilities", logp, PER_ROW)?;
        Ok(vec![PER_ROW])
    }
}
