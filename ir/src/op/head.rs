//! The output head and the loss. Logits exist only for a chunk of rows at a time, in the op's workspace.
//!
//! An objective sits between two ops: the head gives each row's log-probability, the objective turns those into a
//! loss and row weights, and the head's gradient recomputes the chunks. Where the row weights are known beforehand,
//! as in SFT, [`HeadLoss`] does both in one sweep.

use super::typing::{check_cap, exactly, expect, float, indices, require, table};
use super::{Definition, Effect, Sum, Tape, Typing, Zero, cap_text, settings, text};
use crate::{ALIGNMENT, DType, Extent, Real, Rows, Type};

settings! {
    /// `(hidden, weight, targets, [bias]) -> (log p(target), log-sum-exp)`, both f32, from f32 logits.
    pub struct HeadLogProbs {
        /// Rows whose logits exist at one time.
        pub chunk: usize,
        pub bias: bool,
        /// Makes a logit `z` into `cap · tanh(z / cap)`.
        pub cap: Option<Real>,
    }

    /// `(hidden, weight, targets, [bias]) -> (log p(target), lead)`, for evaluation.
    ///
    /// The lead is the target's logit less the largest other one, so it is positive where the target is the likeliest
    /// token. With no other token, the lowest f32 stands in.
    pub struct LogitMargins(pub HeadLogProbs);

    /// `(dlogp, lse, hidden, weight, targets, [bias], [sums]) -> (dhidden, [sums + gradients])`.
    ///
    /// A head that trains has a sum for its weight, then one for its bias if it has that.
    pub struct HeadGrad {
        pub chunk: usize,
        pub bias: bool,
        pub cap: Option<Real>,
        pub trains_weight: bool,
    }

    /// `(hidden, weight, targets, [bias], [sums]) -> (log p(target), dhidden, [sums + gradients])` for
    /// `dlogp = -loss_weight`.
    pub struct HeadLoss {
        pub chunk: usize,
        pub bias: bool,
        pub cap: Option<Real>,
        pub trains_weight: bool,
    }

    /// `(totals, logp) -> totals`, with `loss_weight · Σ logp` taken from the first, which is the loss.
    pub struct SftLoss;

    /// `(logp) -> -loss_weight` in every row.
    pub struct SftLossGrad;
}

text! {
    HeadLogProbs: |op| format!("head_log_probs<{}>", chunks(op.chunk, op.bias, op.cap));
    LogitMargins: |LogitMargins(op)| format!("logit_margins<{}>", chunks(op.chunk, op.bias, op.cap));
    HeadGrad: |op| format!("head_grad<{}>", chunks(op.chunk, op.bias, op.cap));
    HeadLoss: |op| format!("head_loss<{}>", chunks(op.chunk, op.bias, op.cap));
    SftLoss: |_| "sft_loss";
    SftLossGrad: |_| "sft_loss_grad";
}

fn chunks(chunk: usize, bias: bool, cap: Option<Real>) -> String {
    format!("chunks of {chunk}{}{}", if bias { ", bias" } else { "" }, cap_text(cap))
}

const PER_ROW: Type = Type::new(DType::F32, Rows::Scored, 1);

/// Checks `(hidden, weight, targets, [bias], [sums])`, and returns the types of `(dhidden, [sums])`.
fn check_head(HeadLogProbs { chunk, bias, cap }: HeadLogProbs, trains: bool, operands: &[Type]) -> Typing {
    let (&[hidden, weight, targets], rest) = operands.split_first_chunk().ok_or("has too few operands")?;
    require(chunk > 0, "the chunk is empty")?;
    check_cap(cap)?;
    require(float("the hidden state", hidden)?.rows == Rows::Scored, "the head takes scored rows only")?;
    let vocabulary = table("the weight", weight)?;
    expect("the weight", weight, Type::matrix(hidden.dtype, vocabulary, hidden.cols))?;
    expect("the targets", targets, indices(Rows::Scored))?;
    let bias = bias.then_some(Type::vector(hidden.dtype, vocabulary));
    let sums = [weight].into_iter().chain(bias).filter(|_| trains).map(|trained| trained.with_dtype(DType::F32));
    let wanted =
        bias.map(|bias| ("the bias", bias)).into_iter().chain(sums.clone().map(|sum| ("the gradient sum", sum)));
    require(rest.len() == wanted.clone().count(), "has the wrong number of operands")?;
    rest.iter().zip(wanted).try_for_each(|(found, (role, wanted))| expect(role, *found, wanted))?;
    Ok([hidden].into_iter().chain(sums).collect())
}

impl HeadLogProbs {
    /// The room for a row of logits in a workspace. Tensor cores need each row to start on 16 bytes, and rows that
    /// are a round number of bytes apart would crowd into a few sets of a cache.
    pub const fn pitch(vocabulary: usize) -> usize {
        let aligned = vocabulary.div_ceil(8).saturating_mul(8);
        if aligned.is_multiple_of(512) { aligned.saturating_add(64) } else { aligned }
    }
}

impl HeadGrad {
    pub const fn scores(self) -> HeadLogProbs {
        HeadLogProbs { chunk: self.chunk, bias: self.bias, cap: self.cap }
    }
}

impl HeadLoss {
    pub const fn scores(self) -> HeadLogProbs {
        HeadLogProbs { chunk: self.chunk, bias: self.bias, cap: self.cap }
    }
}

/// One chunk of logits in `dtype`.
fn chunk_bytes(chunk: usize, weight: Type, dtype: DType, capacity: Extent) -> usize {
    let logits = Type::matrix(dtype, chunk.min(capacity.scored), HeadLogProbs::pitch(capacity.rows(weight.rows)));
    logits.bytes(capacity).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// The f32 logits of a chunk, then their gradient in the weight's type.
fn gradient_workspace(chunk: usize, weight: Type, capacity: Extent) -> usize {
    chunk_bytes(chunk, weight, DType::F32, capacity).saturating_add(chunk_bytes(chunk, weight, weight.dtype, capacity))
}

fn sweep_flops(weight: Type, extent: Extent) -> f64 {
    2.0 * extent.scored as f64 * weight.elements(extent) as f64
}

impl Definition for HeadLogProbs {
    fn infer(&self, inputs: &[Type]) -> Typing {
        check_head(*self, false, inputs)?;
        Ok(vec![PER_ROW, PER_ROW])
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        sweep_flops(inputs[1], extent)
    }

    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        chunk_bytes(self.chunk, inputs[1], DType::F32, capacity)
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (Self { chunk, bias, cap }, inputs) = (*self, tape.inputs());
        let parameters = if bias { &[1, 3][..] } else { &[1] };
        let parameters = if parameters.iter().any(|input| tape.wants(*input)) { parameters } else { &[] };
        // The op sums both gradients or neither. That of a frozen bias beside a LoRA goes to a temporary.
        let sum = |&input: &usize| {
            tape.sum(input).unwrap_or_else(|| tape.emit(Zero(inputs[input].ty.with_dtype(DType::F32)).into(), &[]))
        };
        let sums = Vec::from_iter(parameters.iter().map(sum));
        let operands = [&[tape.grad_output(), tape.output().sibling(1, PER_ROW)], &inputs[..], &sums].concat();
        let gradients = tape.emit(HeadGrad { chunk, bias, cap, trains_weight: !sums.is_empty() }.into(), &operands);
        tape.send(0, gradients);
        for (number, (input, sum)) in parameters.iter().zip(sums).enumerate() {
            if tape.wants(*input) {
                tape.set_sum(*input, gradients.sibling(1 + number, sum.ty));
            }
        }
        Some(())
    }
}

impl Definition for LogitMargins {
    fn infer(&self, inputs: &[Type]) -> Typing {
        self.0.infer(inputs)
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        self.0.flops(inputs, extent)
    }

    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        self.0.workspace(inputs, capacity)
    }
}

impl Definition for HeadGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (&[dlogp, lse], operands) = inputs.split_first_chunk().ok_or("has too few operands")?;
        expect("the row weights", dlogp, PER_ROW)?;
        expect("the log-sum-exp", lse, PER_ROW)?;
        check_head(self.scores(), self.trains_weight, operands)
    }

    fn effect(&self, output: usize) -> Effect {
        if output >= 1 { Effect::Add(output + 4 + usize::from(self.bias), Sum::Gradient) } else { Effect::Write }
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
        Ok([vec![PER_ROW], check_head(self.scores(), self.trains_weight, inputs)?].concat())
    }

    fn effect(&self, output: usize) -> Effect {
        if output >= 2 { Effect::Add(output + 1 + usize::from(self.bias), Sum::Gradient) } else { Effect::Write }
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

    fn effect(&self, _output: usize) -> Effect {
        Effect::LOSS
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
