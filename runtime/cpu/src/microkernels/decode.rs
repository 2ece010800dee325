//! Decoding of 4-bit weights, into panels or into a row.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::{Quantized, Scheme};

use super::pack::{Panels, QUAD, step_depth, transposed_words};
use crate::Tensor;
use crate::simd::math::{self, bf16_precision};
use crate::simd::{Element, MAX_LANES, Simd, Table, for_vectors};
use crate::view::View;
use ftc_reference::codec;

/// The codes in a quad of bytes. Every block is a whole number of such runs.
const RUN: usize = 2 * QUAD;

/// A 4-bit matrix, or a stack of them. Microkernels take one matrix.
#[derive(Clone, Copy, PartialEq)]
pub struct Coded {
    pub shape: Quantized,
    codes: View,
    scales: View,
    /// If the scales are doubly quantized: what those stand for, and the nested scales, which end with the mean.
    nested: Option<(&'static [f32; 256], View)>,
}

impl Coded {
    pub fn new(shape: Quantized, parts: &[Tensor]) -> Self {
        let nested = parts.get(2).map(|nested| (codec::scale_map(), nested.into()));
        Self { shape, codes: (&parts[0]).into(), scales: (&parts[1]).into(), nested }
    }

    pub fn matrix(self, index: usize) -> Self {
        let (shape, mut strides) =
            (self.shape.one(), self.shape.scheme.parts().map(|format| self.shape.stride(format)));
        let mut part = |view: View| {
            let stride = strides.next().unwrap_or(0);
            view.cut_cols(index * stride..view.cols.min((index + 1) * stride))
        };
        let (codes, scales) = (part(self.codes), part(self.scales));
        Self { shape, codes, scales, nested: self.nested.map(|(map, nested)| (map, part(nested))) }
    }

    /// Whether [`down`] and [`across`] apply, to any rectangle that is cut at multiples of 32 or at the edges.
    pub fn is_aligned(&self) -> bool {
        self.shape.cols.is_multiple_of(RUN) && self.shape.rows.is_multiple_of(MAX_LANES)
    }

    /// The codes as a matrix of bytes, which is only roughly right if a row ends within a byte.
    pub fn bytes(&self) -> View {
        View::dense(self.codes.address(0, 0), DType::U8, self.shape.rows, self.shape.cols / 2)
    }

    /// The end of the columns from `col` on that lie in one block in every row.
    #[inline(always)]
    fn span_end(&self, col: usize) -> usize {
        let span = 1 << (self.shape.cols | self.shape.scheme.block).trailing_zeros();
        (col | (span - 1)) + 1
    }

    #[inline(always)]
    fn codes(&self, element: usize) -> *const u8 {
        self.codes.row::<u8>(0).wrapping_add(element / 2)
    }

    #[inline(always)]
    unsafe fn scale(&self, element: usize) -> f32 {
        let block = element >> self.shape.scheme.block.trailing_zeros();
        // SAFETY: the caller names an element of the matrix, whose block has a scale and a nested scale.
        unsafe {
            let Some((map, nested)) = self.nested else {
                return match self.shape.scheme.has_exponents() {
                    true => Scheme::power_of_two(*self.scales.row::<u8>(0).add(block)),
                    false => *self.scales.row::<f32>(0).add(block),
                };
            };
            let (byte, factors) = (*self.scales.row::<u8>(0).add(block), nested.row::<f32>(0));
            map[usize::from(byte)] * *factors.add(block / Scheme::NESTED_BLOCK) + *factors.add(nested.cols - 1)
        }
    }

    #[inline(always)]
    fn table<S: Simd>(&self) -> Table<S> {
        math::table(codec::table(self.shape.scheme.codebook))
    }
}

/// The word of a step, from weights that are neighbours in depth. Only a paired word has room for the second.
#[inline(always)]
fn word<S: Simd, E: Element>(first: S, second: S) -> S {
    match E::DTYPE {
        DType::Bf16 if S::PAIRED => first.pair(second),
        DType::Bf16 => bf16_precision(first),
        DType::F16 => math::from_f16_bits(math::f16_bits(first)),
        _ => first,
    }
}

/// As `pack::down`, for a rectangle of an aligned weight.
#[inline(always)]
pub unsafe fn down<S: Simd, E: Element>(weight: &Coded, rows: Range<usize>, cols: Range<usize>, to: Panels) {
    let (weight, table) = (*weight, weight.table::<S>());
    for (step, row) in rows.step_by(step_depth::<S>()).enumerate() {
        let (first, second) = (row * weight.shape.cols, (row + step_depth::<S>() - 1) * weight.shape.cols);
        let mut target = to.data.wrapping_add(step * 2 * S::LANES);
        let mut col = cols.start;
        while col < cols.end {
            let end = cols.end.min(weight.span_end(col));
            // SAFETY: the rectangle lies in the weight and is whole steps by whole runs, for which `to` has room.
            unsafe {
                let scales = [S::splat(weight.scale(first + col)), S::splat(weight.scale(second + col))];
                while col < end {
                    for at in [0, S::LANES] {
                        let low = S::load_nibbles(weight.codes(first + col).add(at / 2)).look_up(&table);
                        let high = S::load_nibbles(weight.codes(second + col).add(at / 2)).look_up(&table);
                        word::<S, E>(low * scales[0], high * scales[1]).store(target.add(at));
                    }
                    target = target.wrapping_add(to.stride);
                    col += 2 * S::LANES;
                }
            }
        }
    }
}

/// As `pack::across`, for a rectangle of an aligned weight. It transposes the codes, which are an eighth of the work.
#[inline(always)]
pub unsafe fn across<S: Simd, E: Element>(weight: &Coded, rows: Range<usize>, cols: Range<usize>, to: Panels) {
    let (weight, table) = (*weight, weight.table::<S>());
    let stride = weight.shape.cols;
    for row in rows.clone().step_by(S::LANES) {
        let mut target = to.column::<S>(row - rows.start);
        let mut col = cols.start;
        while col < cols.end {
            let end = cols.end.min(weight.span_end(col));
            // SAFETY: the rectangle lies in the weight and is whole vectors by whole runs, for which `to` has room.
            unsafe {
                let mut scales = [0.0; MAX_LANES];
                for (lane, scale) in scales[..S::LANES].iter_mut().enumerate() {
                    *scale = weight.scale((row + lane) * stride + col);
                }
                let scales = S::load(scales.as_ptr());
                while col < end {
                    for codes in transposed_words::<S>(weight.codes(row * stride + col), stride / 2) {
                        for byte in 0..4 {
                            let first = codes.shift_right(8 * byte + 4).look_up(&table) * scales;
                            let second = codes.shift_right(8 * byte).look_up(&table) * scales;
                            word::<S, E>(first, second).store(target);
                            if !S::PAIRED {
                                word::<S, E>(second, second).store(target.add(2 * S::LANES));
                            }
                            target = target.wrapping_add(4 * S::LANES / step_depth::<S>());
                        }
                    }
                    col += RUN;
                }
            }
        }
    }
}

/// Fills the one row of `to` with the elements from number `first` on, wherever bytes and blocks end.
#[inline(always)]
pub unsafe fn run<S: Simd, E: Element>(weight: &Coded, first: usize, to: View) {
    let (weight, table) = (*weight, weight.table::<S>());
    let (mut start, end) = (first, first + to.cols);
    while start < end {
        // An element in the second half of a byte goes alone, so that the vectors after it start on bytes.
        let stop = if start % 2 == 1 { start + 1 } else { end.min((start | (weight.shape.scheme.block - 1)) + 1) };
        // SAFETY: the elements lie in the weight and in `to`, and a short vector reads only its own codes.
        unsafe {
            let (scale, target) = (S::splat(weight.scale(start)), to.row::<E>(0).add(start - first));
            for_vectors!(S, stop - start, |at, count| {
                let codes = if count == S::LANES {
                    S::load_nibbles(weight.codes(start + at))
                } else {
                    let mut codes = [0u32; MAX_LANES];
                    for (code, element) in codes.iter_mut().zip(start + at..stop) {
                        *code = u32::from(*weight.codes(element)) >> if element % 2 == 0 { 4 } else { 0 };
                    }
                    S::load(codes.as_ptr().cast())
                };
                (codes.look_up(&table) * scale).write(target.add(at), count);
            });
        }
        start = stop;
    }
}
