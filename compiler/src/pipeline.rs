//! The compiler from end to end.
//!
//! | pass | where |
//! | --- | --- |
//! | lower, share prompts | here, for every block |
//! | assign types, differentiate, fuse, precompute, add caches, recompute, merge siblings, place frames | `compiled_blocks`, once for each kind of block |
//! | wrap, lay out, schedule, allocate | `fit`, for each candidate of the search |
//! | verify | here |

use ftc_ir::dialect::Dialect;
use ftc_ir::job::{AddedTokens, Data, DataRecipe, Model};
use ftc_ir::plan::{Device, Explanation, Parameter, Plan, Target, Unit};
use ftc_ir::units::{bytes, count};
use ftc_ir::{Diagnostic, Extent, Result, Verified};

use crate::fit::{Candidate, Fit, Search};
use crate::hardware::Hardware;
use crate::limits::Footprint;
use crate::model::Architecture;
use crate::passes::compiled_blocks::{CompiledBlocks, Settings};
use crate::passes::dump::{self, GraphPass};
use crate::passes::lower::{Lowered, Sizes, Tensor, Treatment, lower};
use crate::passes::precompute::Precompute;
use crate::passes::wrap;
use crate::reserves::{Reserves, reserves};
use crate::spec::{self, Objective, Offload, Spec, Strategy, Wrap};
use crate::{Job, explanation, remedies};

/// With the limits on a model's sizes, these keep every count of bytes far from overflow.
pub(crate) const MAX_PASS_TOKENS: usize = 1 << 22;
const MAX_PARAMETERS: usize = 1 << 44;
/// A prompt is read in passes of at most this many tokens, whose small frames leave the arena to the caches.
const DECODE_TOKENS: usize = 128;
/// The tokens of a prompt and its reply that a plan has room for, whatever that does to its peak.
const LEAST_CACHED_TOKENS: usize = 256;
/// The most replies that are written at once, unless one group has more.
const MOST_SEQUENCES: usize = 64;
/// In a plan to generate with: the most positions, whose angles are a table; and the tokens cached for each of several
/// sequences, where the model's context is not more for all.
const MOST_CONTEXT: usize = 1 << 18;
const TOKENS_PER_SEQUENCE: usize = 1024;

/// What is settled before the search.
struct Settled {
    hardware: Hardware,
    compiled: CompiledBlocks,
    recipe: DataRecipe,
    family: &'static str,
    dialect: Dialect,
    added: AddedTokens,
    reserves: Reserves,
    tiles: Vec<Option<usize>>,
}

impl Settled {
    fn search<'a>(&'a self, spec: &'a Spec) -> Search<'a> {
        Search {
            spec,
            hardware: &self.hardware,
            compiled: &self.compiled,
            reserves: &self.reserves,
            tiles: &self.tiles,
        }
    }
}

pub fn compile(job: &Job) -> Result<Verified> {
    let spec = &job.spec.for_checkpoint(job.config)?;
    let job = &Job { spec, ..job.clone() };
    let mut settled = settle(job)?;
    let (least, Hardware { budget: whole, margin, .. }) =
        (settled.search(spec).least()?.peak, settled.hardware.clone());
    settled.hardware.budget = least.clamp(whole - margin, whole);
    let mut fit = settled.search(spec).run()?;
    // Other programs' memory comes and goes, so it refuses no job, and steers only the choices that change no bit.
    let free = free_memory(job, &settled.hardware);
    if let (Some(free), Fit::Found(chosen, _)) = (free, &fit)
        && free < chosen.peak
    {
        let search = Search { tiles: &[chosen.form.tile_rows], ..settled.search(spec) };
        let budget = free.max(search.least()?.peak).min(chosen.peak);
        if let leaner @ Fit::Found(..) = search.within(budget)? {
            (fit, settled.hardware.budget) = (leaner, budget);
        }
    }
    let (chosen, verdicts) = match fit {
        Fit::Found(chosen, verdicts) => (chosen, verdicts),
        Fit::TooBig(nearest) => {
            let priced = (&settled.compiled, &settled.hardware);
            return Err(remedies::too_big(spec, priced, &nearest, |changed| peak_with(job, changed)));
        }
    };
    let mut plan = assemble(job, &settled, &chosen);
    let mut warnings = [settled.compiled.lowered.warnings.clone(), warnings(job, &plan)?].concat();
    warnings.extend(free.filter(|free| *free < chosen.peak).map(|free| {
        let cause = format!("a rank needs {}, and only {} are free for each now", bytes(chosen.peak), bytes(free));
        Diagnostic::new(cause, "close other programs before the run, or lower `train.micro_batch`")
    }));
    warnings.extend((chosen.peak > whole - margin).then(|| {
        let cause =
            format!("the plan leaves only {} of the card, and its reserves are estimates", bytes(whole - chosen.peak));
        Diagnostic::new(
            cause,
            "if the run is refused or fails to allocate, lower `train.micro_batch` or `data.max_len`",
        )
    }));
    let least = least.min(chosen.peak);
    plan.explanation = explanation::explain(&plan, &settled.search(spec), (&chosen, &verdicts), least, warnings);
    verified(plan)
}

/// A plan with no room for training, that writes up to `sequences` replies at once, each as long as the model's context.
/// `job` has no data, and `trained_len` is the positions of the plan that trains.
pub fn compile_generation(job: &Job, trained_len: usize, sequences: usize) -> Result<Verified> {
    let mut spec = job.spec.for_checkpoint(job.config)?;
    (spec.objective, spec.data.candidates, spec.data.max_len) = (Objective::Sft, None, Some(trained_len));
    (spec.train.optimizer, spec.output.samples) = (spec::Optimizer::Sgd { lr: 1.0 }, Vec::new());
    let (architecture, .., lowered) = lower_job(&Job { spec: &spec, ..job.clone() })?;
    let limits = [job.config.position_limit()?, architecture.learned_positions, lowered.inventory.alike_up_to];
    let context = limits.into_iter().flatten().fold(MOST_CONTEXT, usize::min).max(trained_len);
    let mut least = 0;
    for (context, sequences) in [(context, sequences), (context, sequences / 8), (trained_len, 1)] {
        spec.data.max_len = Some(context);
        let job = &Job { spec: &spec, ..job.clone() };
        let settled = settle_for(job, Some(sequences))?;
        match settled.search(&spec).generation()? {
            Ok(chosen) => return verified(assemble(job, &settled, &chosen)),
            Err(peak) => least = peak,
        }
    }
    let cause = format!("generating needs at least {} of memory for each rank, which is over the budget", bytes(least));
    Err(Diagnostic::new(cause, "use a machine with more memory, or `ftc merge` and another runtime")
        .in_field("target.memory"))
}

fn verified(plan: Plan) -> Result<Verified> {
    Verified::new(plan).map_err(|fault| Diagnostic::bug(format!("the compiler made an unsound plan: {}", fault.cause)))
}

/// A rank's share of this machine's free memory, where the spec leaves a CPU's budget open. Several nodes would each
/// find another figure, and must have one plan.
fn free_memory(job: &Job, hardware: &Hardware) -> Option<usize> {
    let is_open = hardware.device == Device::Cpu && hardware.nodes == 1 && job.spec.target.memory.is_none();
    job.machine.free_memory.filter(|_| is_open).map(|free| free / hardware.ranks)
}

/// Finds the faults that do not depend on the data or the budget.
pub fn check(job: &Job) -> Result<()> {
    let (.., lowered) = lower_job(&Job { spec: &job.spec.for_checkpoint(job.config)?, ..job.clone() })?;
    match &job.spec.sharding.wrap {
        Wrap::Classes(classes) => wrap::by_class(&lowered, classes).map(drop),
        Wrap::Auto => Ok(()),
    }
}

/// The text of each kind of block's graph once `pass` has run.
pub fn graphs_after(job: &Job, pass: GraphPass) -> Result<String> {
    let spec = &job.spec.for_checkpoint(job.config)?;
    let settled = settle(&Job { spec, ..job.clone() })?;
    let precompute = match settled.search(spec).run()? {
        Fit::Found(chosen, _) => chosen.form.precompute,
        Fit::TooBig(_) => Precompute::Nothing,
    };
    dump::after(pass, &settled.compiled, precompute)
}

fn lower_job(job: &Job) -> Result<(Architecture, Hardware, DataRecipe, Lowered)> {
    let spec = job.spec;
    spec.check()?;
    let architecture = Architecture::read(job.config)?;
    let hardware = Hardware::resolve(spec, &job.machine)?;
    let recipe = spec.data_recipe(job.config)?;
    let room = architecture
        .learned_positions
        .map(|learned| (learned, learned.saturating_sub(recipe.responses.sampled_tokens())));
    if let Some((learned, room)) = room.filter(|(_, room)| recipe.max_len > *room) {
        let beside = if room < learned { " with the reply's" } else { "" };
        let cause = format!(
            "`data.max_len` is {}, but the model has embeddings for {learned} positions{beside}",
            recipe.max_len
        );
        return Err(Diagnostic::new(cause, format!("set it to {room} or less")).in_field("data.max_len"));
    }
    if matches!(&spec.objective, Objective::Grpo(grpo) if grpo.beta > 0.0) && !job.new_rows.is_empty() {
        let cause = "GRPO's reference is the model without its adapter, which has no rows for the new special tokens";
        return Err(Diagnostic::new(cause, "set `beta: 0.0`, or name tokens that it has").in_field("objective.beta"));
    }
    let sizes = Sizes {
        max_len: recipe.positions(job.data),
        head_chunk: hardware.head_chunk,
        new_rows: job.new_rows.clone(),
        unlearned: job.unlearned.as_ref().map_or(0, Vec::len),
        repeated_percent: job.data.map_or(0, |facts| facts.train.repeated_percent),
    };
    let lowered = lower(&architecture, spec, &sizes)?;
    if lowered.inventory.tensors.iter().map(|tensor| tensor.elements() as u128).sum::<u128>() > MAX_PARAMETERS as u128 {
        let cause = format!("the model has over {} parameters", count(MAX_PARAMETERS));
        return Err(Diagnostic::new(cause, "check the sizes in its config.json").in_field("model.source"));
    }
    let is_trained_stack = |tensor: &Tensor| tensor.treatment == Treatment::Trained && tensor.is_stack();
    if matches!(spec.train.optimizer, spec::Optimizer::Muon(_))
        && lowered.inventory.tensors.iter().any(is_trained_stack)
    {
        let remedy = "use `AdamW()`, or `adapter: Lora()` without `experts`";
        return Err(Diagnostic::new("Muon cannot train experts", remedy).in_field("train.optimizer"));
    }
    Ok((architecture, hardware, recipe, lowered))
}

fn settle(job: &Job) -> Result<Settled> {
    settle_for(job, None)
}

/// Room for decoding's passes, and the least and the most tokens in its caches.
fn decoding(spec: &Spec, pass: Extent, positions: usize, generation: Option<usize>) -> (Extent, [usize; 2]) {
    let short = LEAST_CACHED_TOKENS.min(positions);
    let (sequences, cached) = match (generation, &spec.objective) {
        (Some(sequences), _) => {
            let sequences = sequences.clamp(1, MOST_SEQUENCES);
            (sequences, [short, positions.max(sequences * TOKENS_PER_SEQUENCE.min(positions))])
        }
        (None, Objective::Grpo(grpo)) => {
            let prompts = (spec.train.micro_batch * spec.train.accumulate).min(MOST_SEQUENCES / grpo.group).max(1);
            let group = pass.tokens / spec.train.micro_batch;
            (prompts * grpo.group, [group.max(short), (prompts * group).max(positions)])
        }
        (None, _) => (1, [short, positions]),
    };
    (Extent { tokens: DECODE_TOKENS.min(pass.tokens).min(cached[1]).max(sequences), scored: sequences }, cached)
}

/// `generation` is the sequences of a plan to generate with.
fn settle_for(job: &Job, generation: Option<usize>) -> Result<Settled> {
    let (spec, (architecture, hardware, recipe, lowered)) = (job.spec, lower_job(job)?);
    let pass = match generation {
        None => pass_capacity(job, &recipe, &lowered)?,
        Some(_) => Extent { tokens: DECODE_TOKENS, scored: 1 },
    };
    let (decode, cached_tokens) = decoding(spec, pass, recipe.positions(job.data), generation);
    let (reserves, tiles) = (reserves(job, &hardware, &lowered, pass.tokens), hardware.tiles(spec, pass.tokens));
    let added = AddedTokens {
        tokens: spec.model.add_tokens.clone(),
        roles: spec.model.special_tokens.clone(),
        stored_rows: architecture.vocabulary,
        new_rows: job.new_rows.clone(),
        unlearned: job.unlearned.clone().unwrap_or_default(),
        unexamined: job.unlearned.is_none(),
    };
    let shards_weights = match spec.sharding.strategy {
        Strategy::Full => hardware.ranks > 1,
        Strategy::Hybrid { group } => group > 1,
        Strategy::Auto | Strategy::Replicate | Strategy::GradOp => false,
    };
    let settings = Settings {
        device: hardware.device.clone(),
        rates: hardware.rates_for_rules(spec.compute_dtype()),
        vocabulary: added.vocabulary(),
        compute: spec.compute_dtype(),
        optimizers: spec.train.optimizer.for_plan(),
        trains: generation.is_none(),
        pass,
        decode,
        cached_tokens,
        max_len: recipe.positions(job.data),
        may_precompute: !shards_weights && spec.sharding.offload != Offload::Params,
    };
    let compiled = CompiledBlocks::new(lowered, settings)?;
    let Architecture { family, dialect, .. } = architecture;
    Ok(Settled { hardware, compiled, recipe, family, dialect, added, reserves, tiles })
}

/// The job's peak under a `changed` spec, if it then fits.
fn peak_with(job: &Job, changed: &Spec) -> Option<usize> {
    let spec = &changed.for_checkpoint(job.config).ok()?;
    // The data was read under the spec as it is.
    let recipe = spec.data_recipe(job.config).ok()?;
    let facts = job.data.filter(|_| recipe.whole_up_to.is_none()).map(|facts| facts.cut_to(&recipe));
    match settle(&Job { spec, data: facts.as_ref().or(job.data), ..job.clone() }).ok()?.search(spec).run().ok()? {
        Fit::Found(candidate, _) => Some(candidate.peak),
        Fit::TooBig(_) => None,
    }
}

/// What the job takes, if it fits and leaves the card its margin.
pub(crate) fn footprint(job: &Job) -> Result<Option<Footprint>> {
    let spec = &job.spec.for_checkpoint(job.config)?;
    let settled = settle(&Job { spec, ..job.clone() })?;
    let Hardware { budget, margin, ranks, nodes, .. } = settled.hardware;
    let Fit::Found(chosen, _) = settled.search(spec).within(budget - margin)? else { return Ok(None) };
    let memory = &chosen.code.memory;
    let is_offloaded = memory.host_arena > 0 && settled.hardware.device != Device::Cpu;
    Ok(Some(Footprint {
        peak_bytes_per_rank: chosen.peak,
        host_bytes_per_node: is_offloaded.then(|| memory.on_host().saturating_mul(ranks / nodes)),
        estimated_step_seconds: chosen.estimate.seconds,
    }))
}

/// The tokens of the job's longest sequence.
pub(crate) fn sequence_tokens(job: &Job) -> Result<usize> {
    let job = &Job { spec: &job.spec.for_checkpoint(job.config)?, ..job.clone() };
    let (.., recipe, lowered) = lower_job(job)?;
    Ok(pass_capacity(job, &recipe, &lowered)?.tokens / job.spec.train.micro_batch)
}

/// Room for a pass of the data's longest sequences.
fn pass_capacity(job: &Job, recipe: &DataRecipe, lowered: &Lowered) -> Result<Extent> {
    if job.data.is_none() && matches!(job.spec.objective, Objective::Rrhf(_)) && job.spec.data.candidates.is_none() {
        let cause = "without the data, the number of responses in a record is unknown";
        return Err(
            Diagnostic::new(cause, "set `data.candidates` to the most that one has").in_field("data.candidates")
        );
    }
    let [train, eval] = recipe.sequence_tokens_of(job.data, lowered.shares_prompts);
    let tokens = job.spec.train.micro_batch * train.max(eval).max(1);
    if tokens > MAX_PASS_TOKENS {
        let cause = format!("a pass would hold {} tokens, and the limit is {}", count(tokens), count(MAX_PASS_TOKENS));
        return Err(Diagnostic::new(cause, "lower it, and raise `train.accumulate`").in_field("train.micro_batch"));
    }
    Ok(Extent { tokens, scored: tokens })
}

fn warnings(job: &Job, plan: &Plan) -> Result<Vec<Diagnostic>> {
    let mut warnings = Vec::new();
    let max_len = plan.data.recipe.max_len;
    if let Some(limit) = job.config.position_limit()?.filter(|limit| max_len > *limit) {
        let cause = format!("`data.max_len` is {max_len}, but the model was made for {limit} positions");
        warnings
            .push(Diagnostic::new(cause, "lower it, unless you mean to extend the context").in_field("data.max_len"));
    }
    if let Some((warmup, steps)) = plan.steps().map(|steps| (plan.training.warmup.steps(steps), steps))
        && warmup >= steps
    {
        let warmup = ftc_ir::units::plural(warmup, "step");
        let cause = format!("the warm-up of {warmup} outlasts the run of {steps}, so the full rate is never reached");
        warnings.push(Diagnostic::new(cause, "shorten it, or train for more steps").in_field("train.warmup"));
    }
    Ok(warnings)
}

fn assemble(job: &Job, settled: &Settled, chosen: &Candidate) -> Plan {
    let Settled { hardware, compiled, recipe, family, dialect, added, .. } = settled;
    let (code, placement) = (&chosen.code, chosen.layout.placement);
    let parameters =
        compiled.lowered.inventory.tensors.iter().zip(&chosen.layout.storage).map(|(tensor, storage)| Parameter {
            name: tensor.name.clone(),
            aliases: tensor.aliases.clone(),
            stored_as: tensor.stored_as.clone(),
            shape: tensor.shape.clone(),
            origin: tensor.origin.clone(),
            trainable: tensor.treatment == Treatment::Trained,
            storage: storage.clone(),
        });
    Plan {
        root: ".".to_owned(),
        spec: job.spec_text.to_owned(),
        spec_file: None,
        migrated: false,
        model: Model {
            source: job.source.clone(),
            fingerprint: job.config_fingerprint.to_owned(),
            family: (*family).to_owned(),
            dialect: dialect.clone(),
            vocabulary: compiled.settings.vocabulary,
            added: added.clone(),
            precision: compiled.settings.compute,
        },
        adapter: compiled.lowered.adapter.clone(),
        data: Data { recipe: recipe.clone(), facts: job.data.cloned() },
        training: job.spec.training(),
        output: job.spec.outputs(),
        target: Target {
            device: hardware.device.clone(),
            ranks: hardware.ranks,
            nodes: hardware.nodes,
            strategy: placement.strategy,
            thread_cap: hardware.thread_cap,
            budget: hardware.budget,
            host_budget: hardware.host_budget,
        },
        parameters: parameters.collect(),
        units: chosen
            .units
            .iter()
            .map(|unit| Unit { name: unit.name.clone(), rules: vec![unit.rule.to_owned()] })
            .collect(),
        groups: explanation::annotated_groups(compiled, chosen),
        memory: code.memory.clone(),
        buffers: code.buffers.clone(),
        ports: code.ports.clone(),
        bodies: code.bodies.iter().map(|routine| routine.body.clone()).collect(),
        programs: code.programs.clone(),
        explanation: Explanation::default(),
    }
}

#[cfg(test)]
mod tests;
