//! Which keys a query sees.

use std::ops::Range;

use ftc_ir::op::Attention;

use crate::view::View;
use crate::{BadIndex, Tensor};

/// The operands that say where each token's record lies.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    pub positions: &'a [u32],
    /// Empty, unless prompts are shared.
    gaps: &'a [[u32; 2]],
    window: usize,
}

impl<'a> Records<'a> {
    /// `inputs` start with `q`. `row` says where a token's keys are. It checks that no record starts before row 0.
    ///
    /// # Safety
    ///
    /// `inputs` are operands of a sound launch, and the result does not outlive that.
    pub unsafe fn new(op: Attention, inputs: &'a [Tensor], row: impl Fn(usize) -> usize) -> Result<Self, BadIndex> {
        // SAFETY: no op writes indices.
        let indices = |tensor: &Tensor| unsafe { View::from(tensor).elements::<u32>() };
        let (positions, gaps) = (indices(&inputs[3]), op.gaps_in(inputs).map_or(&[][..], indices).as_chunks().0);
        let own = Self { positions, gaps, window: op.window.unwrap_or(usize::MAX) };
        let is_sound = |(token, position): (usize, &u32)| {
            let gap = own.gap(token);
            *position as usize + gap.len() <= row(token) && (gap.is_empty() || gap.end <= row(token))
        };
        if positions.iter().enumerate().all(is_sound) { Ok(own) } else { Err(BadIndex) }
    }

    #[inline]
    fn gap(&self, token: usize) -> Range<usize> {
        self.gaps
            .get(token)
            .filter(|[first, end]| first < end)
            .map_or(0..0, |[first, end]| *first as usize..*end as usize)
    }

    /// The rows that a token at `row` sees before its gap and after it. Only the first can be empty.
    #[inline]
    pub fn seen(&self, token: usize, row: usize) -> [Range<usize>; 2] {
        let (gap, first) = (self.gap(token), row - (self.positions[token] as usize).min(self.window - 1));
        if first < gap.end { [first - gap.len()..gap.start, gap.end..row + 1] } else { [first..first, first..row + 1] }
    }
}
