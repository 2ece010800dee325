//! A checkpoint as trained weights, to evaluate, export or start from. They are read on the host, by parameter name.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;
use ftc_formats::card::{Provenance, Quantization};
use ftc_ir::job::{Adapter, DataFacts};
use ftc_ir::plan::{Origin, Parameter};
use ftc_ir::{Diagnostic, Plan, Result};

use super::manifest::{DESCRIPTION, Manifest};
use super::{Fault, Identity, Store, identity, no_whole_checkpoint, shard};
use crate::options::Checkpoint;

/// What a plan must share with a checkpoint for its weights to mean the same.
const ADAPTER_FACTS: [&str; 4] = ["adapter", "adapter.rank", "adapter.alpha", "adapter.rslora"];
const TOKEN_FACTS: [&str; 2] = ["model.add_tokens", identity::UNLEARNED];

/// Part of a parameter's masters in a shard's file.
struct Part {
    shard: usize,
    offset: usize,
    elements: Range<usize>,
}

pub struct Saved {
    pub path: PathBuf,
    manifest: Manifest,
    /// By parameter, in order.
    parts: BTreeMap<String, Vec<Part>>,
    /// For each tensor that it has of the plan's: its parameter, and its first element there. Experts share one.
    tensors: BTreeMap<String, (String, usize)>,
}

fn has_rows(manifest: &Manifest) -> bool {
    manifest.shards.iter().flatten().any(|piece| piece.parameter.ends_with(Adapter::NEW_ROWS))
}

/// The unlearned tokens of the checkpoint in `folder`. `None` if that is no checkpoint with rows of any token.
pub fn unlearned_in(folder: &Path) -> Option<Vec<u32>> {
    let manifest = Manifest::read(folder, None).ok().filter(has_rows)?;
    Some(manifest.identity.get(identity::UNLEARNED).and_then(|ids| serde_json::from_str(ids).ok()).unwrap_or_default())
}

impl Saved {
    /// Opens a checkpoint of the plan's own run, or if it `is_start` one that may lack modules which the base has.
    fn open(path: &Path, step: Option<usize>, plan: &Plan, is_start: bool) -> Result<Self, Fault> {
        let manifest = Manifest::read(path, step)?;
        let tensors = fit(&manifest, plan, is_start).map_err(|error| Fault::Refused(error.at(path.display())))?;
        shard::verify(path, &manifest, 0, 1)?;
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for shard in 0..manifest.shards.len() {
            for (offset, piece) in manifest.placed(shard) {
                let part = Part { shard, offset, elements: piece.elements.clone() };
                parts.entry(piece.parameter.clone()).or_default().push(part);
            }
        }
        Ok(Self { path: path.to_owned(), manifest, parts, tensors })
    }

    /// The checkpoint in `folder`, as the starting values of the plan's adapter.
    pub fn as_start(folder: &Path, plan: &Plan) -> Result<Self> {
        Self::open(folder, None, plan, true).map_err(|fault| match fault {
            Fault::Refused(refusal) => refusal.in_field("adapter.init_from"),
            Fault::Damaged(why) => Diagnostic::new(format!("the checkpoint is damaged: {why}"), "name another one")
                .in_field("adapter.init_from"),
        })
    }

    pub const fn step(&self) -> usize {
        self.manifest.step
    }

    /// The folder of the run's tokenizer and configs. The first release saved none.
    pub fn description(&self) -> Option<PathBuf> {
        self.manifest.description.as_ref().map(|_| self.path.join(DESCRIPTION))
    }

    /// Of the first release's checkpoints, only the base is known. The plan stands in for the rest.
    pub fn provenance(&self, plan: &Plan) -> Provenance {
        let Manifest { step, identity, evaluations, description, .. } = &self.manifest;
        let inferred = || {
            let mut provenance = Provenance::of(plan, identity.get(identity::WEIGHTS).unwrap_or_default().to_owned());
            let planned = plan.training.arithmetic.get("quantize").map(String::as_str);
            if let Some(setting) = identity.get("quantize").filter(|setting| Some(*setting) != planned) {
                let other = Quantization { setting: setting.to_owned(), layers: String::new() };
                provenance.quantization = (setting != "Off").then_some(other);
            }
            provenance
        };
        let provenance = description.as_ref().map_or_else(inferred, |description| description.provenance.clone());
        Provenance { steps: Some(*step), eval_loss: evaluations.loss_at(*step), ..provenance }
    }

    pub fn fingerprint(&self) -> String {
        let hashes = String::from_iter(self.manifest.shards.iter().flatten().map(|piece| piece.blake3.as_str()));
        blake3::hash(hashes.as_bytes()).to_hex()[..32].to_owned()
    }

    pub fn holds(&self, tensor: &Parameter) -> bool {
        self.tensors.contains_key(&tensor.name)
    }

    /// Fills `values` from element `first` on, of a tensor that it [holds](Self::holds).
    pub fn read(&self, tensor: &Parameter, first: usize, values: &mut [f32]) -> Result<()> {
        let (parameter, start) = &self.tensors[&tensor.name];
        let wanted = start + first..start + first + values.len();
        for Part { shard, offset, elements } in &self.parts[parameter] {
            let both = wanted.start.max(elements.start)..wanted.end.min(elements.end);
            if both.is_empty() {
                continue;
            }
            let bytes = cast_slice_mut(&mut values[both.start - wanted.start..both.end - wanted.start]);
            let (path, at) =
                (shard::path_of(&self.path, *shard), offset + (both.start - elements.start) * size_of::<f32>());
            let read = File::open(&path).and_then(|file| file.read_exact_at(bytes, at as u64));
            read.map_err(|error| Diagnostic::io("read", &path, &error))?;
        }
        Ok(())
    }
}

/// Matches the plan's trainable parameters with the checkpoint's, leaving none of the latter over.
fn fit(manifest: &Manifest, plan: &Plan, is_start: bool) -> Result<BTreeMap<String, (String, usize)>> {
    let misfit = |differences: String| {
        let remedy = match (is_start, manifest.identity.get("adapter")) {
            (true, Some("Full")) => "write it as a model with `ftc export`, and name that as `model.source`",
            _ => "give the spec the `adapter` and the added tokens that the checkpoint was trained with",
        };
        Diagnostic::new(format!("the checkpoint does not fit the plan:{differences}"), remedy)
    };
    let tokens = if is_start && !has_rows(manifest) { &[][..] } else { &TOKEN_FACTS };
    let names = ADAPTER_FACTS.iter().chain(tokens).copied();
    let differences = Identity::of(plan, &DataFacts::default(), "").differences(&manifest.identity, names);
    if !differences.is_empty() {
        return Err(misfit(differences));
    }
    let differ =
        |name: &str, then, now| misfit(format!("\n  trained elements of {name}: {then} in the checkpoint, {now} now"));
    let (mut sizes, mut tensors) = (manifest.sizes().unwrap_or_default(), BTreeMap::new());
    for parameter in plan.parameters.iter().filter(|parameter| parameter.trainable) {
        match sizes.remove(parameter.name.as_str()).unwrap_or(0) {
            0 if is_start && matches!(parameter.origin, Origin::Checkpoint | Origin::NewRows { .. }) => {}
            size if size != parameter.elements() => return Err(differ(&parameter.name, size, parameter.elements())),
            _ => tensors.extend(parameter.unstacked().enumerate().map(|(index, tensor)| {
                let place = (parameter.name.clone(), index * tensor.elements());
                (tensor.name, place)
            })),
        }
    }
    sizes.pop_first().map_or(Ok(tensors), |(name, size)| Err(differ(name, size, 0)))
}

impl Store {
    /// The steps that `which` may stand for, the preferred one first.
    fn candidates(&self, which: Checkpoint) -> Result<Vec<usize>> {
        let (steps, place) = (self.folder.steps()?, self.folder.path().display());
        if steps.is_empty() {
            return Err(Diagnostic::new(format!("there is no checkpoint in {place}"), "train with `ftc run` first"));
        }
        let step = match which {
            Checkpoint::Last => return Ok(steps),
            Checkpoint::Step(step) => step,
            Checkpoint::Best => self.best(&steps).ok_or_else(|| {
                let remedy = "name one by its step; `train.eval_every` makes a run keep its best";
                Diagnostic::new(format!("no checkpoint in {place} records an evaluation loss"), remedy)
            })?,
        };
        if steps.contains(&step) {
            return Ok(vec![step]);
        }
        let kept = Vec::from_iter(steps.iter().rev().map(usize::to_string)).join(", ");
        Err(Diagnostic::new(
            format!("there is no checkpoint of step {step} in {place}"),
            format!("choose one of {kept}"),
        ))
    }

    /// The folder of a checkpoint, whole or not.
    pub fn locate(&self, which: Checkpoint) -> Result<PathBuf> {
        Ok(self.folder.checkpoint(self.candidates(which)?[0]))
    }

    /// Also gives why each later checkpoint was passed over, if the last was asked for.
    pub fn open(&self, which: Checkpoint, plan: &Plan) -> Result<(Saved, Vec<Diagnostic>)> {
        let mut skipped = Vec::new();
        for step in self.candidates(which)? {
            match Saved::open(&self.folder.checkpoint(step), Some(step), plan, false) {
                Ok(saved) => return Ok((saved, skipped)),
                Err(fault) => {
                    skipped.push(fault.damage(step, "an earlier one is used; check the disk if this recurs")?)
                }
            }
        }
        match which {
            Checkpoint::Last => {
                Err(no_whole_checkpoint(&skipped, "put back a copy of one").at(self.folder.path().display()))
            }
            _ => Err(skipped.remove(0).with_remedy("put back a copy of it, or choose another")),
        }
    }
}
