//! The passes from lowering to bodies. They run once for each kind of block, whatever the depth and the target's size.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use ftc_ir::graph::External;
use ftc_ir::plan::{Device, Rates};
use ftc_ir::{DType, Extent, Result, Type};

use super::BlockGraph;
use super::bodies::{self, Routine, Shape};
use super::cache::add_caches;
use super::differentiate::differentiate;
use super::gradient_flow::{GradientFlow, gradient_flows};
use super::lora::{Folds, pair_gradients};
use super::lower::{Block, Kind, Lowered};
use super::precompute::{Precompute, Precomputed};
use super::recompute::{self, Keep};
use super::rules::{self, Alternatives, Prices};
use super::update::Optimizers;
use crate::cost::body_seconds;

#[derive(Debug)]
struct Memo<K, V>(RefCell<BTreeMap<K, Rc<V>>>);

impl<K: Ord, V> Memo<K, V> {
    const fn new() -> Self {
        Self(RefCell::new(BTreeMap::new()))
    }

    fn get(&self, key: K, make: impl FnOnce() -> Rc<V>) -> Rc<V> {
        Rc::clone(self.0.borrow_mut().entry(key).or_insert_with(make))
    }
}

/// A block's part in a training pass.
#[derive(Debug)]
pub(crate) struct TrainingCode {
    pub forward: Rc<Routine>,
    /// `None` where no gradient reaches, and for the head, whose one call does both.
    pub backward: Option<Rc<Routine>>,
    pub kept_bytes: usize,
}

#[derive(Debug)]
pub(crate) struct KindCode {
    score: BlockGraph,
    pub decode: Rc<Routine>,
    /// For each way that gradients flow through blocks of the kind, the graph and what tells its bodies' names apart.
    training: BTreeMap<GradientFlow, (BlockGraph, String)>,
    /// The bodies of those graphs that the search has asked for, by the rows of a tile, and by flow and level.
    score_bodies: Memo<Option<usize>, Routine>,
    training_bodies: Memo<(Option<usize>, usize, Keep), TrainingCode>,
    /// The name and type of each value that the others take as given.
    pub precomputed: Vec<(String, Type)>,
    pub decodes_once: bool,
    /// What computes those that never change, and those that each update changes.
    pub precompute: [Option<Rc<Routine>>; 2],
}

/// Which of a kind's bodies a plan takes, in all its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BodyForm {
    /// Anything but nothing needs the weights whole, and on the device.
    pub precompute: Precompute,
    pub tile_rows: Option<usize>,
}

impl BodyForm {
    pub const PLAIN: Self = Self { precompute: Precompute::Nothing, tile_rows: None };
}

/// What the bodies are compiled for.
#[derive(Debug)]
pub(crate) struct Settings {
    pub device: Device,
    pub rates: Rates,
    pub vocabulary: usize,
    pub compute: DType,
    pub optimizers: Optimizers,
    /// If not, the plan is one to generate with.
    pub trains: bool,
    pub pass: Extent,
    /// It has a scored row for each sequence that it takes at once.
    pub decode: Extent,
    /// The tokens that attention's caches must hold, and the most that they have use for.
    pub cached_tokens: [usize; 2],
    pub max_len: usize,
    /// Whether the spec lets every rank hold all the weights, as precomputing from them needs.
    pub may_precompute: bool,
}

/// The graphs of one kind of block, before a choice among their fusions.
struct Fusions {
    score: Alternatives,
    decode: Alternatives,
    training: BTreeMap<GradientFlow, Alternatives>,
    folds: Folds,
}

/// The bodies that a plan may call.
pub(crate) struct CompiledBlocks {
    pub lowered: Lowered,
    pub settings: Settings,
    /// For each kind, its code at each level of precomputing.
    kinds: Vec<(Fusions, [Rc<KindCode>; Precompute::LEVELS.len()])>,
    /// For each block, with its number among those of the block's kind.
    flows: Vec<(GradientFlow, usize)>,
    between_passes: Memo<String, Routine>,
}

impl KindCode {
    /// The least level that has all that it precomputes.
    fn level(&self) -> Precompute {
        self.precomputed.iter().map(|(_, ty)| Precompute::least_for(*ty)).max().unwrap_or(Precompute::Nothing)
    }
}

impl Settings {
    const fn prices(&self, extent: Extent, precompute: Precompute) -> Prices<'_> {
        Prices { rates: &self.rates, extent, precompute }
    }

    const fn shape(&self, capacity: Extent, tile_rows: Option<usize>) -> Shape<'_> {
        Shape { device: &self.device, capacity, tile_rows }
    }

    fn fusions<'a>(&self, kind: &Kind, flows: impl Iterator<Item = &'a GradientFlow>) -> Result<Fusions> {
        let typed = |graph| {
            rules::assign_types(graph, self.compute, &kind.treatments, self.prices(self.pass, Precompute::Nothing))
        };
        let fuse = |graph: BlockGraph| rules::fuse(&graph, &self.device);
        let (forward, mut training) = (typed(&kind.train)?, BTreeMap::new());
        for flow in flows {
            if !training.contains_key(flow) {
                training.insert(flow.clone(), fuse(differentiate(&forward, &kind.treatments, flow)?)?);
            }
        }
        let fullest = training.iter().max_by_key(|(flow, _)| flow.wanted.len()).map(|(_, among)| among);
        let folds = fullest.map(|among| self.folds(kind, among)).transpose()?.unwrap_or_default();
        Ok(Fusions { score: fuse(typed(&kind.score)?)?, decode: fuse(typed(&kind.decode)?)?, training, folds })
    }

    /// Folding changes roundings, so it must pay with nothing precomputed: free memory then never decides it.
    fn folds(&self, kind: &Kind, training: &Alternatives) -> Result<Folds> {
        if self.device == Device::Cpu {
            return Ok(Folds::default());
        }
        let block = training.cheapest(self.prices(self.pass, Precompute::Nothing))?;
        let seconds = |folds: &Folds| {
            let routine =
                bodies::whole(String::new(), &self.for_device(&block, kind, folds), self.shape(self.pass, None));
            body_seconds(&routine.body, &self.rates)
        };
        let pays = |folds: &Folds| !folds.is_empty() && seconds(folds) < seconds(&Folds::default());
        Ok(Some(Folds::of(&block, &kind.treatments)).filter(pays).unwrap_or_default())
    }

    fn for_device(&self, block: &BlockGraph, kind: &Kind, folds: &Folds) -> BlockGraph {
        match self.device {
            Device::Cpu => block.clone(),
            Device::Cuda { .. } => folds.apply(&pair_gradients(block), &kind.treatments),
        }
    }

    fn code(&self, kind: &Kind, fusions: &Fusions, precompute: Precompute) -> Result<Rc<KindCode>> {
        let mut precomputed = Precomputed::default();
        let mut choose = |among: &Alternatives, extent| {
            let chosen = among.cheapest(self.prices(extent, precompute));
            chosen.map(|chosen| precomputed.take_from(&self.for_device(&chosen, kind, &fusions.folds), precompute))
        };
        let whole = |purpose: &str, graph: &_, extent| {
            bodies::whole(format!("{}.{purpose}", kind.name), graph, self.shape(extent, None))
        };
        let mut training = BTreeMap::new();
        for (flow, among) in &fusions.training {
            let (variant, fused) = (variant(flow, training.keys()), choose(among, self.pass)?);
            training.insert(flow.clone(), (fused, variant));
        }
        let score = choose(&fusions.score, self.pass)?;
        let decode =
            whole("decode", &add_caches(&choose(&fusions.decode, self.decode)?, self.decode.scored), self.decode);
        let [frozen, trained] = precomputed.graphs(&kind.treatments);
        let ahead = |purpose, graph: Option<_>| graph.map(|graph| whole(purpose, &graph, Extent::default()));
        let precompute = [ahead("precompute[frozen]", frozen), ahead("precompute[trained]", trained)];
        let (decodes_once, precomputed) = (precomputed.decodes(), precomputed.values());
        let (score_bodies, training_bodies) = (Memo::new(), Memo::new());
        Ok(Rc::new(KindCode {
            score,
            decode,
            training,
            score_bodies,
            training_bodies,
            precomputed,
            decodes_once,
            precompute,
        }))
    }

    fn split(
        &self,
        kind: &Kind,
        (block, variant): &(BlockGraph, String),
        keep: Keep,
        tile_rows: Option<usize>,
    ) -> TrainingCode {
        let ([result, gradients], shape) = (block.roots_by_direction(), self.shape(self.pass, tile_rows));
        if matches!(result[0].0, External::Port(_)) || gradients.is_empty() {
            let purpose = if gradients.is_empty() { "forward" } else { "train" };
            let forward = bodies::whole(format!("{}.{purpose}", kind.name), block, shape);
            return TrainingCode { forward, backward: None, kept_bytes: 0 };
        }
        let names =
            ["forward", "backward"].map(|direction| format!("{}.{direction}[{}{variant}]", kind.name, keep.label()));
        let late = (keep >= Keep::Attention).then(|| recompute::with_late_norms(block));
        let block = late.as_ref().unwrap_or(block);
        let ([forward, backward], kept_bytes) = bodies::pair(names, block, &recompute::split(block, keep), shape);
        TrainingCode { forward, backward: Some(backward), kept_bytes }
    }
}

impl CompiledBlocks {
    pub fn new(lowered: Lowered, settings: Settings) -> Result<Self> {
        let flows = gradient_flows(&lowered)?;
        let compile = |(number, kind)| {
            let own = lowered.blocks.iter().zip(&flows).filter(|(block, _)| block.kind == number && settings.trains);
            let fusions = settings.fusions(kind, own.map(|(_, flow)| flow))?;
            let most = if settings.may_precompute { Precompute::All } else { Precompute::Nothing };
            let below = |code: &Rc<KindCode>, level| match code.level() <= level {
                true => Ok(Rc::clone(code)),
                false => settings.code(kind, &fusions, level),
            };
            let all = settings.code(kind, &fusions, most)?;
            let vectors = below(&all, Precompute::Vectors)?;
            let codes = [below(&vectors, Precompute::Nothing)?, vectors, all];
            Ok((fusions, codes))
        };
        let kinds: Vec<(Fusions, _)> = lowered.kinds.iter().enumerate().map(compile).collect::<Result<_>>()?;
        let numbered = |(block, flow): (&Block, GradientFlow)| {
            let number = kinds[block.kind].0.training.range(..&flow).count();
            (flow, number)
        };
        let flows = lowered.blocks.iter().zip(flows).map(numbered).collect();
        Ok(Self { lowered, settings, kinds, flows, between_passes: Memo::new() })
    }

    /// The levels of precomputing that differ from the one below.
    pub fn levels(&self) -> impl Iterator<Item = Precompute> {
        let is_reached =
            |level: &Precompute| self.kinds.iter().any(|(_, codes)| codes[*level as usize].level() == *level);
        Precompute::LEVELS.into_iter().filter(is_reached)
    }

    /// Whether any 4-bit weight is decoded once, if all is precomputed.
    pub fn can_decode_once(&self) -> bool {
        self.kinds.iter().any(|(_, [.., all])| all.decodes_once)
    }

    pub fn code(&self, block: usize, precompute: Precompute) -> &KindCode {
        &self.kinds[self.lowered.blocks[block].kind].1[precompute as usize]
    }

    /// What the pass `lora` makes of a fused graph of one kind.
    pub fn for_device(&self, kind: usize, block: &BlockGraph) -> BlockGraph {
        self.settings.for_device(block, &self.lowered.kinds[kind], &self.kinds[kind].0.folds)
    }

    pub fn training(&self, block: usize, form: BodyForm, keep: Keep) -> Rc<TrainingCode> {
        let (code, (flow, number)) = (self.code(block, form.precompute), &self.flows[block]);
        let kind = &self.lowered.kinds[self.lowered.blocks[block].kind];
        let make = || Rc::new(self.settings.split(kind, &code.training[flow], keep, form.tile_rows));
        code.training_bodies.get((form.tile_rows, *number, keep), make)
    }

    pub fn score(&self, block: usize, BodyForm { precompute, tile_rows }: BodyForm) -> Rc<Routine> {
        let (code, kind) = (self.code(block, precompute), &self.lowered.kinds[self.lowered.blocks[block].kind]);
        let shape = self.settings.shape(self.settings.pass, tile_rows);
        code.score_bodies.get(tile_rows, || bodies::whole(format!("{}.score", kind.name), &code.score, shape))
    }

    /// The body of a graph from `update`. Graphs with one name must be equal.
    pub fn between_passes(&self, name: &str, graph: impl FnOnce() -> BlockGraph) -> Rc<Routine> {
        let compile = || {
            let (graph, prices) = (graph(), self.settings.prices(Extent::default(), Precompute::Nothing));
            let fused = rules::fuse(&graph, &self.settings.device).and_then(|among| among.cheapest(prices));
            bodies::whole(
                name.to_owned(),
                &fused.expect("a typed graph has a cheapest form"),
                self.settings.shape(Extent::default(), None),
            )
        };
        self.between_passes.get(name.to_owned(), compile)
    }

    /// The seconds that each fusion rule saves in a training pass with no recomputation, at these rates.
    pub fn savings(&self, precompute: Precompute, rates: &Rates) -> BTreeMap<&'static str, f64> {
        let (mut known, mut totals) = (BTreeMap::new(), BTreeMap::new());
        for (block, (flow, _)) in self.lowered.blocks.iter().zip(&self.flows) {
            let price = || {
                self.kinds[block.kind].0.training[flow].savings(Prices {
                    rates,
                    extent: self.settings.pass,
                    precompute,
                })
            };
            for (rule, seconds) in known.entry((block.kind, flow)).or_insert_with(price) {
                *totals.entry(*rule).or_default() += *seconds;
            }
        }
        totals
    }
}

/// What tells the names of a flow's bodies from those of the kind's `earlier` flows.
fn variant<'a>(flow: &GradientFlow, earlier: impl Iterator<Item = &'a GradientFlow>) -> String {
    let first = if flow.wanted.is_empty() { ", no input gradient" } else { "" };
    match earlier.filter(|other| other.wanted.is_empty() == flow.wanted.is_empty()).count() {
        0 => first.to_owned(),
        others => format!("{first}, variant {}", others + 1),
    }
}
