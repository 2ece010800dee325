//! Reads a few rows of a table of weights, which the compiler needs without the rest.

use ftc_ir::Result;
use ftc_ir::dialect::Dialect;
use ftc_ir::job::ModelSource;

use super::ModelFiles;

impl ModelFiles {
    /// The rows `ids`, each of `width` values, of the first tensor of `names` that the model has. `None` if it has no
    /// weights, or no such tensor.
    pub fn rows(
        &self,
        dialect: &Dialect,
        names: &[String],
        width: usize,
        ids: &[usize],
    ) -> Result<Option<Vec<Vec<f32>>>> {
        if matches!(self.source, ModelSource::Folder(_)) && self.tensor_table(dialect)?.is_none() {
            return Ok(None);
        }
        let files = self.weights(dialect, &|_| ())?;
        let Some(name) = names.iter().find(|name| files.info(name).is_some()) else { return Ok(None) };
        let row = |id: &usize| {
            let mut row = vec![0.0; width];
            files.read_f32(name, id * width, &mut row).map(|()| row)
        };
        ids.iter().map(row).collect::<Result<_>>().map(Some)
    }
}
