//! Adds a LoRA's product to a weight, for merging. Every machine gives the same bits.

/// Columns at a time, so that the sums stay in the cache while every row of `right` passes.
const SPAN: usize = 1024;

/// `row += left · right`, where `right` has a row of `row.len()` for each element of `left`.
///
/// # Panics
///
/// Unless `right` has that size.
pub fn add_product(row: &mut [f32], left: &[f32], right: &[f32]) {
    let cols = row.len();
    assert_eq!(right.len(), left.len() * cols, "the factors do not fit the row");
    for (span, row) in row.chunks_mut(SPAN).enumerate() {
        // The terms are far smaller than the weight, and would each be rounded to its last place.
        let mut sums = [0.0; SPAN];
        for (factor, right) in left.iter().zip(right.chunks_exact(cols)) {
            sums.iter_mut().zip(&right[span * SPAN..]).for_each(|(sum, value)| *sum += factor * value);
        }
        row.iter_mut().zip(sums).for_each(|(weight, sum)| *weight += sum);
    }
}
