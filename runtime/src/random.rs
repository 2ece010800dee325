//! Random numbers as pure functions of a key and a counter, so that no generator's state is saved or shared.

/// One of many independent sequences of random numbers.
#[derive(Clone, Copy, Debug)]
pub struct Random(u64);

impl Random {
    /// The sequence for a purpose, such as a parameter's name.
    pub fn new(seed: u64, purpose: &str) -> Self {
        purpose.bytes().fold(Self(seed).fork(0), |random, byte| random.fork(byte.into()))
    }

    pub const fn fork(self, index: u64) -> Self {
        Self(self.bits(index))
    }

    /// Output `index` of SplitMix64.
    pub const fn bits(self, index: u64) -> u64 {
        let mut x = self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }

    /// Uniform in `[0, 1)`.
    pub const fn unit(self, index: u64) -> f32 {
        (self.bits(index) >> 40) as f32 / (1 << 24) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_are_uniform_and_unrelated() {
        let mean = |term: &dyn Fn(u64) -> f32| (0..20_000).map(term).sum::<f32>() / 20_000.0;
        let first = Random::new(42, "layers.0");
        assert!((mean(&|index| first.unit(index)) - 0.5).abs() < 0.01);
        for other in [Random::new(43, "layers.0"), Random::new(42, "layers.1"), first.fork(0)] {
            assert!((mean(&|index| first.unit(index) * other.unit(index)) - 0.25).abs() < 0.01);
        }
    }
}
