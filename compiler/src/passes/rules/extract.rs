//! Picks one node from each class and rebuilds the graph.
//!
//! egg's extractor prices trees, so residual connections would make its costs exponential, and it cannot see that
//! fusing a shared product computes it twice. This one prices the dataflow graph, with each node counted once.
//!
//! Rules only ever point towards fusion, and some pay only together: an activation goes away once both its forward and
//! its backward use have fused. So the search starts from the newest node of each class, and then changes one class at
//! a time for as long as that lowers the exact cost.

use std::collections::{BTreeMap, BTreeSet};

use egg::Id;
use ftc_ir::graph::{External, Form, Graph, Note, Value};
use ftc_ir::{Diagnostic, Extent, Result, Type};

use super::language::{EGraph, Entry, Kind};
use crate::passes::BlockGraph;

/// Costs are in bytes moved, for a pass of this length.
const PASS: Extent = Extent { tokens: 1024, scored: 1024 };
const FLOPS_PER_BYTE: f64 = 32.0;
const LAUNCH: u128 = 4096;

struct Candidate<'a> {
    entry: &'a Entry,
    children: Vec<Id>,
    cost: u128,
}

struct Class<'a> {
    /// Oldest first.
    candidates: Vec<Candidate<'a>>,
    chosen: usize,
    /// The oldest entry, whose place in the order and whose name the class keeps.
    first: usize,
}

struct Extractor<'a> {
    egraph: &'a EGraph,
    classes: BTreeMap<Id, Class<'a>>,
}

pub(super) fn extract(egraph: &EGraph, roots: &[(External, Id)]) -> Result<BlockGraph> {
    let mut extractor = Extractor::new(egraph);
    let outputs: Vec<Id> = roots.iter().map(|(_, class)| egraph.find(*class)).collect();
    extractor.descend(&outputs);
    let unsettled = || Diagnostic::bug("no rule gives a value its type");
    let mut needed = Vec::from_iter(extractor.needed(&outputs).ok_or_else(unsettled)?);
    needed.sort_by_key(|class| extractor.classes[class].first);

    let (mut graph, mut values) = (Graph::default(), BTreeMap::new());
    for class in needed {
        extractor.emit(class, &mut graph, &mut values);
    }
    let roots = roots.iter().zip(outputs).map(|((root, _), class)| (*root, values[&class])).collect();
    Ok(BlockGraph { graph, roots })
}

fn cost(egraph: &EGraph, entry: &Entry) -> u128 {
    match &entry.node.kind {
        Kind::Op(op) => {
            let inputs: Vec<Type> =
                entry.node.children.iter().flat_map(|child| egraph[*child].data.first().copied()).collect();
            let moved: u128 = inputs.iter().chain(&egraph[entry.class].data).map(|ty| ty.bytes(PASS) as u128).sum();
            LAUNCH + moved + (op.flops(&inputs, PASS) / FLOPS_PER_BYTE) as u128
        }
        // Masters may be sharded where weights are not, so a pass reads the working copy even when both are f32.
        Kind::Input(External::Parameter(_, Form::Master), _) => 1,
        Kind::Input(..) | Kind::Result(_) | Kind::Open(..) | Kind::Untyped(_) | Kind::Wanted(_) => 0,
    }
}

impl<'a> Extractor<'a> {
    fn new(egraph: &'a EGraph) -> Self {
        let mut classes = BTreeMap::new();
        for (first, entry) in egraph.analysis.entries.iter().enumerate() {
            let id = egraph.find(entry.class);
            let class = classes.entry(id).or_insert(Class { candidates: Vec::new(), chosen: 0, first });
            let children: Vec<Id> = entry.node.children.iter().map(|child| egraph.find(*child)).collect();
            // A dropped cast is its own operand.
            if entry.node.kind.is_settled() && !children.contains(&id) {
                class.chosen = class.candidates.len();
                class.candidates.push(Candidate { entry, children, cost: cost(egraph, entry) });
            }
        }
        Self { egraph, classes }
    }

    fn chosen(&self, class: Id) -> Option<&Candidate<'a>> {
        let class = &self.classes[&class];
        class.candidates.get(class.chosen)
    }

    /// The classes that `outputs` depend on under the present choices, unless one has nothing to choose.
    fn needed(&self, outputs: &[Id]) -> Option<BTreeSet<Id>> {
        let (mut needed, mut pending) = (BTreeSet::new(), outputs.to_vec());
        while let Some(class) = pending.pop() {
            if needed.insert(class) {
                pending.extend(&self.chosen(class)?.children);
            }
        }
        Some(needed)
    }

    fn total(&self, outputs: &[Id]) -> u128 {
        let costs = |needed: BTreeSet<Id>| {
            needed.into_iter().filter_map(|class| self.chosen(class)).map(|node| node.cost).sum()
        };
        self.needed(outputs).map_or(u128::MAX, costs)
    }

    fn choose(&mut self, class: Id, candidate: usize) {
        self.classes.entry(class).and_modify(|class| class.chosen = candidate);
    }

    fn descend(&mut self, outputs: &[Id]) {
        let mut best = self.total(outputs);
        loop {
            let before = best;
            for class in self.needed(outputs).unwrap_or_default() {
                let mut kept = self.classes[&class].chosen;
                for candidate in 0..self.classes[&class].candidates.len() {
                    if candidate != kept {
                        self.choose(class, candidate);
                        let total = self.total(outputs);
                        if total < best {
                            (best, kept) = (total, candidate);
                        }
                    }
                }
                self.choose(class, kept);
            }
            if best == before {
                return;
            }
        }
    }

    fn emit(&self, class: Id, graph: &mut Graph, values: &mut BTreeMap<Id, Value>) -> Value {
        if let Some(value) = values.get(&class) {
            return *value;
        }
        let Class { candidates, chosen, first } = &self.classes[&class];
        let Candidate { entry, children, .. } = &candidates[*chosen];
        let operands: Vec<Value> = children.iter().map(|child| self.emit(*child, graph, values)).collect();
        let original = &self.egraph.analysis.entries[*first].note;
        let mut note = Note { rules: entry.note.rules.clone(), ..original.clone() };
        let value = match &entry.node.kind {
            Kind::Input(input, ty) => {
                // A parameter is named for itself, not for the op that wanted it cast.
                note.names = self.parameter_names(*input).unwrap_or(note.names);
                graph.input(*input, *ty, note)
            }
            Kind::Op(op) => {
                if self.egraph[class].data.len() > 1 {
                    note.names.clear();
                }
                graph.push(op.clone(), &operands, note)
            }
            Kind::Result(output) => graph.value(operands[0].node, *output),
            Kind::Open(..) | Kind::Untyped(_) | Kind::Wanted(_) => unreachable!("only settled nodes are candidates"),
        };
        if let Kind::Result(_) = entry.node.kind {
            graph.name_if_unnamed(value, &original.names[0]);
        }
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
