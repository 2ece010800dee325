//! Mamba's two mixers of tokens: a short causal convolution and the selective scan.
//!
//! Both treat each channel by itself, and restart where `positions` says that a record starts.

use super::typing::{exactly, expect, float, indices, require, with_optional};
use super::{Definition, Effect, Op, Sum, Tape, Typing, settings, text};
use crate::value::Value;
use crate::{DType, Extent, Rows, Type};

settings! {
    /// `(x, positions, weight, [bias]) -> bias + Σ weight[channel, taps - 1 - lag] · x[token - lag]`, over the lags
    /// that stay in the token's record.
    pub struct Convolve {
        pub bias: bool,
        /// Whether SiLU is applied to the sum.
        pub silu: bool,
    }

    /// `(dy, x, positions, weight, [bias], [a sum for each parameter]) -> (dx, [sums])`.
    pub struct ConvolveGrad {
        pub forward: Convolve,
        pub trains: bool,
    }

    /// `(x, dt, b, c, positions, a_log, d) -> (y, checkpoints)`. Each channel has an f32 vector `h` of states:
    ///
    /// ```text
    /// step = softplus(dt)
    /// h    = exp(-exp(a_log) · step) · h + step · x · b
    /// y    = h · c + d · x
    /// ```
    ///
    /// `checkpoints` holds the states as each chunk of [`Scan::TILE`] tokens leaves them. Row `r` of a chunk has those
    /// of channels `r`, `r + TILE` and so on, side by side, and zeros for channels past the last.
    pub struct Scan;

    /// `(dy, checkpoints, x, dt, b, c, positions, a_log, d, [two sums]) -> (dx, ddt, db, dc, [sums])`.
    ///
    /// It redoes the states of one chunk at a time.
    pub struct ScanGrad {
        pub trains: bool,
    }
}

text! {
    Convolve: |op| if op.silu { "convolve" } else { "convolve<no activation>" };
    ConvolveGrad: |_| "convolve_grad";
    Scan: |_| "scan";
    ScanGrad: |_| "scan_grad";
}

/// Checks the two operands that both ops have, and returns the number of channels.
fn channels(x: Type, positions: Type) -> Result<usize, String> {
    require(float("x", x)?.rows == Rows::Tokens && x.cols > 0, "x needs a row for each token")?;
    expect("the positions", positions, indices(Rows::Tokens))?;
    Ok(x.cols)
}

/// Checks that there is a gradient sum for each parameter if they train, and else none.
fn check_sums(trains: bool, parameters: &[Type], sums: &[Type]) -> Result<(), String> {
    require(sums.len() == if trains { parameters.len() } else { 0 }, "has the wrong number of operands")?;
    sums.iter().zip(parameters).try_for_each(|(sum, of)| expect("a gradient sum", *sum, of.with_dtype(DType::F32)))
}

/// Emits one op for all the gradients of an op whose operands are `activations`, the positions, and parameters.
fn derive_together(tape: &mut dyn Tape, activations: usize, known: &[Value], op: impl Fn(bool) -> Op) -> Option<()> {
    let inputs = tape.inputs();
    let parameters = activations + 1..inputs.len();
    let sums: Vec<_> = parameters.clone().filter_map(|input| tape.sum(input)).collect();
    (sums.is_empty() || sums.len() == parameters.len()).then_some(())?;
    let gradients = tape.emit(op(!sums.is_empty()), &[known, &inputs, &sums].concat());
    for (input, value) in inputs[..activations].iter().enumerate() {
        tape.send(input, gradients.sibling(input, value.ty));
    }
    for (input, sum) in parameters.zip(sums) {
        tape.set_sum(input, gradients.sibling(input - 1, sum.ty));
    }
    Some(())
}

impl Convolve {
    pub const MAX_TAPS: usize = 4;

    const fn parameters(self) -> usize {
        1 + self.bias as usize
    }
}

impl Definition for Convolve {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([x, positions, weight], bias) = with_optional(inputs, self.bias)?;
        expect("the weight", weight, Type::matrix(x.dtype, channels(x, positions)?, weight.cols))?;
        require((1..=Self::MAX_TAPS).contains(&weight.cols), "the weight does not have from 1 to 4 taps")?;
        bias.map_or(Ok(()), |bias| expect("the bias", bias, Type::vector(x.dtype, x.cols)))?;
        Ok(vec![x])
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let known = [tape.grad_output()];
        derive_together(tape, 1, &known, |trains| ConvolveGrad { forward: *self, trains }.into())
    }
}

impl ConvolveGrad {
    /// The tokens whose share of the parameters' gradients is one partial sum in the workspace.
    pub const RUN: usize = 32;
}

impl Definition for ConvolveGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (operands, sums) = inputs.split_at_checked(3 + self.forward.parameters()).ok_or("has too few operands")?;
        expect("dy", operands[0], self.forward.infer(&operands[1..])?[0])?;
        check_sums(self.trains, &operands[3..], sums)?;
        Ok([&operands[..1], sums].concat())
    }

    fn effect(&self, output: usize) -> Effect {
        if output >= 1 { Effect::Add(output + 2 + self.forward.parameters(), Sum::Gradient) } else { Effect::Write }
    }

    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        let runs = Type::matrix(DType::F32, capacity.tokens.div_ceil(Self::RUN), inputs[0].cols);
        let bytes = runs.bytes(capacity).saturating_mul(Convolve::MAX_TAPS + 1);
        if self.trains { bytes } else { 0 }
    }
}

impl Scan {
    pub const MAX_STATES: usize = 16;
    /// The tokens in a chunk, and the channels in a band.
    pub const TILE: usize = 32;
}

impl Definition for Scan {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [x, dt, b, c, positions, a_log, d] = exactly(inputs)?;
        let (channels, states) = (channels(x, positions)?, a_log.cols);
        require((1..=Self::MAX_STATES).contains(&states), "a channel does not have from 1 to 16 states")?;
        expect("dt", dt, x)?;
        expect("b", b, Type { cols: states, ..x })?;
        expect("c", c, b)?;
        expect("a_log", a_log, Type::matrix(x.dtype, channels, states))?;
        expect("d", d, Type::vector(x.dtype, channels))?;
        Ok(vec![x, checkpoints(x, b)])
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let inputs = tape.inputs();
        let known = [tape.grad_output(), tape.output().sibling(1, checkpoints(inputs[0].ty, inputs[2].ty))];
        derive_together(tape, 4, &known, |trains| ScanGrad { trains }.into())
    }
}

const fn checkpoints(x: Type, b: Type) -> Type {
    Type::new(DType::F32, Rows::Tokens, x.cols.div_ceil(Scan::TILE) * b.cols)
}

impl ScanGrad {
    /// The length of one band's share of a token's `db` and `dc`, each padded to the most states.
    pub const SHARE: usize = 2 * Scan::MAX_STATES;
}

impl Definition for ScanGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([dy, checkpoints, forward @ ..], sums) = inputs.split_first_chunk::<9>().ok_or("has too few operands")?;
        let results = Scan.infer(forward)?;
        expect("dy", *dy, results[0])?;
        expect("the checkpoints", *checkpoints, results[1])?;
        check_sums(self.trains, &forward[5..], sums)?;
        Ok([&forward[..4], sums].concat())
    }

    fn effect(&self, output: usize) -> Effect {
        if output >= 4 { Effect::Add(output + 5, Sum::Gradient) } else { Effect::Write }
    }

    /// For each token, every band's share, so that they can be added in a fixed order.
    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        let cols = inputs[0].cols.div_ceil(Scan::TILE).saturating_mul(Self::SHARE);
        Type::new(DType::F32, Rows::Tokens, cols).bytes(capacity)
    }
}
