//! The instruction sets that kernels are built for, and which of them this machine has.

use std::fmt;
use std::str::FromStr;

use crate::microkernels::Kernels;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Plain Rust, for the compiler to vectorize.
    Portable,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with dot products of bf16 pairs.
    Avx512Bf16,
    /// A slow software model of `Avx512`, which the `emulated` feature makes available to tests.
    EmulatedAvx512,
    /// The same for `Avx512Bf16`.
    EmulatedAvx512Bf16,
}

impl Isa {
    const SLOWEST_FIRST: [Self; 6] =
        [Self::EmulatedAvx512, Self::EmulatedAvx512Bf16, Self::Portable, Self::Avx2, Self::Avx512, Self::Avx512Bf16];

    /// The ISAs that run on this machine, slowest first.
    pub fn available() -> Vec<Self> {
        Self::SLOWEST_FIRST.into_iter().filter(|isa| isa.kernels().is_some()).collect()
    }

    pub fn best() -> Self {
        Self::SLOWEST_FIRST.into_iter().rfind(|isa| isa.kernels().is_some()).unwrap_or(Self::Portable)
    }

    /// The only way to a table of kernels, so that none runs on a machine without its instructions.
    pub(crate) fn kernels(self) -> Option<&'static Kernels> {
        use crate::simd::*;

        match self {
            Self::Portable => Some(&const { Kernels::new::<Portable, Portable>() }),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::is_detected().then_some(&const { Kernels::new::<Avx2, Avx2>() }),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Avx512::<false>::is_detected().then_some(&const { Kernels::new::<Avx512<false>, Avx512<false>>() })
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => {
                Avx512::<true>::is_detected().then_some(&const { Kernels::new::<Avx512<false>, Avx512<true>>() })
            }
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 | Self::Avx512Bf16 => None,
            #[cfg(feature = "emulated")]
            Self::EmulatedAvx512 => Some(&const { Kernels::new::<Emulated<false>, Emulated<false>>() }),
            #[cfg(feature = "emulated")]
            Self::EmulatedAvx512Bf16 => Some(&const { Kernels::new::<Emulated<false>, Emulated<true>>() }),
            #[cfg(not(feature = "emulated"))]
            Self::EmulatedAvx512 | Self::EmulatedAvx512Bf16 => None,
        }
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::EmulatedAvx512 => "emulated-avx512",
            Self::EmulatedAvx512Bf16 => "emulated-avx512-bf16",
        }
    }

    /// The names of the available ISAs, for a message.
    pub(crate) fn choices() -> String {
        Self::available().into_iter().map(Self::name).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let isa = Self::SLOWEST_FIRST.into_iter().find(|isa| isa.name() == name);
        isa.ok_or_else(|| format!("`{name}` is not a set of kernels; this machine has {}", Self::choices()))
    }
}
