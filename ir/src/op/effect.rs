//! What an op does to the memory of each result. The verifier follows a step by these, and knows no op by name.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Writes new values.
    Write,
    /// Writes zeros.
    Clear,
    /// Writes the values of this input, perhaps in another type.
    Convert(usize),
    /// Adds to this input in place.
    Add(usize, Sum),
    /// Overwrites some of this input, and reads none of it.
    Patch(usize),
    /// Adds the pass's tokens to this input, which is a cache.
    Cache(usize),
    /// Takes this input one optimizer step on, in place. All the op's inputs are the state of one group.
    Optimize(usize),
}

/// What an op adds to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sum {
    Gradient,
    /// A sum over the blocks of one pass.
    Statistics,
    /// The step's loss. A loss may be of the statistics in one of the op's inputs, which must then be complete.
    Loss {
        statistics: Option<usize>,
    },
    /// The square of the gradient norm. The op's last input is a group's gradient.
    SquaredNorm,
}

impl Effect {
    pub(super) const LOSS: Self = Self::Add(0, Sum::Loss { statistics: None });

    /// The input whose memory the result takes. No other result may share memory with an input.
    pub const fn overwrites(self) -> Option<usize> {
        match self {
            Self::Write | Self::Clear | Self::Convert(_) => None,
            Self::Add(input, _) | Self::Patch(input) | Self::Cache(input) | Self::Optimize(input) => Some(input),
        }
    }
}
