//! The rows of one split of one source.

use ftc_ir::Result;
use ftc_ir::job::DataRecipe;

use super::selection::Slice;
use crate::data::container::{Row, Source};

/// One split of one source, or a range of its records.
pub struct Part {
    pub name: String,
    pub files: Vec<Source>,
    pub slice: Slice,
}

impl Part {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    /// The rows within the slice. What each has read counts on from `behind`.
    pub fn rows<'a>(&'a self, recipe: &'a DataRecipe, behind: u64) -> Result<impl Iterator<Item = Result<Row<'a>>>> {
        let all = move || {
            let starts = self.files.iter().scan(behind, |sum, file| Some(std::mem::replace(sum, *sum + file.bytes)));
            self.files.iter().zip(starts).flat_map(move |(file, start)| {
                let (rows, fault) =
                    file.rows(recipe).map_or_else(|error| (None, Some(Err(error))), |it| (Some(it), None));
                rows.into_iter().flatten().map(move |row| row.map(|row| row.after(start))).chain(fault)
            })
        };
        let range = self.slice.range(|| all().try_fold(0, |count, row| row.map(|_| count + 1)))?;
        let within = move |(number, row): (usize, Result<_>)| (number >= range.start || row.is_err()).then_some(row);
        Ok(all().take(range.end).enumerate().filter_map(within))
    }
}
