//! Reads a matrix that its file holds transposed.

use std::ops::Range;

use ftc_ir::Result;

/// Some rows of the matrix. They are columns in the file, so they are read many at a time.
pub struct Band {
    rows: Range<usize>,
    cols: usize,
    /// Column by column.
    values: Vec<f32>,
}

impl Band {
    /// The rows that hold `elements`. `read` fills a slice from an element of the file's tensor on.
    pub fn read(
        [height, cols]: [usize; 2],
        elements: &Range<usize>,
        read: impl Fn(usize, &mut [f32]) -> Result<()>,
    ) -> Result<Self> {
        let rows = elements.start / cols..elements.end.div_ceil(cols);
        let mut values = vec![0.0; rows.len() * cols];
        for (col, column) in values.chunks_exact_mut(rows.len()).enumerate() {
            read(col * height + rows.start, column)?;
        }
        Ok(Self { rows, cols, values })
    }

    /// The matrix's elements from `first` on, row by row.
    pub fn elements(&self, first: usize) -> impl Iterator<Item = f32> {
        (first..)
            .map(|element| self.values[element % self.cols * self.rows.len() + element / self.cols - self.rows.start])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_band_may_start_and_end_within_a_row() {
        // The file's element `i` is `i`, so row 1 of the matrix is 1, 5, 9.
        let read = |first: usize, values: &mut [f32]| {
            values.iter_mut().zip(first..).for_each(|(value, element)| *value = element as f32);
            Ok(())
        };
        let band = Band::read([4, 3], &(4..10), read).unwrap();
        assert_eq!(Vec::from_iter(band.elements(4).take(6)), [5.0, 9.0, 2.0, 6.0, 10.0, 3.0]);
    }
}
