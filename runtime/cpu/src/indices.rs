//! The checks that come before a kernel follows an index.

use crate::BadIndex;
use crate::view::View;

/// The indices, if each is below `bound`.
///
/// # Safety
///
/// The view is an operand of a sound launch, and the slice does not outlive that.
pub unsafe fn checked_indices<'a>(indices: View, bound: usize) -> Result<&'a [u32], BadIndex> {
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

/// Where each expert's rows start, and where the last one's end, if together they are `0..rows`.
///
/// # Safety
///
/// As for [`checked_indices`].
pub unsafe fn checked_spans<'a>(spans: View, rows: usize) -> Result<&'a [u32], BadIndex> {
    // SAFETY: the terms are the same.
    let spans = unsafe { spans.elements::<u32>() };
    let whole = spans[0] == 0 && spans[spans.len() - 1] as usize == rows && spans.is_sorted();
    if whole { Ok(spans) } else { Err(BadIndex) }
}
