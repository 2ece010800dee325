//! Copies between types, with or without dropout.

use std::ops::Range;

use ftc_ir::op::Dropout;

use crate::simd::math::dropout_hashes;
use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// Dropout of a rectangle of a matrix that has a row for each token.
#[derive(Clone, Copy, PartialEq)]
pub struct Mask {
    pub dropout: Dropout,
    pub block: u32,
    /// The dropout key of each row.
    pub keys: View,
    pub first_channel: usize,
    /// The factor on what is kept.
    pub scale: f32,
}

impl Mask {
    /// A mask that only clears, which rounds nothing.
    pub fn unscaled(dropout: Dropout, block: u32, keys: View) -> Self {
        Self { dropout, block, keys, first_channel: 0, scale: 1.0 }
    }

    pub fn cut(self, rows: Range<usize>, first_col: usize) -> Self {
        Self { keys: self.keys.cut_rows(rows), first_channel: self.first_channel + first_col, ..self }
    }
}

#[inline(always)]
unsafe fn transfer<S: Simd, From: Element, To: Element, const ADD: bool>(from: View, to: View, mask: Option<&Mask>) {
    let mask = mask.map(|mask| (*mask, mask.dropout.threshold()));
    for row in 0..from.rows {
        let (source, target) = (from.row::<From>(row), to.row::<To>(row));
        // SAFETY: the row lies in both views and has a key, and no vector passes its end.
        unsafe {
            let seed = mask.map_or(0, |(mask, _)| mask.dropout.row_seed(*mask.keys.row(row), mask.block, 0));
            for_vectors!(S, from.cols, |at, count| {
                let mut x = S::read(source.add(at), count);
                if let Some((mask, threshold)) = &mask {
                    let hashes = dropout_hashes::<S>(seed, mask.first_channel + at);
                    x = hashes.if_below(S::bits(*threshold), S::splat(0.0), x * S::splat(mask.scale));
                }
                if ADD {
                    x = x + S::read(target.add(at), count);
                }
                x.write(target.add(at), count);
            });
        }
    }
}

/// `to = from`, which have one shape.
#[inline(always)]
pub unsafe fn copy<S: Simd, From: Element, To: Element>(from: View, to: View, mask: Option<&Mask>) {
    // SAFETY: the terms are the same.
    unsafe { transfer::<S, From, To, false>(from, to, mask) }
}

/// `sum += from`, for an f32 `sum` of the same shape.
#[inline(always)]
pub unsafe fn add_into<S: Simd, E: Element>(from: View, sum: View, mask: Option<&Mask>) {
    // SAFETY: the terms are the same.
    unsafe { transfer::<S, E, f32, true>(from, sum, mask) }
}
