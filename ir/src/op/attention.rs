//! Rotary positions and causal attention over a flat run of records.
//!
//! `positions` gives each token's place in its record, so token `t` belongs to the record that starts at row
//! `t - positions[t]`. Heads lie side by side in a row.

use super::typing::{check_cap, exactly, expect, float, indices, require, table, with_optional};
use super::{Accumulate, Definition, Dropout, Position, Tape, Typing, cap_text, settings, text};
use crate::port::Port;
use crate::{ALIGNMENT, DType, Extent, Real, Rows, Type};

settings! {
    /// `(x, angles, positions) -> x` with each head rotated.
    ///
    /// A row of the f32 table `angles` holds `n` cosines, then `n` sines. Channel `i < n` pairs with channel `i + n`:
    /// `(a, b) -> (a·cos - b·sin, b·cos + a·sin)`. Channels from `2n` on pass unchanged.
    pub struct Rope {
        pub head_size: usize,
        /// Pairs channel `2i` with `2i + 1` instead.
        pub interleaved: bool,
        /// Negates the sines, which gives the gradient.
        pub inverse: bool,
    }

    /// `(q, k, v, positions, [dropout keys or gaps], [sinks]) -> (out, lse)`.
    ///
    /// `lse` is each head's f32 log-sum-exp of the scaled scores, before dropout.
    pub struct Attention {
        pub heads: usize,
        /// Query head `h` reads key and value head `h / (heads / kv_heads)`.
        pub kv_heads: usize,
        pub head_size: usize,
        pub scale: Real,
        /// Makes a scaled score `s` into `cap · tanh(s / cap)`.
        pub cap: Option<Real>,
        /// How many tokens a token sees, itself included.
        pub window: Option<usize>,
        pub dropout: Option<Dropout>,
        /// Whether each head's softmax has one more score, its sink, which has no value and is neither scaled nor capped.
        pub sinks: bool,
        /// Whether responses share a prompt. Each token then has a *gap*, the first and the end of the rows that lie
        /// between the prompt and its own response, and its record starts that many rows earlier. It sees none of them.
        /// The gaps of the prompt and of the first response are empty, and lie where the shared tokens end.
        /// Under SFT the prompt is a common prefix, and the responses are the rest of each record.
        pub gaps: bool,
    }

    /// `(dy, out, lse, q, k, v, positions, [dropout keys or gaps], [sinks]) -> (dq, dk, dv, [each token's f32 share of dsinks])`.
    pub struct AttentionGrad(pub Attention);

    /// `(angles, the operands of the plain gradient) -> its results`, with `dq` and `dk` taken back through a [`Rope`].
    pub struct AttentionRopeGrad(pub Attention);
}

text! {
    Rope: |op| format!("rope{}{}", if op.inverse { "_grad" } else { "" }, if op.interleaved { "<interleaved>" } else { "" });
    Attention: |op| {
        let window = op.window.map(|window| format!(", window {window}")).unwrap_or_default();
        let dropout = op.dropout.map(|dropout| format!(", {dropout}")).unwrap_or_default();
        let sinks = if op.sinks { ", sinks" } else { "" };
        let gaps = if op.gaps { ", shared prompts" } else { "" };
        format!("attention<{}/{} heads of {}{}{window}{dropout}{sinks}{gaps}>", op.heads, op.kv_heads, op.head_size, cap_text(op.cap))
    };
    AttentionGrad: |_| "attention_grad";
    AttentionRopeGrad: |_| "attention_rope_grad";
}

impl Definition for Rope {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [x, angles, positions] = exactly(inputs)?;
        require(float("the operand", x)?.rows == Rows::Tokens, "the operand needs a row for each token")?;
        require(self.head_size > 0 && x.cols.is_multiple_of(self.head_size), "a row is not a whole number of heads")?;
        expect("the angles", angles, Type::matrix(DType::F32, table("the angles", angles)?, angles.cols))?;
        require(angles.cols.is_multiple_of(2) && angles.cols <= self.head_size, "the angles do not fit a head")?;
        expect("the positions", positions, indices(Rows::Tokens))?;
        Ok(vec![x])
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn takes_view(&self, _at: Position) -> bool {
        true
    }

    fn keeps_f32(&self, input: usize) -> bool {
        input == 1
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let inputs = tape.inputs();
        tape.derive(0, Self { inverse: !self.inverse, ..*self }, &[tape.grad_output(), inputs[1], inputs[2]]);
        Some(())
    }
}

impl Attention {
    pub const MAX_HEAD_SIZE: usize = 512;

    /// The sinks among the operands of this op, its gradient or its cached form.
    pub fn sinks_in<'a, T>(&self, operands: &'a [T]) -> Option<&'a T> {
        operands.last().filter(|_| self.sinks)
    }

    /// The gaps among the operands of this op, its gradient or its cached form.
    pub fn gaps_in<'a, T>(&self, operands: &'a [T]) -> Option<&'a T> {
        operands.iter().nth_back(usize::from(self.sinks)).filter(|_| self.gaps)
    }

    /// One product of scores over the causal half, for a pass that is a single record.
    pub fn product_flops(&self, extent: Extent) -> f64 {
        let seen = (extent.tokens / 2).min(self.window.unwrap_or(usize::MAX));
        2.0 * extent.tokens as f64 * seen as f64 * (self.heads * self.head_size) as f64
    }
}

impl Definition for Attention {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let sinks = self.sinks_in(inputs);
        let others = &inputs[..inputs.len() - usize::from(sinks.is_some())];
        require(!(self.gaps && self.dropout.is_some()), "shared prompts have no dropout")?;
        let ([q, k, v, positions], keys) = with_optional(others, self.gaps || self.dropout.is_some())?;
        self.gaps_in(inputs).map_or(Ok(()), |gaps| expect("the gaps", *gaps, Port::Gaps.ty(0)))?;
        sinks.map_or(Ok(()), |sinks| expect("the sinks", *sinks, Type::vector(q.dtype, self.heads)))?;
        require((1..=Self::MAX_HEAD_SIZE).contains(&self.head_size), "the head size is not from 1 to 512")?;
        check_cap(self.cap)?;
        require(self.heads > 0 && self.heads.is_multiple_of(self.kv_heads), "the heads do not form equal groups")?;
        require(self.window != Some(0), "the window is empty")?;
        let heads = |count: usize| Type::new(q.dtype, Rows::Tokens, count.saturating_mul(self.head_size));
        expect("q", float("q", q)?, heads(self.heads))?;
        expect("k", k, heads(self.kv_heads))?;
        expect("v", v, heads(self.kv_heads))?;
        expect("the positions", positions, indices(Rows::Tokens))?;
        self.dropout.zip(keys).map_or(Ok(()), |(dropout, keys)| dropout.check(q, keys))?;
        Ok(vec![q, Type::new(DType::F32, Rows::Tokens, self.heads)])
    }

    fn takes_view(&self, at: Position) -> bool {
        at != Position::Output(1)
    }

    fn flops(&self, _inputs: &[Type], extent: Extent) -> f64 {
        2.0 * self.product_flops(extent)
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (out, inputs) = (tape.output(), tape.inputs());
        let lse = out.sibling(1, Type::new(DType::F32, Rows::Tokens, self.heads));
        let gradients =
            tape.emit(AttentionGrad(*self).into(), &[&[tape.grad_output(), out, lse], &inputs[..]].concat());
        for (input, value) in inputs[..3].iter().enumerate() {
            tape.send(input, gradients.sibling(input, value.ty));
        }
        if self.sinks {
            tape.accumulate(inputs.len() - 1, Accumulate, &[gradients.sibling(3, lse.ty)]);
        }
        Some(())
    }
}

impl AttentionGrad {
    /// The length of a head's row of gradient sums in the workspace, which makes each row aligned.
    pub const fn padded_head_size(&self) -> usize {
        self.0.head_size.next_multiple_of(ALIGNMENT / DType::F32.size())
    }
}

impl Definition for AttentionGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([dy, out, lse], forward) = inputs.split_first_chunk().ok_or("has too few operands")?;
        let results = self.0.infer(forward)?;
        expect("dy", *dy, results[0])?;
        expect("the attention's output", *out, results[0])?;
        expect("the log-sum-exp", *lse, results[1])?;
        Ok(forward[..3].iter().copied().chain(self.0.sinks.then_some(results[1])).collect())
    }

    fn takes_view(&self, at: Position) -> bool {
        at != Position::Input(2) && at != Position::Output(3)
    }

    fn flops(&self, _inputs: &[Type], extent: Extent) -> f64 {
        5.0 * self.0.product_flops(extent)
    }

    /// The three gradients in f32, while blocks of scores add to them, then each head's `dy · out`.
    fn workspace(&self, _inputs: &[Type], capacity: Extent) -> usize {
        let heads = self.0.heads.saturating_add(self.0.kv_heads.saturating_mul(2));
        let cols = heads.saturating_mul(self.padded_head_size()).saturating_add(self.0.heads);
        Type::new(DType::F32, Rows::Tokens, cols).bytes(capacity)
    }

    /// 16 bytes for each head of each token.
    fn gpu_workspace(&self, _inputs: &[Type], capacity: Extent) -> usize {
        Type::new(DType::F32, Rows::Tokens, self.0.heads.saturating_mul(4)).bytes(capacity)
    }
}

impl AttentionRopeGrad {
    /// Both channels of a pair must be in one warp's hands.
    pub const MAX_HEAD_SIZE: usize = 128;

    pub const fn rope(self) -> Rope {
        Rope { head_size: self.0.head_size, interleaved: false, inverse: true }
    }
}

impl Definition for AttentionRopeGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (&angles, operands) = inputs.split_first().ok_or("has too few operands")?;
        let results = AttentionGrad(self.0).infer(operands)?;
        require(self.0.head_size <= Self::MAX_HEAD_SIZE, "a head is too large")?;
        self.rope().infer(&[results[0], angles, indices(Rows::Tokens)]).map(|_| results)
    }

    fn is_for_gpus(&self) -> bool {
        true
    }

    fn takes_view(&self, at: Position) -> bool {
        at != Position::Input(3) && at != Position::Output(3)
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        AttentionGrad(self.0).flops(&inputs[1..], extent)
    }

    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        AttentionGrad(self.0).gpu_workspace(&inputs[1..], capacity)
    }
}
