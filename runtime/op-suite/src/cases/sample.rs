//! The choice of the next token.

use ftc_ir::DType;
use ftc_ir::op::Sample;
use ftc_ir::plan::Port;

use crate::case::{Case, Operands};
use crate::scope::{Scope, Sizes};

/// `(rows, vocabulary)`.
const SHAPES: Sizes<(usize, usize)> = Sizes { quick: &[(9, 131)], more: &[(0, 5), (3, 1), (27, 8), (9, 2053)] };

/// Rows take each pair of a temperature and a `top_p` in turn. Logits are whole numbers, so that many are equal.
pub fn cases(_: DType, scope: Scope) -> Vec<Case> {
    let case = |(rows, vocabulary)| {
        let logits =
            Operands::new(rows, rows).floats(Port::Logits.ty(vocabulary), |_, random| (3.0 * random.bell()).round());
        let draws = logits.floats(Port::Draws.ty(0), |at, random| match at % 3 {
            0 => random.between(0.0, 0.999),
            1 => [0.0, 0.7, 2.0][at / 3 % 3],
            _ => [1.0, 0.83, 0.01][at / 9 % 3],
        });
        draws.to(Sample)
    };
    let flawed =
        [f32::NAN, f32::INFINITY].map(|flaw| case((3, 19)).edited(0, |logits| [logits[2], logits[37]] = [flaw; 2]));
    SHAPES.of(scope).map(case).chain(flawed).collect()
}
