//! Rules that assign dtypes, insert casts, and split quantized storage from trainable floats.
//!
//! An open node stands for "this value as the job holds it", so equating it with its typed form is exact.

use ftc_ir::graph::{External, Form};
use ftc_ir::op::{Cast, Dequantize, Op};
use ftc_ir::plan::Port;
use ftc_ir::{DType, Rows, Type};

use super::language::{Equalities, Expr, Kind, Node, Rule, View, rule};
use crate::passes::lower::Treatment;

pub(super) const RULES: &[Rule] = &[
    rule("store-frozen", store_frozen, "a frozen weight is stored in the compute type"),
    rule("store-constant", store_constant, "a computed table stays f32"),
    rule("split-4bit", split_4bit, "a 4-bit weight is integer codes and scales, apart from every float"),
    rule("split-master", split_master, "a trainable weight has an f32 master, so that small updates survive"),
    rule("type-hidden", type_hidden, "blocks pass activations in the compute type, and sums in f32"),
    rule("type-op", type_op, "an op takes floats in the compute type, but statistics in f32, and ids as they are"),
    rule("insert-cast", insert_cast, "an operand of another type is cast"),
    rule("drop-exact-cast", drop_exact_cast, "an operand of the wanted type needs no cast"),
    rule("cast-in-decoding", cast_in_decoding, "decoding rounds to the compute type itself"),
    rule("working-copy", working_copy, "the optimizer casts a master once a step, and passes read that copy"),
];

/// An open parameter's number, type and treatment.
fn parameter(view: &View, node: &Node) -> Option<(usize, Type, Treatment)> {
    let Kind::Open(External::Parameter(number, Form::Abstract), ty) = node.kind else { return None };
    Some((number, ty, view.job().treatments[number]))
}

fn store_frozen(view: &View, node: &Node) -> Option<Equalities> {
    let (number, ty, Treatment::Frozen) = parameter(view, node)? else { return None };
    Expr::input(External::Parameter(number, Form::Dense), ty.with_dtype(view.job().compute)).replaces()
}

fn store_constant(view: &View, node: &Node) -> Option<Equalities> {
    let (number, ty, Treatment::Constant) = parameter(view, node)? else { return None };
    Expr::input(External::Parameter(number, Form::Dense), ty).replaces()
}

fn split_4bit(view: &View, node: &Node) -> Option<Equalities> {
    let (number, _, Treatment::Quantized(weight)) = parameter(view, node)? else { return None };
    let parts = weight.parts().map(|(part, ty)| Expr::input(External::Parameter(number, Form::Part(part)), ty));
    Expr::New(Kind::Op(Dequantize { weight, dtype: DType::F32 }.into()), parts.collect()).replaces()
}

fn split_master(view: &View, node: &Node) -> Option<Equalities> {
    let (number, ty, Treatment::Trained) = parameter(view, node)? else { return None };
    Expr::input(External::Parameter(number, Form::Master), ty).replaces()
}

fn type_hidden(view: &View, node: &Node) -> Option<Equalities> {
    let Kind::Open(input @ External::Named(_), ty) = node.kind else { return None };
    Expr::input(input, if ty.rows == Rows::Tokens { ty.with_dtype(view.job().compute) } else { ty }).replaces()
}

fn type_op(view: &View, node: &Node) -> Option<Equalities> {
    let Kind::Untyped(op) = &node.kind else { return None };
    let operand = |(input, class): (usize, &egg::Id)| {
        // A formula of a wide product alone, such as the cap on logits, stays as wide.
        let wide = |inner: &Node| matches!(inner.op()?, Op::MatMul(it) if it.products[0].wide).then_some(());
        let is_wide = matches!(op, Op::Map(_)) && node.children.len() == 1 && view.find(*class, wide).is_some();
        // So does one of log-probabilities.
        let is_score = matches!(op, Op::Map(_)) && view.ty(*class).is_some_and(|ty| ty == Port::LogProbs.ty(0));
        let dtype = if is_wide || is_score || op.keeps_f32(input) { DType::F32 } else { view.job().compute };
        let wanted = Expr::New(Kind::Wanted(dtype), vec![Expr::from(class)]);
        Some(if view.ty(*class)?.dtype.is_float() { wanted } else { class.into() })
    };
    Expr::New(Kind::Op(op.clone()), node.children.iter().enumerate().map(operand).collect::<Option<_>>()?).replaces()
}

fn insert_cast(view: &View, node: &Node) -> Option<Equalities> {
    let Kind::Wanted(dtype) = node.kind else { return None };
    view.ty(node.children[0]).filter(|ty| ty.dtype.is_float() && ty.dtype != dtype)?;
    Expr::op(Cast(dtype), &node.children).replaces()
}

fn drop_exact_cast(view: &View, node: &Node) -> Option<Equalities> {
    let (Kind::Wanted(dtype) | Kind::Op(Op::Cast(Cast(dtype)))) = node.kind else { return None };
    view.ty(node.children[0]).filter(|ty| ty.dtype == dtype)?;
    Expr::Class(node.children[0]).replaces()
}

fn cast_in_decoding(view: &View, node: &Node) -> Option<Equalities> {
    let &Op::Cast(Cast(dtype)) = node.op()? else { return None };
    // Only from f32: a second rounding is not the same as one.
    view.find(node.children[0], |inner| {
        let &Op::Dequantize(Dequantize { weight, dtype: DType::F32 }) = inner.op()? else { return None };
        Expr::op(Dequantize { weight, dtype }, &inner.children).replaces()
    })
}

fn working_copy(view: &View, node: &Node) -> Option<Equalities> {
    let (Kind::Wanted(dtype) | Kind::Op(Op::Cast(Cast(dtype)))) = node.kind else { return None };
    view.find(node.children[0], |inner| {
        let Kind::Input(External::Parameter(number, Form::Master), ty) = inner.kind else { return None };
        (dtype == view.job().compute).then_some(())?;
        Expr::input(External::Parameter(number, Form::Dense), ty.with_dtype(dtype)).replaces()
    })
}
