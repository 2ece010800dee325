//! Dropout as a pure function of seed, step, record, position, block, site and channel.
//!
//! No mask is ever stored: any kernel, forward or backward, on any rank, derives the same one.

use super::typing::{exactly, expect, float, indices, require};
use super::{Definition, Tape, Typing, settings, text};
use crate::{DType, Real, Rows, Type};

settings! {
    /// `(x, keys) -> x · scale` where the mask keeps, else 0. A row's key is [`Dropout::token_key`].
    pub struct Dropout {
        pub rate: Real,
        /// Tells apart the dropouts of one block.
        pub site: u32,
    }
}

text! {
    Dropout: |op| format!("dropout<{} at {}>", op.rate, op.site);
}

impl Dropout {
    /// The distance between the hash inputs of neighbouring channels.
    pub const CHANNEL_STRIDE: u32 = 0x9e37_79b9;

    pub fn token_key(seed: u64, step: u64, record: u32, position: u32) -> u32 {
        let words = [seed as u32, (seed >> 32) as u32, step as u32, record, position];
        words.into_iter().fold(0, |key: u32, word| Self::mix(key.wrapping_add(Self::CHANNEL_STRIDE) ^ word))
    }

    /// Seeds one row's mask. `head` is 0 outside attention.
    #[inline]
    pub const fn row_seed(self, token_key: u32, block: u32, head: u32) -> u32 {
        let place = Self::mix(Self::mix(self.site ^ block << 12).wrapping_add(head).wrapping_add(Self::CHANNEL_STRIDE));
        Self::mix(token_key ^ place)
    }

    /// In attention, the channel is the key's position in its record.
    #[inline]
    pub const fn keeps(row_seed: u32, channel: u32, threshold: u32) -> bool {
        Self::mix(row_seed.wrapping_add(channel.wrapping_mul(Self::CHANNEL_STRIDE))) >= threshold
    }

    pub fn threshold(self) -> u32 {
        (f64::from(self.rate.0) * 2f64.powi(32)) as u32
    }

    pub fn scale(self) -> f32 {
        1.0 / (1.0 - self.rate.0)
    }

    /// A 32-bit bijection with Chris Wellons's `lowbias32` constants; it vectorizes on every target.
    #[inline]
    pub const fn mix(mut x: u32) -> u32 {
        x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
        x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
        x ^ x >> 16
    }

    /// Checks that this dropout can mask rows like those of `masked`.
    pub(super) fn check(self, masked: Type, keys: Type) -> Result<(), String> {
        require((0.0..1.0).contains(&self.rate.0), "the dropout rate is not in [0, 1)")?;
        if let Rows::Routed(_) = masked.rows {
            return expect("the dropout keys", keys, Type::new(DType::Route, masked.rows, 1));
        }
        require(masked.rows == Rows::Tokens, "dropout needs a row for each token")?;
        expect("the dropout keys", keys, indices(Rows::Tokens))
    }
}

impl Definition for Dropout {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [x, keys] = exactly(inputs)?;
        self.check(x, keys)?;
        Ok(vec![float("the operand", x)?])
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.derive(0, *self, &[tape.grad_output(), tape.inputs()[1]]);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(site: u32, step: u64, block: u32) -> Vec<bool> {
        let dropout = Dropout { rate: 0.25.into(), site };
        let seeds = (0..200).map(|position| dropout.row_seed(Dropout::token_key(42, step, 7, position), block, 0));
        seeds.flat_map(|seed| (0..500).map(move |channel| Dropout::keeps(seed, channel, dropout.threshold()))).collect()
    }

    #[test]
    fn masks_have_the_rate_and_are_independent() {
        let share = |hits: usize| hits as f64 / 100_000.0;
        let first = mask(0, 1, 0);
        assert!((share(first.iter().filter(|kept| **kept).count()) - 0.75).abs() < 0.01);
        for other in [mask(1, 1, 0), mask(0, 2, 0), mask(0, 1, 1), first[1..].to_vec(), first[500..].to_vec()] {
            let both = share(first.iter().zip(&other).filter(|(a, b)| **a && **b).count());
            assert!((both - 0.75 * 0.75).abs() < 0.01, "{both}");
        }
    }
}
