//! The e-graph of the ways to cut the module tree, and the rules that grow it.

use std::collections::HashMap;

use egg::{Analysis, CostFunction, DidMerge, Extractor, Id, Language};
use ftc_ir::{DType, Result};

use super::{MERGE, SPLIT, TIED, WHOLE};
use crate::passes::lower::{Lowered, Treatment};
use crate::passes::rules::saturate::{Directed, saturate};

/// The blocks of each unit in the best cut, ascending, with the rule that made the unit.
pub(super) fn cut(lowered: &Lowered, compute: DType, limit: usize) -> Result<Vec<(Vec<usize>, &'static str)>> {
    let mut egraph = EGraph::new(Tree::new(lowered, compute, limit));
    let root = egraph.add(Wrap::Unit((0..lowered.blocks.len()).collect(), WHOLE));
    let egraph = saturate(egraph, [Rule::Split, Rule::Tied, Rule::Merge])?;
    let (_, best) = Extractor::new(&egraph, &egraph.analysis).find_best(root);
    let units = best.as_ref().iter().filter_map(Wrap::unit);
    let mut units: Vec<_> = units.map(|(blocks, rule)| (blocks.to_vec(), rule)).collect();
    units.sort();
    Ok(units)
}

type EGraph = egg::EGraph<Wrap, Tree>;

/// A way to wrap some blocks. A class holds all the ways for one set of blocks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Wrap {
    /// As one unit, by this rule.
    Unit(Vec<usize>, &'static str),
    Parts(Vec<Id>),
}

impl Wrap {
    fn unit(&self) -> Option<(&[usize], &'static str)> {
        if let Self::Unit(blocks, rule) = self { Some((blocks, rule)) } else { None }
    }
}

impl Language for Wrap {
    type Discriminant = bool;

    fn discriminant(&self) -> bool {
        self.unit().is_some()
    }

    fn matches(&self, other: &Self) -> bool {
        self.unit() == other.unit() && self.len() == other.len()
    }

    fn children(&self) -> &[Id] {
        if let Self::Parts(parts) = self { parts } else { &[] }
    }

    fn children_mut(&mut self) -> &mut [Id] {
        if let Self::Parts(parts) = self { parts } else { &mut [] }
    }
}

/// The module tree: the model holds an embedding, a stack and a head, and the stack holds the layers.
#[derive(Clone, Debug)]
struct Tree {
    /// What gathering each block's weights and reducing its gradients hold at once. A tied weight counts once.
    bytes: Vec<usize>,
    /// Blocks that share a weight.
    ties: Vec<(usize, usize)>,
    limit: usize,
}

impl Tree {
    fn new(lowered: &Lowered, compute: DType, limit: usize) -> Self {
        let mut tree = Self { bytes: vec![0; lowered.blocks.len()], ties: Vec::new(), limit };
        let mut owners = HashMap::new();
        for (block, index) in
            lowered.blocks.iter().enumerate().flat_map(|(b, block)| block.tensors.iter().map(move |t| (b, *t)))
        {
            let tensor = &lowered.inventory.tensors[index];
            let bytes = match tensor.treatment {
                Treatment::Constant => continue,
                Treatment::Frozen => tensor.elements() * compute.size(),
                Treatment::Quantized(weight) => weight.bytes(),
                Treatment::Trained => tensor.elements() * (compute.size() + DType::F32.size()),
            };
            match *owners.entry(index).or_insert(block) {
                owner if owner == block => tree.bytes[block] += bytes,
                owner => tree.ties.push((owner, block)),
            }
        }
        tree
    }

    fn size(&self, blocks: &[usize]) -> usize {
        blocks.iter().map(|block| self.bytes[*block]).sum()
    }

    /// The children of the module that `blocks` is, if it is one and has any.
    fn children(&self, blocks: &[usize]) -> Option<Vec<Vec<usize>>> {
        let count = self.bytes.len();
        match blocks {
            [embedding, stack @ .., head] if blocks.len() == count => {
                Some(vec![vec![*embedding], stack.to_vec(), vec![*head]])
            }
            [1, .., last] if last + 2 == count && blocks.len() + 2 == count => {
                Some(blocks.chunks(1).map(Vec::from).collect())
            }
            _ => None,
        }
    }
}

impl Analysis<Wrap> for Tree {
    /// The blocks that a class wraps, ascending.
    type Data = Vec<usize>;

    fn make(egraph: &mut EGraph, wrap: &Wrap, _: Id) -> Vec<usize> {
        let own = wrap.unit().map_or(&[][..], |(blocks, _)| blocks);
        let mut blocks: Vec<usize> =
            wrap.children().iter().flat_map(|part| &egraph[*part].data).chain(own).copied().collect();
        blocks.sort_unstable();
        blocks
    }

    fn merge(&mut self, _: &mut Vec<usize>, _: Vec<usize>) -> DidMerge {
        DidMerge(false, false)
    }
}

impl CostFunction<Wrap> for &Tree {
    /// Ties cut, then the squares of the bytes over the limit, so that two large units beat one huge one, then units.
    type Cost = [u128; 3];

    fn cost<C: FnMut(Id) -> Self::Cost>(&mut self, wrap: &Wrap, mut costs: C) -> Self::Cost {
        let own = wrap.unit().map_or([0; 3], |(blocks, _)| {
            let cut = self.ties.iter().filter(|(a, b)| blocks.contains(a) != blocks.contains(b)).count();
            [cut as u128, (self.size(blocks).saturating_sub(self.limit) as u128).pow(2), 1]
        });
        wrap.fold(own, |total, part| std::array::from_fn(|at| total[at] + costs(part)[at]))
    }
}

#[derive(Clone, Copy)]
enum Rule {
    Split,
    Tied,
    Merge,
}

/// A part of a proposed wrap: an existing class, or a new unit of these blocks.
type Part = (Option<Id>, Vec<usize>);

impl Directed<Wrap, Tree> for Rule {
    type Proposal = Vec<Part>;

    fn name(&self) -> &'static str {
        match self {
            Self::Split => SPLIT,
            Self::Tied => TIED,
            Self::Merge => MERGE,
        }
    }

    fn propose(&self, egraph: &EGraph, wrap: &Wrap) -> Option<Vec<Part>> {
        let tree = &egraph.analysis;
        let mut parts: Vec<Part> =
            wrap.children().iter().map(|part| (Some(*part), egraph[*part].data.clone())).collect();
        let before = parts.len();
        let join = |into: &mut Part, (_, blocks): Part| {
            into.0 = None;
            into.1.extend(blocks);
            into.1.sort_unstable();
        };
        match self {
            Self::Split => {
                let (blocks, _) = wrap.unit().filter(|(blocks, _)| tree.size(blocks) > tree.limit)?;
                return Some(tree.children(blocks)?.into_iter().map(|child| (None, child)).collect());
            }
            Self::Tied => {
                let holder = |block| parts.iter().position(|(_, blocks)| blocks.contains(block));
                let (first, second) =
                    tree.ties.iter().find_map(|(a, b)| holder(a).zip(holder(b)).filter(|(a, b)| a < b))?;
                let second = parts.remove(second);
                join(&mut parts[first], second);
            }
            Self::Merge => {
                for part in std::mem::take(&mut parts) {
                    match parts.last_mut() {
                        Some(last) if tree.size(&last.1) + tree.size(&part.1) <= tree.limit => join(last, part),
                        _ => parts.push(part),
                    }
                }
            }
        }
        (1 < parts.len() && parts.len() < before).then_some(parts)
    }

    fn adopt(&self, egraph: &mut EGraph, class: Id, parts: Vec<Part>) -> bool {
        let class_of = |(known, blocks): Part| known.unwrap_or_else(|| egraph.add(Wrap::Unit(blocks, self.name())));
        let parts = parts.into_iter().map(class_of).collect();
        let wrap = egraph.add(Wrap::Parts(parts));
        egraph.union(class, wrap)
    }
}
