//! Small f32 matrices in one thread's scratch memory, for kernels that are a chain of products.

use std::cell::RefCell;
use std::ops::Range;
use std::slice;

use ftc_ir::DType;

use crate::gemm::engine::Depth;
use crate::microkernels::{Ahead, Kernels, Sums, Words};
use crate::view::View;
use crate::workers::Scratch;

/// Hands out each matrix once, so none shares memory with another.
pub struct Algebra<'a> {
    kernels: &'a Kernels,
    scratch: RefCell<Scratch>,
}

/// All its elements have been written, and its rows have room to end on a whole vector.
pub struct Matrix<'a> {
    view: View,
    kernels: &'a Kernels,
}

/// Some rows of a matrix, as they are or transposed.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    matrix: &'a Matrix<'a>,
    view: View,
    transposed: bool,
}

impl Factor<'_> {
    pub const fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    const fn shape(self) -> [usize; 2] {
        if self.transposed { [self.view.cols, self.view.rows] } else { [self.view.rows, self.view.cols] }
    }

    /// Writes the dot product of each row with that of `other`.
    pub fn dots(self, other: Self, to: &mut [f32]) {
        assert!(self.shape() == other.shape() && self.transposed == other.transposed);
        // SAFETY: both are valid and have one shape, and there is a result for each row.
        unsafe {
            (self.matrix.kernels.f32.typed.dots)(self.view, other.view, View::column_of(&mut to[..self.view.rows]))
        }
    }

    /// # Safety
    ///
    /// `to` is valid, has the shape of these rows, and no one else uses it.
    pub unsafe fn store(self, to: View) {
        // SAFETY: the caller vouches for `to`.
        unsafe { (self.matrix.kernels.of(to.dtype).exact.narrow)(self.view, to, None) }
    }
}

impl Matrix<'_> {
    pub fn all(&self) -> Factor<'_> {
        self.rows(0..self.view.rows)
    }

    pub fn rows(&self, rows: Range<usize>) -> Factor<'_> {
        Factor { matrix: self, view: self.view.cut_rows(rows), transposed: false }
    }

    pub fn row(&self, row: usize) -> &[f32] {
        // SAFETY: a single row is dense, and the borrow keeps it from being written.
        unsafe { self.view.cut_row(row).elements() }
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        // SAFETY: the row lies in the matrix, whose memory nothing else has.
        unsafe { slice::from_raw_parts_mut(self.view.cut_row(row).row(0), self.view.cols) }
    }

    pub fn scale_rows(&mut self, factor: impl Fn(usize) -> f32) {
        for row in 0..self.view.rows {
            let factor = factor(row);
            self.row_mut(row).iter_mut().for_each(|x| *x *= factor);
        }
    }

    /// Adds a multiple of `x` to a row.
    pub fn add_to_row(&mut self, row: usize, factor: f32, x: &[f32]) {
        self.row_mut(row).iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
    }

    /// # Safety
    ///
    /// `from` is valid, and no one writes it meanwhile.
    pub unsafe fn load(&mut self, first_row: usize, from: View) {
        let to = self.view.cut(first_row..first_row + from.rows, 0..from.cols);
        // SAFETY: the two have one shape.
        unsafe { (self.kernels.of(from.dtype).typed.widen)(from, to, None) }
    }
}

impl<'a> Algebra<'a> {
    /// # Safety
    ///
    /// Nothing else uses the scratch memory while any of the matrices lives.
    pub const unsafe fn new(kernels: &'a Kernels, scratch: Scratch) -> Self {
        Self { kernels, scratch: RefCell::new(scratch) }
    }

    /// For matrices that end before `self` makes another.
    pub fn scope(&mut self, work: impl FnOnce(&Algebra<'_>)) {
        work(&Algebra { kernels: self.kernels, scratch: self.scratch.clone() });
    }

    fn unwritten(&self, rows: usize, cols: usize) -> Matrix<'a> {
        Matrix { view: self.scratch.borrow_mut().matrix(DType::F32, rows, cols), kernels: self.kernels }
    }

    pub fn zeros(&self, rows: usize, cols: usize) -> Matrix<'a> {
        let zeros = self.unwritten(rows, cols);
        // SAFETY: the memory is new. Its padding is cleared too, as a product that adds reads that.
        unsafe { View::dense(zeros.view.address(0, 0), DType::F32, rows, zeros.view.stride).clear() };
        zeros
    }

    pub fn product(&self, lhs: Factor, rhs: Factor) -> Matrix<'a> {
        let product = self.unwritten(lhs.shape()[0], rhs.shape()[1]);
        self.multiply(product.view, false, lhs, rhs);
        product
    }

    /// Adds to the rows from `first_row` on.
    pub fn add_product(&self, sum: &mut Matrix, first_row: usize, lhs: Factor, rhs: Factor) {
        self.multiply(sum.view.cut_rows(first_row..first_row + lhs.shape()[0]), true, lhs, rhs);
    }

    fn multiply(&self, view: View, adds: bool, lhs: Factor, rhs: Factor) {
        let (table, [depth, cols]) = (&self.kernels.f32, rhs.shape());
        assert!(lhs.shape() == [view.rows, depth] && cols == view.cols);
        let panels = table.panels(&mut self.scratch.borrow().clone(), cols, depth);
        let rows = Words::of_rows(lhs.view);
        let words = if lhs.transposed { Words { row_stride: 1, step_stride: rows.row_stride, ..rows } } else { rows };
        // SAFETY: the shapes agree, the panels lie past every matrix, and the borrows keep the sums apart from the factors.
        unsafe {
            table.pack(rhs.view, if rhs.transposed { Depth::AlongRows } else { Depth::DownColumns }, panels);
            table.multiply(words, panels, depth, Sums { view, factor: 1.0, adds }, &mut Ahead::new());
        }
    }
}
