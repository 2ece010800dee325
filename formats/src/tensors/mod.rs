//! Files of tensors, read and written a piece at a time, so that no file is ever mapped or held in memory.

mod header;
mod reader;
mod torch;
mod writer;

use std::ops::Range;

pub use reader::{FourBit, FourBitPart, TensorFiles};
/// The type that a tensor is stored in.
pub use safetensors::Dtype;
pub use writer::{Element, TensorWriter};

const AGAIN: &str = "delete the file, then copy or download it again";

/// A tensor's name, and its bytes in its file.
type Entry = (String, TensorInfo, Range<u64>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    /// Set for a matrix that is stored as 4-bit codes. It reads as the f32 values that they decode to.
    pub four_bit: Option<FourBit>,
    /// Whether it is a matrix of FP8 codes with scales. That too reads as f32 values.
    pub is_fp8: bool,
}

impl TensorInfo {
    pub const fn new(shape: Vec<usize>, dtype: Dtype) -> Self {
        Self { shape, dtype, four_bit: None, is_fp8: false }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether [`TensorFiles`] can read its values.
    pub fn is_readable(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
            && self.four_bit.is_none_or(|coded| !coded.transposed || coded.scheme.has_exponents())
    }
}
