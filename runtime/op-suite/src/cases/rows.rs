//! Ops that pick rows by index.

use ftc_ir::op::{Embed, EmbedGrad, Op, SelectRows, SelectRowsGrad};
use ftc_ir::{DType, Rows, Type};

use crate::case::{Case, Operands, per_scored, per_token};
use crate::scope::{Scope, Sizes};
use crate::tolerance::{A_SUM_OF_SCORED, EXACT, Noise};

/// `(tokens, vocabulary, columns)`. Small vocabularies make ids repeat.
const TABLES: Sizes<(usize, usize, usize)> = Sizes {
    quick: &[(71, 72, 64)],
    more: &[(0, 5, 8), (1, 1, 1), (7, 3, 17), (37, 101, 64), (523, 7, 131), (67, 257, 1031), (41, 5, 1032)],
};

/// `(tokens, scored, columns)`. With more scored rows than tokens, rows repeat.
const SELECTIONS: Sizes<(usize, usize, usize)> = Sizes {
    quick: &[(71, 19, 64), (5, 17, 64)],
    more: &[(0, 0, 8), (5, 0, 9), (1, 1, 1), (7, 7, 17), (9, 1, 16), (37, 13, 64), (523, 211, 259), (9, 70, 2051)],
};

/// Each table whole, and with rows before the first and an id for padding.
fn tables(scope: Scope, case: impl Fn(Embed, (usize, usize, usize)) -> Case) -> Vec<Case> {
    let ops = [Embed::default(), Embed { first: 2, padding: Some(1) }];
    ops.into_iter()
        .flat_map(|op| TABLES.of(scope).map(move |sizes| (op, sizes)))
        .map(|(op, sizes)| case(op, sizes))
        .collect()
}

pub fn embed(dtype: DType, scope: Scope) -> Vec<Case> {
    tables(scope, |op, (tokens, vocabulary, cols)| {
        let table = Type::matrix(dtype, op.first + vocabulary, cols);
        Operands::tokens(tokens).unit(table).ids(Rows::Tokens, vocabulary).to(op)
    })
}

pub fn embed_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    tables(scope, |op, (tokens, vocabulary, cols)| {
        let sum = Operands::tokens(tokens).unit(Type::matrix(DType::F32, op.first + vocabulary, cols));
        sum.unit(per_token(dtype, cols)).ids(Rows::Tokens, vocabulary).to(EmbedGrad(op))
    })
}

/// Unevenly spaced rows. Unless all are picked, some at either end are not.
fn selection(tokens: usize, scored: usize, operand: Type) -> Operands {
    let rows: Vec<u32> = (0..scored).map(|row| ((2 * row + 1) * tokens / (2 * scored)) as u32).collect();
    Operands::new(tokens, scored).unit(operand).indices(Rows::Scored, &rows)
}

pub fn select(dtype: DType, scope: Scope) -> Vec<Case> {
    SELECTIONS
        .of(scope)
        .map(|(tokens, scored, cols)| selection(tokens, scored, per_token(dtype, cols)).to(SelectRows))
        .collect()
}

pub fn select_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    SELECTIONS
        .of(scope)
        .map(|(tokens, scored, cols)| selection(tokens, scored, per_scored(dtype, cols)).to(SelectRowsGrad))
        .collect()
}

/// Only a repeated row has a sum.
pub const REPEATS: Noise =
    |case, output| (if case.scalars.extent.scored > case.tokens() { A_SUM_OF_SCORED } else { EXACT })(case, output);

pub fn no_such_id(case: &Case, _row: usize) -> usize {
    let (Op::Embed(op) | Op::EmbedGrad(EmbedGrad(op))) = case.op else { panic!("{case} has no table") };
    case.inputs[0].rows() - op.first
}

pub fn no_such_token(case: &Case, _row: usize) -> usize {
    case.tokens()
}
