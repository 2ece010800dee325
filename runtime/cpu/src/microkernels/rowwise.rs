//! Rotations, and sums along rows and columns.

use ftc_ir::op::Rope;

use crate::simd::math::{across, total};
use crate::simd::{Element, Simd, for_vectors};
use crate::view::{View, pieces};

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

/// Fills the one row of `to` with a weighted sum of rows. Each route starts with the number of a row of `from`.
#[inline(always)]
pub unsafe fn blend<S: Simd, E: Element>(from: View, routes: &[[u32; 2]], weights: Option<&[f32]>, to: View) {
    // SAFETY: the rows lie in `from`, and are as long as that of `to`.
    unsafe {
        for_vectors!(S, to.cols, |at, count| {
            let mut sum = S::splat(0.0);
            for (choice, [row, _]) in routes.iter().enumerate() {
                let weight = S::splat(weights.map_or(1.0, |weights| weights[choice]));
                sum = S::read(from.row::<E>(*row as usize).add(at), count).mul_add(weight, sum);
            }
            sum.write(to.row::<E>(0).add(at), count);
        });
    }
}

/// Adds the rows of `dy` to the f32 row `sum`, each times a row of a like matrix normalized by its
/// [statistics](super::norm::statistics), if there is one.
#[inline(always)]
pub unsafe fn add_column_sums<S: Simd, E: Element>(dy: View, factors: Option<(View, &[[f32; 2]])>, sum: View) {
    for rows in pieces(0..dy.rows, 32) {
        // SAFETY: each vector lies in `sum`, and in those rows of the matrices.
        unsafe {
            for_vectors!(S, dy.cols, |at, count| {
                let mut part = S::splat(0.0);
                for row in rows.clone() {
                    let mut term = S::read(dy.row::<E>(row).add(at), count);
                    if let Some((x, statistics)) = factors {
                        let [mean, factor] = statistics[row];
                        term = term * ((S::read(x.row::<E>(row).add(at), count) - S::splat(mean)) * S::splat(factor));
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
    let pair_of_lane = S::lane_numbers().shift_right(1);
    // The first channel of a pair takes the sine's negative.
    let sign_of_lane = sign.xor(S::lane_numbers().xor(S::bits(1)).shift_left(31));
    for (row, &position) in positions.iter().enumerate() {
        let angles = angles.row::<f32>(position as usize);
        for head in (0..x.cols).step_by(op.head_size) {
            // SAFETY: the head lies in `x` and `to`, and has at least as many channels as a row of angles.
            unsafe {
                let (from, to) = (x.row::<E>(row).add(head), to.row::<E>(row).add(head));
                if op.interleaved {
                    for_vectors!(S, 2 * pairs, |at, count| {
                        let cos = pair_of_lane.look_up(&[S::read(angles.add(at / 2), count / 2); 4]);
                        let sin = pair_of_lane.look_up(&[S::read(angles.add(pairs + at / 2), count / 2); 4]);
                        let x = S::read(from.add(at), count);
                        (x * cos + across(x, 1) * (sin * sign_of_lane)).write(to.add(at), count);
                    });
                } else {
                    for_vectors!(S, pairs, |at, count| {
                        let (cos, sin) =
                            (S::read(angles.add(at), count), S::read(angles.add(pairs + at), count) * sign);
                        let (a, b) = (S::read(from.add(at), count), S::read(from.add(pairs + at), count));
                        (a * cos - b * sin).write(to.add(at), count);
                        (b * cos + a * sin).write(to.add(pairs + at), count);
                    });
                }
                if 2 * pairs < op.head_size {
                    from.add(2 * pairs).copy_to_nonoverlapping(to.add(2 * pairs), op.head_size - 2 * pairs);
                }
            }
        }
    }
}
