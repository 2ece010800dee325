//! Writes the trained adapter or model as a folder that PEFT or `transformers` loads.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::{cast_slice, cast_slice_mut};
use ftc_formats::model::{self, ModelFiles};
use ftc_formats::tensors::{TensorFiles, TensorWriter};
use ftc_formats::{peft, text};
use ftc_ir::job::ModelSource;
use ftc_ir::plan::{Parameter, Scope, Storage, host};
use ftc_ir::{DType, Diagnostic, Plan, Result};

use crate::device::{BufferAccess, Executor};
use crate::load;
use crate::window::{Window, runs};

pub const FOLDERS: [&str; 2] = ["adapter", "model"];
/// An empty file that tells an export from a folder of the user's with the same name.
const MARK: &str = ".ftc-export";
/// Elements at a time. Each is staged as gathered, as rounded, and as read back.
const CHUNK: usize = host::STAGING / 32;

/// Where the plan's export goes.
pub fn folder(plan: &Plan, root: &Path) -> PathBuf {
    root.join(&plan.output.dir).join(FOLDERS[usize::from(plan.adapter.is_none())])
}

pub fn is_export(folder: &Path) -> bool {
    folder.join(MARK).exists()
}

/// Removes an export, if there is one. It loses its name first, so that half of one is never taken for the whole.
pub fn remove(folder: &Path) -> Result<()> {
    let old = folder.with_extension("ftc-old");
    remove_folder(&old)?;
    if is_export(folder) {
        fs::rename(folder, &old).map_err(|error| Diagnostic::io("remove", folder, &error))?;
    }
    remove_folder(&old)
}

fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Diagnostic::io("remove", folder, &error)),
        _ => Ok(()),
    }
}

struct Exporter<'a, 'p> {
    executor: &'a Executor<'p>,
    /// In the file's order, under the file's names.
    tensors: Vec<(String, Parameter)>,
    dtype: DType,
}

impl<'a, 'p> Exporter<'a, 'p> {
    fn new(executor: &'a Executor<'p>) -> Self {
        let plan = executor.plan();
        let trained = plan.parameters.iter().filter(|parameter| parameter.trainable).flat_map(Parameter::unstacked);
        if plan.adapter.is_none() {
            let tensors =
                trained.map(|parameter| (parameter.stored_as.name(&parameter.name).to_owned(), parameter)).collect();
            return Self { executor, tensors, dtype: plan.model.precision };
        }
        let tensors = trained.flat_map(|parameter| {
            let names = std::iter::once(&parameter.name).chain(&parameter.aliases);
            names.map(|name| (peft::key(name), parameter.clone())).collect::<Vec<_>>()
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
                visit(name, chunk, self.encode(values, rounded))?;
            }
        }
        Ok(())
    }

    fn encode<'b>(&self, values: &'b [f32], rounded: &'b mut [u16]) -> &'b [u8] {
        if self.dtype == DType::F32 {
            return cast_slice(values);
        }
        crate::halves::narrow(self.dtype, values, rounded);
        cast_slice(rounded)
    }

    /// The two sweeps of a rank that writes nothing.
    fn assist(&self) -> Result<()> {
        (0..2).try_for_each(|_| self.sweep(|_, _, _| Ok(())))
    }

    fn write_and_check(&self, path: &Path) -> Result<()> {
        let table: Vec<_> = self.tensors.iter().map(|(name, parameter)| (name, &parameter.shape, self.dtype)).collect();
        let mut writer = TensorWriter::create(path, &table)?;
        self.sweep(|_, _, bytes| writer.write(bytes))?;
        writer.finish()?;

        let (file, mut stored, mut rounded) = (TensorFiles::open([path])?, vec![0.0; CHUNK], vec![0; CHUNK]);
        self.sweep(|name, chunk, bytes| {
            file.read_f32(name, chunk.start, &mut stored[..chunk.len()])?;
            if self.encode(&stored[..chunk.len()], &mut rounded[..chunk.len()]) == bytes {
                return Ok(());
            }
            let cause = format!("`{name}` in {} does not read back as it was written", path.display());
            Err(Diagnostic::new(cause, "check the disk, then run with `--resume` to export again"))
        })
    }

    fn write_folder(&self, folder: &Path, model: &ModelFiles, root: &Path) -> Result<()> {
        let plan = self.executor.plan();
        let marked = fs::create_dir(folder).and_then(|()| File::create(folder.join(MARK)));
        marked.map_err(|error| Diagnostic::io("create", folder, &error))?;
        model.copy_tokenizer(folder)?;
        if let Some(template) = &plan.data.recipe.chat_template {
            text::write_template(root, template, folder)?;
        }
        let Some(adapter) = &plan.adapter else {
            let grown = Some(plan.model.vocabulary).filter(|size| *size != plan.model.added.stored_rows);
            model.write_config(folder, self.dtype, grown)?;
            model.copy_generation_config(folder)?;
            return self.write_and_check(&folder.join(model::WEIGHTS_FILE));
        };
        let tied = self.tensors.iter().any(|(_, parameter)| !parameter.aliases.is_empty());
        peft::write_config(folder, adapter, &load::trained_rows(plan), &absolute(&plan.model.source, root)?, tied)?;
        self.write_and_check(&folder.join(peft::WEIGHTS_FILE))
    }
}

/// PEFT looks for a base folder from wherever it runs.
fn absolute(source: &ModelSource, root: &Path) -> Result<ModelSource> {
    let ModelSource::Folder(folder) = source else { return Ok(source.clone()) };
    let path = root.join(folder);
    let path = path.canonicalize().map_err(|error| Diagnostic::io("find", &path, &error))?;
    Ok(ModelSource::Folder(path.display().to_string()))
}

/// All ranks export together, and the first writes. The folder takes its name only once it has been read back.
pub fn export(executor: &Executor, model: &ModelFiles, root: &Path) -> Result<()> {
    let exporter = Exporter::new(executor);
    if executor.collectives().rank() > 0 {
        return exporter.assist();
    }
    let folder = folder(executor.plan(), root);
    let draft = folder.with_extension("ftc-draft");
    remove_folder(&draft)?;
    if let Err(error) = exporter.write_folder(&draft, model, root) {
        // On a full disk, the space is worth more than half an export.
        remove_folder(&draft).ok();
        return Err(error);
    }
    remove(&folder)?;
    fs::rename(&draft, &folder).map_err(|error| Diagnostic::io("create", &folder, &error))
}
