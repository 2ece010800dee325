//! Views, and the ops that only a GPU has.

use ftc_ir::Plan;
use ftc_ir::op::{Assemble, Cast, Op};
use ftc_ir::plan::{Access, Body, Device, Home, Operand};

use crate::edit::{body_with, rejects};
use crate::fixtures::FOLDED;

/// Breaks the first body that has a join, given the join's number and its parts: a norm's result, and three adapters'.
#[track_caller]
fn rejects_join<T>(expected: &str, edit: impl FnOnce(&mut Body, usize, Vec<Operand>) -> T) {
    rejects(&FOLDED, expected, |plan: &mut Plan| {
        let (body, at) = body_with(plan, |op| matches!(op, Op::Join(_)));
        edit(body, at, body.instructions[at].inputs.clone());
    });
}

fn move_to(body: &mut Body, view: Operand, first: usize) {
    body.variables[view].home = Home::View { of: body.view(view).0, first };
}

#[test]
fn a_view_lies_aligned_within_a_plain_variable() {
    rejects_join("ends beyond", |body, _, parts| move_to(body, parts[1], 128));
    rejects_join("ends beyond", |body, _, parts| move_to(body, parts[1], usize::MAX - 7));
    rejects_join("start at odd places", |body, _, parts| move_to(body, parts[1], 66));
    rejects_join("a view of a view", |body, _, parts| {
        body.variables[parts[1]].home = Home::View { of: parts[0], first: 0 }
    });
    rejects_join("no variable 999", |body, _, parts| body.variables[parts[1]].home = Home::View { of: 999, first: 0 });
}

#[test]
fn views_of_one_container_do_not_overwrite_each_other() {
    rejects_join("share columns", |body, _, parts| move_to(body, parts[1], 0));
    rejects_join("share columns", |body, at, _| body.instructions[at].inputs.swap(1, 2));
}

#[test]
fn only_ops_that_take_views_get_them_and_only_on_a_gpu() {
    rejects_join("takes no view", |body, at, parts| {
        let (op, inputs, outputs) = (Cast(body.variables[parts[1]].ty.dtype).into(), vec![parts[1]], vec![parts[2]]);
        body.instructions[at] = ftc_ir::plan::Instruction { op, inputs, outputs, workspace: 0..0, rules: Vec::new() };
    });
    rejects(&FOLDED, "only a GPU can run this", |plan| plan.target.device = Device::Cpu);
}

#[test]
fn a_later_call_reads_no_columns_that_were_left_unwritten() {
    rejects(&FOLDED, "only some columns", |plan| {
        let (body, at) = body_with(plan, |op| matches!(op, Op::AdapterGrad(_)));
        let u = body.instructions[at].inputs[2];
        let container = &body.variables[body.view(u).0];
        assert_eq!(container.home, Home::Slot(Access::Read));
        move_to(body, u, container.ty.cols - 8);
    });
}

#[test]
fn submatrices_cover_their_matrix_once() {
    let rejects_assembly = |expected, edit: fn(&mut Assemble)| {
        rejects(&FOLDED, expected, |plan| {
            let (body, at) = body_with(plan, |op| matches!(op, Op::Assemble(op) if !op.in_place));
            let Op::Assemble(op) = &mut body.instructions[at].op else { unreachable!() };
            edit(op);
        });
    };
    rejects_assembly("leave a gap", |op| _ = op.submatrices.pop());
    rejects_assembly("overlap", |op| op.submatrices[1].at[0] -= 1);
    rejects_assembly("lies outside", |op| op.submatrices[0].at[0] = usize::MAX);
    rejects_assembly("not aligned", |op| op.submatrices[0].at[1] = 4);
}
