//! Gathers the trained tensors from the ranks, writes them and reads them back.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;
use ftc_formats::card::{Contents, Provenance};
use ftc_formats::model::{ModelFiles, SHARD_BYTES, ShardWriter};
use ftc_formats::peft;
use ftc_formats::tensors::{TensorFiles, TensorWriter};
use ftc_ir::plan::{Parameter, Scope, Storage, host};
use ftc_ir::{DType, Diagnostic, Result};

use super::MARK;
use super::describe::{describe_adapter, describe_model};
use crate::device::{BufferAccess, Executor};
use crate::halves::encode;
use crate::load::Sources;
use crate::metrics::Losses;
use crate::window::{Window, runs};

/// Elements at a time. Each is staged as gathered, as rounded, and as read back.
const CHUNK: usize = host::STAGING / 32;

pub struct Exporter<'a, 'p> {
    executor: &'a Executor<'p>,
    /// In the file's order, under the file's names.
    tensors: Vec<(String, Parameter)>,
    dtype: DType,
}

impl<'a, 'p> Exporter<'a, 'p> {
    pub fn new(executor: &'a Executor<'p>) -> Self {
        let plan = executor.plan();
        let trained = plan.parameters.iter().filter(|parameter| parameter.trainable).flat_map(Parameter::unstacked);
        if plan.adapter.is_none() {
            let tensors =
                trained.map(|parameter| (parameter.stored_as.name(&parameter.name).to_owned(), parameter)).collect();
            return Self { executor, tensors, dtype: plan.model.precision };
        }
        let tensors = trained.flat_map(|parameter| {
            let names = std::iter::once(&parameter.name).chain(&parameter.aliases);
            names.map(|name| (peft::key(&plan.model.dialect, name), parameter.clone())).collect::<Vec<_>>()
        });
        Self { executor, tensors: tensors.collect(), dtype: DType::F32 }
    }

    /// Shows `visit` every tensor's bytes, a chunk at a time. All ranks sweep together.
    fn sweep(&self, mut visit: impl FnMut(&str, Range<usize>, &[u8]) -> Result<()>) -> Result<()> {
        let plan = self.executor.plan();
        let (mut values, mut rounded) = (vec![0.0; CHUNK], vec![0; CHUNK]);
        for (name, parameter) in &self.tensors {
            let Storage::Dense(member) = parameter.storage else {
                return Err(Diagnostic::bug(format!("`{name}` trains, but is quantized")));
            };
            let window = Window::of(plan, member, parameter.elements(), self.executor.shard());
            for chunk in runs(0..parameter.elements(), CHUNK) {
                let (values, rounded) = (&mut values[..chunk.len()], &mut rounded[..chunk.len()]);
                // Each element has one holder, and adding -0 changes no bit of it.
                values.fill(-0.0);
                if let Some(held) = window.clip(&chunk) {
                    let own = &mut values[held.start - chunk.start..held.end - chunk.start];
                    self.executor.read(window.buffer, window.offset(held.start), cast_slice_mut(own))?;
                }
                self.executor.collectives().all_reduce(values, Scope::Shards)?;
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
        if self.executor.plan().adapter.is_none() {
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

    pub fn write_folder(&self, folder: &Path, model: &ModelFiles, sources: &Sources, root: &Path) -> Result<()> {
        let plan = self.executor.plan();
        let Losses { training, evaluation } = Losses::last(&root.join(&plan.output.dir))?;
        let steps = training.last().map(|(step, _)| *step);
        // A session may have trained on since it last evaluated.
        let eval_loss = evaluation.last().filter(|(step, _)| *step == steps.unwrap_or(0)).map(|(_, loss)| *loss);
        let provenance = Provenance { steps, eval_loss, ..Provenance::of(plan, sources.fingerprint()?) };
        let mark = serde_json::to_vec_pretty(&provenance).map_err(Diagnostic::bug)?;
        let marked = fs::create_dir(folder).and_then(|()| fs::write(folder.join(MARK), mark));
        marked.map_err(|error| Diagnostic::io("create", folder, &error))?;
        provenance.write_card(folder, if plan.adapter.is_some() { Contents::Adapter } else { Contents::Model })?;
        match &plan.adapter {
            Some(adapter) => describe_adapter(plan, adapter, model, root, folder)?,
            None => describe_model(plan, model, root, folder, self.dtype)?,
        }
        self.write_and_check(folder)
    }
}
