//! `Map`: each primitive by itself, and each activation with its derived gradient.

use ftc_ir::formula::activations::{ACTIVATIONS, SILU};
use ftc_ir::formula::{Binary, Formula, Operation, Unary};
use ftc_ir::op::Map;
use ftc_ir::{DType, Type};

use super::elementwise::shaped;
use crate::case::{Case, Operands, per_token};
use crate::scope::Scope;

/// Around and far beyond where `exp` overflows.
const EXTREMES: [f32; 11] = [0.0, 1e-20, 17.0, -17.0, 87.0, -87.0, 89.0, -89.0, 200.0, -200.0, -1e30];
const POSITIVE: [f32; 11] = [0.0, 1e-42, 1e-20, 6e-5, 0.7, 0.71, 0.999, 1.0, 1.42, 6e4, f32::INFINITY];

/// Whether it is one operation that f32 rounds correctly.
pub fn is_exact(formula: &Formula) -> bool {
    use Unary::{Detach, Neg, Relu, Step};
    let mut operations = formula.operations.iter().filter(|operation| !matches!(operation, Operation::Constant(_)));
    let exact =
        |operation| matches!(operation, &Operation::Binary(..) | &Operation::Unary(Neg | Relu | Step | Detach, _));
    operations.next().is_some_and(exact) && operations.next().is_none()
}

/// With `values` in one operand. Each has a row to itself, so that it sets no other's tolerance.
fn at_values(formula: &Formula, dtype: DType, operand: usize, values: &[f32]) -> Case {
    let (x, least) = (per_token(dtype, 1), if dtype == DType::F16 { -6e4 } else { f32::MIN });
    let operands = (0..formula.inputs).fold(Operands::tokens(37), |operands, input| match input == operand {
        true => operands.floats(x, |i, _| values[i % values.len()].max(least)),
        false => operands.unit(x),
    });
    operands.to(formula.clone())
}

fn in_every_shape(formula: &Formula, dtype: DType) -> Vec<Case> {
    let case =
        |operands: Operands, x| (0..formula.inputs).fold(operands, |operands, _| operands.unit(x)).to(formula.clone());
    shaped(dtype, Scope::Full, case)
}

/// A GPU compiles each formula, so the quick cases have few, with many functions each.
fn combined(dtype: DType) -> [Case; 2] {
    let primitives = Formula::new("primitives", |[a, b]| {
        [Unary::ALL.into_iter().fold(a / (b + 2.0), |sum, function| sum + (b + 1.5).unary(function))]
    });
    let activations = Formula::new("activations", |[a, b]| {
        [ACTIVATIONS.iter().fold(b, |sum, function| sum + (function.apply)(a) * b)]
    });
    [primitives, activations.gradient(&[0, 1]).formula].map(|formula| between(&formula, dtype, [-1.0, 1.0]))
}

pub(super) fn between(formula: &Formula, dtype: DType, [low, high]: [f32; 2]) -> Case {
    let operand = |operands: Operands, _| operands.floats(per_token(dtype, 64), |_, random| random.between(low, high));
    (0..formula.inputs).fold(Operands::tokens(71), operand).to(formula.clone())
}

fn one_by_one(dtype: DType) -> Vec<Case> {
    let mut cases = vec![];
    for function in Unary::ALL {
        let formula = Formula::new(format!("{function:?}"), |[x]| [x.unary(function)]);
        let values = if [Unary::Log, Unary::Sqrt].contains(&function) { POSITIVE } else { EXTREMES };
        cases.push(at_values(&formula, dtype, 0, &values));
    }
    for function in Binary::ALL {
        let formula = Formula::new(format!("{function:?}"), |[a, b]| [a.binary(function, b)]);
        cases.push(at_values(&formula, dtype, 0, &EXTREMES));
    }
    let forward = ACTIVATIONS.iter().map(|activation| activation.formula());
    for formula in forward.chain([SILU.gated(), Map::add().0, Map::scale(-1.7).0]) {
        let gradient = formula.gradient(&Vec::from_iter(0..formula.inputs)).formula;
        // The first operand of a gradient is `dy`.
        for (formula, operand) in [(formula, 0), (gradient, 1)].iter().filter(|(formula, at)| formula.inputs > *at) {
            cases.extend(in_every_shape(formula, dtype));
            cases.push(at_values(formula, dtype, *operand, &EXTREMES));
        }
    }
    cases
}

fn all(dtype: DType, scope: Scope) -> impl Iterator<Item = Case> {
    let sums = shaped(dtype, scope, |operands, x| operands.unit(x).unit(Type::vector(dtype, x.cols)).to(Map::add()));
    sums.into_iter().chain(combined(dtype)).chain(scope.if_full(move || one_by_one(dtype)))
}

fn has_exact_formula(case: &Case) -> bool {
    matches!(&case.op, ftc_ir::op::Op::Map(Map(formula)) if is_exact(formula))
}

pub fn exact(dtype: DType, scope: Scope) -> Vec<Case> {
    all(dtype, scope).filter(has_exact_formula).collect()
}

pub fn inexact(dtype: DType, scope: Scope) -> Vec<Case> {
    all(dtype, scope).filter(|case| !has_exact_formula(case)).collect()
}
