//! Reverse-mode differentiation, from graph to graph, along only the paths from a trainable parameter to the loss.

use std::collections::BTreeMap;

use ftc_ir::graph::{Form, Graph, Input, NodeId, Note, Source, Value};
use ftc_ir::op::{Op, Pointwise, Tape};
use ftc_ir::{DType, Diagnostic, Result};

use super::lower::Treatment;
use super::{BlockGraph, Root};

/// Adds the gradient sums of the block's trainable parameters and, if `downstream`, the gradient of its input.
pub(crate) fn differentiate(block: &BlockGraph, treatments: &[Treatment], downstream: bool) -> Result<BlockGraph> {
    let forward = &block.graph;
    let mut active: Vec<bool> = Vec::new();
    for node in forward.ids() {
        active.push(match forward[node].source {
            Source::Input(Input::Hidden) => downstream,
            Source::Input(Input::Parameter(number, _)) => treatments[number] == Treatment::Trained,
            Source::Input(Input::Upstream | Input::Port(_)) => false,
            Source::Op(_) => forward.operands(node).iter().any(|operand| active[operand.node.index()]),
        });
    }

    let (root, result) = block.roots[0];
    let (gradients, sums) = (BTreeMap::new(), BTreeMap::new());
    let mut tape = Reverse { graph: forward.clone(), active, node: result.node, gradients, sums };
    if root == Root::Hidden {
        let upstream = tape.graph.input(Input::Upstream, result.ty, tape.gradient_note(result));
        tape.gradients.insert(result, upstream);
    }
    for node in forward.ids().rev() {
        let reached = node == result.node || tape.gradients.contains_key(&forward.value(node, 0));
        if let (Source::Op(op), true) = (&forward[node].source, reached && tape.active[node.index()]) {
            tape.node = node;
            op.gradient(&mut tape).ok_or_else(|| Diagnostic::bug(format!("{op} has no gradient")))?;
        }
    }

    let hidden = tape.gradients.iter().find(|(value, _)| forward[value.node].source == Source::Input(Input::Hidden));
    let mut roots = block.roots.clone();
    roots.extend(hidden.map(|(_, gradient)| (Root::Downstream, *gradient)));
    roots.extend(tape.sums.iter().map(|(number, sum)| (Root::Gradient(*number), *sum)));
    Ok(BlockGraph { graph: tape.graph, roots })
}

struct Reverse {
    graph: Graph,
    /// For each forward node, whether anything that trains lies behind it.
    active: Vec<bool>,
    /// The op being differentiated.
    node: NodeId,
    gradients: BTreeMap<Value, Value>,
    /// By parameter.
    sums: BTreeMap<usize, Value>,
}

impl Reverse {
    fn gradient_note(&self, of: Value) -> Note {
        Note { backward: true, ..Note::named(&format!("d.{}", self.graph.name(of))) }
    }

    fn parameter(&self, value: Value) -> Option<usize> {
        match self.graph[value.node].source {
            Source::Input(Input::Parameter(number, _)) => Some(number),
            Source::Input(_) | Source::Op(_) => None,
        }
    }
}

impl Tape for Reverse {
    fn inputs(&self) -> Vec<Value> {
        self.graph.operands(self.node)
    }

    fn output(&self) -> Value {
        self.graph.value(self.node, 0)
    }

    fn upstream(&self) -> Value {
        self.gradients[&self.output()]
    }

    fn emit(&mut self, op: Op, inputs: &[Value]) -> Value {
        self.graph.push(op, inputs, Note { backward: true, ..Note::default() })
    }

    fn wants(&self, input: usize) -> bool {
        let value = self.inputs()[input];
        self.active[value.node.index()] && self.parameter(value).is_none()
    }

    fn send(&mut self, input: usize, gradient: Value) {
        if !self.wants(input) {
            return;
        }
        let value = self.inputs()[input];
        let note = self.gradient_note(value);
        self.graph.name_if_unnamed(gradient, &note.names[0]);
        let total = match self.gradients.get(&value) {
            Some(&earlier) => self.graph.push(Pointwise::Add.into(), &[earlier, gradient], note),
            None => gradient,
        };
        self.gradients.insert(value, total);
    }

    fn sum(&mut self, input: usize) -> Option<Value> {
        let value = self.inputs()[input];
        let number = self.parameter(value).filter(|_| self.active[value.node.index()])?;
        let (ty, note) = (value.ty.with_dtype(DType::F32), self.gradient_note(value));
        let start = self.graph.input(Input::Parameter(number, Form::Gradient), ty, note);
        Some(*self.sums.entry(number).or_insert(start))
    }

    fn set_sum(&mut self, input: usize, sum: Value) {
        let value = self.inputs()[input];
        self.graph.name_if_unnamed(sum, &self.gradient_note(value).names[0]);
        self.sums.extend(self.parameter(value).map(|number| (number, sum)));
    }
}
