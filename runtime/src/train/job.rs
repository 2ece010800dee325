//! What the ranks of one process share: the files of a run, opened and checked against the plan.

use std::path::Path;

use ftc_formats::card::Provenance;
use ftc_formats::data::Dataset;
use ftc_formats::description;
use ftc_formats::model::ModelFiles;
use ftc_formats::owned::{self, Listing};
use ftc_formats::text::TextCodec;
use ftc_ir::job::{DataFacts, SplitFacts};
use ftc_ir::{Diagnostic, Plan, Result, Verified, units};

use super::folder::OutputFolder;
use super::grpo::Sampler;
use crate::checkpoint::{Description, Identity};
use crate::collectives::Collectives;
use crate::device::LocalDevices;
use crate::event::{Event, Observer};
use crate::generate::{self, Prompt, Request};
use crate::load::{self, Sources};
use crate::{RunOptions, export, machine};

/// The longest reply to one of `output.samples`.
const SAMPLE_TOKENS: usize = 48;

/// Where a job's records come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Feed {
    Files,
    Caller,
}

pub struct Job<'a> {
    pub plan: &'a Plan,
    pub root: &'a Path,
    pub options: &'a RunOptions,
    /// The compute threads of each of this process's ranks.
    pub threads: Vec<usize>,
    pub devices: LocalDevices<'a>,
    pub folder: OutputFolder,
    /// `None` in a session.
    pub data: Option<Dataset>,
    facts: DataFacts,
    pub sources: Sources,
    /// Whether `sources` lack the starting adapter, which is gone, so that the run can only go on from a checkpoint.
    pub lacks_start: bool,
    pub identity: Identity,
    /// On the first node. Its files are in the output folder.
    pub description: Option<Description>,
    /// Of the base model's weights, and of the starting adapter's.
    fingerprints: [String; 2],
    /// On the first node, if the plan has samples.
    pub codec: Option<TextCodec>,
    pub sampler: Option<Sampler<'a>>,
}

impl<'a> Job<'a> {
    pub fn open(
        plan: &'a Verified,
        root: &'a Path,
        options: &'a RunOptions,
        node: usize,
        feed: Feed,
        observer: Observer,
    ) -> Result<Self> {
        let threads = machine::admit(plan, plan.target.ranks_per_node(), options.threads)?;
        if let Some(warning) = machine::binding_warning() {
            observer(Event::Warning(warning));
        }
        let sampler =
            Sampler::of(plan, options, || TextCodec::of(&load::open_model(plan, root)?, root, &plan.data.recipe))?;
        let mut folder = OutputFolder::new(plan, root);
        let variants = options.resume.then(|| folder.checkpoints.variants()).flatten();
        let devices = LocalDevices::resuming(plan, threads.len(), options, variants, observer)?;
        if node == 0 {
            folder.claim(plan, root, options)?;
        }

        let model = load::open_model(plan, root)?;
        // Ahead of the data, whose fingerprint then vouches for the copy. A fault is the data's to name first.
        let files = (node == 0).then(|| describe(plan, &model, root, &folder, options.resume)).transpose();
        let data = (feed == Feed::Files).then(|| read_data(plan, root, &model, options, observer)).transpose()?;
        if let Some((compiled, data)) = plan.data.facts.as_ref().zip(data.as_ref()) {
            check_fresh(compiled, data.facts(), plan)?;
        }
        // With a fingerprint of its own, a session's checkpoint never passes for that of a run on files.
        let unread =
            || DataFacts { fingerprint: "a program's batches".into(), ..plan.data.facts.clone().unwrap_or_default() };
        let facts = data.as_ref().map_or_else(unread, |data| data.facts().clone());

        let saved = load::outlived_start(plan, root).filter(|_| options.resume);
        let start = load::starting_adapter(plan, root).filter(|_| saved.is_none());
        let sources = Sources::open(plan, &model, start.as_deref(), observer)?;
        load::check_unlearned(plan, &model, data.as_ref().map_or(&[], Dataset::special_tokens))?;
        let (sampled, cache) = (sources.fingerprint()?, options.cache());
        let [sampled_start, whole_start] = match &saved {
            Some(saved) => saved.start(),
            None => [sources.adapter_fingerprint()?, sources.whole_adapter_fingerprint(&cache, observer)?],
        };
        let fingerprints = [sources.whole_fingerprint(&cache, observer)?, whole_start];
        let identity = Identity::of(plan, &facts, &sampled).starting_from(sampled_start);
        let identity = identity.with_all_weights(fingerprints.clone());
        let [all_weights, start] = fingerprints.clone().map(Some);
        let provenance = Provenance { all_weights, start, ..Provenance::of(plan, sampled) };
        let description = files?.map(|files| Description { provenance, files });

        let answers = node == 0 && !plan.output.samples.is_empty();
        let codec = answers.then(|| generate::codec(plan, &model, root, Some(&folder.description()))).transpose()?;
        let job = Self {
            plan,
            root,
            options,
            threads,
            devices,
            folder,
            data,
            facts,
            sources,
            lacks_start: saved.is_some(),
            identity,
            description,
            fingerprints,
            codec,
            sampler,
        };
        // A prompt that does not fit should not come to light after the training.
        plan.output.samples.iter().try_for_each(|text| job.question(text).map(drop))?;
        Ok(job)
    }

    pub fn steps(&self) -> usize {
        self.plan.training.steps(self.plan.target.ranks, self.facts.train.sequences)
    }

    pub fn steps_per_epoch(&self) -> usize {
        self.plan.training.steps_per_epoch(self.plan.target.ranks, self.facts.train.sequences)
    }

    /// One of the plan's samples as tokens, on the first node.
    pub fn question(&self, text: &str) -> Result<Option<Request>> {
        let prompt = Prompt { max_tokens: SAMPLE_TOKENS, ..Prompt::new(text) };
        let question = self.codec.as_ref().map(|codec| Request::of(self.plan, codec, &prompt, 0));
        question.transpose().map_err(|error| error.in_field("output.samples"))
    }

    /// Checks that all nodes are about to run the same job.
    pub fn agree(&self, collectives: &dyn Collectives) -> Result<()> {
        if self.plan.target.nodes == 1 {
            return Ok(());
        }
        let RunOptions { resume, overwrite, stop_after, .. } = self.options;
        let facts = [
            ("a different plan", self.plan.fingerprint()),
            ("different data", self.facts.fingerprint.clone()),
            ("different model weights", self.fingerprints[0].clone()),
            ("a different starting adapter", self.fingerprints[1].clone()),
            ("different options for resuming or stopping", format!("{:?}", (resume, overwrite, stop_after))),
        ];
        for (difference, mine) in facts {
            let all = collectives.exchange(mine.as_bytes())?;
            if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
                let cause = format!("node {} has {difference} from node 0", rank / self.plan.target.ranks_per_node());
                return Err(Diagnostic::new(cause, "give every node the same plan, files and command line"));
            }
        }
        Ok(())
    }
}

/// Writes the run's description: as its checkpoints have it if it `resumes`, or else from the files as they are now.
fn describe(plan: &Plan, model: &ModelFiles, root: &Path, folder: &OutputFolder, resumes: bool) -> Result<Listing> {
    let place = folder.description();
    owned::new_draft(&place)?;
    let described = export::describe(plan, model, root, &place);
    match resumes.then(|| folder.checkpoints.description()).flatten() {
        Some(saved) if described.is_ok() => description::restore(&saved, &place)?,
        Some(saved) => owned::new_draft(&place).and_then(|()| description::copy(&saved, &place))?,
        None => described?,
    }
    Listing::of(&place)
}

pub(super) fn read_data(
    plan: &Plan,
    root: &Path,
    model: &ModelFiles,
    options: &RunOptions,
    observer: Observer,
) -> Result<Dataset> {
    let (recipe, progress) = (&plan.data.pinned_recipe(), |progress: ftc_formats::Progress| observer(progress.into()));
    let data = Dataset::prepare(root, recipe, model, plan.model.vocabulary, &options.cache(), &progress)?;
    if plan.data.facts.is_none() {
        data.warnings().iter().for_each(|warning| observer(Event::Warning(warning.clone())));
    }
    Ok(data)
}

pub(super) fn check_fresh(compiled: &DataFacts, found: &DataFacts, plan: &Plan) -> Result<()> {
    if compiled.fingerprint == found.fingerprint {
        return Ok(());
    }
    let [then, now] = [compiled, found].map(|facts| {
        let total = |count: fn(&SplitFacts) -> usize| count(&facts.train) + facts.eval.as_ref().map_or(0, count);
        let (records, tokens) = (total(|split| split.records), total(|split| split.tokens));
        format!("{} of {}", units::plural(records, "record"), units::plural(tokens, "token"))
    });
    let counts = if then == now { String::new() } else { format!(" ({then} then, {now} now)") };
    let mut cause =
        format!("the plan is stale: the data, tokenizer or chat template has changed since it was compiled{counts}");
    let mut remedy = "compile the spec again".to_owned();
    if plan.migrated {
        cause += ", or this version of ftc makes other tokens of the same files";
        remedy += "; `ftc export` still writes the plan's checkpoints, and `init_from` takes their folders";
    }
    Err(Diagnostic::new(cause, remedy)
        .at(Vec::from_iter(plan.data.pinned_recipe().sources.into_iter().map(|it| it.path)).join(", ")))
}
