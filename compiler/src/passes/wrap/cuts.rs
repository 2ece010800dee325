//! The e-graph of the ways to cut the chain of blocks into units, and their price.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use egg::{Analysis, CostFunction, DidMerge, Extractor, Id, Language};
use ftc_ir::plan::Role;
use ftc_ir::{DType, Result};

use super::{MERGE, SPLIT, TIED, Unit, units, whole};
use crate::cost::TransferCost;
use crate::passes::lower::{Lowered, Treatment};
use crate::passes::rules::saturate::{Directed, saturate};

/// The most blocks in a unit that is not the whole model. It keeps the e-graph linear in the depth.
const MOST_BLOCKS: usize = 32;

/// Every cut into runs of neighbours. Blocks that share a weight stand apart, as one unit.
pub(crate) struct Cuts<'a> {
    lowered: &'a Lowered,
    tied: Vec<usize>,
    chain: Vec<usize>,
    /// The transfers of each block.
    loads: Vec<Load>,
    limit: usize,
    egraph: EGraph,
    root: Id,
}

/// What some blocks move in a pass.
#[derive(Clone, Default)]
struct Load {
    /// A unit has a group, and so a transfer, for each.
    roles: BTreeSet<Role>,
    weight_bytes: usize,
    gradient_bytes: usize,
}

impl Load {
    fn sum<'a>(loads: impl Iterator<Item = &'a Self>) -> Self {
        loads.fold(Self::default(), |mut sum, load| {
            sum.roles.extend(&load.roles);
            (sum.weight_bytes, sum.gradient_bytes) =
                (sum.weight_bytes + load.weight_bytes, sum.gradient_bytes + load.gradient_bytes);
            sum
        })
    }

    const fn bytes(&self) -> usize {
        self.weight_bytes + self.gradient_bytes
    }

    fn moving_seconds(&self, [weights, gradients]: [TransferCost; 2]) -> f64 {
        self.weight_bytes as f64 * weights.per_byte + self.gradient_bytes as f64 * gradients.per_byte
    }

    /// The time that computation does not hide: that of starting each transfer, and that of the first and the last,
    /// which have nothing beside them. Those take about as long as the mean unit by size, and this is its share of that.
    fn exposed_seconds(&self, costs @ [weights, gradients]: [TransferCost; 2], whole_model: f64) -> f64 {
        let starts = self.roles.len() as f64 * weights.fixed + f64::from(self.gradient_bytes > 0) * gradients.fixed;
        starts + self.moving_seconds(costs).powi(2) / whole_model.max(f64::MIN_POSITIVE)
    }
}

impl<'a> Cuts<'a> {
    /// Units are of at most `limit` bytes as far as blocks allow, since a call needs its whole block.
    pub fn new(lowered: &'a Lowered, compute: DType, limit: usize) -> Result<Self> {
        let (mut loads, mut tied, mut owners) = (Vec::new(), BTreeSet::new(), HashMap::new());
        for (number, block) in lowered.blocks.iter().enumerate() {
            let mut load = Load::default();
            for (index, tensor) in block.tensors.iter().map(|index| (*index, &lowered.inventory.tensors[*index])) {
                let (dense, owner) = (tensor.elements() * compute.size(), *owners.entry(index).or_insert(number));
                match tensor.treatment {
                    Treatment::Constant => {}
                    _ if owner != number => tied.extend([owner, number]),
                    Treatment::Frozen => {
                        load.roles.insert(Role::Frozen);
                        load.weight_bytes += dense;
                    }
                    Treatment::Quantized(weight) => {
                        let moving = weight.scheme.parts().filter(|format| format.per_block.is_some());
                        load.roles.extend(moving.map(|format| Role::Part(format.part)));
                        load.weight_bytes += weight.bytes();
                    }
                    Treatment::Trained => {
                        load.roles.insert(Role::Trainable);
                        load.weight_bytes += dense;
                        load.gradient_bytes += tensor.elements() * DType::F32.size();
                    }
                }
            }
            loads.push(load);
        }
        let chain = Vec::from_iter((0..loads.len()).filter(|block| !tied.contains(block)));
        let mut egraph = EGraph::new(Sizes { bytes: chain.iter().map(|block| loads[*block].bytes()).collect(), limit });
        let root = egraph.add(Wrap::Unit(0, chain.len()));
        Ok(Self { lowered, tied: Vec::from_iter(tied), chain, loads, limit, egraph: saturate(egraph, [Split])?, root })
    }

    fn load(&self, blocks: &[usize]) -> Load {
        Load::sum(blocks.iter().map(|block| &self.loads[*block]))
    }

    pub fn cheapest(&self, costs: [TransferCost; 2]) -> Vec<Unit> {
        let model = Load::sum(self.loads.iter());
        let price = |load: &Load| load.exposed_seconds(costs, model.moving_seconds(costs));
        let (seconds, best) = Extractor::new(&self.egraph, Price(self, &price)).find_best(self.root);
        let apart = if self.tied.is_empty() { 0.0 } else { price(&self.load(&self.tied)) };
        if model.bytes() <= self.limit && price(&model) <= seconds + apart {
            return whole(self.lowered);
        }
        self.units(best.as_ref().iter().filter_map(|wrap| match *wrap {
            Wrap::Unit(start, end) => Some(start..end),
            Wrap::Parts(_) => None,
        }))
    }

    /// A unit for each block, which takes the least memory.
    pub fn finest(&self) -> Vec<Unit> {
        self.units((0..self.chain.len()).map(|start| start..start + 1))
    }

    fn units(&self, runs: impl Iterator<Item = Range<usize>>) -> Vec<Unit> {
        let runs = runs.map(|run| (self.chain[run.clone()].to_vec(), if run.len() == 1 { SPLIT } else { MERGE }));
        units(self.lowered, runs.chain([(self.tied.clone(), TIED)]).filter(|(blocks, _)| !blocks.is_empty()).collect())
    }
}

type EGraph = egg::EGraph<Wrap, Sizes>;

/// A way to wrap a run of the chain. A class holds all the ways for one run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Wrap {
    /// From this place to before that one, as one unit.
    Unit(usize, usize),
    Parts([Id; 2]),
}

impl Language for Wrap {
    type Discriminant = bool;

    fn discriminant(&self) -> bool {
        matches!(self, Self::Parts(_))
    }

    fn matches(&self, other: &Self) -> bool {
        self == other || (self.discriminant() && other.discriminant())
    }

    fn children(&self) -> &[Id] {
        if let Self::Parts(parts) = self { parts } else { &[] }
    }

    fn children_mut(&mut self) -> &mut [Id] {
        if let Self::Parts(parts) = self { parts } else { &mut [] }
    }
}

#[derive(Clone, Debug)]
struct Sizes {
    /// For each block of the chain, what gathering its weights and reducing its gradients hold at once.
    bytes: Vec<usize>,
    limit: usize,
}

impl Sizes {
    fn allow(&self, run: Range<usize>) -> bool {
        run.len() <= 1 || (run.len() <= MOST_BLOCKS && self.bytes[run].iter().sum::<usize>() <= self.limit)
    }
}

impl Analysis<Wrap> for Sizes {
    type Data = ();

    fn make(_: &mut EGraph, _: &Wrap, _: Id) {}

    fn merge(&mut self, (): &mut (), (): ()) -> DidMerge {
        DidMerge(false, false)
    }
}

struct Price<'a>(&'a Cuts<'a>, &'a dyn Fn(&Load) -> f64);

impl CostFunction<Wrap> for Price<'_> {
    type Cost = f64;

    fn cost<C: FnMut(Id) -> f64>(&mut self, wrap: &Wrap, costs: C) -> f64 {
        let Self(cuts, price) = self;
        match *wrap {
            Wrap::Unit(start, end) if cuts.egraph.analysis.allow(start..end) => {
                price(&cuts.load(&cuts.chain[start..end]))
            }
            Wrap::Unit(..) => f64::INFINITY,
            Wrap::Parts(parts) => parts.into_iter().map(costs).sum(),
        }
    }
}

/// The rest of the chain equals a first unit and the rest after that.
struct Split;

impl Directed<Wrap, Sizes> for Split {
    /// The run, and where its first unit may end.
    type Proposal = (Range<usize>, Vec<usize>);

    fn name(&self) -> &'static str {
        SPLIT
    }

    fn propose(&self, egraph: &EGraph, wrap: &Wrap) -> Option<Self::Proposal> {
        let (&Wrap::Unit(start, end), sizes) = (wrap, &egraph.analysis) else { return None };
        // The whole chain splits everywhere, so that all its rests exist after one round, and the shortest first.
        let cuts = (start + 1..end).take_while(|cut| start == 0 || sizes.allow(start..*cut));
        (end == sizes.bytes.len()).then(|| (start..end, cuts.collect()))
    }

    fn adopt(&self, egraph: &mut EGraph, class: Id, (run, cuts): Self::Proposal) -> bool {
        cuts.into_iter().rev().fold(false, |learned, cut| {
            let parts = [Wrap::Unit(run.start, cut), Wrap::Unit(cut, run.end)].map(|part| egraph.add(part));
            let wrap = egraph.add(Wrap::Parts(parts));
            egraph.union(class, wrap) | learned
        })
    }
}
