//! Test data that is the same on every run and machine.

use ftc_ir::op::Dropout;

#[derive(Clone)]
pub struct Random(u32);

impl Random {
    pub fn new(seed: usize) -> Self {
        Self(Dropout::mix(seed as u32 ^ 0x5eed))
    }

    pub fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(Dropout::CHANNEL_STRIDE);
        Dropout::mix(self.0)
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.word() >> 8) as f32 / (1 << 24) as f32
    }

    /// Bell-shaped, with mean 0 and variance 1.
    pub fn bell(&mut self) -> f32 {
        (0..3).map(|_| self.between(-1.0, 1.0)).sum()
    }
}
