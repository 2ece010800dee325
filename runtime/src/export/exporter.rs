//! Writes the trained tensors, from the ranks or from a checkpoint, and reads them back. A model gets its frozen ones too.

use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;
use ftc_formats::card::{Contents, Provenance};
use ftc_formats::model::{SHARD_BYTES, ShardWriter, Stored, as_stored};
use ftc_formats::tensors::{Element, TensorFiles, TensorWriter};
use ftc_formats::{owned, peft};
use ftc_ir::plan::{Origin, Parameter, Scope, Storage, host};
use ftc_ir::{DType, Diagnostic, Plan, Result};

use crate::device::{BufferAccess, Executor};
use crate::halves::encode;
use crate::load::Carried;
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
pub fn weight_bytes(plan: &Plan, carried: Carried) -> usize {
    let Exporter { tensors, dtype, is_adapter, .. } = Exporter::new(plan, &|_, _, _| Ok(()));
    let own: usize = tensors.iter().map(|tensor| dtype.bytes(&tensor.shape)).sum();
    own + if is_adapter { 0 } else { carried.bytes(dtype) }
}

pub struct Exporter<'a> {
    is_adapter: bool,
    read: Read<'a>,
    /// In the file's order.
    tensors: Vec<Stored<Parameter>>,
    dtype: DType,
}

impl<'a> Exporter<'a> {
    pub fn new(plan: &Plan, read: Read<'a>) -> Self {
        let is_kept = |it: &&Parameter| it.trainable || (plan.adapter.is_none() && it.origin == Origin::Checkpoint);
        let trained = plan.parameters.iter().filter(is_kept).flat_map(Parameter::unstacked);
        if plan.adapter.is_none() {
            let tensors = as_stored(&plan.model.dialect, trained.map(|it| (it.name.clone(), it.shape.clone(), it)));
            return Self { is_adapter: false, read, tensors, dtype: plan.model.precision };
        }
        let tensors = trained.flat_map(|parameter| {
            let names = std::iter::once(&parameter.name).chain(&parameter.aliases);
            let keys = names.map(|name| peft::key(&plan.model.dialect, name));
            Vec::from_iter(keys.map(|name| Stored {
                name,
                shape: parameter.shape.clone(),
                parts: vec![parameter.clone()],
            }))
        });
        Self { is_adapter: true, read, tensors: tensors.collect(), dtype: DType::F32 }
    }

    /// Shows `visit` every tensor's bytes, a chunk at a time.
    fn sweep(&self, mut visit: impl FnMut(&str, Range<usize>, &[u8]) -> Result<()>) -> Result<()> {
        let (mut values, mut rounded) = (vec![0.0; CHUNK], vec![0; CHUNK]);
        for Stored { name, parts, .. } in &self.tensors {
            for (number, parameter) in parts.iter().enumerate() {
                let before = number * parameter.elements();
                for chunk in runs(0..parameter.elements(), CHUNK) {
                    let (values, rounded) = (&mut values[..chunk.len()], &mut rounded[..chunk.len()]);
                    (self.read)(parameter, chunk.start, values)?;
                    visit(name, before + chunk.start..before + chunk.end, encode(self.dtype, values, rounded))?;
                }
            }
        }
        Ok(())
    }

    /// The two sweeps of a rank that writes nothing.
    pub fn assist(&self) -> Result<()> {
        (0..2).try_for_each(|_| self.sweep(|_, _, _| Ok(())))
    }

    /// Gives the files that it wrote.
    fn write_weights(&self, folder: &Path, carried: Carried) -> Result<Vec<PathBuf>> {
        if !self.is_adapter {
            let fill = |writer: &mut ShardWriter| self.sweep(|_, _, bytes| writer.write(bytes));
            let shards = carried.write_beside((&self.tensors, self.dtype), (folder, SHARD_BYTES), fill)?;
            // The second sweep sees only the trained tensors.
            if carried.bytes(self.dtype) > 0 {
                shards.read_back(&|_| ())?;
            }
            return Ok(shards.paths());
        }
        let table = Vec::from_iter(self.tensors.iter().map(|tensor| (&tensor.name, &tensor.shape, self.dtype)));
        let path = folder.join(peft::WEIGHTS_FILE);
        let mut writer = TensorWriter::create(&path, &table)?;
        self.sweep(|_, _, bytes| writer.write(bytes))?;
        writer.finish().map(|_| vec![path])
    }

    fn write_and_check(&self, folder: &Path, carried: Carried) -> Result<()> {
        let files = self.write_weights(folder, carried)?;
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
    pub fn write(&self, folder: &Path, provenance: &Provenance, carried: Carried) -> Result<()> {
        provenance.write_card(folder, if self.is_adapter { Contents::Adapter } else { Contents::Model })?;
        self.write_and_check(folder, carried)?;
        owned::write_mark(folder, owned::EXPORT_MARK, serde_json::json!(provenance))
    }
}
