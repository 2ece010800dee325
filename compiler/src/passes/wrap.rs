//! Wrap boundaries: which tensors are gathered together, as a unit.

use std::collections::{BTreeSet, HashMap};

use egg::{Analysis, CostFunction, DidMerge, Extractor, Id, Language};
use ftc_ir::{DType, Diagnostic, Result, nearest};

use super::lower::{Lowered, Treatment, lineage};
use super::rules::saturate::{Directed, saturate};

pub(crate) const RULES: [(&str, &str); 5] = [
    (WHOLE, "the model is one unit if nothing is gathered, or if it is small enough to gather at once"),
    (SPLIT, "a module too big to gather at once gives way to its children"),
    (TIED, "modules that share a weight are one unit"),
    (MERGE, "small neighbours are one unit, to save on latency"),
    (CLASS, "`sharding.wrap` names the module's class; what no such module holds is the root unit"),
];
const WHOLE: &str = "wrap-whole";
const SPLIT: &str = "wrap-split";
const TIED: &str = "wrap-tied";
const MERGE: &str = "wrap-merge";
const CLASS: &str = "wrap-class";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Unit {
    pub name: String,
    pub rule: &'static str,
    /// In the inventory's order. Every tensor is in one unit.
    pub tensors: Vec<usize>,
}

/// A unit for each module of the given classes, and one for the rest.
pub(crate) fn by_class(lowered: &Lowered, classes: &[String]) -> Result<Vec<Unit>> {
    let modules = &lowered.inventory.modules;
    if let Some(unknown) = classes.iter().find(|class| !modules.iter().any(|module| module.class == *class)) {
        let known = Vec::from_iter(modules.iter().map(|module| module.class).collect::<BTreeSet<_>>());
        let hint = nearest(unknown, known.iter().copied()).map(|class| format!("did you mean `{class}`? "));
        let remedy =
            format!("{}`wrap: Auto` needs no names; this model has: {}", hint.unwrap_or_default(), known.join(", "));
        return Err(
            Diagnostic::new(format!("the model has no module of class `{unknown}`"), remedy).in_field("sharding.wrap")
        );
    }
    let wrapped = modules.iter().filter(|module| classes.iter().any(|class| class == module.class));
    let wrapped: BTreeSet<&str> = wrapped.map(|module| module.name.as_str()).collect();
    let (mut units, mut numbers) = (Vec::<Unit>::new(), HashMap::new());
    for (index, tensor) in lowered.inventory.tensors.iter().enumerate() {
        let owner = lineage(&tensor.name).find(|module| wrapped.contains(module)).unwrap_or_default();
        let number = *numbers.entry(owner).or_insert_with(|| {
            let name = if owner.is_empty() { "root" } else { owner }.to_owned();
            units.push(Unit { name, rule: CLASS, tensors: Vec::new() });
            units.len() - 1
        });
        units[number].tensors.push(index);
    }
    Ok(units)
}

/// Units of at most `limit` bytes as far as blocks allow, since a call needs its whole block.
pub(crate) fn by_rules(lowered: &Lowered, compute: DType, limit: usize) -> Result<Vec<Unit>> {
    let mut egraph = EGraph::new(Tree::new(lowered, compute, limit));
    let root = egraph.add(Wrap::Unit((0..lowered.blocks.len()).collect(), WHOLE));
    let egraph = saturate(egraph, [Rule::Split, Rule::Tied, Rule::Merge])?;
    let (_, best) = Extractor::new(&egraph, &egraph.analysis).find_best(root);

    let mut chosen: Vec<_> = best.as_ref().iter().filter_map(Wrap::unit).collect();
    chosen.sort();
    let mut placed = vec![false; lowered.inventory.tensors.len()];
    let unit = |(blocks, rule): (&[usize], &'static str)| {
        let tensors = blocks.iter().flat_map(|block| &lowered.blocks[*block].tensors).copied();
        let tensors = tensors.filter(|tensor| !std::mem::replace(&mut placed[*tensor], true)).collect();
        let label = |block: usize| lowered.blocks[block].label.as_str();
        let name = match *blocks {
            _ if rule == WHOLE => "model".to_owned(),
            [first, .., last] if last - first >= blocks.len() => {
                Vec::from_iter(blocks.iter().map(|b| label(*b))).join("+")
            }
            [first, .., last] => format!("{}~{}", label(first), label(last)),
            _ => label(blocks[0]).to_owned(),
        };
        Unit { name, rule, tensors }
    };
    Ok(chosen.into_iter().map(unit).collect())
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
                Treatment::Quantized(weight) => {
                    weight.codes().cols + weight.scales().cols * weight.scheme.scale_dtype().size()
                }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Architecture;
    use crate::passes::lower::{Sizes, lower};
    use crate::{Config, Spec};

    /// The bytes that one of the test model's layers moves.
    const LAYER: usize = (7 * 64 * 64 + 2 * 64) * 6;

    fn lowered(tied: bool) -> Lowered {
        let config = format!(
            r#"{{"model_type": "llama", "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64,
                "num_hidden_layers": 5, "num_attention_heads": 4, "tie_word_embeddings": {tied}}}"#
        );
        let spec = Spec::parse(r#"(model: (source: "m"), data: (source: "d"), adapter: Full)"#, "spec").unwrap();
        let architecture = Architecture::read(&Config::parse(&config, "config").unwrap()).unwrap();
        lower(&architecture, &spec, &Sizes { max_len: 8, head_chunk: 8, new_rows: 0..0 }).unwrap()
    }

    /// The units' names and rules, having checked that they hold each tensor once.
    fn describe(lowered: &Lowered, units: Vec<Unit>) -> String {
        let mut tensors: Vec<usize> = units.iter().flat_map(|unit| unit.tensors.clone()).collect();
        tensors.sort_unstable();
        assert_eq!(tensors, Vec::from_iter(0..lowered.inventory.tensors.len()));
        let text = units.iter().map(|unit| format!("{} {}", unit.name, unit.rule)).collect::<Vec<_>>().join(", ");
        text.replace("model.layers.", "").replace("wrap-", "")
    }

    fn wrapped(tied: bool, limit: usize) -> String {
        let lowered = lowered(tied);
        describe(&lowered, by_rules(&lowered, DType::Bf16, limit).unwrap())
    }

    #[test]
    fn a_model_within_the_limit_is_not_split() {
        assert_eq!(wrapped(false, 10 * LAYER), "model whole");
    }

    #[test]
    fn neighbours_merge_only_if_they_fit_together() {
        assert_eq!(wrapped(false, 2 * LAYER), "embedding split, 0~1 merge, 2~3 merge, 4 split, head split");
        assert_eq!(
            wrapped(false, 2 * LAYER - 1),
            "embedding split, 0 split, 1 split, 2 split, 3 split, 4 split, head split"
        );
    }

    #[test]
    fn a_tied_weight_keeps_its_users_together_however_big() {
        assert_eq!(wrapped(true, 0), "embedding+head tied, 0 split, 1 split, 2 split, 3 split, 4 split");
    }

    #[test]
    fn the_innermost_named_class_holds_a_tensor() {
        let lowered = lowered(true);
        let units = by_class(&lowered, &["LlamaDecoderLayer".to_owned(), "LlamaMLP".to_owned()]).unwrap();
        assert!(describe(&lowered, units).starts_with("root class, 0 class, 0.mlp class, 1 class"));
    }
}
