//! Drivers of the ops other than matrix products and attention: they deal out the work, and call the leaves.
//!
//! Each needs the views of a sound launch of its op.

pub mod cached;
pub mod columns;
pub mod convolve;
pub mod elementwise;
pub mod experts;
pub mod head;
pub mod norm;
pub mod optimizer;
pub mod ranking;
pub mod rows;
pub mod scan;

use crate::BadIndex;
use crate::view::View;

/// The indices, if each is below `bound`.
///
/// # Safety
///
/// The view is an operand of a sound launch, and the slice does not outlive that.
unsafe fn checked_indices<'a>(indices: View, bound: usize) -> Result<&'a [u32], BadIndex> {
    // SAFETY: no op writes the indices that it follows.
    let indices = unsafe { indices.elements::<u32>() };
    if indices.iter().all(|&index| (index as usize) < bound) { Ok(indices) } else { Err(BadIndex) }
}

/// The positions, if no record starts before the pass does.
///
/// # Safety
///
/// As for [`checked_indices`].
pub unsafe fn checked_positions<'a>(positions: View) -> Result<&'a [u32], BadIndex> {
    // SAFETY: no op writes indices.
    let positions = unsafe { positions.elements::<u32>() };
    let within = positions.iter().enumerate().all(|(token, &position)| position as usize <= token);
    if within { Ok(positions) } else { Err(BadIndex) }
}
