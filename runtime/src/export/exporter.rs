//! Writes the trained tensors, from the ranks or from a checkpoint, and reads them back.

use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;
use ftc_formats::card::{Contents, Provenance};
use ftc_formats::model::{SHARD_BYTES, ShardWriter};
use ftc_formats::tensors::{TensorFiles, TensorWriter};
use ftc_formats::{owned, peft};
use ftc_ir::plan::{Parameter, Scope, Storage, host};
use ftc_ir::{DType, Diagnostic, Plan, Result};

use crate::device::{BufferAccess, Executor};
use crate::halves::encode;
use crate::window::{Window, runs};

/// Elements at a time. Each is staged as gathered, as rounded, and as read back.
const CHUNK: usize = host::STAGING / 32;

/// Fills a slice with a tensor's masters, from the given element on.
type Read<'a> = &'a dyn Fn(&Parameter, usize, &mut [f32]) -> Result<()>;

/// A [`Read`] of the ranks' buffers. All ranks call it together.
pub fn gather(executor: &Executor, tensor: &Parameter, first: usize, values: &mut [f32]) -> Result<()> {
    let Storage::Dense(member) = tensor.storage else {
        return Err(Diagnostic::bug(format!("`{}` trains, but is quantized", tensor.name)));
    };
    let window = Window::of(executor.plan(), member, tensor.elements(), executor.shard());
    // Each element has one holder, and adding -0 changes no bit of it.
    values.fill(-0.0);
    if let Some(held) = window.clip(&(first..first + values.len())) {
        let own = &mut values[held.start - first..held.end - first];
        executor.read(window.buffer, window.offset(held.start), cast_slice_mut(own))?;
    }
    executor.collectives().all_reduce(values, Scope::Shards)
}

/// Of the tensors in the plan's export.
pub fn weight_bytes(plan: &Plan) -> usize {
    let Exporter { tensors, dtype, .. } = Exporter::new(plan, &|_, _, _| Ok(()));
    tensors.iter().map(|(_, tensor)| tensor.elements() * dtype.size()).sum()
}

pub struct Exporter<'a> {
    is_adapter: bool,
    read: Read<'a>,
    /// In the file's order, under the file's names.
    tensors: Vec<(String, Parameter)>,
    dtype: DType,
}

impl<'a> Exporter<'a> {
    pub fn new(plan: &Plan, read: Read<'a>) -> Self {
        let trained = plan.parameters.iter().filter(|parameter| parameter.trainable).flat_map(Parameter::unstacked);
        if plan.adapter.is_none() {
            let tensors =
                trained.map(|parameter| (parameter.stored_as.name(&parameter.name).to_owned(), parameter)).collect();
            return Self { is_adapter: false, read, tensors, dtype: plan.model.precision };
        }
        let tensors = trained.flat_map(|parameter| {
            let names = std::iter::once(&parameter.name).chain(&parameter.aliases);
            names.map(|name| (peft::key(&plan.model.dialect, name), parameter.clone())).collect::<Vec<_>>()
        });
        Self { is_adapter: true, read, tensors: tensors.collect(), dtype: DType::F32 }
    }

    /// Shows `visit` every tensor's bytes, a chunk at a time.
    fn sweep(&self, mut visit: impl FnMut(&str, Range<usize>, &[u8]) -> Result<()>) -> Result<()> {
        let (mut values, mut rounded) = (vec![0.0; CHUNK], vec![0; CHUNK]);
        for (name, parameter) in &self.tensors {
            for chunk in runs(0..parameter.elements(), CHUNK) {
                let (values, rounded) = (&mut values[..chunk.len()], &mut rounded[..chunk.len()]);
                (self.read)(parameter, chunk.start, values)?;
                visit(name, chunk, encode(self.dtype, values, rounded))?;
            }
        }
        Ok(())
    }

    /// The two sweeps of a rank that writes nothing.
    pub fn assist(&self) -> Result<()> {
        (0..2).try_for_each(|_| self.sweep(|_, _, _| Ok(())))
    }

    /// Gives the files that it wrote.
    fn write_weights(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let table: Vec<_> = self.tensors.iter().map(|(name, parameter)| (name, &parameter.shape, self.dtype)).collect();
        if !self.is_adapter {
            let mut writer = ShardWriter::create(folder, &table, SHARD_BYTES)?;
            self.sweep(|_, _, bytes| writer.write(bytes))?;
            return Ok(writer.finish()?.paths());
        }
        let path = folder.join(peft::WEIGHTS_FILE);
        let mut writer = TensorWriter::create(&path, &table)?;
        self.sweep(|_, _, bytes| writer.write(bytes))?;
        writer.finish().map(|_| vec![path])
    }

    fn write_and_check(&self, folder: &Path) -> Result<()> {
        let files = self.write_weights(folder)?;
        let (file, mut stored, mut rounded) = (TensorFiles::open(files)?, vec![0.0; CHUNK], vec![0; CHUNK]);
        self.sweep(|name, chunk, bytes| {
            file.read_f32(name, chunk.start, &mut stored[..chunk.len()])?;
            if encode(self.dtype, &stored[..chunk.len()], &mut rounded[..chunk.len()]) == bytes {
                return Ok(());
            }
            let cause = format!("`{name}` in {} does not read back as it was written", folder.display());
            Err(Diagnostic::new(cause, "check the disk, then run with `--resume` to export again"))
        })
    }

    /// Adds the weights, the card and the mark to the description in `folder`.
    pub fn write(&self, folder: &Path, provenance: &Provenance) -> Result<()> {
        provenance.write_card(folder, if self.is_adapter { Contents::Adapter } else { Contents::Model })?;
        self.write_and_check(folder)?;
        owned::write_mark(folder, owned::EXPORT_MARK, serde_json::json!(provenance))
    }
}
