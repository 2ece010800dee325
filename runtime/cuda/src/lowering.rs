//! A plan's instructions as steps, at the row counts that graphs are made for.

use std::collections::HashSet;

use ftc_ir::op::Map;
use ftc_ir::plan::{Body, Command, Execution, Instruction, Operand};
use ftc_ir::{DType, Extent, Plan, Rows, Type};

use crate::kernels::{self, Shape, Step, Variants};

const LEAST_GRAIN: usize = 32;
/// Buckets from one power of two to the next. A long pass computes at most an eighth more rows than it has.
const PER_OCTAVE: usize = 8;

/// The rows that a pass of `count` is rounded up to.
fn round_up(count: usize, capacity: usize) -> usize {
    let grain = (count.next_power_of_two() / (2 * PER_OCTAVE)).max(LEAST_GRAIN);
    count.max(1).next_multiple_of(grain).min(capacity)
}

pub fn bucket(extent: Extent, capacity: Extent) -> Extent {
    Extent { tokens: round_up(extent.tokens, capacity.tokens), scored: round_up(extent.scored, capacity.scored) }
}

/// A count that the body has no use for is left at the capacity, so that it adds no graphs.
pub fn bucket_of(body: &Body, extent: Extent, capacity: Extent) -> Extent {
    let count = |rows| {
        let used = body.variables.iter().any(|variable| variable.ty.rows == rows);
        if used { extent.rows(rows) } else { capacity.rows(rows) }
    };
    bucket(Extent { tokens: count(Rows::Tokens), scored: count(Rows::Scored) }, capacity)
}

/// Passes that between them reach every bucket of tokens, and every bucket of scored rows.
pub fn each_bucket(capacity: Extent) -> impl Iterator<Item = Extent> {
    let most = capacity.tokens.max(capacity.scored);
    let next = move |rows: &usize| (*rows < most).then(|| round_up(rows + 1, most));
    let counts = std::iter::successors(Some(round_up(0, most)), next);
    counts.map(move |rows| Extent { tokens: rows.min(capacity.tokens), scored: rows.min(capacity.scored) })
}

pub fn shapes(body: &Body, operands: &[Operand], first_row: usize) -> Vec<Shape> {
    let shape = |operand: &Operand| {
        let (container, first) = body.view(*operand);
        Shape { ty: body.variables[*operand].ty, first, pitch: body.variables[container].ty.cols, first_row }
    };
    operands.iter().map(shape).collect()
}

/// The execution is one of a bucket's.
pub fn lower(body: &Body, execution: Execution, block: u32, variants: &Variants) -> Vec<Step> {
    let instruction = &body.instructions[execution.instruction];
    let [inputs, outputs] =
        [&instruction.inputs, &instruction.outputs].map(|operands| shapes(body, operands, execution.first_row));
    let mut steps = kernels::lower(&instruction.op, &inputs, &outputs, execution.extent, block, variants);
    // A split or a join has a step for each part.
    let mut in_place = body.parts_in_place(instruction).into_iter();
    steps.retain(|_| in_place.next() != Some(true));
    steps
}

/// Each body that the plan calls, with its program's capacity.
fn bodies(plan: &Plan) -> impl Iterator<Item = (&Body, Extent)> {
    let mut seen = HashSet::new();
    let uses = plan.programs.named().into_iter().flat_map(|(_, program)| {
        let calls = program.commands.iter().filter_map(|command| match command {
            Command::Call(call) => Some(call.body),
            Command::Start { .. } | Command::Wait(_) => None,
        });
        calls.map(|body| (body, program.capacity))
    });
    let uses = uses.filter(move |(body, capacity)| seen.insert((*body, capacity.tokens, capacity.scored)));
    uses.map(|(body, capacity)| (&plan.bodies[body.0], capacity))
}

/// Every instruction that the plan runs, but for repeats of a body, with the most that it takes at a time.
pub fn instructions(plan: &Plan) -> impl Iterator<Item = (&Body, &Instruction, Extent)> {
    bodies(plan).flat_map(|(body, capacity)| {
        body.instructions
            .iter()
            .enumerate()
            .map(move |(at, instruction)| (body, instruction, body.extent_of(at, capacity)))
    })
}

/// The steps of each body, in a full pass.
pub fn largest_steps<'a>(plan: &'a Plan, variants: &'a Variants) -> impl Iterator<Item = Step> + 'a {
    bodies(plan)
        .flat_map(move |(body, capacity)| body.executions(capacity).flat_map(move |it| lower(body, it, 0, variants)))
}

/// Every step that a run of the plan can come to: its instructions at each bucket, and the kernels that are no op's.
pub fn all_steps<'a>(plan: &'a Plan, variants: &'a Variants) -> impl Iterator<Item = Step> + 'a {
    let of_ops = bodies(plan).flat_map(move |(body, capacity)| {
        let mut seen = HashSet::new();
        // Tiles differ only in their rows, and all but the last have the first one's.
        let all = each_bucket(capacity).map(move |pass| bucket_of(body, pass, capacity)).flat_map(move |bucket| {
            let last =
                bucket.tokens.saturating_sub(1).checked_rem(body.tile_rows).map_or(bucket.tokens, |rest| rest + 1);
            (0..body.instructions.len()).flat_map(move |instruction| {
                let tokens = if body.is_in_loop(instruction) { last } else { bucket.tokens };
                [body.extent_of(instruction, bucket), Extent { tokens, ..bucket }].map(|extent| Execution {
                    instruction,
                    first_row: 0,
                    extent,
                })
            })
        });
        let distinct = all.filter(move |it| seen.insert((it.instruction, it.extent.tokens, it.extent.scored)));
        distinct.flat_map(move |execution| lower(body, execution, 0, variants))
    });
    let searches = [plan.model.precision, DType::F32]
        .map(|dtype| kernels::not_finite(Type::vector(dtype, 1).into(), Extent::default()));
    let scheme = plan.parameters.iter().find_map(|parameter| parameter.storage.quantized()).map(|weight| weight.scheme);
    let quantizing = scheme.into_iter().flat_map(|scheme| kernels::quantize(scheme, plan.model.precision, 1));
    let sums = if plan.target.ranks > 1 { sum(1) } else { Vec::new() };
    of_ops.chain(searches.concat()).chain(quantizing).chain(sums)
}

/// Adds two f32 vectors. Each element is read and written by one thread, so the result may be either operand.
pub fn sum(len: usize) -> Vec<Step> {
    let ty = Shape::from(Type::vector(DType::F32, len));
    kernels::lower(&Map::add().into(), &[ty; 2], &[ty], Extent::default(), 0, &Variants::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_few_and_tight() {
        for capacity in [1, 31, 100, 4096, 5000] {
            let all: Vec<_> = each_bucket(Extent { tokens: capacity, scored: 1 }).map(|pass| pass.tokens).collect();
            assert!(all.len() <= 42);
            for count in 0..=capacity {
                let rows = round_up(count, capacity);
                assert!(all.contains(&rows), "{count} of {capacity} gives {rows}");
                assert!(count <= rows && rows <= capacity && rows - count <= LEAST_GRAIN.max(count / PER_OCTAVE));
            }
        }
    }
}
