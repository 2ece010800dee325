//! RMS and layer normalization of rows.

use ftc_ir::op::Norm;

use crate::simd::math::total;
use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// Elements less `mean`. As with [`Simd::read`], the lanes from `count` on are zero.
#[inline(always)]
unsafe fn deviations<S: Simd, E: Element>(from: *const E, count: usize, mean: S) -> S {
    // SAFETY: the caller vouches for `count` elements.
    let all = unsafe { S::read(from, count) } - mean;
    if count == S::LANES { all } else { S::lane_numbers().if_below(S::bits(count as u32), all, S::splat(0.0)) }
}

/// Up to a vector of the weight, as it multiplies.
#[inline(always)]
unsafe fn factors<S: Simd, E: Element>(op: Norm, weight: *const E, count: usize) -> S {
    // SAFETY: the caller vouches for `count` elements.
    unsafe { S::read(weight, count) + S::splat(op.offset()) }
}

/// What to take from a row, and the factor that then brings it to a mean square of one.
///
/// The squares are of the deviations, since a mean far above their size would drown them in those of the elements.
#[inline(always)]
pub unsafe fn statistics<S: Simd, E: Element>(op: Norm, x: View) -> [f64; 2] {
    let (cols, x, mut mean) = (x.cols, x.row::<E>(0), 0.0);
    // SAFETY: each vector lies in the row.
    unsafe {
        if op.centered {
            mean = total::<S>(
                cols,
                #[inline(always)]
                |at, count, sum| sum + S::read(x.add(at), count),
            ) / cols as f64;
        }
        let squares = total::<S>(
            cols,
            #[inline(always)]
            |at, count, sum| {
                let deviation = deviations(x.add(at), count, S::splat(mean as f32));
                deviation.mul_add(deviation, sum)
            },
        );
        [mean, 1.0 / (squares / cols as f64 + f64::from(op.eps.0)).sqrt()]
    }
}

#[inline(always)]
pub unsafe fn forward<S: Simd, E: Element>(op: Norm, x: View, weight: View, bias: Option<View>, to: View) {
    for row in 0..x.rows {
        // SAFETY: `x` and `to` have one shape, and the weight and the bias are as long as a row.
        unsafe {
            let [mean, factor] = statistics::<S, E>(op, x.cut_row(row));
            let (mean, factor) = (S::splat(mean as f32), S::splat(factor as f32));
            for_vectors!(S, x.cols, |at, count| {
                let normal = (S::read(x.row::<E>(row).add(at), count) - mean) * factor;
                let mut y = normal * factors::<S, E>(op, weight.row::<E>(0).add(at), count);
                if let Some(bias) = bias {
                    y = y + S::read(bias.row::<E>(0).add(at), count);
                }
                y.write(to.row::<E>(row).add(at), count);
            });
        }
    }
}

/// With `r` the factor, `c` the deviations and `g = dy · weight`: `dx = r · g - r³ · mean(g · c) · c`, where a layer
/// norm centers `g` too.
#[inline(always)]
pub unsafe fn backward<S: Simd, E: Element>(op: Norm, dy: View, x: View, weight: View, addend: Option<View>, to: View) {
    let (cols, weight) = (x.cols, weight.row::<E>(0));
    for row in 0..x.rows {
        // SAFETY: the weight is as long as a row, and the other views have one shape.
        unsafe {
            let [mean, factor] = statistics::<S, E>(op, x.cut_row(row));
            let (dy, x, mean) = (dy.row::<E>(row), x.row::<E>(row), S::splat(mean as f32));
            let along = total::<S>(
                cols,
                #[inline(always)]
                |at, count, sum| {
                    let weighted = S::read(dy.add(at), count) * factors::<S, E>(op, weight.add(at), count);
                    weighted.mul_add(S::read(x.add(at), count) - mean, sum)
                },
            );
            let mut shared = 0.0;
            if op.centered {
                shared = total::<S>(
                    cols,
                    #[inline(always)]
                    |at, count, sum| {
                        S::read(dy.add(at), count).mul_add(factors::<S, E>(op, weight.add(at), count), sum)
                    },
                );
            }
            let shared = S::splat((shared / cols as f64) as f32);
            let pull = S::splat((-factor.powi(3) * along / cols as f64) as f32);
            for_vectors!(S, cols, |at, count| {
                let weighted = S::read(dy.add(at), count) * factors::<S, E>(op, weight.add(at), count) - shared;
                let mut dx = weighted.mul_add(S::splat(factor as f32), (S::read(x.add(at), count) - mean) * pull);
                if let Some(addend) = addend {
                    dx = dx + S::read(addend.row::<E>(row).add(at), count);
                }
                dx.write(to.row::<E>(row).add(at), count);
            });
        }
    }
}
