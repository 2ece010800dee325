//! The meaning of each instruction, after the PTX ISA. Each function here claims the modifiers and operands that it
//! models; any that are left over refuse the instruction.

mod access;
mod async_copy;
mod bits;
mod convert;
mod float;
mod integer;
mod lanewise;
mod matrix;
mod rounding;
mod select;
mod warp;
mod warpgroup;

pub use lanewise::unary;

use crate::decode::Decoding;
use crate::machine::{Action, op};
use crate::{Fault, FaultKind};

pub fn decode(i: &mut Decoding) -> Result<Action, Fault> {
    let op = match i.name {
        "bar" | "barrier" => return warp::barrier(i),
        "shfl" => return warp::shuffle(i),
        "vote" => return warp::vote(i),
        "redux" => return warp::reduce(i),
        "mma" => return matrix::multiply(i),
        "wgmma" => return warpgroup::decode(i),
        "ldmatrix" => return matrix::load(i),
        "movmatrix" => return matrix::transpose(i),
        "trap" => return Ok(trap("the kernel executed `trap`")),
        "activemask" => warp::active_mask(i),
        "ld" | "ldu" => access::load(i),
        "st" => access::store(i),
        "atom" | "red" => access::atomic(i),
        "membar" | "fence" => access::fence(i),
        "cvta" => access::convert_address(i),
        "cp" => async_copy::decode(i),
        "cvt" => convert::decode(i),
        "mov" => select::mov(i),
        "selp" => select::select(i),
        "setp" => select::compare(i),
        "and" | "or" | "xor" | "not" | "shl" | "shr" | "shf" | "lop3" | "prmt" | "bfe" | "bfi" | "popc" | "clz"
        | "brev" | "bfind" => bits::decode(i),
        _ => match i.ty()? {
            ty if ty.is_float() => float::decode(i, ty),
            ty => integer::decode(i, ty),
        },
    };
    op.map(Action::Run)
}

pub fn trap(message: &'static str) -> Action {
    Action::Run(op(move |_| Err(Fault::new(FaultKind::Trap, message))))
}
