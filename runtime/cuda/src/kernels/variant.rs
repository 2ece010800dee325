//! Kernels that stand in for plainer ones, on the same operands, where they prove right and faster on a card.

use std::collections::BTreeSet;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    /// Attention and its gradient by `wgmma`.
    WarpgroupAttention,
    /// Two of LoRA's gradients from one read.
    AdapterGrad,
    /// Experts' products that decode a step ahead.
    CodedExperts,
}

pub type Variants = BTreeSet<Variant>;

impl Variant {
    pub const ALL: [Self; 3] = [Self::WarpgroupAttention, Self::AdapterGrad, Self::CodedExperts];

    /// Checkpoints hold these.
    pub const fn name(self) -> &'static str {
        match self {
            Self::WarpgroupAttention => "wgmma-attention",
            Self::AdapterGrad => "adapter-gradients",
            Self::CodedExperts => "4-bit-experts",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|variant| variant.name() == name)
    }

    /// Those that a card of this architecture can run.
    pub fn all_for(architecture: u32) -> Variants {
        Self::ALL.into_iter().filter(|variant| *variant != Self::WarpgroupAttention || architecture == 90).collect()
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
