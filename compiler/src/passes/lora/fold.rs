//! Folds frozen layers that have one input, and their adapters, into one product in each direction.
//!
//! With `u = scale · x · Aᵀ` for each adapter, and `M` for the matrix on the right:
//!
//! ```text
//!                                                       | W₁  B₁  0  |
//! [y₁, y₂] = [x, u₁, u₂] · (M's upper rows)ᵀ            | W₂  0   B₂ |
//!                                                       | A₁         |
//! dx = [dy₁, dy₂, du₁, du₂] · (M's left columns)        | A₂         |
//! ```
//!
//! The joins and the split cost nothing where their parts become views. Dropout masks `du · A`, which then stays a term
//! of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;

use ftc_ir::graph::{Graph, NodeId, Note, Source, Value};
use ftc_ir::op::{Assemble, Filling, Join, Layout, Op, Split, Start, Submatrix, Term};
use ftc_ir::{Extent, Rows, Type};

use super::{DenseProduct, DenseTerm, FOLD, Rewriter, parameter};
use crate::passes::BlockGraph;
use crate::passes::lower::Treatment;
use crate::passes::views::ROW_GRAIN;

/// The library takes no narrower product.
const LEAST_WIDTH: usize = 64;
const MAX_SIBLINGS: usize = 8;

/// The parameters of the frozen weights in each matrix. All of a kind's graphs use the same, so they share the matrices.
#[derive(Clone, Debug, Default)]
pub(crate) struct Folds(Vec<Vec<usize>>);

#[derive(Clone)]
struct Layer {
    forward: DenseProduct,
    parameter: usize,
    x: Value,
    weight: Value,
    adapter: Option<Adapter>,
}

#[derive(Clone, Copy)]
struct Adapter {
    a: Value,
    u: Value,
    b: Value,
}

/// Layers that become one.
struct Fold {
    layers: Vec<Layer>,
    /// The product that makes the gradient of their input, if that is wanted.
    backward: Option<DenseProduct>,
}

fn rows(matrix: Value) -> usize {
    Extent::default().rows(matrix.ty.rows)
}

impl Layer {
    fn of(graph: &Graph, treatments: &[Treatment], forward: &DenseProduct) -> Option<Self> {
        let trains = |value| parameter(graph, value).map(|number| treatments[number] == Treatment::Trained);
        let is_plain = forward.terms.iter().all(|it| it.is_plain(Layout::Nt) && it.lhs.ty.rows == Rows::Tokens);
        (is_plain && !forward.product.wide && forward.product.scale == 1.0 && !graph[forward.node].note.backward)
            .then_some(())?;
        let (base, adapters): (Vec<&DenseTerm>, Vec<_>) =
            forward.terms.iter().partition(|it| trains(it.rhs) == Some(false));
        let &[&DenseTerm { lhs: x, rhs: weight, .. }] = &base[..] else { return None };
        let adapter = match adapters[..] {
            [] => None,
            [&DenseTerm { lhs: u, rhs: b, .. }] => {
                let down = DenseProduct::of(graph, u.node)?.only_term(Layout::Nt, Start::Zero)?;
                (down.lhs == x && trains(down.rhs)? && trains(b)?).then_some(())?;
                Some(Adapter { a: down.rhs, u, b })
            }
            _ => return None,
        };
        let (widths, rank) = ([x.ty.cols, rows(weight)], adapter.map(|it| it.u.ty.cols));
        let is_aligned = widths.into_iter().chain(rank).all(|size| size.is_multiple_of(Assemble::GRAIN));
        (is_aligned && widths.iter().all(|width| *width >= LEAST_WIDTH)).then_some(())?;
        Some(Self { forward: forward.clone(), parameter: parameter(graph, weight)?, x, weight, adapter })
    }

    fn all(block: &BlockGraph, treatments: &[Treatment]) -> Vec<Self> {
        DenseProduct::all(block).iter().filter_map(|product| Self::of(&block.graph, treatments, product)).collect()
    }
}

/// The number of the term that takes a gradient back through `weight`.
fn term_through(backward: &DenseProduct, weight: Value) -> Option<usize> {
    backward.terms.iter().position(|it| it.is_plain(Layout::Nn) && it.rhs == weight)
}

impl Fold {
    /// `None` if anything else needs one of the weights by itself.
    fn of(block: &BlockGraph, layers: Vec<Layer>) -> Option<Self> {
        let (graph, first) = (&block.graph, layers.first()?);
        let is_alike = |it: &Layer| {
            it.x == first.x && it.forward.start.is_none() && it.forward.bias.is_some() == first.forward.bias.is_some()
        };
        let can_merge = (2..=MAX_SIBLINGS).contains(&layers.len()) && layers.iter().all(is_alike);
        (can_merge || (layers.len() == 1 && first.adapter.is_some())).then_some(())?;
        let is_other_reader = |node: &NodeId| {
            let reads = |it: &Layer| it.forward.node != *node && graph.operands(*node).contains(&it.weight);
            layers.iter().any(reads)
        };
        let backward = match Vec::from_iter(block.needed().filter(is_other_reader))[..] {
            [] => None,
            [node] => Some(DenseProduct::of(graph, node)?),
            _ => return None,
        };
        let has_all = |product: &DenseProduct| layers.iter().all(|it| term_through(product, it.weight).is_some());
        backward.iter().all(has_all).then_some(Self { layers, backward })
    }

    fn adapters(&self) -> impl Iterator<Item = Adapter> {
        self.layers.iter().filter_map(|layer| layer.adapter)
    }

    /// The outputs, the inputs and the rank, of all the layers together.
    fn sizes(&self) -> [usize; 3] {
        let outputs = self.layers.iter().map(|layer| rows(layer.weight)).sum();
        [outputs, self.layers[0].x.ty.cols, self.adapters().map(|it| it.u.ty.cols).sum()]
    }

    /// Such as `self_attn.q_proj+k_proj`.
    fn name(&self, graph: &Graph) -> String {
        let module = |layer: &Layer| graph.name(layer.weight).trim_end_matches(".weight").to_owned();
        let last_part = |name: String| name.rsplit('.').next().unwrap_or_default().to_owned();
        let others = self.layers[1..].iter().map(module).map(last_part);
        Vec::from_iter([module(&self.layers[0])].into_iter().chain(others)).join("+")
    }

    /// The adapters are placed by an op of their own, so that an update need not decode the weights again.
    fn matrix(&self, new: &mut Rewriter) -> Value {
        let (old, [outputs, inputs, rank]) = (new.old, self.sizes());
        let cols = if rank == 0 { inputs } else { (inputs + rank).next_multiple_of(ROW_GRAIN) };
        let result = Type::matrix(self.layers[0].x.ty.dtype, outputs + rank, cols);
        let (mut frozen, mut trained, mut row, mut before) = (Vec::new(), Vec::new(), 0, 0);
        let placed = |at, value: Value| {
            let (filling, operands) = match old[value.node].source {
                Source::Op(Op::Dequantize(op)) => (Filling::Decoded(op.weight), old.operands(value.node)),
                _ => (Filling::Dense, vec![value]),
            };
            (Submatrix { at, size: [rows(value), value.ty.cols], filling }, operands)
        };
        for Layer { weight, adapter, .. } in &self.layers {
            frozen.push(placed([row, 0], *weight));
            if let Some(Adapter { a, b, .. }) = *adapter {
                trained.extend([placed([row, inputs + before], b), placed([outputs + before, 0], a)]);
                before += b.ty.cols;
            }
            row += rows(*weight);
        }
        let margins =
            [([0, inputs], [outputs, cols - inputs]), ([outputs, 0], [rank, cols])].into_iter().filter(|_| rank > 0);
        frozen.extend(margins.map(|(at, size)| (Submatrix { at, size, filling: Filling::Zeros }, Vec::new())));

        let assemble = |matrix: Option<Value>, parts: Vec<(Submatrix, Vec<Value>)>| {
            let (submatrices, operands): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
            let operands = matrix
                .into_iter()
                .chain(operands.concat().into_iter().map(|operand| new.value(operand)))
                .collect::<Vec<_>>();
            let note = Note { rules: vec![FOLD], ..Note::named(&format!("{}.weight", self.name(old))) };
            Some(new.graph.push(Assemble { result, in_place: matrix.is_some(), submatrices }.into(), &operands, note))
        };
        [frozen, trained]
            .into_iter()
            .filter(|parts| !parts.is_empty())
            .fold(None, assemble)
            .expect("a fold has a layer")
    }

    fn forward(&self, new: &mut Rewriter, matrix: Value) {
        let (old, first, [outputs, inputs, rank]) = (new.old, &self.layers[0].forward, self.sizes());
        let (name, results) = (self.name(old), self.layers.iter().map(|layer| old.value(layer.forward.node, 0)));
        let input = join(
            new,
            first.node,
            format!("{name}.input"),
            [self.layers[0].x].into_iter().chain(self.adapters().map(|it| it.u)),
        );
        let biases = self.layers.iter().filter_map(|layer| layer.forward.bias);
        let product = DenseProduct {
            start: first.start.map(|start| new.value(start)),
            bias: first.bias.map(|_| join(new, first.node, format!("{name}.bias"), biases)),
            terms: vec![DenseTerm::new(
                Term { corner: Some([outputs, inputs + rank]), ..Term::plain(Layout::Nt) },
                input,
                matrix,
            )],
            ..first.clone()
        };
        let names = Vec::from_iter(results.clone().map(|result| old.name(result)));
        let note = new.note(first.node, FOLD, if names.len() == 1 { names.clone() } else { vec![name] });
        let mut made = product.emit(&mut new.graph, note);
        if names.len() > 1 {
            let split = Split { widths: results.clone().map(|result| result.ty.cols).collect() };
            let note = Note { names, rules: vec![FOLD], backward: false };
            made = new.graph.push(split.into(), &[made], note);
        }
        new.values.extend(results.zip(new.graph.results(made.node)));
    }

    /// The numbers of the terms of `backward` that it takes the place of, and the one term that does.
    fn backward_term(&self, new: &mut Rewriter, backward: &DenseProduct, matrix: Value) -> (Vec<usize>, DenseTerm) {
        let of_weights = self.layers.iter().filter_map(|layer| term_through(backward, layer.weight));
        let of_adapters: Option<Vec<_>> = self.adapters().map(|it| term_through(backward, it.a)).collect();
        let taken = Vec::from_iter(of_weights.chain(of_adapters.unwrap_or_default()));
        let gradients = taken.iter().map(|term| backward.terms[*term].lhs);
        let joined = join(new, backward.node, format!("d.{}", self.name(new.old)), gradients);
        let corner = Some([joined.ty.cols, self.layers[0].x.ty.cols]);
        (taken, DenseTerm::new(Term { corner, ..Term::plain(Layout::Nn) }, joined, matrix))
    }
}

/// The new values of `parts`, side by side, for the replacement of `node`.
fn join(new: &mut Rewriter, node: NodeId, name: String, parts: impl Iterator<Item = Value>) -> Value {
    let parts = Vec::from_iter(parts.map(|part| new.value(part)));
    if let [only] = parts[..] {
        return only;
    }
    let op = Join(Split { widths: parts.iter().map(|part| part.ty.cols).collect() });
    let note = Note { names: vec![name], rules: vec![FOLD], backward: new.old[node].note.backward };
    new.graph.push(op.into(), &parts, note)
}

impl Folds {
    /// All that a training graph allows: siblings together if they can be, and else each by itself.
    pub fn of(block: &BlockGraph, treatments: &[Treatment]) -> Self {
        let mut by_input = BTreeMap::<_, Vec<Layer>>::new();
        for layer in Layer::all(block, treatments) {
            by_input.entry(layer.x).or_default().push(layer);
        }
        let folds = by_input.into_values().flat_map(|mut siblings| {
            siblings.sort_by_key(|layer| layer.parameter);
            let alone = || siblings.iter().filter_map(|layer| Fold::of(block, vec![layer.clone()])).collect();
            Fold::of(block, siblings.clone()).map_or_else(alone, |together| vec![together])
        });
        Self(folds.map(|fold| fold.layers.iter().map(|layer| layer.parameter).collect()).collect())
    }

    pub const fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(&self, block: &BlockGraph, treatments: &[Treatment]) -> BlockGraph {
        let layers = Layer::all(block, treatments);
        let layer = |parameter: &usize| layers.iter().find(|layer| layer.parameter == *parameter).cloned();
        let fold = |parameters: &Vec<usize>| Fold::of(block, parameters.iter().map(layer).collect::<Option<_>>()?);
        let (folds, matrices) = (Vec::from_iter(self.0.iter().filter_map(fold)), RefCell::new(BTreeMap::new()));
        let matrix = |new: &mut Rewriter, number: usize| {
            *matrices.borrow_mut().entry(number).or_insert_with(|| folds[number].matrix(new))
        };
        Rewriter::run(block, &|new, node| {
            if let Some(number) = folds.iter().position(|fold| fold.layers.iter().any(|it| it.forward.node == node)) {
                let matrix = matrix(new, number);
                folds[number].forward(new, matrix);
                return Some(());
            }
            let ends_here = |number: &usize| folds[*number].backward.as_ref().is_some_and(|it| it.node == node);
            let numbers = Vec::from_iter((0..folds.len()).filter(ends_here));
            let backward = folds[*numbers.first()?].backward.as_ref()?;
            let folded = numbers.into_iter().map(|number| {
                let matrix = matrix(new, number);
                folds[number].backward_term(new, backward, matrix)
            });
            let (taken, mut terms): (Vec<_>, Vec<_>) = folded.unzip();
            for (_, it) in backward.terms.iter().enumerate().filter(|(term, _)| !taken.concat().contains(term)) {
                let (lhs, rhs) = (new.value(it.lhs), new.value(it.rhs));
                terms.push(DenseTerm { lhs, rhs, keys: it.keys.map(|keys| new.value(keys)), ..*it });
            }
            let [start, bias] = [backward.start, backward.bias].map(|value| value.map(|value| new.value(value)));
            let result = new.old.value(node, 0);
            let note = new.note(node, FOLD, [new.old.name(result)]);
            let made = DenseProduct { start, bias, terms, ..backward.clone() }.emit(&mut new.graph, note);
            new.values.insert(result, made);
            Some(())
        })
    }
}
