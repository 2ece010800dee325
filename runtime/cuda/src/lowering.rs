//! A plan's instructions as steps, at the row counts that graphs are made for.

use ftc_ir::op::Map;
use ftc_ir::plan::{Body, Instruction};
use ftc_ir::{DType, Extent, Rows, Type};

use crate::kernels::{self, Step};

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

pub fn lower(body: &Body, instruction: &Instruction, bucket: Extent, block: u32) -> Vec<Step> {
    let types = |operands: &[usize]| operands.iter().map(|operand| body.variables[*operand].ty).collect::<Vec<Type>>();
    kernels::lower(&instruction.op, &types(&instruction.inputs), &types(&instruction.outputs), bucket, block)
}

/// Adds two f32 vectors. Each element is read and written by one thread, so the result may be either operand.
pub fn sum(len: usize) -> Vec<Step> {
    let ty = Type::vector(DType::F32, len);
    kernels::lower(&Map::add().into(), &[ty; 2], &[ty], Extent::default(), 0)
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
