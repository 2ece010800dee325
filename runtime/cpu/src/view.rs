//! Rectangles of matrices: what drivers cut up and microkernels work on.

use std::ops::Range;
use std::{ptr, slice};

use ftc_ir::DType;

use crate::Tensor;

pub const CACHE_LINE: usize = 64;

/// Cutting a view checks its bounds, so a view of valid memory yields only others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    data: *mut u8,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// Elements from one row to the next.
    pub stride: usize,
}

// SAFETY: a view is only an address and a shape; every access through it is unsafe, and answers for races.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl From<&Tensor> for View {
    fn from(tensor: &Tensor) -> Self {
        Self::dense(tensor.data, tensor.dtype, tensor.rows, tensor.cols)
    }
}

/// Cuts a range into pieces of `size`, of which the last may be shorter.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// One of the [`pieces`] of `0..len`.
pub fn piece(len: usize, size: usize, index: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// The least multiple of `unit` that cuts `len` into no more pieces than `limit` does.
pub fn even_size(len: usize, limit: usize, unit: usize) -> usize {
    len.max(1).div_ceil(len.max(1).div_ceil(limit)).next_multiple_of(unit)
}

impl View {
    pub const fn dense(data: *mut u8, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { data, dtype, rows, cols, stride: cols }
    }

    pub fn row_of(floats: &mut [f32]) -> Self {
        Self::dense(floats.as_mut_ptr().cast(), DType::F32, 1, floats.len())
    }

    pub fn column_of(floats: &mut [f32]) -> Self {
        Self::dense(floats.as_mut_ptr().cast(), DType::F32, floats.len(), 1)
    }

    #[inline(always)]
    pub fn row<E>(self, row: usize) -> *mut E {
        debug_assert!(size_of::<E>() == self.dtype.size());
        self.data.cast::<E>().wrapping_add(row * self.stride)
    }

    #[inline]
    pub fn address(self, row: usize, col: usize) -> *mut u8 {
        self.data.wrapping_add((row * self.stride + col) * self.dtype.size())
    }

    #[inline]
    pub fn cut(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols, "a cut lies outside its view");
        Self { data: self.address(rows.start, cols.start), rows: rows.len(), cols: cols.len(), ..self }
    }

    #[inline]
    pub fn cut_rows(self, rows: Range<usize>) -> Self {
        self.cut(rows, 0..self.cols)
    }

    #[inline]
    pub fn cut_row(self, row: usize) -> Self {
        self.cut_rows(row..row + 1)
    }

    #[inline]
    pub fn cut_cols(self, cols: Range<usize>) -> Self {
        self.cut(0..self.rows, cols)
    }

    /// One of `count` matrices that lie one below the other.
    pub fn unstack(self, index: usize, count: usize) -> Self {
        self.cut_rows(piece(self.rows, self.rows / count, index))
    }

    /// The top left corner that has the shape of `other`.
    #[inline]
    pub fn like(self, other: Self) -> Self {
        self.cut(0..other.rows, 0..other.cols)
    }

    /// A dense matrix as one row.
    pub fn flat(self) -> Self {
        assert_eq!(self.cols, self.stride);
        Self::dense(self.data, self.dtype, 1, self.rows * self.cols)
    }

    /// A dense matrix with each row cut into rows of `cols`.
    pub fn in_rows_of(self, cols: usize) -> Self {
        assert!(self.cols == self.stride && self.cols.is_multiple_of(cols));
        Self::dense(self.data, self.dtype, self.rows * (self.cols / cols), cols)
    }

    /// The first row, `rows` times over.
    pub fn repeated(self, rows: usize) -> Self {
        Self { rows, stride: 0, ..self }
    }

    #[inline]
    pub fn row_bytes(self) -> usize {
        self.cols * self.dtype.size()
    }

    /// From its first byte to its last.
    pub fn addresses(self) -> Range<usize> {
        self.data.addr()..self.rows.checked_sub(1).map_or(self.data, |last| self.address(last, self.cols)).addr()
    }

    /// # Safety
    ///
    /// The view is dense and valid, holds `E`, and is not written while the slice lives.
    pub unsafe fn elements<'a, E>(self) -> &'a [E] {
        let len = self.rows * self.cols;
        // SAFETY: the caller vouches for `len` elements. An empty tensor may have any address.
        if len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.row(0), len) } }
    }

    /// # Safety
    ///
    /// The view is valid, and no one else uses it.
    pub unsafe fn clear(self) {
        for row in 0..self.rows {
            // SAFETY: the row lies in the view.
            unsafe { ptr::write_bytes(self.address(row, 0), 0, self.row_bytes()) }
        }
    }

    /// # Safety
    ///
    /// Both are valid, have one type and shape and do not overlap, and no one else uses `to`.
    pub unsafe fn copy_to(self, to: Self) {
        for row in 0..self.rows {
            // SAFETY: the row lies in both views.
            unsafe { ptr::copy_nonoverlapping(self.address(row, 0), to.address(row, 0), self.row_bytes()) }
        }
    }
}
