//! Ops that deal out columns and collect them.

use ftc_ir::DType;
use ftc_ir::op::{Join, Split};

use crate::case::{Case, Operands, per_token};
use crate::scope::{Scope, Sizes};

/// `(tokens, rounds, widths)`.
const SPLITS: Sizes<(usize, usize, &[usize])> = Sizes {
    quick: &[(71, 2, &[16, 16])],
    more: &[
        (0, 2, &[4, 4]),
        (1, 1, &[1]),
        (5, 1, &[7, 1, 18]),
        (9, 3, &[5, 5, 5]),
        (37, 1, &[64, 64]),
        (131, 4, &[64, 64, 64]),
    ],
};

pub fn split(dtype: DType, scope: Scope) -> Vec<Case> {
    let case = |(tokens, rounds, widths): (usize, usize, &[usize])| {
        let op = Split { widths: widths.to_vec() };
        Operands::tokens(tokens).unit(per_token(dtype, rounds * op.round())).to(op)
    };
    SPLITS.of(scope).map(case).collect()
}

pub fn join(dtype: DType, scope: Scope) -> Vec<Case> {
    let case = |(tokens, rounds, widths): (usize, usize, &[usize])| {
        let parts = widths.iter().map(|width| per_token(dtype, rounds * width));
        parts.fold(Operands::tokens(tokens), Operands::unit).to(Join(Split { widths: widths.to_vec() }))
    };
    SPLITS.of(scope).map(case).collect()
}
