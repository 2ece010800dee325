//! Picks one node from each class, by the cost model, and rebuilds the graph.
//!
//! egg's extractor prices trees, so residual connections would make its costs exponential, and it cannot see that
//! fusing a shared product computes it twice. This one prices the dataflow graph, with each node counted once.
//!
//! Some fusions pay only together: an activation goes away once both its forward and its backward use have fused. So
//! the search starts from the newest node of each class, and then changes one class at a time for as long as that
//! lowers the exact cost.

use std::collections::BTreeMap;

use egg::Id;
use ftc_ir::graph::{External, Form, Graph, Note, Value};
use ftc_ir::{Diagnostic, Result, Type};

use super::Prices;
use super::fuse::FUSE_MAPS;
use super::language::{EGraph, Entry, Kind, Rule};
use crate::cost::op_seconds;
use crate::passes::BlockGraph;
use crate::passes::precompute::{Precompute, is_weight};
use crate::passes::recompute::is_copy;

/// Costs are whole picoseconds, so that their sums do not depend on the order.
const TICK: f64 = 1e-12;
/// The passes that share what is precomputed, for the purpose of choosing. The search prices the real number.
const PASSES: u128 = 1000;

/// All the graphs that the rules found equal. Classes are numbered in the order of the original graph.
pub(crate) struct Alternatives {
    egraph: EGraph,
    classes: Vec<Class>,
    roots: Vec<(External, usize)>,
    rules: Vec<&'static str>,
}

struct Class {
    /// The oldest entry, whose name the class keeps.
    first: usize,
    /// Oldest first.
    candidates: Vec<Candidate>,
    /// Whether its value depends only on weights.
    of_weights: bool,
}

struct Candidate {
    entry: usize,
    children: Vec<usize>,
}

impl Alternatives {
    pub(super) fn new(egraph: EGraph, roots: &[(External, Id)], rules: &[Rule]) -> Self {
        let (mut numbers, mut classes) = (BTreeMap::new(), Vec::new());
        for (first, entry) in egraph.analysis.entries.iter().enumerate() {
            numbers.entry(egraph.find(entry.class)).or_insert_with(|| {
                classes.push(Class { first, candidates: Vec::new(), of_weights: false });
                classes.len() - 1
            });
        }
        let number = |class: &Id| numbers[&egraph.find(*class)];
        for (entry, Entry { node, class, .. }) in egraph.analysis.entries.iter().enumerate() {
            let (class, children) = (number(class), Vec::from_iter(node.children.iter().map(number)));
            // A dropped cast is its own operand.
            if node.kind.is_settled() && !children.contains(&class) {
                classes[class].of_weights |= match node.kind {
                    Kind::Input(input, ty) => is_weight(input, ty),
                    _ => !children.is_empty() && children.iter().all(|child| classes[*child].of_weights),
                };
                classes[class].candidates.push(Candidate { entry, children });
            }
        }
        let roots = roots.iter().map(|(root, class)| (*root, number(class))).collect();
        Self { egraph, classes, roots, rules: rules.iter().map(|rule| rule.name).collect() }
    }

    pub fn cheapest(&self, prices: Prices) -> Result<BlockGraph> {
        let costs = self.costs(prices);
        let selection = Selection::cheapest(self, &costs, None);
        let needed = selection.needed().ok_or_else(|| Diagnostic::bug("no rule gives a value its type"))?;
        let (mut graph, mut values) = (Graph::default(), BTreeMap::new());
        for class in (0..needed.len()).filter(|class| needed[*class]) {
            self.emit(&selection.chosen, class, &mut graph, &mut values);
        }
        Ok(BlockGraph { graph, roots: self.roots.iter().map(|(root, class)| (*root, values[class])).collect() })
    }

    /// For each rule that shapes the cheapest graph, the seconds by which the cheapest without it is slower.
    pub fn savings(&self, prices: Prices) -> Vec<(&'static str, f64)> {
        let costs = self.costs(prices);
        let best = Selection::cheapest(self, &costs, None);
        let needed = best.needed().unwrap_or_default();
        let chosen = (0..needed.len()).filter(|class| needed[*class]).filter_map(|class| best.candidate(class));
        let used = |rule: &&str| chosen.clone().any(|candidate| self.is_by(candidate, rule));
        let saving = |rule| Selection::cheapest(self, &costs, Some(rule)).total().saturating_sub(best.total());
        self.rules.iter().copied().filter(used).map(|rule| (rule, saving(rule) as f64 * TICK)).collect()
    }

    fn entry(&self, candidate: &Candidate) -> &Entry {
        &self.egraph.analysis.entries[candidate.entry]
    }

    fn is_by(&self, candidate: &Candidate, rule: &str) -> bool {
        self.entry(candidate).note.rules.contains(&rule)
    }

    fn costs(&self, Prices { rates, extent, precompute }: Prices) -> Vec<Vec<Cost>> {
        let cost = |class: &Class, candidate| {
            let Entry { node, class: id, .. } = self.entry(candidate);
            match &node.kind {
                Kind::Op(op) => {
                    let types = |class: &Id| &self.egraph[*class].data;
                    let inputs: Vec<Type> =
                        node.children.iter().flat_map(|child| types(child).first()).copied().collect();
                    let ticks = (op_seconds(op, &inputs, types(id), extent, rates) / TICK) as u128;
                    // Most work on weights ends in a vector, but a decoded weight is read as it is.
                    let least = if is_copy(op) { Precompute::All } else { Precompute::Vectors };
                    match (class.of_weights && precompute >= least, is_copy(op)) {
                        (true, _) => Cost { once: ticks / PASSES, each_use: 0 },
                        (false, true) => Cost { once: 0, each_use: ticks },
                        (false, false) => Cost { once: ticks, each_use: 0 },
                    }
                }
                // Masters may be sharded where weights are not, so a pass reads the working copy even when both are f32.
                Kind::Input(External::Parameter(_, Form::Master), _) => Cost { once: 1, each_use: 0 },
                _ => Cost { once: 0, each_use: 0 },
            }
        };
        self.classes
            .iter()
            .map(|class| class.candidates.iter().map(|candidate| cost(class, candidate)).collect())
            .collect()
    }

    fn emit(&self, chosen: &[usize], class: usize, graph: &mut Graph, values: &mut BTreeMap<usize, Value>) -> Value {
        if let Some(value) = values.get(&class) {
            return *value;
        }
        let candidate = &self.classes[class].candidates[chosen[class]];
        let (entry, original) = (self.entry(candidate), &self.egraph.analysis.entries[self.classes[class].first].note);
        let operands = Vec::from_iter(candidate.children.iter().map(|child| self.emit(chosen, *child, graph, values)));
        let mut note = Note { rules: entry.note.rules.clone(), ..original.clone() };
        let value = match &entry.node.kind {
            Kind::Input(input, ty) => {
                // A parameter is named for itself, not for the op that wanted it cast.
                note.names = self.parameter_names(*input).unwrap_or(note.names);
                graph.input(*input, *ty, note)
            }
            Kind::Op(op) => {
                if self.egraph[entry.class].data.len() > 1 {
                    note.names.clear();
                }
                graph.push(op.clone(), &operands, note)
            }
            Kind::Result(output) => {
                let value = graph.value(operands[0].node, *output);
                graph.name_if_unnamed(value, &original.names[0]);
                value
            }
            Kind::Open(..) | Kind::Untyped(_) | Kind::Wanted(_) => unreachable!("only settled nodes are candidates"),
        };
        values.insert(class, value);
        value
    }

    fn parameter_names(&self, input: External) -> Option<Vec<String>> {
        let External::Parameter(number, _) = input else { return None };
        let opens =
            |entry: &&Entry| matches!(entry.node.kind, Kind::Open(External::Parameter(open, _), _) if open == number);
        self.egraph.analysis.entries.iter().find(opens).map(|entry| entry.note.names.clone())
    }
}

#[derive(Clone, Copy)]
struct Cost {
    once: u128,
    /// For what is made again before each op that reads it.
    each_use: u128,
}

/// A candidate for each class.
struct Selection<'a> {
    among: &'a Alternatives,
    costs: &'a [Vec<Cost>],
    chosen: Vec<usize>,
}

impl<'a> Selection<'a> {
    /// With no node that the rule `without` shaped.
    fn cheapest(among: &'a Alternatives, costs: &'a [Vec<Cost>], without: Option<&str>) -> Self {
        let allowed = |candidate: &Candidate| without.is_none_or(|rule| !among.is_by(candidate, rule));
        // A fused map keeps its operands from fusing with their products, so it must win against those by itself.
        let starts = |candidate: &Candidate| allowed(candidate) && !among.is_by(candidate, FUSE_MAPS);
        let newest = |class: &Class| class.candidates.iter().rposition(starts).unwrap_or(usize::MAX);
        let mut selection = Self { among, costs, chosen: among.classes.iter().map(newest).collect() };

        let (mut best, mut improved) = (selection.total(), true);
        while std::mem::take(&mut improved) {
            let needed = selection.needed().unwrap_or_default();
            for class in (0..needed.len()).filter(|class| needed[*class]) {
                let rivals = among.classes[class].candidates.iter().enumerate().filter(|(_, rival)| allowed(rival));
                for (rival, _) in rivals {
                    let kept = std::mem::replace(&mut selection.chosen[class], rival);
                    match if rival == kept { best } else { selection.total() } {
                        total if total < best => (best, improved) = (total, true),
                        _ => selection.chosen[class] = kept,
                    }
                }
            }
        }
        selection
    }

    fn candidate(&self, class: usize) -> Option<&'a Candidate> {
        self.among.classes[class].candidates.get(self.chosen[class])
    }

    /// For each class, whether the roots depend on it, unless they depend on one that has nothing to choose.
    fn needed(&self) -> Option<Vec<bool>> {
        let mut needed = vec![false; self.chosen.len()];
        let mut pending = Vec::from_iter(self.among.roots.iter().map(|(_, class)| *class));
        while let Some(class) = pending.pop() {
            if !std::mem::replace(&mut needed[class], true) {
                pending.extend(&self.candidate(class)?.children);
            }
        }
        Some(needed)
    }

    fn total(&self) -> u128 {
        let Some(needed) = self.needed() else { return u128::MAX };
        let cost = |class: usize| self.costs[class][self.chosen[class]];
        let with_copies = |class: usize| {
            let children = self.candidate(class).into_iter().flat_map(|candidate| &candidate.children);
            cost(class).once + children.map(|child| cost(*child).each_use).sum::<u128>()
        };
        (0..needed.len()).filter(|class| needed[*class]).map(with_copies).sum()
    }
}
