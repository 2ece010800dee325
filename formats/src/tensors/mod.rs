//! Safetensors files, read and written a piece at a time, so that no file is ever mapped or held in memory.

mod reader;
mod writer;

pub use reader::TensorFiles;
/// The type that a tensor is stored in.
pub use safetensors::Dtype;
pub use writer::TensorWriter;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
}

impl TensorInfo {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether [`TensorFiles`] can read its values.
    pub fn is_readable(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
    }
}
