//! Norms, rotations and sums along rows and columns.

use ftc_ir::op::Rope;

use crate::simd::math::total;
use crate::simd::{Element, Simd, for_vectors};
use crate::view::{View, pieces};

/// The factor that brings a row with this sum of squares to a mean square of one.
#[inline]
pub fn inverse_rms(square_sum: f64, cols: usize, eps: f32) -> f64 {
    1.0 / (square_sum / cols as f64 + f64::from(eps)).sqrt()
}

/// Of two rows of one length.
#[inline(always)]
unsafe fn dot<S: Simd, E: Element>(a: View, b: View) -> f64 {
    let (len, a, b) = (a.cols, a.row::<E>(0), b.row::<E>(0));
    // SAFETY: each vector lies in both rows.
    unsafe {
        total::<S>(
            len,
            #[inline(always)]
            |at, count, sum| S::read(a.add(at), count).mul_add(S::read(b.add(at), count), sum),
        )
    }
}

/// Fills the f32 column `to` with the dot product of each row of `a` and the same row of `b`.
#[inline(always)]
pub unsafe fn dots<S: Simd, E: Element>(a: View, b: View, to: View) {
    for row in 0..a.rows {
        // SAFETY: all three have the row, and two have one shape.
        unsafe { *to.row(row) = dot::<S, E>(a.cut_row(row), b.cut_row(row)) as f32 }
    }
}

#[inline(always)]
pub unsafe fn rms_norm<S: Simd, E: Element>(x: View, weight: View, eps: f32, to: View) {
    for row in 0..x.rows {
        // SAFETY: `x` and `to` have one shape, and the weight is as long as a row.
        unsafe {
            let factor = S::splat(inverse_rms(dot::<S, E>(x.cut_row(row), x.cut_row(row)), x.cols, eps) as f32);
            for_vectors!(S, x.cols, |at, count| {
                let normal = S::read(x.row::<E>(row).add(at), count) * factor;
                (normal * S::read(weight.row::<E>(0).add(at), count)).write(to.row::<E>(row).add(at), count);
            });
        }
    }
}

/// With `r` the inverse RMS and `g = dy · weight`: `dx = r · g - r³ · mean(g · x) · x`.
#[inline(always)]
pub unsafe fn rms_norm_grad<S: Simd, E: Element>(
    dy: View,
    x: View,
    weight: View,
    eps: f32,
    addend: Option<View>,
    to: View,
) {
    let (cols, weight) = (x.cols, weight.row::<E>(0));
    for row in 0..x.rows {
        // SAFETY: the weight is as long as a row, and the other views have one shape.
        unsafe {
            let inverse = inverse_rms(dot::<S, E>(x.cut_row(row), x.cut_row(row)), cols, eps);
            let (dy, x) = (dy.row::<E>(row), x.row::<E>(row));
            let along = total::<S>(
                cols,
                #[inline(always)]
                |at, count, sum| {
                    let weighted = S::read(dy.add(at), count) * S::read(weight.add(at), count);
                    weighted.mul_add(S::read(x.add(at), count), sum)
                },
            );
            let pull = S::splat((-inverse.powi(3) * along / cols as f64) as f32);
            for_vectors!(S, cols, |at, count| {
                let weighted = S::read(dy.add(at), count) * S::read(weight.add(at), count);
                let mut dx = weighted.mul_add(S::splat(inverse as f32), S::read(x.add(at), count) * pull);
                if let Some(addend) = addend {
                    dx = dx + S::read(addend.row::<E>(row).add(at), count);
                }
                dx.write(to.row::<E>(row).add(at), count);
            });
        }
    }
}

/// Adds the rows of `dy` to the f32 row `sum`, each times a row of a like matrix and a number, if there are `factors`.
#[inline(always)]
pub unsafe fn add_column_sums<S: Simd, E: Element>(dy: View, factors: Option<(View, &[f32])>, sum: View) {
    for rows in pieces(0..dy.rows, 32) {
        // SAFETY: each vector lies in `sum`, and in those rows of the matrices.
        unsafe {
            for_vectors!(S, dy.cols, |at, count| {
                let mut part = S::splat(0.0);
                for row in rows.clone() {
                    let mut term = S::read(dy.row::<E>(row).add(at), count);
                    if let Some((x, numbers)) = factors {
                        term = term * (S::read(x.row::<E>(row).add(at), count) * S::splat(numbers[row]));
                    }
                    part = part + term;
                }
                let sum = sum.row::<f32>(0).add(at);
                (S::read(sum, count) + part).write(sum, count);
            });
        }
    }
}

/// `positions` names a row of `angles` for each row of `x`.
#[inline(always)]
pub unsafe fn rope<S: Simd, E: Element>(op: Rope, x: View, angles: View, positions: &[u32], to: View) {
    let (pairs, sign) = (angles.cols / 2, S::splat(if op.inverse { -1.0 } else { 1.0 }));
    for (row, &position) in positions.iter().enumerate() {
        let angles = angles.row::<f32>(position as usize);
        for head in (0..x.cols).step_by(op.head_size) {
            // SAFETY: the head lies in `x` and `to`, and has at least as many channels as a row of angles.
            unsafe {
                let (from, to) = (x.row::<E>(row).add(head), to.row::<E>(row).add(head));
                for_vectors!(S, pairs, |at, count| {
                    let (cos, sin) = (S::read(angles.add(at), count), S::read(angles.add(pairs + at), count) * sign);
                    let (a, b) = (S::read(from.add(at), count), S::read(from.add(pairs + at), count));
                    (a * cos - b * sin).write(to.add(at), count);
                    (b * cos + a * sin).write(to.add(pairs + at), count);
                });
                if 2 * pairs < op.head_size {
                    from.add(2 * pairs).copy_to_nonoverlapping(to.add(2 * pairs), op.head_size - 2 * pairs);
                }
            }
        }
    }
}
