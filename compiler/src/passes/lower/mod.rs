//! Lowering: model, adapter and objective to one graph for each kind of block.
//!
//! A lowered graph is the real-valued mathematics, typed f32 throughout. No storage or precision is chosen yet.

mod builder;
mod policy;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use ftc_ir::graph::{External, Name, Source, Value};
use ftc_ir::plan::{Origin, Parameter, StoredAs};
use ftc_ir::{Diagnostic, Result, job, op};

use builder::BlockBuilder;
use policy::Policy;

use super::{BlockGraph, Root, prompts};
use crate::model::Architecture;
use crate::spec::{Objective, Spec};

/// What the job does with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    Frozen,
    Quantized(op::Quantized),
    Trained,
    /// An f32 table that is computed, or a checkpoint's buffer.
    Constant,
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub name: String,
    pub aliases: Vec<String>,
    pub stored_as: StoredAs,
    pub shape: Vec<usize>,
    pub origin: Origin,
    pub treatment: Treatment,
    /// Whether every op that reads it is an embedding's lookup.
    pub is_only_looked_up: bool,
}

impl Tensor {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// A stack of vectors counts too.
    pub fn is_vector(&self) -> bool {
        self.shape.len() == 1 + usize::from(self.is_stack())
    }

    pub fn is_stack(&self) -> bool {
        self.name.contains(Parameter::EVERY_EXPERT)
    }

    /// The tensors that stand for it in a file: itself, or each expert of a stack.
    pub fn in_files(&self) -> usize {
        if self.is_stack() { self.shape[0] } else { 1 }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Module {
    pub name: String,
    pub class: &'static str,
    pub takes_lora: TakesLora,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TakesLora {
    Never,
    /// The token embedding and the head, which `all-linear` leaves out.
    IfNamed,
    /// Most linear layers.
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Train,
    Score,
    Decode,
}

/// Blocks that are the same but for their tensors' values.
#[derive(Debug)]
pub(crate) struct Kind {
    pub name: String,
    /// Of each parameter, by its number in the graphs.
    pub treatments: Vec<Treatment>,
    pub train: BlockGraph,
    pub score: BlockGraph,
    pub decode: BlockGraph,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub label: String,
    pub kind: usize,
    /// The tensor behind each parameter of the kind's graphs.
    pub tensors: Vec<usize>,
    alias: Option<[Name; 2]>,
}

impl Block {
    /// What other blocks call a value that the kind's graphs call `name`.
    pub fn outer_name(&self, name: Name) -> Name {
        self.alias.filter(|[own, _]| *own == name).map_or(name, |[_, outer]| outer)
    }
}

/// The tensors and modules that building the blocks comes upon.
#[derive(Debug, Default)]
pub(crate) struct Inventory {
    pub tensors: Vec<Tensor>,
    pub modules: Vec<Module>,
    /// The routers' loss, if they have one, and their number of experts.
    pub balance: Option<(op::BalanceLoss, usize)>,
    /// The most positions for which the model is built as it is for these.
    pub alike_up_to: Option<usize>,
    by_name: HashMap<String, usize>,
}

#[derive(Debug)]
pub(crate) struct Lowered {
    pub inventory: Inventory,
    pub kinds: Vec<Kind>,
    pub blocks: Vec<Block>,
    pub adapter: Option<job::Adapter>,
    pub shares_prompts: bool,
    pub warnings: Vec<Diagnostic>,
}

impl Lowered {
    /// The tensors of the embedding's block and of the head's.
    pub fn outside_layers(&self) -> BTreeSet<usize> {
        [self.blocks.first(), self.blocks.last()]
            .into_iter()
            .flatten()
            .flat_map(|block| block.tensors.clone())
            .collect()
    }
}

/// The sizes that lowering builds in.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sizes {
    pub max_len: usize,
    pub head_chunk: usize,
    /// The ids that the job's added tokens need new rows for.
    pub new_rows: Range<usize>,
    /// How many of the old rows train, even where their table is frozen.
    pub unlearned: usize,
    /// How much of the training records lies in common prefixes; see `SplitFacts`.
    pub repeated_percent: usize,
}

pub(crate) fn lower(architecture: &Architecture, spec: &Spec, sizes: &Sizes) -> Result<Lowered> {
    let policy = Policy::new(spec, architecture);
    let mut inventory = Inventory::default();
    let containers = architecture.containers.iter();
    inventory.modules.extend(containers.map(|(name, class)| Module {
        name: (*name).to_owned(),
        class,
        takes_lora: TakesLora::Never,
    }));

    let mut kinds: Vec<(&str, Outline, Kind)> = Vec::new();
    let mut blocks = Vec::new();
    for definition in &architecture.blocks {
        let build =
            |purpose, inventory: &mut Inventory| BlockBuilder::run(definition, purpose, &policy, sizes, inventory);
        let (train, tensors) = build(Purpose::Train, &mut inventory);
        let treatments: Vec<_> = tensors.iter().map(|tensor| inventory.tensors[*tensor].treatment).collect();
        for parameter in read_whole(&train) {
            inventory.tensors[tensors[parameter]].is_only_looked_up = false;
        }
        let outline = outline(&train);
        let same = |(base, nodes, kind): &(&str, Outline, Kind)| {
            *base == definition.kind && *nodes == outline && kind.treatments == treatments
        };
        let kind = kinds.iter().position(same).unwrap_or_else(|| {
            let name = match kinds.iter().filter(|(base, ..)| *base == definition.kind).count() {
                0 => definition.kind.to_owned(),
                others => format!("{}_{}", definition.kind, others + 1),
            };
            let [score, decode] = [Purpose::Score, Purpose::Decode].map(|p| build(p, &mut Inventory::default()).0);
            kinds.push((definition.kind, outline, Kind { name, treatments, train, score, decode }));
            kinds.len() - 1
        });
        let label = if definition.module.is_empty() { definition.kind } else { &definition.module };
        blocks.push(Block { label: label.to_owned(), kind, tensors, alias: definition.alias });
    }
    let adapter = policy.confirm(&inventory.modules, !sizes.new_rows.is_empty())?;
    policy.confirm_experts(&inventory)?;
    let warnings = policy.experts_left_out(&inventory.modules).into_iter().collect();
    let mut kinds = Vec::from_iter(kinds.into_iter().map(|(.., kind)| kind));
    let samples = matches!(spec.objective, Objective::Grpo(_));
    let shares_prompts = prompts::are_shared(spec, sizes, &inventory, &kinds);
    for Kind { train, score, decode, .. } in kinds.iter_mut().filter(|_| shares_prompts) {
        [train, score].into_iter().chain(samples.then_some(decode)).for_each(|block| *block = prompts::share(block));
    }
    Ok(Lowered { inventory, kinds, blocks, adapter, shares_prompts, warnings })
}

/// The parameters that a block reads other than by looking up rows.
fn read_whole(BlockGraph { graph, .. }: &BlockGraph) -> impl Iterator<Item = usize> {
    let readers = graph.ids().filter(|node| !matches!(graph[*node].source, Source::Op(op::Op::Embed(_))));
    readers.flat_map(|node| graph.operands(node)).filter_map(|operand| match graph[operand.node].source {
        Source::Input(External::Parameter(number, _)) => Some(number),
        Source::Input(_) | Source::Op(_) => None,
    })
}

/// Each node's name, op and operands, and the roots: all that tells two graphs apart.
type Outline = (Vec<(String, Source, Vec<Value>)>, Vec<Root>);

fn outline(BlockGraph { graph, roots }: &BlockGraph) -> Outline {
    let node = |node| (graph.name(graph.value(node, 0)), graph[node].source.clone(), graph.operands(node));
    (graph.ids().map(node).collect(), roots.clone())
}

/// A module's or tensor's name, then the name of each module around it, ending with the model's empty one.
pub(crate) fn lineage(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| (!name.is_empty()).then(|| name.rsplit_once('.').map_or("", |(up, _)| up)))
}
