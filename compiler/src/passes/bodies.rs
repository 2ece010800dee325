//! Turns a list of a block's ops into a body, with its slots named and its temporaries placed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use ftc_ir::graph::{External, Form, Graph, NodeId, Source, Value};
use ftc_ir::op::{Cast, Effect};
use ftc_ir::plan::{Access, Body, Device, Home, Instruction, Operand, Variable};
use ftc_ir::{Extent, Type};

use super::allocate::aligned;
use super::recompute::{self, Split, is_copy};
use super::siblings::{Step, merge_siblings};
use super::tiles::{self, Stage};
use super::views::{Container, containers};
use super::{BlockGraph, Root, frames};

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

/// What a body is made for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape<'a> {
    pub device: &'a Device,
    pub capacity: Extent,
    /// With none, every op takes all the tokens at once.
    pub tile_rows: Option<usize>,
}

/// What crosses from a forward to a backward call, end to end in one buffer.
#[derive(Debug, Default)]
struct Kept {
    values: BTreeMap<Value, usize>,
    containers: Vec<(Container, usize)>,
    bytes: usize,
}

impl Kept {
    /// Takes the containers that cross out of `containers`.
    fn new(split: &Split, containers: &mut Vec<Container>, capacity: Extent) -> Self {
        let mut bytes = 0;
        let mut place = |ty: Type| {
            let size = aligned(ty.bytes(capacity));
            bytes += size;
            bytes - size
        };
        let crossing = Vec::from_iter(containers.extract_if(.., |it| it.is_worth_keeping(&split.kept, &split.forward)));
        let alone = split.kept.iter().filter(|value| crossing.iter().all(|it| it.first_column(**value).is_none()));
        let values = alone.map(|value| (*value, place(value.ty))).collect();
        let containers = crossing.iter().map(|it| (it.clone(), place(it.ty()))).collect();
        Self { values, containers, bytes }
    }
}

/// A container, with its slot if it is kept, and its variable once a view needs it.
type Shared = (Container, Option<(Binding, Access)>, Option<Operand>);

struct Draft<'a> {
    block: &'a BlockGraph,
    kept: &'a Kept,
    containers: Vec<Shared>,
    /// The roots that this body is to deliver.
    roots: &'a [Root],
    variables: Vec<(Variable, Option<Binding>)>,
    current: BTreeMap<Value, Operand>,
    instructions: Vec<Instruction>,
    /// Where the loop that is being written starts.
    loop_start: Option<usize>,
}

/// The body of a graph that runs as one call.
pub(crate) fn whole(name: String, block: &BlockGraph, shape: Shape) -> Rc<Routine> {
    let (nodes, kept) = (recompute::whole(block), Kept::default());
    let own = containers(block, shape.device).into_iter().filter_map(|it| it.in_frame(&nodes, &BTreeSet::new()));
    Draft::new(block, &kept, own.map(|it| (it, None, None)).collect(), &block.roots).build(name, &nodes, shape)
}

/// A block's forward and backward bodies, and the bytes that cross between them.
pub(crate) fn pair(
    [forward, backward]: [String; 2],
    block: &BlockGraph,
    split: &Split,
    shape: Shape,
) -> ([Rc<Routine>; 2], usize) {
    let ([results, gradients], mut others) = (block.roots_by_direction(), containers(block, shape.device));
    let kept = Kept::new(split, &mut others, shape.capacity);
    let body = |name, nodes: &[NodeId], roots, access| {
        let crossing = kept.containers.iter().map(|(it, offset)| {
            (
                if access == Access::Read { it.as_kept(nodes) } else { it.clone() },
                Some((Binding::Kept(*offset), access)),
                None,
            )
        });
        let own = others.iter().filter_map(|it| Some((it.in_frame(nodes, &split.kept)?, None, None)));
        Draft::new(block, &kept, crossing.chain(own).collect(), roots).build(name, nodes, shape)
    };
    let bodies = [
        body(forward, &split.forward, results, Access::Write),
        body(backward, &split.backward, gradients, Access::Read),
    ];
    (bodies, kept.bytes)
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

impl<'a> Draft<'a> {
    const fn new(block: &'a BlockGraph, kept: &'a Kept, containers: Vec<Shared>, roots: &'a [Root]) -> Self {
        Self {
            block,
            kept,
            containers,
            roots,
            variables: Vec::new(),
            current: BTreeMap::new(),
            instructions: Vec::new(),
            loop_start: None,
        }
    }

    fn build(mut self, name: String, nodes: &[NodeId], shape: Shape) -> Rc<Routine> {
        let steps =
            nodes.iter().filter_map(|node| Step::of(&self.block.graph, *node)).filter(|step| !is_copy(&step.op));
        let stages = match (merge_siblings(steps), shape.tile_rows) {
            (steps, Some(_)) => tiles::stages(steps),
            (steps, None) => vec![Stage { steps, is_loop: false }],
        };
        let local = tiles::local_values(&stages);
        let narrowed =
            |(it, slot, _): Shared| Some((if slot.is_some() { it } else { it.in_loop(&local)? }, slot, None));
        self.containers = std::mem::take(&mut self.containers).into_iter().filter_map(narrowed).collect();

        let mut loops = Vec::new();
        for Stage { steps, is_loop } in stages {
            self.loop_start = is_loop.then_some(self.instructions.len());
            steps.into_iter().for_each(|step| self.emit(step));
            loops.extend(self.loop_start.take().map(|start| start..self.instructions.len()));
        }
        self.roots.iter().for_each(|root| self.deliver(*root));
        Rc::new(self.finish(name, loops, shape))
    }

    /// Declares a value that is a view, and its container if that is new.
    fn view(&mut self, value: Value) -> Option<Operand> {
        let (container, slot, known) = self.containers.iter_mut().find(|(it, ..)| it.first_column(value).is_some())?;
        let of = *known.get_or_insert_with(|| {
            let name = format!("{}.rows", self.block.graph.name(container.whole));
            let home = slot.map_or(Home::Frame(0), |(_, access)| Home::Slot(access));
            self.variables.push((Variable { name, ty: container.ty(), home, rules: Vec::new() }, slot.map(|it| it.0)));
            self.variables.len() - 1
        });
        let (home, view) = (Home::View { of, first: container.first_column(value)? }, self.declare(value, None));
        self.variables[view].0.home = home;
        Some(view)
    }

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
        self.current.get(&value).copied().or_else(|| self.view(value)).unwrap_or_else(|| {
            let binding = match (&self.block.graph[value.node].source, self.kept.values.get(&value)) {
                (Source::Input(input), _) => Binding::External(*input, Side::In),
                (Source::Op(_), Some(offset)) => Binding::Kept(*offset),
                (Source::Op(_), None) => output(&self.block.roots, value).expect("the forward call gave it out"),
            };
            self.declare(value, Some((binding, Access::Read)))
        })
    }

    fn write(&mut self, value: Value) -> Operand {
        let binding = output(self.roots, value).or_else(|| self.kept.values.get(&value).copied().map(Binding::Kept));
        self.view(value).unwrap_or_else(|| self.declare(value, binding.map(|binding| (binding, Access::Write))))
    }

    /// Copies a root to its slot if no op has left it there: it is an input, or another root's value too.
    fn deliver(&mut self, (root, value): Root) {
        let from = self.operand(value);
        if !matches!(self.variables[from].1, Some(Binding::External(holder, _)) if holder == root) {
            let to = self.declare(value, Some((Binding::External(root, Side::Out), Access::Write)));
            let (op, inputs, outputs) = (Cast(value.ty.dtype).into(), vec![from], vec![to]);
            self.instructions.push(Instruction { op, inputs, outputs, workspace: 0..0, rules: Vec::new() });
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

    /// An operand that is added to. Zeros to start from are written before the loop.
    fn sum(&mut self, value: Value) -> Operand {
        let (written, operand) = (self.instructions.len(), self.operand(value));
        if let Some(start) = &mut self.loop_start {
            let added = self.instructions.len() - written;
            self.instructions[*start..].rotate_right(added);
            *start += added;
        }
        operand
    }

    fn emit(&mut self, step: Step) {
        let is_sum =
            |at| (0..step.outputs.len()).any(|it| matches!(step.op.effect(it), Effect::Add(sum, _) if sum == at));
        let input = |(at, value): (usize, &Value)| if is_sum(at) { self.sum(*value) } else { self.operand(*value) };
        let inputs: Vec<Operand> = step.inputs.iter().enumerate().map(input).collect();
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
        self.instructions.push(Instruction {
            op: step.op,
            inputs,
            outputs,
            workspace: 0..0,
            rules: strings(&step.rules),
        });
    }

    /// Puts the slots first, and places the temporaries and workspaces.
    fn finish(mut self, name: String, loops: Vec<Range<usize>>, shape: Shape) -> Routine {
        let mut order: Vec<Operand> = (0..self.variables.len()).collect();
        order.sort_by_key(|old| (self.variables[*old].1.is_none(), self.variables[*old].1));
        let mut renumbered = vec![0; order.len()];
        order.iter().enumerate().for_each(|(new, old)| renumbered[*old] = new);
        for instruction in &mut self.instructions {
            instruction.inputs.iter_mut().chain(&mut instruction.outputs).for_each(|old| *old = renumbered[*old]);
        }
        for (variable, _) in &mut self.variables {
            if let Home::View { of, .. } = &mut variable.home {
                *of = renumbered[*of];
            }
        }
        let slots: Vec<Binding> = order.iter().filter_map(|old| self.variables[*old].1).collect();
        let variables = order.iter().map(|old| self.variables[*old].0.clone()).collect();
        let (capacity, tile_rows) = (shape.capacity, shape.tile_rows.unwrap_or(0));
        let mut body =
            Body { name, capacity, variables, instructions: self.instructions, loops, tile_rows, frame_bytes: 0 };
        tiles::shrink_temporaries(&mut body);
        frames::place(&mut body, shape.device);
        Routine { body, slots }
    }
}
