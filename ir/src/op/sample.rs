//! The choice of a reply's next token.

use super::typing::{exactly, expect};
use super::{Definition, Typing, settings, text};
use crate::port::Port;
use crate::{Extent, Type};

settings! {
    /// `(logits, draws) -> tokens`. A row of `draws` is a number in `[0, 1)`, a temperature and `top_p`.
    ///
    /// At a temperature of 0 the token is the first with the largest logit. Otherwise tokens weigh `exp(logit /
    /// temperature)`, and those are kept that weigh at least some bound: the highest at which they hold `top_p` of the
    /// total. The token is the first at which their running sum passes that number's share of their sum.
    pub struct Sample;
}

text! {
    Sample: |_| "sample";
}

impl Sample {
    /// The result for a row with a logit that is not finite.
    pub const NO_TOKEN: u32 = u32::MAX;
}

impl Definition for Sample {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [logits, draws] = exactly(inputs)?;
        expect("the logits", logits, Port::Logits.ty(logits.cols.clamp(1, Self::NO_TOKEN as usize)))?;
        expect("the draws", draws, Port::Draws.ty(0))?;
        Ok(vec![Port::Sampled.ty(0)])
    }

    fn keeps_f32(&self, _input: usize) -> bool {
        true
    }

    /// The weights.
    fn workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        inputs[0].bytes(capacity)
    }

    fn gpu_workspace(&self, _inputs: &[Type], _capacity: Extent) -> usize {
        0
    }
}
