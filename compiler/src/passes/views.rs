//! Makes a GPU's splits and joins free: the whole and its parts become views of one container, so nothing is copied.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::{NodeId, Source, Value};
use ftc_ir::op::{Join, Op, Position};
use ftc_ir::plan::{Device, Home};
use ftc_ir::{Rows, Type};

use super::BlockGraph;

/// A container's width is a multiple of this, which starts each row on a line of the cache.
pub(crate) const ROW_GRAIN: usize = 64;
/// The share of a container, in tenths, that a backward call must read for all of it to be kept.
const KEPT_TENTHS: usize = 9;

#[derive(Clone, Debug)]
pub(crate) struct Container {
    /// The split or the join.
    node: NodeId,
    pub whole: Value,
    /// The whole and its parts, each with its first column.
    views: BTreeMap<Value, usize>,
}

impl Container {
    pub const fn ty(&self) -> Type {
        Type { cols: self.whole.ty.cols.next_multiple_of(ROW_GRAIN), ..self.whole.ty }
    }

    pub fn first_column(&self, value: Value) -> Option<usize> {
        self.views.get(&value).copied()
    }

    /// Whether it should cross to the backward call in place of its views that must.
    pub fn is_worth_keeping(&self, kept: &BTreeSet<Value>, forward: &[NodeId]) -> bool {
        let cols: usize = self.views.keys().filter(|view| kept.contains(view)).map(|view| view.ty.cols).sum();
        forward.contains(&self.node) && 10 * cols >= KEPT_TENTHS * self.whole.ty.cols
    }

    /// As a temporary of a body that runs `nodes`. What is kept has memory of its own, and is copied.
    pub fn in_frame(&self, nodes: &[NodeId], kept: &BTreeSet<Value>) -> Option<Self> {
        let mut own = self.clone();
        own.views.retain(|view, _| nodes.contains(&view.node) && !kept.contains(view));
        (nodes.contains(&self.node) && own.views.contains_key(&self.whole) && own.views.len() > 1).then_some(own)
    }

    /// Unless nearly all of it outlasts its loop, what does is copied, so that it needs room for only one tile.
    pub fn in_loop(mut self, local: &BTreeSet<Value>) -> Option<Self> {
        let cols: usize = self.views.keys().filter(|view| !local.contains(view)).map(|view| view.ty.cols).sum();
        if local.contains(&self.whole) && 10 * cols < KEPT_TENTHS * self.whole.ty.cols {
            self.views.retain(|view, _| local.contains(view));
        }
        (self.views.len() > 1).then_some(self)
    }

    /// As a backward body that runs `nodes` finds it. That only reads it, so what is made again goes elsewhere.
    pub fn as_kept(&self, nodes: &[NodeId]) -> Self {
        let (mut own, is_split) = (self.clone(), self.whole.node != self.node && !nodes.contains(&self.whole.node));
        own.views.retain(|view, _| !nodes.contains(&view.node) || (is_split && view.node == self.node));
        own
    }
}

/// No value is in two. Later ops choose first, since the joins that feed the largest products come last.
pub(crate) fn containers(block: &BlockGraph, device: &Device) -> Vec<Container> {
    if *device == Device::Cpu {
        return Vec::new();
    }
    let (graph, mut taken) = (&block.graph, BTreeSet::from_iter(block.roots.iter().map(|(_, value)| *value)));
    let ops = Vec::from_iter(block.needed().filter_map(|node| match &graph[node].source {
        Source::Op(op) => Some((node, op)),
        Source::Input(_) => None,
    }));
    taken.extend(block.inputs().map(|(_, value)| value));
    for (node, op) in &ops {
        let inputs = graph.operands(*node).into_iter().enumerate().map(|(at, value)| (Position::Input(at), value));
        let uses = inputs.chain(graph.results(*node).map(|value| (Position::Output(value.output), value)));
        taken.extend(uses.filter(|(at, _)| !op.takes_view(*at)).map(|(_, value)| value));
    }
    let container = |&(node, op): &(NodeId, &Op)| {
        let (split, whole, parts) = match op {
            Op::Split(split) => (split, graph.operands(node)[0], graph.results(node).collect()),
            Op::Join(Join(split)) => (split, graph.value(node, 0), graph.operands(node)),
            _ => return None,
        };
        (whole.ty.rows == Rows::Tokens && split.round() == whole.ty.cols && !taken.contains(&whole)).then_some(())?;
        let places = parts.iter().copied().zip(split.places().map(|(first, _)| first));
        // A part that is joined twice is copied, which cannot be done from within the whole.
        let is_single = |part: &Value| parts.iter().filter(|other| *other == part).count() == 1;
        let mut views =
            BTreeMap::from_iter(places.filter(|(part, first)| {
                first.is_multiple_of(Home::VIEW_GRAIN) && is_single(part) && taken.insert(*part)
            }));
        (!views.is_empty() && taken.insert(whole)).then_some(())?;
        views.insert(whole, 0);
        Some(Container { node, whole, views })
    };
    ops.iter().rev().filter_map(container).collect()
}
