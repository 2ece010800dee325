//! Writes the trained model as a plain model folder or a GGUF file, a few rows at a time. It is host code, and needs no device.

mod gguf;
mod modelfile;
mod tensor;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ftc_formats::card::{Contents, Provenance};
use ftc_formats::model::{ModelFiles, SHARD_BYTES, as_stored};
use ftc_formats::{description, owned};
use ftc_ir::job::ModelSource;
use ftc_ir::plan::{Origin, Parameter, Storage};
use ftc_ir::{DType, Diagnostic, Plan, Result, Verified};

use crate::event::{Event, Observer};
use crate::export::{self, Destination, Kind};
use crate::load::{self, EffectiveWeights, Sources};
use crate::options::Checkpoint;
pub use gguf::{Gguf, merge_to_gguf};
use tensor::Trained;

/// How to write a merged model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MergeOptions {
    /// The default is the run's export, or its last checkpoint if that is newer.
    pub checkpoint: Option<Checkpoint>,
    /// Replace the earlier merge that the folder holds.
    pub overwrite: bool,
    /// Write one GGUF file for llama.cpp, with a Modelfile for Ollama beside it. It needs the `compiler` feature.
    pub gguf: Option<Gguf>,
    /// Write f32 instead of the spec's precision.
    pub f32: bool,
    /// After 4-bit training, add the adapter to the original weights instead of the dequantized ones.
    pub onto_original: bool,
    /// The most bytes of weights in one file, unless a single tensor has more.
    pub shard_bytes: usize,
    /// Compute threads. The default is the cores. The result does not depend on it.
    pub threads: Option<usize>,
    /// Set it to give up, which leaves the folder as it was.
    pub stop: Arc<AtomicBool>,
    /// Where the hashes of large weight files are kept, if not in `FTC_CACHE` or the user's cache folder.
    pub cache_dir: Option<PathBuf>,
}

impl Default for MergeOptions {
    fn default() -> Self {
        Self {
            checkpoint: None,
            overwrite: false,
            gguf: None,
            f32: false,
            onto_original: false,
            shard_bytes: SHARD_BYTES,
            threads: None,
            stop: Arc::default(),
            cache_dir: None,
        }
    }
}

/// Merges what the plan's run has trained into `folder`, which gets it only once it has been read back.
pub fn merge(plan: &Verified, root: &Path, folder: &Path, options: &MergeOptions, observer: Observer) -> Result<()> {
    if folder.extension().is_some_and(|ending| ending == "gguf") {
        let cause = format!("{} is named as a GGUF file, but this would write a folder", folder.display());
        return Err(Diagnostic::new(cause, "add `--gguf f16`, `bf16` or `q8_0`"));
    }
    let merge = Merge::open(plan, root, options, observer)?;
    let destination = Destination::claim(plan, root, folder, Kind::MERGE, options.overwrite)?;
    let contents = if options.onto_original { Contents::OntoOriginal } else { Contents::Model };
    let (draft, dtype) = (destination.draft(), if options.f32 { DType::F32 } else { plan.model.precision });
    merge.describe(&draft, dtype)?;
    let provenance = merge.trained.provenance(plan).map_or_else(|| Provenance::of(plan, String::new()), |(it, _)| it);
    provenance.write_card(&draft, contents)?;

    let kept = merge.kept().into_iter().map(|own| (own.0.to_owned(), EffectiveWeights::shape(own.1), own));
    let stored = as_stored(&plan.model.dialect, kept);
    let shards = merge.write_with(|stream| {
        merge.sources.carried().write_beside((&stored, dtype), (&draft, options.shard_bytes), |writer| {
            let mut parts = stored.iter().flat_map(|stored| &stored.parts);
            parts.try_for_each(|tensor| stream(*tensor, dtype, &mut |bytes| writer.write(bytes)))
        })
    })?;
    shards.read_back(&|progress| observer(progress.into()))?;
    owned::write_mark(&draft, owned::MERGE_MARK, serde_json::json!({}))?;
    destination.commit(observer)
}

/// A tensor of the model, under its own name or an alias.
type Named<'a> = (&'a str, &'a Parameter);
/// Shows its last argument a tensor's merged bytes in a type, some whole rows at a time.
type Stream<'a> = &'a mut dyn FnMut(Named, DType, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

/// A run's result and its base, opened and found to belong together.
struct Merge<'a> {
    plan: &'a Plan,
    root: &'a Path,
    options: &'a MergeOptions,
    observer: Observer<'a>,
    trained: export::Trained,
    model: ModelFiles,
    sources: Sources,
    tensors: Vec<Parameter>,
}

impl<'a> Merge<'a> {
    fn open(plan: &'a Plan, root: &'a Path, options: &'a MergeOptions, observer: Observer<'a>) -> Result<Self> {
        if options.threads == Some(0) {
            return Err(Diagnostic::new("cannot use 0 threads", "give 1 or more, or `None` for the cores"));
        }
        let trained = export::Trained::find(plan, root, options.checkpoint, observer)?;
        let model = load::open_model(plan, root)?;
        if options.onto_original {
            check_has_original(plan, &model)?;
        }
        let sources = trained.sources(plan, root, &model, observer)?;
        let cache_dir = options.cache_dir.clone().unwrap_or_else(ftc_formats::data::default_cache_dir);
        trained.other_base(plan, &sources, &cache_dir, observer)?.map_or(Ok(()), Err)?;
        Ok(Self { plan, root, options, observer, trained, model, sources, tensors: plan.tensors() })
    }

    /// Writes the configs and the tokenizer of a model of `dtype` into `folder`, and opens them.
    fn describe(&self, folder: &Path, dtype: DType) -> Result<ModelFiles> {
        let plan = self.plan;
        match self.trained.description() {
            Some(from) => {
                description::copy_for_model(&from, folder)?.write_config(folder, &plan.model.dialect, dtype, None)?
            }
            None => export::describe_model(plan, &self.model, self.root, folder, dtype)?,
        }
        if plan.parameters.iter().any(|tensor| comes_untied(plan, tensor)) {
            description::untie_head(folder)?;
        }
        ModelFiles::open(folder, &ModelSource::Folder(".".to_owned()))
    }

    /// The tensors of the merged model, in order.
    fn kept(&self) -> Vec<Named<'_>> {
        let mut kept = Vec::new();
        for tensor in self.tensors.iter().filter(|tensor| tensor.origin == Origin::Checkpoint) {
            let aliases = tensor.aliases.iter().filter(|_| comes_untied(self.plan, tensor));
            kept.extend(std::iter::once(&tensor.name).chain(aliases).map(|name| (name.as_str(), tensor)));
        }
        kept
    }

    /// Runs `write`, which is to stream each of [`Self::kept`] once, on the merge's threads.
    fn write_with<T: Send>(&self, write: impl FnOnce(Stream) -> Result<T> + Send) -> Result<T> {
        let Self { plan, options, observer, sources, .. } = self;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(options.threads.unwrap_or(0)).build();
        let pool =
            pool.map_err(|error| Diagnostic::new(format!("cannot start a thread: {error}"), "use fewer threads"))?;
        let by_name: HashMap<_, _> = self.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        let bytes = |elements: usize| (elements * plan.model.precision.size()) as u64;
        let (mut done, total) = (0, self.kept().iter().map(|(_, tensor)| bytes(tensor.plain_elements())).sum());
        let written = pool.install(|| {
            write(&mut |tensor, dtype, visit| {
                Trained::open(plan, sources, tensor, &by_name, options.onto_original)?.stream(dtype, |part| {
                    if options.stop.load(Ordering::Relaxed) {
                        return Err(Diagnostic::new("the merge was stopped, and has written nothing", "run it again"));
                    }
                    done += bytes(part.len() / dtype.size());
                    observer(Event::Progress { what: "merging weights".to_owned(), done, total });
                    visit(part)
                })
            })
        })?;
        sources.check_unchanged().map(|()| written)
    }
}

/// Checks that the plan quantizes weights which the model's files hold whole.
pub fn check_has_original(plan: &Plan, model: &ModelFiles) -> Result<()> {
    let remedy = "leave out `--onto original`";
    if !plan.parameters.iter().any(|parameter| matches!(parameter.storage, Storage::Quantized { .. })) {
        return Err(Diagnostic::new("the job has no 4-bit weights, so it trained on the original ones", remedy));
    }
    if model.tensor_table(&plan.model.dialect)?.iter().flatten().any(|(_, info)| info.four_bit.is_some()) {
        return Err(Diagnostic::new("the model is a 4-bit checkpoint, which lacks the original weights", remedy));
    }
    Ok(())
}

/// Whether the modules that share a tensor differ once their adapters are merged.
fn comes_untied(plan: &Plan, tensor: &Parameter) -> bool {
    !tensor.aliases.is_empty() && tensor.modules().any(|module| plan.adapts(module))
}
