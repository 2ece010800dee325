//! Loss scaling, which keeps f16 gradients from rounding to zero.
//!
//! A step whose gradients overflow is done again at half the scale. So no record is skipped, and the schedule holds.

use ftc_ir::DType;

const FIRST: f32 = 65536.0;
const LARGEST: f32 = 16_777_216.0;
/// Steps between attempts to double the scale. Each that fails costs one step's time.
const DOUBLE_EVERY: usize = 200;

/// A power of two, so that applying and removing it round nothing. It stays 1 in the other precisions.
#[derive(Clone, Copy, Debug)]
pub struct LossScale {
    pub factor: f32,
    varies: bool,
}

impl LossScale {
    pub fn new(precision: DType) -> Self {
        let varies = precision == DType::F16;
        Self { factor: if varies { FIRST } else { 1.0 }, varies }
    }

    /// Returns whether there is a lower scale to try.
    pub fn halve(&mut self) -> bool {
        let can = self.varies && self.factor > 1.0;
        self.factor /= if can { 2.0 } else { 1.0 };
        can
    }

    pub fn after(&mut self, step: usize) {
        if self.varies && step.is_multiple_of(DOUBLE_EVERY) {
            self.factor = LARGEST.min(2.0 * self.factor);
        }
    }
}
