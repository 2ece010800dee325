//! Reads a few rows of a table of weights, which the compiler needs without the rest.

use ftc_ir::Result;
use ftc_ir::dialect::Dialect;

use super::ModelFiles;

type Rows = Vec<Vec<f32>>;

impl ModelFiles {
    /// The rows `ids`, which ascend, of the first tensor of `names` that the model has. `None` if it has no such
    /// tensor, or its weights cannot be had.
    pub fn rows(&self, dialect: &Dialect, names: &[String], width: usize, ids: &[usize]) -> Result<Option<Rows>> {
        if self.tensor_table(dialect)?.is_none() {
            #[cfg(feature = "hub")]
            match &self.snapshot {
                Some(snapshot) if snapshot.outage("").is_none() => {
                    if let Some(rows) = on_hub::rows(self, snapshot, names, width, ids)? {
                        return Ok(Some(rows));
                    }
                }
                _ => return Ok(None),
            }
            #[cfg(not(feature = "hub"))]
            return Ok(None);
        }
        // This downloads the weights only if they are pickles, or the server knows no ranges.
        let files = self.weights(dialect, &|_| ())?;
        let Some(name) = names.iter().find(|name| files.info(name).is_some()) else { return Ok(None) };
        let row = |id: &usize| {
            let mut row = vec![0.0; width];
            files.read_f32(name, id * width, &mut row).map(|()| row)
        };
        ids.iter().map(row).collect::<Result<_>>().map(Some)
    }
}

#[cfg(feature = "hub")]
mod on_hub {
    use bytemuck::pod_read_unaligned;
    use ftc_ir::Result;
    use half::{bf16, f16};
    use safetensors::Dtype;
    use safetensors::tensor::Metadata;

    use super::{ModelFiles, Rows};
    use crate::bounded::MOST_TEXT_BYTES;
    use crate::hub::Snapshot;
    use crate::hub::excerpt::RemoteFile;
    use crate::model::WEIGHTS_FILE;

    /// Rows at most this far apart come in one request.
    const MOST_GAP: usize = 64;

    pub fn rows(
        model: &ModelFiles,
        hub: &Snapshot,
        names: &[String],
        width: usize,
        ids: &[usize],
    ) -> Result<Option<Rows>> {
        let index = model.settings(&format!("{WEIGHTS_FILE}.index.json"))?;
        let shard = index.get("weight_map").and_then(|map| names.iter().find_map(|name| map[name].as_str()));
        let shard = shard.filter(|shard| crate::files::stays_inside(shard)).unwrap_or(WEIGHTS_FILE);
        let Some(file) = hub.remote_file(shard)? else { return Ok(None) };
        let Some((header, data_start)) = header(&file)? else { return Ok(None) };
        let is_table = |shape: &[usize]| matches!(*shape, [rows, cols] if cols == width && ids.last() < Some(&rows));
        let Some(info) = names.iter().find_map(|name| header.info(name)).filter(|info| is_table(&info.shape)) else {
            return Ok(None);
        };
        let (size, value): (usize, fn(&[u8]) -> f32) = match info.dtype {
            Dtype::F32 => (4, pod_read_unaligned),
            Dtype::BF16 => (2, |bytes| pod_read_unaligned::<bf16>(bytes).to_f32()),
            Dtype::F16 => (2, |bytes| pod_read_unaligned::<f16>(bytes).to_f32()),
            _ => return Ok(None),
        };
        let (mut rows, row_bytes) = (Vec::new(), width * size);
        let offset = |row: usize| data_start + (info.data_offsets.0 + row * row_bytes) as u64;
        for run in ids.chunk_by(|left, right| right - left <= MOST_GAP) {
            let Some(bytes) = file.read(offset(run[0])..offset(run[run.len() - 1] + 1))? else { return Ok(None) };
            let row = |id: &usize| bytes[(id - run[0]) * row_bytes..][..row_bytes].chunks(size).map(value).collect();
            rows.extend(run.iter().map(row));
        }
        Ok(Some(rows))
    }

    /// With the offset at which the data starts. A damaged one is left for the whole download to name.
    fn header(file: &RemoteFile) -> Result<Option<(Metadata, u64)>> {
        let length = file.read(0..8)?.map(|bytes| u64::from_le(pod_read_unaligned(&bytes)));
        let Some(end) = length.filter(|length| *length <= MOST_TEXT_BYTES as u64).map(|length| 8 + length) else {
            return Ok(None);
        };
        Ok(file.read(8..end)?.and_then(|json| Some((serde_json::from_slice(&json).ok()?, end))))
    }
}
