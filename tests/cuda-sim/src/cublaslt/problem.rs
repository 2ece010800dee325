//! The rules that a matmul's descriptors must meet together.

use std::ops::Range;

use super::Objects;
use super::descriptors::{Layout, Operation};
use crate::abi::Handle;
use crate::float::Float;
use crate::status::{Code, Result, require};
use crate::world::span;

const R_32F: u32 = 0;
const COMPUTE_32F: u32 = 68;
const COMPUTE_32F_PEDANTIC: u32 = 69;
/// `CUBLAS_COMPUTE_32F_FAST_16F`, `_16BF` and `_TF32`.
const COMPUTE_FAST: [u32; 3] = [74, 75, 77];
const EPILOGUE_DEFAULT: u32 = 1;
const EPILOGUE_BIAS: u32 = 4;
pub const NAMES: [&str; 4] = ["A", "B", "C", "D"];

/// A matrix as the product sees it, after any transposition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub float: Float,
    pub rows: usize,
    pub columns: usize,
    /// Whether the elements of a column are adjacent, rather than those of a row.
    pub by_columns: bool,
    leading: usize,
    batch_stride: usize,
}

impl Matrix {
    fn new(name: &str, layout: &Layout, transform: u32) -> Result<Self> {
        let &Layout { data_type, order, rows, columns, leading, batch_stride, .. } = layout;
        let float = float(data_type)?;
        require!(order <= 1, NotSupported, "the order {order} of {name} is for integers");
        require!(transform <= 2, InvalidValue, "{transform} is no operation on {name}");
        let sizes = 1..=i32::MAX as u64;
        require!(sizes.contains(&rows) && sizes.contains(&columns), NotSupported, "{name} is {rows} by {columns}");
        let least = if order == 0 { rows } else { columns };
        require!(
            leading >= least as i64,
            InvalidValue,
            "the leading dimension of {name} is {leading}, less than {least}"
        );
        require!(batch_stride >= 0, NotSupported, "the batch stride of {name} is negative");
        let (rows, columns) = if transform == 0 { (rows, columns) } else { (columns, rows) };
        Ok(Self {
            float,
            rows: rows as usize,
            columns: columns as usize,
            by_columns: (order == 0) == (transform == 0),
            leading: leading as usize,
            batch_stride: batch_stride as usize,
        })
    }

    /// How many runs of adjacent elements it has, and their length.
    pub fn shape(&self) -> (usize, usize) {
        if self.by_columns { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    /// The addresses of those runs.
    pub fn lines(self, address: u64, batch: usize) -> impl Iterator<Item = Range<u64>> {
        let ((count, length), size) = (self.shape(), self.float.size());
        let start = move |line| address + ((batch * self.batch_stride + line * self.leading) * size) as u64;
        (0..count).map(move |line| span(start(line), length * size))
    }
}

fn float(data_type: u32) -> Result<Float> {
    match data_type {
        R_32F => Ok(Float::F32),
        2 => Ok(Float::F16),
        14 => Ok(Float::Bf16),
        _ => Err(Code::NotSupported.because(format!("data type {data_type} is not modelled"))),
    }
}

/// All that an algorithm is chosen for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Problem {
    /// A, B, C and D.
    pub matrices: [Matrix; 4],
    pub batches: usize,
    pub biased: bool,
    pub scales_on_device: bool,
}

impl Problem {
    pub fn new(objects: &mut Objects, operation: Handle, layouts: [Handle; 4]) -> Result<Self> {
        let Operation { compute_type, scale_type, pointer_mode, transforms, epilogue, bias_type, .. } =
            *objects.operations.get(operation)?;
        let fast = COMPUTE_FAST.contains(&compute_type);
        require!(
            !fast,
            NotSupported,
            "compute type {compute_type} rounds the factors (TF32 or less): it is not true f32"
        );
        let modelled = [COMPUTE_32F, COMPUTE_32F_PEDANTIC].contains(&compute_type);
        require!(modelled, NotSupported, "compute type {compute_type} is not modelled");
        require!(scale_type == R_32F, NotSupported, "sums in f32 need the scale type f32, not {scale_type}");
        require!(pointer_mode <= 1, NotSupported, "pointer mode {pointer_mode} is not modelled");
        require!(transforms[2] == 0, NotSupported, "C cannot be transposed");

        let batches = objects.layouts.get(layouts[0])?.batches;
        let mut matrix = |index: usize, transform| {
            let layout = objects.layouts.get(layouts[index])?;
            require!(layout.batches == batches && batches > 0, InvalidValue, "the batch counts differ, or are below 1");
            Matrix::new(NAMES[index], layout, transform)
        };
        let matrices = [matrix(0, transforms[0])?, matrix(1, transforms[1])?, matrix(2, 0)?, matrix(3, 0)?];
        let [a, b, c, d] = matrices;

        let floats = matrices.map(|matrix| matrix.float);
        let listed = a.float == b.float && c.float == d.float && (d.float == a.float || d.float == Float::F32);
        require!(listed, NotSupported, "the types of A, B, C and D cannot be {floats:?}");
        let shapes = matrices.map(|matrix| (matrix.rows, matrix.columns));
        let fit = a.columns == b.rows && shapes[2] == (a.rows, b.columns) && shapes[3] == shapes[2];
        require!(fit, InvalidValue, "the shapes of op(A), op(B), C and D cannot be {shapes:?}");
        require!(c.by_columns == d.by_columns, NotSupported, "C and D differ in order");

        let biased = epilogue == EPILOGUE_BIAS;
        require!(biased || epilogue == EPILOGUE_DEFAULT, NotSupported, "epilogue {epilogue} is not modelled");
        if biased {
            require!(d.by_columns, NotSupported, "a bias needs D in column order");
            require!(bias_type.map_or(Ok(d.float), float)? == d.float, NotSupported, "a bias has the type of D");
        }
        Ok(Self { matrices, batches: batches as usize, biased, scales_on_device: pointer_mode == 1 })
    }
}
