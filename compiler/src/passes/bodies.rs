//! Turns a list of a block's ops into a body, with its slots named and its temporaries placed.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ftc_ir::graph::{External, Form, Graph, NodeId, Source, Value};
use ftc_ir::op::Cast;
use ftc_ir::plan::{Access, Body, Home, Instruction, Operand, Variable};
use ftc_ir::{Extent, Type};

use super::allocate::{Lifetime, aligned, allocate};
use super::recompute::{self, is_copy};
use super::siblings::{Step, merge_siblings};
use super::{BlockGraph, Root};

/// What a call binds a slot to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Binding {
    External(External, Side),
    /// At this offset in what the block keeps.
    Kept(usize),
}

/// Tells what a block takes in from what it gives out under the same name. A change in place is made to the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    In,
    Out,
}

/// A body, and the meaning of each of its slots.
#[derive(Clone, Debug)]
pub(crate) struct Routine {
    pub body: Body,
    pub slots: Vec<Binding>,
}

/// Values that cross from a forward to a backward call, end to end in one buffer.
#[derive(Debug, Default)]
pub(crate) struct Kept {
    offsets: BTreeMap<Value, usize>,
    pub bytes: usize,
}

impl Kept {
    pub fn new(values: &BTreeSet<Value>, capacity: Extent) -> Self {
        let mut kept = Self::default();
        for value in values {
            kept.offsets.insert(*value, kept.bytes);
            kept.bytes += aligned(value.ty.bytes(capacity));
        }
        kept
    }
}

struct Draft<'a> {
    block: &'a BlockGraph,
    kept: &'a Kept,
    /// The roots that this body is to deliver.
    roots: &'a [Root],
    variables: Vec<(Variable, Option<Binding>)>,
    current: BTreeMap<Value, Operand>,
    instructions: Vec<Instruction>,
}

pub(crate) fn build(
    name: String,
    block: &BlockGraph,
    (nodes, roots): (&[NodeId], &[Root]),
    kept: &Kept,
    capacity: Extent,
) -> Routine {
    let graph = &block.graph;
    let mut draft =
        Draft { block, kept, roots, variables: Vec::new(), current: BTreeMap::new(), instructions: Vec::new() };
    for step in merge_siblings(nodes.iter().filter_map(|node| Step::of(graph, *node)).filter(|step| !is_copy(&step.op)))
    {
        draft.emit(step);
    }
    roots.iter().for_each(|root| draft.deliver(*root));
    draft.finish(name, capacity)
}

fn output(roots: &[Root], value: Value) -> Option<Binding> {
    roots.iter().find(|(_, root)| *root == value).map(|(root, _)| Binding::External(*root, Side::Out))
}

fn strings(rules: &[&str]) -> Vec<String> {
    rules.iter().map(|rule| (*rule).to_owned()).collect()
}

fn variable_name(graph: &Graph, value: Value) -> String {
    match graph[value.node].source {
        Source::Input(External::Parameter(_, Form::Part(part))) => format!("{}.{}", graph.name(value), part.name()),
        Source::Input(_) | Source::Op(_) => graph.name(value),
    }
}

impl Draft<'_> {
    fn declare(&mut self, value: Value, slot: Option<(Binding, Access)>) -> Operand {
        let graph = &self.block.graph;
        let home = slot.map_or(Home::Frame(0), |(_, access)| Home::Slot(access));
        let is_input = matches!(graph[value.node].source, Source::Input(_));
        let rules = if is_input { strings(&graph[value.node].note.rules) } else { Vec::new() };
        let variable = Variable { name: variable_name(graph, value), ty: value.ty, home, rules };
        self.variables.push((variable, slot.map(|(binding, _)| binding)));
        self.current.insert(value, self.variables.len() - 1);
        self.variables.len() - 1
    }

    fn read(&mut self, value: Value) -> Operand {
        self.current.get(&value).copied().unwrap_or_else(|| {
            let binding = match (&self.block.graph[value.node].source, self.kept.offsets.get(&value)) {
                (Source::Input(input), _) => Binding::External(*input, Side::In),
                (Source::Op(_), Some(offset)) => Binding::Kept(*offset),
                (Source::Op(_), None) => output(&self.block.roots, value).expect("the forward call gave it out"),
            };
            self.declare(value, Some((binding, Access::Read)))
        })
    }

    fn write(&mut self, value: Value) -> Operand {
        let binding = output(self.roots, value).or_else(|| self.kept.offsets.get(&value).copied().map(Binding::Kept));
        self.declare(value, binding.map(|binding| (binding, Access::Write)))
    }

    /// Copies a root to its slot if no op has left it there: it is an input, or another root's value too.
    fn deliver(&mut self, (root, value): Root) {
        let from = self.operand(value);
        if !matches!(self.variables[from].1, Some(Binding::External(holder, _)) if holder == root) {
            let to = self.declare(value, Some((Binding::External(root, Side::Out), Access::Write)));
            let (op, inputs, outputs) = (Cast(value.ty.dtype).into(), vec![from], vec![to]);
            self.instructions.push(Instruction { op, inputs, outputs, workspace: 0, rules: Vec::new() });
        }
    }

    /// Copies are made here, after the e-graph, whose hash-consing would merge them into one long-lived buffer.
    fn operand(&mut self, value: Value) -> Operand {
        let in_slot = self.current.get(&value).is_some_and(|operand| self.variables[*operand].1.is_some());
        if let Some(copy) = Step::of(&self.block.graph, value.node).filter(|copy| is_copy(&copy.op) && !in_slot) {
            self.emit(copy);
        }
        self.read(value)
    }

    fn emit(&mut self, step: Step) {
        let inputs: Vec<Operand> = step.inputs.iter().map(|input| self.operand(*input)).collect();
        let result = |(output, value): (usize, &Value)| match step.op.overwrites(output) {
            Some(input) => {
                if let Home::Slot(access) = &mut self.variables[inputs[input]].0.home {
                    *access = Access::Update;
                }
                self.current.insert(*value, inputs[input]);
                inputs[input]
            }
            None => self.write(*value),
        };
        let outputs = step.outputs.iter().enumerate().map(result).collect();
        self.instructions.push(Instruction { op: step.op, inputs, outputs, workspace: 0, rules: strings(&step.rules) });
    }

    /// Puts the slots first, and places the temporaries and workspaces.
    fn finish(mut self, name: String, capacity: Extent) -> Routine {
        let mut order: Vec<Operand> = (0..self.variables.len()).collect();
        order.sort_by_key(|old| (self.variables[*old].1.is_none(), self.variables[*old].1));
        let mut renumbered = vec![0; order.len()];
        order.iter().enumerate().for_each(|(new, old)| renumbered[*old] = new);
        for instruction in &mut self.instructions {
            instruction.inputs.iter_mut().chain(&mut instruction.outputs).for_each(|old| *old = renumbered[*old]);
        }
        let slots: Vec<Binding> = order.iter().filter_map(|old| self.variables[*old].1).collect();
        let variables = order.iter().map(|old| self.variables[*old].0.clone()).collect();
        let mut body = Body { name, capacity, variables, instructions: self.instructions, frame_bytes: 0 };
        place_frame(&mut body, slots.len());
        Routine { body, slots }
    }
}

pub(crate) fn input_types(body: &Body, instruction: &Instruction) -> Vec<Type> {
    instruction.inputs.iter().map(|input| body.variables[*input].ty).collect()
}

fn place_frame(body: &mut Body, slots: usize) {
    let temporary = |operand: Operand| {
        let touches =
            |instruction: &Instruction| instruction.inputs.contains(&operand) || instruction.outputs.contains(&operand);
        let (first, last) = (body.instructions.iter().position(touches), body.instructions.iter().rposition(touches));
        Lifetime {
            bytes: body.variables[operand].ty.bytes(body.capacity),
            alive: first.unwrap_or(0)..=last.unwrap_or(0),
        }
    };
    let workspace = |(at, instruction): (usize, &Instruction)| Lifetime {
        bytes: instruction.op.workspace(&input_types(body, instruction), body.capacity),
        alive: at..=at,
    };
    let workspaces = body.instructions.iter().enumerate().map(workspace);
    let (offsets, span) = allocate(&(slots..body.variables.len()).map(temporary).chain(workspaces).collect::<Vec<_>>());

    let (temporaries, workspaces) = offsets.split_at(body.variables.len() - slots);
    body.variables[slots..].iter_mut().zip(temporaries).for_each(|(variable, at)| variable.home = Home::Frame(*at));
    body.instructions.iter_mut().zip(workspaces).for_each(|(instruction, at)| instruction.workspace = *at);
    body.frame_bytes = span;
}

/// The body of a graph that runs as one call.
pub(crate) fn whole(name: String, block: &BlockGraph, capacity: Extent) -> Rc<Routine> {
    Rc::new(build(name, block, (&recompute::whole(block), &block.roots), &Kept::default(), capacity))
}
