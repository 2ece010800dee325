//! The dataflow graph of one block of a model. It is well typed by construction.

use petgraph::Direction;
use petgraph::graph::DiGraph;
use petgraph::visit::{Dfs, EdgeRef, Reversed};

use crate::Type;
use crate::op::Op;
pub use crate::value::{External, Form, Name, NodeId, Value};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Input(External),
    Op(Op),
}

/// Where a node came from, for `ftc explain`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// A name for each result, as far as they have names.
    pub names: Vec<String>,
    /// The rules that shaped it, in order.
    pub rules: Vec<&'static str>,
    pub backward: bool,
}

impl Note {
    pub fn named(name: &str) -> Self {
        Self { names: vec![name.to_owned()], ..Self::default() }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub source: Source,
    pub types: Vec<Type>,
    pub note: Note,
}

#[derive(Clone, Copy, Debug)]
struct Edge {
    output: usize,
    input: usize,
}

/// A node can only be added after its operands, so the order of ids is an order of execution.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: DiGraph<Node, Edge>,
}

impl Graph {
    /// The value of `input`, which is added if it is new.
    pub fn input(&mut self, input: External, ty: Type, note: Note) -> Value {
        let source = Source::Input(input);
        let known = self.ids().find(|id| self[*id].source == source);
        let node = known.unwrap_or_else(|| self.add(source, vec![ty], note));
        self.value(node, 0)
    }

    /// Adds an op and returns its first result.
    ///
    /// # Panics
    ///
    /// If the operands do not fit the op. Sizes are checked as the config is read, so that is a bug in a pass.
    pub fn push(&mut self, op: Op, operands: &[Value], note: Note) -> Value {
        let inputs: Vec<Type> = operands.iter().map(|operand| self[operand.node].types[operand.output]).collect();
        let types = op.infer(&inputs).unwrap_or_else(|fault| panic!("{op} for {:?}: {fault}", note.names));
        let node = self.add(Source::Op(op), types, note);
        for (input, operand) in operands.iter().enumerate() {
            self.nodes.add_edge(operand.node, node, Edge { output: operand.output, input });
        }
        self.value(node, 0)
    }

    /// Like [`Self::push`], for an op that no rule has shaped yet.
    pub fn emit(&mut self, name: &str, op: impl Into<Op>, operands: &[Value]) -> Value {
        self.push(op.into(), operands, Note::named(name))
    }

    /// Like [`Self::emit`], naming and returning the first `N` results.
    pub fn emit_all<const N: usize>(
        &mut self,
        names: [impl Into<String>; N],
        op: impl Into<Op>,
        operands: &[Value],
    ) -> [Value; N] {
        let note = Note { names: names.map(Into::into).into(), ..Note::default() };
        let node = self.push(op.into(), operands, note).node;
        std::array::from_fn(|output| self.value(node, output))
    }

    /// Adds a node of another graph, over operands of this one.
    pub fn copy(&mut self, node: &Node, operands: &[Value]) -> NodeId {
        match &node.source {
            Source::Input(input) => self.input(*input, node.types[0], node.note.clone()).node,
            Source::Op(op) => self.push(op.clone(), operands, node.note.clone()).node,
        }
    }

    fn add(&mut self, source: Source, types: Vec<Type>, mut note: Note) -> NodeId {
        note.names.resize(types.len(), String::new());
        self.nodes.add_node(Node { source, types, note })
    }

    pub fn name(&self, value: Value) -> String {
        let names = &self[value.node].note.names;
        match names[value.output].as_str() {
            "" => format!("{}.{}", names[0], value.output),
            name => name.to_owned(),
        }
    }

    pub fn name_if_unnamed(&mut self, value: Value, name: &str) {
        let known = &mut self.nodes[value.node].note.names[value.output];
        if known.is_empty() {
            name.clone_into(known);
        }
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        self.nodes.node_indices()
    }

    pub fn value(&self, node: NodeId, output: usize) -> Value {
        Value { node, output, ty: self[node].types[output] }
    }

    pub fn results(&self, node: NodeId) -> impl Iterator<Item = Value> {
        (0..self[node].types.len()).map(move |output| self.value(node, output))
    }

    pub fn operands(&self, node: NodeId) -> Vec<Value> {
        let mut edges: Vec<_> = self.nodes.edges_directed(node, Direction::Incoming).collect();
        edges.sort_by_key(|edge| edge.weight().input);
        edges.iter().map(|edge| self.value(edge.source(), edge.weight().output)).collect()
    }

    /// For each node, by index, whether one of `roots` depends on it.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
        let backwards = Reversed(&self.nodes);
        let mut search = Dfs::empty(backwards);
        search.stack.extend(roots);
        let mut needed = vec![false; self.nodes.node_count()];
        while let Some(node) = search.next(backwards) {
            needed[node.index()] = true;
        }
        needed
    }
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}
