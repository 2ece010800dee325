//! Block graphs as e-graphs, and the terms that rules are written in.

use std::cell::RefCell;
use std::collections::BTreeMap;

use egg::{Analysis, DidMerge, Id, Language};
use ftc_ir::graph::{External, Note, Source, Value};
use ftc_ir::op::Op;
use ftc_ir::{DType, Type};

use super::saturate::Directed;
use crate::passes::BlockGraph;
use crate::passes::lower::Treatment;

pub(super) type EGraph = egg::EGraph<Node, Context>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Kind {
    Input(External, Type),
    Op(Op),
    /// One result of an op that has several.
    Result(usize),
    /// An input whose dtype or storage is still open.
    Open(External, Type),
    /// An op whose operands' dtypes are still open.
    Untyped(Op),
    /// The operand, which is wanted in this dtype.
    Wanted(DType),
}

impl Kind {
    /// Whether a plan can hold it.
    pub const fn is_settled(&self) -> bool {
        matches!(self, Self::Input(..) | Self::Op(_) | Self::Result(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Node {
    pub kind: Kind,
    pub children: Vec<Id>,
}

impl Node {
    pub const fn op(&self) -> Option<&Op> {
        if let Kind::Op(op) = &self.kind { Some(op) } else { None }
    }
}

impl Language for Node {
    type Discriminant = std::mem::Discriminant<Kind>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(&self.kind)
    }

    fn matches(&self, other: &Self) -> bool {
        self.kind == other.kind && self.children.len() == other.children.len()
    }

    fn children(&self) -> &[Id] {
        &self.children
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children
    }
}

/// A node with its history. The e-graph forgets both the order in which nodes arose and the rules behind them.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub node: Node,
    pub class: Id,
    pub note: Note,
}

/// What the rules know of the job. Its analysis gives each class its types, or none while they are open.
#[derive(Clone, Debug)]
pub(super) struct Context {
    pub compute: DType,
    pub treatments: Vec<Treatment>,
    /// Oldest first, so the original graph comes first and in its order.
    pub entries: Vec<Entry>,
}

impl Context {
    pub fn new(compute: DType, treatments: &[Treatment]) -> Self {
        Self { compute, treatments: treatments.to_vec(), entries: Vec::new() }
    }
}

impl Analysis<Node> for Context {
    type Data = Vec<Type>;

    fn make(egraph: &mut EGraph, node: &Node, _: Id) -> Vec<Type> {
        let operands: Option<Vec<Type>> =
            node.children.iter().map(|child| egraph[*child].data.first().copied()).collect();
        match (&node.kind, operands) {
            (Kind::Input(_, ty), _) => vec![*ty],
            (Kind::Op(op), Some(operands)) => op.infer(&operands).unwrap_or_default(),
            (Kind::Result(output), Some(_)) => vec![egraph[node.children[0]].data[*output]],
            (Kind::Wanted(dtype), Some(operands)) => vec![operands[0].with_dtype(*dtype)],
            (Kind::Open(..) | Kind::Untyped(_), _) | (_, None) => Vec::new(),
        }
    }

    fn merge(&mut self, known: &mut Vec<Type>, other: Vec<Type>) -> DidMerge {
        assert!(known.is_empty() || other.is_empty() || *known == other, "a rule equated {known:?} with {other:?}");
        let merge = DidMerge(known.len() < other.len(), other.len() < known.len());
        if known.is_empty() {
            *known = other;
        }
        merge
    }
}

fn add(egraph: &mut EGraph, node: Node, note: Note) -> Id {
    egraph.lookup(node.clone()).unwrap_or_else(|| {
        let class = egraph.add(node.clone());
        egraph.analysis.entries.push(Entry { node, class, note });
        class
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The graph's dtypes are placeholders.
    Lowered,
    Typed,
}

/// Returns the e-graph of a block, and the class of each root.
pub(super) fn enter(block: &BlockGraph, stage: Stage, context: Context) -> (EGraph, Vec<(External, Id)>) {
    let (graph, mut egraph) = (&block.graph, EGraph::new(context));
    let mut classes: BTreeMap<Value, Id> = BTreeMap::new();
    for id in graph.ids() {
        let node = &graph[id];
        let kind = match (node.source.clone(), stage) {
            (Source::Input(input @ External::Port(_)), _) | (Source::Input(input), Stage::Typed) => {
                Kind::Input(input, node.types[0])
            }
            (Source::Input(input), Stage::Lowered) => Kind::Open(input, node.types[0]),
            (Source::Op(op), Stage::Lowered) => Kind::Untyped(op),
            (Source::Op(op), Stage::Typed) => Kind::Op(op),
        };
        let children = graph.operands(id).iter().map(|operand| classes[operand]).collect();
        let class = add(&mut egraph, Node { kind, children }, node.note.clone());
        for result in graph.results(id) {
            let note = Note { names: vec![node.note.names[result.output].clone()], ..node.note.clone() };
            let pick = Node { kind: Kind::Result(result.output), children: vec![class] };
            classes.insert(result, if node.types.len() > 1 { add(&mut egraph, pick, note) } else { class });
        }
    }
    (egraph, block.roots.iter().map(|(root, value)| (*root, classes[value])).collect())
}

/// What a rule builds: new nodes over existing classes.
#[derive(Clone, Debug)]
pub(super) enum Expr {
    Class(Id),
    New(Kind, Vec<Expr>),
}

impl From<&Id> for Expr {
    fn from(class: &Id) -> Self {
        Self::Class(*class)
    }
}

impl Expr {
    pub fn op(op: impl Into<Op>, operands: &[Id]) -> Self {
        Self::New(Kind::Op(op.into()), operands.iter().map(Self::from).collect())
    }

    pub const fn input(input: External, ty: Type) -> Self {
        Self::New(Kind::Input(input, ty), Vec::new())
    }

    pub fn result(&self, output: usize) -> Self {
        Self::New(Kind::Result(output), vec![self.clone()])
    }
}

/// A rule's window on the e-graph. It notes the nodes that the rule matches, whose history the result inherits.
pub(super) struct View<'a> {
    egraph: &'a EGraph,
    matched: RefCell<Vec<Node>>,
}

impl<'a> View<'a> {
    pub fn new(egraph: &'a EGraph) -> Self {
        Self { egraph, matched: RefCell::default() }
    }

    pub const fn job(&self) -> &'a Context {
        &self.egraph.analysis
    }

    pub fn ty(&self, class: Id) -> Option<Type> {
        self.egraph[class].data.first().copied()
    }

    pub fn same(&self, a: Id, b: Id) -> bool {
        self.egraph.find(a) == self.egraph.find(b)
    }

    /// The first thing that `pattern` makes of a node in `class`.
    pub fn find<T>(&self, class: Id, pattern: impl Fn(&'a Node) -> Option<T>) -> Option<T> {
        let (node, found) = self.egraph[class].nodes.iter().find_map(|node| Some((node, pattern(node)?)))?;
        self.matched.borrow_mut().push(node.clone());
        Some(found)
    }

    /// The operands of `op`, if `class` is its result.
    pub fn operands(&self, class: Id, op: impl Into<Op>) -> Option<&'a [Id]> {
        let op = op.into();
        self.find(class, |node| (node.op() == Some(&op)).then_some(&node.children[..]))
    }

    /// The class of a node, if the graph computes it.
    pub fn lookup(&self, kind: Kind, operands: &[Id]) -> Option<Id> {
        self.egraph.lookup(Node { kind, children: operands.to_vec() })
    }
}

/// What a rule concludes. Each pair is a class and its equal; `None` stands for the matched node's class.
pub(super) struct Equalities(pub Vec<(Option<Id>, Expr)>);

impl Expr {
    /// The conclusion that the matched node equals this.
    pub fn replaces(self) -> Option<Equalities> {
        Some(Equalities(vec![(None, self)]))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub name: &'static str,
    pub purpose: &'static str,
    pub matcher: fn(&View, &Node) -> Option<Equalities>,
}

pub(super) const fn rule(
    name: &'static str,
    matcher: fn(&View, &Node) -> Option<Equalities>,
    purpose: &'static str,
) -> Rule {
    Rule { name, purpose, matcher }
}

impl Directed<Node, Context> for Rule {
    type Proposal = (Equalities, Vec<Node>);

    fn name(&self) -> &'static str {
        self.name
    }

    fn propose(&self, egraph: &EGraph, node: &Node) -> Option<Self::Proposal> {
        let view = View::new(egraph);
        let equalities = (self.matcher)(&view, node)?;
        // Every round proposes everything again.
        let class = egraph.lookup(node.clone());
        let is_known = |(target, expr): &(Option<Id>, Expr)| {
            target.or(class).zip(lookup(egraph, expr)).is_some_and(|(a, b)| egraph.find(a) == egraph.find(b))
        };
        let is_new = !equalities.0.iter().all(is_known);
        is_new.then(|| (equalities, [vec![node.clone()], view.matched.into_inner()].concat()))
    }

    fn adopt(&self, egraph: &mut EGraph, class: Id, (equalities, matched): Self::Proposal) -> bool {
        let same = |a: &Node, b: &Node| {
            a.matches(b) && a.children.iter().zip(&b.children).all(|(a, b)| egraph.find(*a) == egraph.find(*b))
        };
        let history = |node: &Node| egraph.analysis.entries.iter().find(|entry| same(&entry.node, node));
        let mut note = history(&matched[0]).map(|entry| entry.note.clone()).unwrap_or_default();
        let inherited = matched[1..].iter().filter_map(history).flat_map(|entry| &entry.note.rules);
        for rule in inherited.chain([&self.name]) {
            if !note.rules.contains(rule) {
                note.rules.push(rule);
            }
        }

        let mut learned = false;
        for (target, expr) in equalities.0 {
            let built = build(egraph, expr, &note);
            learned |= egraph.union(target.unwrap_or(class), built);
        }
        learned
    }
}

fn lookup(egraph: &EGraph, expr: &Expr) -> Option<Id> {
    match expr {
        Expr::Class(class) => Some(*class),
        Expr::New(kind, operands) => {
            let children = operands.iter().map(|operand| lookup(egraph, operand)).collect::<Option<_>>()?;
            egraph.lookup(Node { kind: kind.clone(), children })
        }
    }
}

fn build(egraph: &mut EGraph, expr: Expr, note: &Note) -> Id {
    match expr {
        Expr::Class(class) => class,
        Expr::New(kind, operands) => {
            let children = operands.into_iter().map(|operand| build(egraph, operand, note)).collect();
            add(egraph, Node { kind, children }, note.clone())
        }
    }
}
