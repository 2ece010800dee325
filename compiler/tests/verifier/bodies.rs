//! Instructions and frames.

use ftc_ir::op::{Cast, Embed, HeadLoss, Norm, Op, Split};
use ftc_ir::plan::{Access, Body, Home, Variable};
use ftc_ir::{DType, Plan};

use crate::edit::{body_with, is_attention, rejects};
use crate::fixtures::SINGLE;

/// Breaks the first body with such an op, given the instruction's number.
#[track_caller]
fn rejects_body<T>(wanted: fn(&Op) -> bool, expected: &str, edit: impl FnOnce(&mut Body, usize) -> T) {
    rejects(&SINGLE, expected, |plan: &mut Plan| {
        let (body, index) = body_with(plan, wanted);
        edit(body, index);
    });
}

fn is_rope(op: &Op) -> bool {
    matches!(op, Op::Rope(_))
}

fn is_head(op: &Op) -> bool {
    matches!(op, Op::HeadLoss(_))
}

fn is_update(op: &Op) -> bool {
    matches!(op, Op::Update(_))
}

fn move_workspace(body: &mut Body, instruction: usize, start: usize) {
    let workspace = &mut body.instructions[instruction].workspace;
    *workspace = start..start + workspace.len();
}

fn temporary(body: &mut Body) -> &mut Variable {
    body.variables.iter_mut().find(|variable| matches!(variable.home, Home::Frame(_))).expect("a temporary")
}

fn slot(body: &mut Body, access: Access) -> &mut Variable {
    body.variables.iter_mut().find(|variable| variable.home == Home::Slot(access)).expect("such a slot")
}

#[test]
fn operands_and_results_have_the_ops_types() {
    let quoted = "types and shapes agree: k is … in body … instruction … = attention<";
    rejects_body(is_attention, quoted, |body, at| body.instructions[at].inputs[1] = body.instructions[at].inputs[0]);
    rejects_body(is_attention, "the op has 2 results, not 1", |body, at| body.instructions[at].outputs.pop());
    rejects_body(is_attention, "and the op gives bf16", |body, at| body.instructions[at].outputs.swap(0, 1));
    rejects_body(is_attention, "no variable 999 … ?999", |body, at| body.instructions[at].inputs[0] = 999);
    rejects_body(is_attention, "which is empty", |body, _| body.variables[0].ty.cols = 0);
    rejects_body(is_attention, "larger than any machine", |body, _| body.variables[0].ty.cols = usize::MAX);
}

#[test]
fn settings_fit_the_operands_that_they_index() {
    let (is_embed, is_norm) = (|op: &Op| matches!(op, Op::Embed(_)), |op: &Op| matches!(op, Op::Norm(_)));
    let put = |op: Op| move |body: &mut Body, at: usize| body.instructions[at].op = op;
    rejects_body(is_embed, "the first row is past", put(Embed { first: usize::MAX, padding: None }.into()));
    rejects_body(is_norm, "takes 3 operands", put(Norm { eps: 1.0.into(), centered: true, plus_one: false }.into()));
    rejects_body(
        is_head,
        "wrong number of operands",
        put(HeadLoss { chunk: 1, bias: true, cap: None, trains_weight: false }.into()),
    );
    rejects_body(is_norm, "not a whole number of runs", |body, at| {
        let weight = body.instructions[at].inputs[1];
        body.variables[weight].ty.cols -= 1;
    });
    rejects_body(is_norm, "not a whole number of rounds", |body, at| {
        body.instructions[at].op = Split { widths: vec![usize::MAX, 2] }.into();
        body.instructions[at].inputs.pop();
    });
}

#[test]
fn indices_and_codes_are_never_cast() {
    for dtype in [DType::Index, DType::U8] {
        rejects_body(is_attention, &format!("the operand of a cast is {dtype} … cast<f32>"), |body, at| {
            body.instructions[at].op = Cast(DType::F32).into();
            body.instructions[at].inputs = vec![body.variables.iter().position(|v| v.ty.dtype == dtype).unwrap()];
        });
    }
}

#[test]
fn temporaries_and_workspaces_lie_aligned_in_the_frame() {
    rejects_body(is_attention, "in a frame of 0 bytes", |body, _| body.frame_bytes = 0);
    rejects_body(is_attention, "starts at 2 in the frame", |body, _| temporary(body).home = Home::Frame(2));
    rejects_body(is_attention, "comes after a temporary", |body, _| body.variables.push(body.variables[0].clone()));
    rejects_body(is_head, "`workspace` ends at", |body, at| move_workspace(body, at, body.frame_bytes));
    rejects_body(is_head, "`workspace` starts at 4", |body, at| move_workspace(body, at, 4));
    rejects_body(is_head, "needs a workspace of", |body, at| body.instructions[at].workspace.end -= 1);
}

#[test]
fn nothing_is_read_before_it_is_written() {
    rejects_body(is_rope, "no read comes before a write … has not been", |body, at| body.instructions.remove(at));
    rejects_body(is_attention, "has not been written", |body, _| {
        slot(body, Access::Read).home = Home::Slot(Access::Write);
    });
    rejects_body(is_attention, "is never written", |body, _| body.instructions.pop());
}

#[test]
fn slots_for_reading_are_never_written() {
    rejects_body(is_attention, "read-only is never written … a slot for reading", |body, _| {
        slot(body, Access::Write).home = Home::Slot(Access::Read);
    });
}

#[test]
fn results_overlap_only_what_they_replace() {
    rejects_body(is_rope, "share bytes, and one is written", |body, at| {
        body.instructions[at].outputs[0] = body.instructions[at].inputs[0];
    });
    rejects_body(is_head, "`workspace` share bytes", |body, at| {
        let Home::Frame(hidden) = body.variables[body.instructions[at].inputs[0]].home else { panic!("a slot") };
        move_workspace(body, at, hidden);
        body.frame_bytes *= 2;
    });
    rejects_body(is_update, "is not the operand that it replaces", |body, at| body.instructions[at].outputs.swap(0, 1));
    rejects_body(is_update, "share bytes", |body, at| {
        let instruction = &mut body.instructions[at];
        (instruction.inputs[3], instruction.outputs[3]) = (instruction.inputs[2], instruction.inputs[2]);
    });
}

#[test]
fn live_temporaries_are_not_overwritten() {
    rejects_body(is_head, "`intruder` has overwritten", |body, at| {
        let at = at - 1;
        let mut intruder = body.instructions[at].clone();
        let victim = body.variables[intruder.outputs[0]].clone();
        intruder.outputs[0] = body.variables.len();
        body.variables.push(Variable { name: "intruder".into(), ..victim });
        body.instructions.insert(at + 1, intruder);
    });
}
