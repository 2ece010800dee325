//! A body as a list of nodes, each in a lane that stays its own until its results' last use.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::op::{Op, Quantized};
use ftc_ir::plan::{Body, Instruction, Operand};
use ftc_ir::{DType, Rows};

/// An op, one product of a merged op, or an activation that enters the body.
#[derive(Default)]
pub(super) struct Node<'a> {
    /// `None` for an activation that enters.
    pub op: Option<String>,
    /// Whether it runs as one op with the node before it.
    pub merged: bool,
    pub results: Vec<Operand>,
    /// The earlier nodes whose results it takes.
    pub sources: BTreeSet<usize>,
    /// The weights, tables and ids that it takes. A 4-bit weight goes by its codes.
    pub reads: Vec<(Operand, Option<Quantized>)>,
    pub rules: &'a [String],
    pub lane: usize,
}

/// An instruction's share that gets a node.
struct Part<'a> {
    op: String,
    inputs: &'a [Operand],
    outputs: &'a [Operand],
    /// Each 4-bit weight among the inputs, with its codes and scales.
    packed: Vec<(Quantized, &'a [Operand])>,
}

fn parts(Instruction { op, inputs, outputs, .. }: &Instruction) -> Vec<Part<'_>> {
    let whole = |packed| vec![Part { op: op.to_string(), inputs, outputs, packed }];
    match op {
        Op::Dequantize(decode) => whole(vec![(decode.weight, &inputs[..])]),
        Op::Assemble(op) => whole(op.decoded(inputs).collect()),
        Op::MatMul(matmul) => {
            let mut rest = &inputs[..];
            let parts = matmul.split_operands(inputs).zip(outputs.chunks(1)).map(|(dealt, outputs)| {
                let inputs;
                (inputs, rest) = rest.split_at(dealt.product.operands());
                let packed = dealt.terms().filter_map(|term| Some((term.term.quantized?, term.rhs))).collect();
                Part { op: format!("matmul<{}>", dealt.product), inputs, outputs, packed }
            });
            parts.collect()
        }
        _ => whole(Vec::new()),
    }
}

pub(super) fn nodes(body: &Body) -> Vec<Node<'_>> {
    let (mut nodes, mut makers) = (Vec::new(), BTreeMap::new());
    for instruction in &body.instructions {
        let parts = parts(instruction);
        for input in &instruction.inputs {
            let ty = body.variables[*input].ty;
            if ty.dtype != DType::Index && !matches!(ty.rows, Rows::Fixed(_)) {
                makers.entry(*input).or_insert_with(|| {
                    nodes.push(Node { results: vec![*input], ..Node::default() });
                    nodes.len() - 1
                });
            }
        }
        for (number, Part { op, inputs, outputs, packed }) in parts.into_iter().enumerate() {
            let mut node = Node { op: Some(op), merged: number > 0, results: outputs.to_vec(), ..Node::default() };
            node.rules = if number == 0 { &instruction.rules } else { &[] };
            for input in inputs {
                match (makers.get(input), packed.iter().find(|(_, parts)| parts.contains(input))) {
                    (Some(maker), _) => drop(node.sources.insert(*maker)),
                    (None, Some((weight, parts))) => {
                        node.reads.extend((parts[0] == *input).then_some((*input, Some(*weight))))
                    }
                    // A running sum is named among the results.
                    (None, None) if outputs.contains(input) || node.reads.contains(&(*input, None)) => {}
                    (None, None) => node.reads.push((*input, None)),
                }
            }
            makers.extend(outputs.iter().map(|output| (*output, nodes.len())));
            nodes.push(node);
        }
    }
    assign_lanes(&mut nodes);
    nodes
}

fn assign_lanes(nodes: &mut [Node]) {
    let mut last_use: Vec<usize> = (0..nodes.len()).collect();
    for (at, node) in nodes.iter().enumerate() {
        node.sources.iter().for_each(|source| last_use[*source] = at);
    }
    let mut taken_until = Vec::new();
    for (at, node) in nodes.iter_mut().enumerate() {
        node.lane = taken_until.iter().position(|until| *until <= at).unwrap_or(taken_until.len());
        taken_until.resize(taken_until.len().max(node.lane + 1), 0);
        taken_until[node.lane] = last_use[at];
    }
}
