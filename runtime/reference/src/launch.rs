//! One op with its operands' addresses: what every set of kernels takes.

use ftc_ir::op::Op;
use ftc_ir::{DType, Scalars};

/// A dense, row-major matrix somewhere in memory. `rows` is this pass's count, and may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub data: *mut u8,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
}

/// A launch is *sound*, as running it requires and as the verifier proves of a plan, when:
///
/// - the op is not one for GPUs, unless the reference runs it;
/// - the operands and results have the types that the op's `infer` accepts and gives, at `scalars.extent`;
/// - each is aligned to `ftc_ir::ALIGNMENT`, lies in memory that no one else uses meanwhile, and so does the workspace,
///   which has at least the op's `workspace` bytes;
/// - a result overlaps nothing else, except that it *is* the operand that the op's `overwrites` names, and that a
///   result of an elementwise op may lie exactly where an operand of its shape does.
///
/// Contents are not trusted: results and workspace start as garbage, and kernels check the indices that they follow.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    pub op: &'a Op,
    pub inputs: &'a [Tensor],
    pub outputs: &'a [Tensor],
    pub workspace: *mut u8,
    pub scalars: Scalars,
}

/// An id, target, row number, position or route points outside what it indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadIndex;
