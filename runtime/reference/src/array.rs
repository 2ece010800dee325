//! Tensors that own their memory.

use std::fmt;

use ftc_ir::{ALIGNMENT, DType};
use half::{bf16, f16};

use crate::Matrix;
use crate::Tensor;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, align(64))]
struct Line([u8; ALIGNMENT]);

const _: () = assert!(size_of::<Line>() == ALIGNMENT && align_of::<Line>() == ALIGNMENT);

// SAFETY: a line is bytes alone, with no padding, as the assertion above shows.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: likewise.
unsafe impl bytemuck::Pod for Line {}

/// A dense, row-major matrix, aligned as a launch requires. Two are equal if their types and bits are.
///
/// Its methods panic if the data does not fill the shape, or is not of the kind asked for.
#[derive(Clone, PartialEq, Eq)]
pub struct Array {
    dtype: DType,
    rows: usize,
    cols: usize,
    lines: Vec<Line>,
}

impl Array {
    /// Takes elements of any type, in native byte order.
    pub fn from_bytes(dtype: DType, rows: usize, cols: usize, bytes: &[u8]) -> Self {
        assert_eq!(bytes.len(), rows * cols * dtype.size(), "the data does not fill {dtype}[{rows}, {cols}]");
        let mut lines = vec![Line([0; ALIGNMENT]); bytes.len().div_ceil(ALIGNMENT)];
        bytemuck::cast_slice_mut(&mut lines)[..bytes.len()].copy_from_slice(bytes);
        Self { dtype, rows, cols, lines }
    }

    /// Rounds to nearest even.
    pub fn from_f32(dtype: DType, rows: usize, cols: usize, values: &[f32]) -> Self {
        match dtype {
            DType::F32 => Self::from_bytes(dtype, rows, cols, bytemuck::cast_slice(values)),
            DType::Bf16 => {
                let values: Vec<bf16> = values.iter().copied().map(bf16::from_f32).collect();
                Self::from_bytes(dtype, rows, cols, bytemuck::cast_slice(&values))
            }
            DType::F16 => {
                let values: Vec<f16> = values.iter().copied().map(f16::from_f32).collect();
                Self::from_bytes(dtype, rows, cols, bytemuck::cast_slice(&values))
            }
            DType::Index | DType::Route | DType::U8 => panic!("{dtype} is not a float"),
        }
    }

    /// One column, with a row for each index.
    pub fn from_indices(indices: &[u32]) -> Self {
        Self::from_bytes(DType::Index, indices.len(), 1, bytemuck::cast_slice(indices))
    }

    pub fn from_routes(rows: usize, cols: usize, entries: &[u32]) -> Self {
        Self::from_bytes(DType::Route, rows, cols, bytemuck::cast_slice(entries))
    }

    pub const fn dtype(&self) -> DType {
        self.dtype
    }

    pub const fn rows(&self) -> usize {
        self.rows
    }

    pub const fn cols(&self) -> usize {
        self.cols
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.lines)[..self.rows * self.cols * self.dtype.size()]
    }

    pub fn indices(&self) -> &[u32] {
        assert!(matches!(self.dtype, DType::Index | DType::Route));
        bytemuck::cast_slice(self.bytes())
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match self.dtype {
            DType::F32 => bytemuck::cast_slice(self.bytes()).to_vec(),
            DType::Bf16 => bytemuck::cast_slice(self.bytes()).iter().copied().map(bf16::to_f32).collect(),
            DType::F16 => bytemuck::cast_slice(self.bytes()).iter().copied().map(f16::to_f32).collect(),
            DType::Index | DType::Route | DType::U8 => panic!("{} is not a float", self.dtype),
        }
    }

    /// An operand or result for a launch, valid while the array lives.
    pub fn tensor(&mut self) -> Tensor {
        Tensor { data: self.lines.as_mut_ptr().cast(), dtype: self.dtype, rows: self.rows, cols: self.cols }
    }

    pub(crate) fn row(&self, row: usize) -> Self {
        let len = self.cols * self.dtype.size();
        Self::from_bytes(self.dtype, 1, self.cols, &self.bytes()[row * len..][..len])
    }

    pub(crate) fn matrix(&self) -> Matrix {
        let values = self.to_f32();
        Matrix::from_fn(self.rows, self.cols, |row, col| values[row * self.cols + col].into())
    }

    /// Goes by way of f32, which ops compute in, so that a bf16 result is the cast of the f32 one.
    pub(crate) fn rounded(dtype: DType, matrix: &Matrix) -> Self {
        if dtype == DType::Route {
            let entries: Vec<u32> = matrix.values().iter().map(|&entry| entry as u32).collect();
            return Self::from_routes(matrix.rows(), matrix.cols(), &entries);
        }
        if dtype == DType::U8 {
            let bytes: Vec<u8> = matrix.values().iter().map(|&byte| byte as u8).collect();
            return Self::from_bytes(dtype, matrix.rows(), matrix.cols(), &bytes);
        }
        let values: Vec<f32> = matrix.values().iter().map(|&value| value as f32).collect();
        Self::from_f32(dtype, matrix.rows(), matrix.cols(), &values)
    }

    /// # Safety
    ///
    /// The tensor's bytes must be readable.
    pub(crate) unsafe fn copy_of(&Tensor { data, dtype, rows, cols }: &Tensor) -> Self {
        // SAFETY: these are the tensor's bytes.
        Self::from_bytes(dtype, rows, cols, unsafe { std::slice::from_raw_parts(data, rows * cols * dtype.size()) })
    }

    /// # Safety
    ///
    /// The tensor's bytes must be writable, and not this array's.
    pub(crate) unsafe fn copy_to(&self, tensor: &Tensor) {
        assert_eq!((self.dtype, self.rows, self.cols), (tensor.dtype, tensor.rows, tensor.cols));
        // SAFETY: the tensor has this array's type and shape, and so as many bytes.
        unsafe { tensor.data.copy_from_nonoverlapping(self.bytes().as_ptr(), self.bytes().len()) };
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}, {}] ", self.dtype, self.rows, self.cols)?;
        match self.dtype {
            DType::F32 | DType::Bf16 | DType::F16 => self.to_f32().fmt(f),
            DType::Index | DType::Route => self.indices().fmt(f),
            DType::U8 => self.bytes().fmt(f),
        }
    }
}
