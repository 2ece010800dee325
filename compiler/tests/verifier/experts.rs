//! Routing tables, stacks and the routers' statistics.

use ftc_ir::op::{Cast, Op};
use ftc_ir::plan::{Call, Command, Storage};
use ftc_ir::{DType, Plan};

use crate::edit::{body_with, call, call_with, rejects};
use crate::fixtures::EXPERTS;

fn is_grouped(op: &Op) -> bool {
    matches!(op, Op::MatMul(op) if op.products[0].grouped && op.products[0].terms[0].quantized.is_some())
}

fn balance_call(plan: &Plan) -> usize {
    call_with(plan, &plan.programs.train, |op| matches!(op, Op::BalanceLoss(_)))
}

#[test]
fn routes_are_never_cast() {
    rejects(&EXPERTS, "the operand of a cast is route", |plan| {
        let (body, at) = body_with(plan, |op| matches!(op, Op::SortRoutes(_)));
        body.instructions[at].op = Cast(DType::F32).into();
    });
}

#[test]
fn a_grouped_product_has_spans_and_a_matrix_for_each_expert() {
    rejects(&EXPERTS, "the spans is bf16", |plan| {
        let (body, at) = body_with(plan, is_grouped);
        body.instructions[at].inputs[0] = body.instructions[at].inputs[1];
    });
    rejects(&EXPERTS, "grouped products, and no others, take routed rows", |plan| {
        let (body, at) = body_with(plan, is_grouped);
        let Op::MatMul(op) = &mut body.instructions[at].op else { unreachable!() };
        op.products[0].grouped = false;
        body.instructions[at].inputs.remove(0);
    });
    rejects(&EXPERTS, "routes is route[tokens × 2, 2], not route[tokens × 1, 2]", |plan| {
        let (body, at) = body_with(plan, |op| matches!(op, Op::Dispatch(_)));
        body.instructions[at].op = ftc_ir::op::Dispatch { k: 1, weighted: false }.into();
    });
}

#[test]
fn a_stack_has_the_shape_of_its_codes() {
    let stack = EXPERTS.parameters.iter().position(|parameter| parameter.experts().is_some()).unwrap();
    rejects(&EXPERTS, "no stack has the shape", |plan| plan.parameters[stack].shape.remove(0));
    rejects(&EXPERTS, "the codes are of [1,", |plan| {
        let Storage::Quantized { weight, .. } = &mut plan.parameters[stack].storage else { unreachable!() };
        *weight = weight.one();
    });
}

#[test]
fn the_statistics_are_cleared_and_then_taken_once_when_whole() {
    let first = call_with(&EXPERTS, &EXPERTS.programs.train, |op| matches!(op, Op::RouterStats(_)));
    let again = |plan: &mut Plan, index: usize, after: usize| {
        let copy: Call = call(&mut plan.programs.train, index).clone();
        plan.programs.train.commands.insert(after + 1, Command::Call(copy));
    };
    rejects(&EXPERTS, "router_stats` has not been written", |plan| plan.programs.train.commands.remove(first - 1));
    rejects(&EXPERTS, "no fresh statistics", |plan| again(plan, balance_call(plan), balance_call(plan)));
    rejects(&EXPERTS, "router_stats` is added to after it was reduced", |plan| {
        again(plan, balance_call(plan) - 1, balance_call(plan));
    });
}
