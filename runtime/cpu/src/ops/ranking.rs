//! Ranking objectives. Their work is a few operations for each row, so one thread does it.

use ftc_ir::op::{Ranking, Response};

use crate::BadIndex;
use crate::view::View;

unsafe fn loss_and_grad(
    op: &Ranking,
    [logp, numbers, scores]: [View; 3],
    visit: impl FnMut(&[Response], [f64; 3]),
) -> Result<(), BadIndex> {
    // SAFETY: the operands are columns of f32, indices and f32.
    op.loss_and_grad(unsafe { (logp.elements(), numbers.elements(), scores.elements()) }, visit).ok_or(BadIndex)
}

pub unsafe fn loss(op: &Ranking, loss_weight: f32, operands: [View; 3], totals: View) -> Result<(), BadIndex> {
    let mut sums = [0.0; 3];
    // SAFETY: the operands are those of the op, and the totals are a row of three f32.
    unsafe {
        loss_and_grad(op, operands, |_, figures| {
            sums.iter_mut().zip(figures).for_each(|(sum, figure)| *sum += figure)
        })?;
        for (total, sum) in std::slice::from_raw_parts_mut(totals.row::<f32>(0), 3).iter_mut().zip(sums) {
            *total = (f64::from(*total) + f64::from(loss_weight) * sum) as f32;
        }
    }
    Ok(())
}

pub unsafe fn gradient(op: &Ranking, loss_weight: f32, operands: [View; 3], dlogp: View) -> Result<(), BadIndex> {
    // SAFETY: the operands are those of the op, and the result is a column of f32 with the same rows.
    unsafe {
        loss_and_grad(op, operands, |responses, _| {
            for response in responses {
                response
                    .rows
                    .clone()
                    .for_each(|row| *dlogp.row(row) = (f64::from(loss_weight) * response.slope) as f32);
            }
        })
    }
}
