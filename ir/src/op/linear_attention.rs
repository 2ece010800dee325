//! Linear attention with a decay: Mamba-2's, and the gated delta rule, whose state is corrected towards each new value.

use super::typing::{exactly, expect, float, indices, require};
use super::{Definition, Tape, Typing, settings, text};
use crate::{DType, Extent, Rows, Type};

settings! {
    /// `(q, k, v, log_decay, beta, positions) -> (y, checkpoints)`.
    ///
    /// Each value head has an f32 state `S` of `key_size × value_size`, which is zero where a record starts. Neighbouring
    /// value heads share a key head.
    ///
    /// ```text
    /// S = exp(log_decay) · S
    /// S = S + kᵀ · beta · v              with the delta rule: S + kᵀ · beta · (v - k · S)
    /// y = q · S
    /// ```
    ///
    /// `checkpoints` holds the states as each whole chunk of [`LinearAttention::CHUNK`] tokens leaves them, and zeros elsewhere.
    /// A state is cut into bands of that many rows, and the bands of all heads lie side by side in the chunk's rows.
    pub struct LinearAttention {
        pub key_heads: usize,
        pub value_heads: usize,
        pub key_size: usize,
        pub value_size: usize,
        /// The heads of `q` and `k` must then have a root mean square of 1, which [`LinearAttention::scales`] takes away.
        pub delta_rule: bool,
    }

    /// `(dy, checkpoints, the op's operands) -> (dq, dk, dv, dlog_decay, dbeta)`.
    ///
    /// Its workspace holds the states' gradients, laid out as the checkpoints are.
    pub struct LinearAttentionGrad(pub LinearAttention);
}

text! {
    LinearAttention: |op| format!("{}<{} over {} heads of {} × {}>", if op.delta_rule { "delta_rule" } else { "linear_attention" }, op.value_heads, op.key_heads, op.key_size, op.value_size);
    LinearAttentionGrad: |_| "linear_attention_grad";
}

impl LinearAttention {
    pub const CHUNK: usize = 32;
    pub const MAX_HEAD_SIZE: usize = 128;

    /// The value heads for each key head.
    pub const fn group(self) -> usize {
        self.value_heads / self.key_heads
    }

    pub const fn bands(self) -> usize {
        self.key_size.div_ceil(Self::CHUNK)
    }

    /// The factors on `q` and on `k`.
    pub fn scales(self) -> [f64; 2] {
        if self.delta_rule { [1.0 / self.key_size as f64, 1.0 / (self.key_size as f64).sqrt()] } else { [1.0; 2] }
    }

    pub const fn checkpoints(self) -> Type {
        Type::new(DType::F32, Rows::Tokens, self.value_heads.saturating_mul(self.bands() * self.value_size))
    }

    /// Of products with the state, and of products within a chunk, with this many of each.
    fn arithmetic(self, extent: Extent, with_state: usize, within_chunk: usize) -> f64 {
        let each = with_state * self.key_size * self.value_size
            + within_chunk * Self::CHUNK * (self.key_size + self.value_size);
        2.0 * extent.tokens as f64 * self.value_heads as f64 * each as f64
    }
}

impl Definition for LinearAttention {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [q, k, v, log_decay, beta, positions] = exactly(inputs)?;
        let sizes = [self.key_size, self.value_size];
        require(sizes.iter().all(|size| (1..=Self::MAX_HEAD_SIZE).contains(size)), "a head is empty or too large")?;
        let shared = self.key_heads > 0 && self.value_heads > 0 && self.value_heads.is_multiple_of(self.key_heads);
        require(shared, "the value heads do not share the key heads equally")?;
        let of = |heads: usize, size| Type::new(q.dtype, Rows::Tokens, heads.saturating_mul(size));
        expect("q", float("q", q)?, of(self.key_heads, self.key_size))?;
        expect("k", k, q)?;
        expect("v", v, of(self.value_heads, self.value_size))?;
        expect("the decays", log_decay, of(self.value_heads, 1))?;
        expect("beta", beta, log_decay)?;
        expect("the positions", positions, indices(Rows::Tokens))?;
        Ok(vec![v, self.checkpoints()])
    }

    fn flops(&self, _inputs: &[Type], extent: Extent) -> f64 {
        if self.delta_rule { self.arithmetic(extent, 3, 2) } else { self.arithmetic(extent, 2, 1) }
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (known, inputs) = ([tape.grad_output(), tape.output().sibling(1, self.checkpoints())], tape.inputs());
        let gradients = tape.emit(LinearAttentionGrad(*self).into(), &[&known[..], &inputs].concat());
        (0..5).for_each(|input| tape.send(input, gradients.sibling(input, inputs[input].ty)));
        Some(())
    }
}

impl Definition for LinearAttentionGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [dy, checkpoints, forward @ ..] = exactly::<8>(inputs)?;
        let results = self.0.infer(&forward)?;
        expect("dy", dy, results[0])?;
        expect("the checkpoints", checkpoints, results[1])?;
        Ok(forward[..5].into())
    }

    fn flops(&self, _inputs: &[Type], extent: Extent) -> f64 {
        if self.0.delta_rule { self.0.arithmetic(extent, 7, 6) } else { self.0.arithmetic(extent, 4, 2) }
    }

    fn workspace(&self, _inputs: &[Type], capacity: Extent) -> usize {
        self.0.checkpoints().bytes(capacity)
    }
}
