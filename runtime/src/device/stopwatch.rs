//! The time of each op on the CPU.

use std::time::Instant;

use ftc_ir::op::Op;
use ftc_ir::plan::{Body, Instruction};
use ftc_ir::{Extent, Type};

use super::Span;

#[derive(Default)]
pub struct Stopwatch {
    origin: Option<Instant>,
    spans: Vec<Span>,
}

impl Stopwatch {
    /// Records work that began at `start` and has just ended.
    pub fn record(&mut self, start: Instant, describe: impl FnOnce() -> Span) {
        let (seconds, origin) = (start.elapsed().as_secs_f64(), *self.origin.get_or_insert(start));
        self.spans.push(Span { start: (start - origin).as_secs_f64(), seconds, ..describe() });
    }

    pub fn take(&mut self) -> Vec<Span> {
        std::mem::take(self).spans
    }
}

/// An instruction's name, arithmetic and traffic, as the cost model counts them.
pub fn work(body: &Body, Instruction { op, inputs, outputs, .. }: &Instruction, extent: Extent) -> Span {
    let (inputs, outputs) = (body.types(inputs), body.types(outputs));
    let bytes = inputs.iter().chain(&outputs).map(|ty| ty.bytes(extent) as f64).sum();
    Span { name: name(op, &inputs, &outputs), flops: op.flops(&inputs, extent), bytes, ..Span::default() }
}

/// Products are told apart by layout, depth and width; other ops by kind alone.
fn name(op: &Op, inputs: &[Type], outputs: &[Type]) -> String {
    let Op::MatMul(matmul) = op else {
        return op.to_string().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default().to_owned();
    };
    let first = matmul.split_operands(inputs).next();
    let layout = first.as_ref().and_then(|product| product.terms().next()).map(|term| term.term.layout);
    let lefts = first.iter().flat_map(|product| product.terms()).map(|term| term.lhs.cols.to_string());
    let widths = outputs.iter().map(|ty| ty.cols.to_string());
    let layout = layout.map(|layout| format!("{layout:?} ").to_lowercase()).unwrap_or_default();
    format!("matmul {layout}{} > {}", Vec::from_iter(lefts).join("+"), Vec::from_iter(widths).join(","))
}
