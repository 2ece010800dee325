//! The rows of one split of one source.

use ftc_ir::Result;
use ftc_ir::job::DataRecipe;

use super::selection::Slice;
use crate::data::container::{Row, Source};
use crate::data::format::Format;

/// One split of one source, or a range of its records.
pub struct Part {
    pub name: String,
    pub files: Vec<Source>,
    pub slice: Slice,
    /// The job's, with the source's own settings and without the lists of sources.
    pub recipe: DataRecipe,
    pub format: Format,
    pub weight: f64,
}

impl Part {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    /// The rows within the slice. What each has read counts on from `behind`.
    pub fn rows(&self, behind: u64) -> Result<impl Iterator<Item = Result<Row<'_>>>> {
        let all = move || {
            let starts = self.files.iter().scan(behind, |sum, file| Some(std::mem::replace(sum, *sum + file.bytes)));
            self.files.iter().zip(starts).flat_map(move |(file, start)| {
                let rows = file.rows(&self.recipe, &self.format.variables);
                let (rows, fault) = rows.map_or_else(|error| (None, Some(Err(error))), |it| (Some(it), None));
                rows.into_iter().flatten().map(move |row| row.map(|row| row.after(start))).chain(fault)
            })
        };
        let range = self.slice.range(|| all().try_fold(0, |count, row| row.map(|_| count + 1)))?;
        let within = move |(number, row): (usize, Result<_>)| (number >= range.start || row.is_err()).then_some(row);
        Ok(all().take(range.end).enumerate().filter_map(within))
    }

    /// Takes from `files` only those that the slice reaches, since each may be a long download.
    pub(super) fn add_files(&mut self, files: impl ExactSizeIterator<Item = Result<Source>>) -> Result<()> {
        let (mut wanted, count) = (self.slice.end(), files.len());
        for file in files {
            let file = file?;
            if let Some(wanted) = wanted.as_mut().filter(|_| self.files.len() + 1 < count) {
                let mut rows = file.rows(&self.recipe, &self.format.variables)?.take(*wanted);
                *wanted -= rows.try_fold(0, |count, row| row.map(|_| count + 1))?;
            }
            self.files.push(file);
            if wanted == Some(0) {
                break;
            }
        }
        Ok(())
    }
}
