//! Gradients, the norm, the loss and the update.

use ftc_ir::Plan;
use ftc_ir::op::{Op, Zero};
use ftc_ir::plan::{Command, Place, Port, Program, Role, Scope, Transfer};

use crate::edit::{call, call_with, group, is_gather, is_scatter, rejects, repeat_transfers, start, state};
use crate::fixtures::{DORA, GRAD_OP, HYBRID, OFFLOADED, SHARDED, SINGLE};

type Select = fn(&mut Plan) -> &mut Program;

/// Makes the first call with such an op `times` times instead of once.
fn repeat_call(plan: &mut Plan, program: Select, times: usize, wanted: fn(&Op) -> bool) {
    let index = call_with(&plan.clone(), program(plan), wanted);
    let commands = &mut program(plan).commands;
    commands.splice(index..=index, vec![commands[index].clone(); times]);
}

fn is_zero(op: &Op) -> bool {
    matches!(op, Op::Zero(_))
}

fn is_update(op: &Op) -> bool {
    matches!(op, Op::Update(_))
}

fn among(scope: Scope) -> impl Fn(Transfer) -> bool {
    move |transfer| matches!(transfer, Transfer::AllReduce { among, .. } if among == scope)
}

#[test]
fn gradients_are_scattered_once() {
    rejects(&SHARDED, "reduced exactly once … are never reduced", |plan| {
        repeat_transfers(&mut plan.programs.train, 0, is_scatter);
    });
    rejects(&SHARDED, "is reduced twice … reduce_scatter", |plan| {
        repeat_transfers(&mut plan.programs.train, 2, is_scatter);
    });
    rejects(&SHARDED, "is not a group's gradients", |plan| {
        let shard = state(plan, 0).masters;
        let (_, transfer) = start(&mut plan.programs.train, is_scatter);
        *transfer = Transfer::ReduceScatter { whole: transfer.ends().0, shard };
    });
    rejects(&SHARDED, "gets no gradient", |plan| {
        let shard = state(plan, 0).gradients;
        let (_, transfer) = start(&mut plan.programs.train, is_scatter);
        *transfer = Transfer::ReduceScatter { whole: transfer.ends().0, shard };
    });
}

#[test]
fn sums_are_not_cleared_before_they_are_used() {
    rejects(&SHARDED, "the sums in … are lost", |plan| {
        let zero = call_with(plan, &plan.programs.train, is_zero);
        let (scatter, _) = start(&mut plan.programs.train, is_scatter);
        plan.programs.train.commands.insert(scatter, plan.programs.train.commands[zero].clone());
    });
    rejects(&SHARDED, "are lost … program score", |plan| {
        let (gradients, zero) = (state(plan, 0).gradients, call_with(plan, &plan.programs.train, is_zero));
        let mut zero = call(&mut plan.programs.train, zero).clone();
        let mut body = plan.bodies[zero.body.0].clone();
        body.variables[0].ty.cols = plan.buffers[gradients.0].bytes / 4;
        body.instructions[0].op = Zero(body.variables[0].ty).into();
        (zero.body.0, zero.bindings) = (plan.bodies.len(), vec![Place(gradients, 0)]);
        plan.bodies.push(body);
        plan.programs.score.commands.push(Command::Call(zero));
    });
}

#[test]
fn sums_are_totalled_once() {
    for scope in [Scope::Replicas, Scope::Shards, Scope::World] {
        rejects(&HYBRID, "has not been reduced", |plan| repeat_transfers(&mut plan.programs.reduce, 0, among(scope)));
        rejects(&HYBRID, "is reduced twice", |plan| repeat_transfers(&mut plan.programs.reduce, 2, among(scope)));
    }
    rejects(&HYBRID, "must not reduce `loss` … program train", |plan| {
        let transfer = Transfer::AllReduce { buffer: plan.port(Port::Loss).unwrap(), among: Scope::World };
        plan.programs.train.commands.push(Command::Start { transfer, after: None });
    });
}

#[test]
fn each_group_counts_once_in_the_norm() {
    let squares = |op: &Op| matches!(op, Op::SquareSum(_));
    let reduce: Select = |plan| &mut plan.programs.reduce;
    rejects(&SINGLE, "is missing from the norm", |plan| repeat_call(plan, reduce, 0, squares));
    rejects(&SINGLE, "counts twice in the norm", |plan| repeat_call(plan, reduce, 2, squares));
    rejects(&SINGLE, "only a group's whole gradients", |plan| {
        let (index, state) = (call_with(plan, &plan.programs.reduce, squares), state(plan, 0));
        let bindings = &mut call(&mut plan.programs.reduce, index).bindings;
        bindings.iter_mut().find(|place| place.0 == state.gradients).unwrap().0 = state.masters;
    });
}

#[test]
fn each_group_is_updated_once_with_its_own_state() {
    let update: Select = |plan| &mut plan.programs.update;
    rejects(&SINGLE, "updates every trainable group once … not updated", |plan| {
        repeat_call(plan, update, 0, is_update)
    });
    rejects(&SINGLE, "is updated twice", |plan| repeat_call(plan, update, 2, is_update));
    rejects(&SINGLE, "`loss` is not cleared", |plan| repeat_call(plan, update, 0, is_zero));
    rejects(&SINGLE, "must not run the optimizer", |plan| {
        plan.programs
            .reduce
            .commands
            .push(plan.programs.update.commands[call_with(plan, &plan.programs.update, is_update)].clone());
    });
    rejects(&SINGLE, "not the whole state of group", |plan| {
        let (index, own, other) = (call_with(plan, &plan.programs.update, is_update), state(plan, 0), state(plan, 1));
        let bindings = &mut call(&mut plan.programs.update, index).bindings;
        bindings.iter_mut().find(|place| place.0 == own.moments[0]).unwrap().0 = other.moments[0];
    });
}

#[test]
fn kernels_read_the_current_weights() {
    let stale = "is not derived from the current masters … end of program";
    rejects(&GRAD_OP, &format!("{stale} update"), |plan| repeat_transfers(&mut plan.programs.update, 0, is_gather));
    rejects(&OFFLOADED, &format!("{stale} prepare"), |plan| repeat_transfers(&mut plan.programs.prepare, 0, |_| true));
    rejects(&SINGLE, "is given something other than its masters", |plan| {
        let index = call_with(plan, &plan.programs.prepare, |op| matches!(op, Op::Cast(_)));
        let (own, other) = (state(plan, 0).masters, state(plan, 1).masters);
        call(&mut plan.programs.prepare, index).bindings.iter_mut().find(|place| place.0 == own).unwrap().0 = other;
    });
    rejects(&SINGLE, "is written outside its update", |plan| {
        let cast = call_with(plan, &plan.programs.prepare, |op| matches!(op, Op::Cast(_)));
        plan.programs.reduce.commands.push(plan.programs.prepare.commands[cast].clone());
    });
    rejects(&SHARDED, "is not the whole of group", |plan| {
        let shard = group(plan, Role::Trainable).weights;
        let whole = start(&mut plan.programs.train, |transfer| transfer.ends().0 == shard).1.ends().1;
        let calls = plan.programs.train.commands.iter_mut().filter_map(|command| match command {
            Command::Call(call) => Some(&mut call.bindings),
            _ => None,
        });
        calls.flatten().find(|place| **place == Place(whole, 0)).unwrap().0 = shard;
    });
}

#[test]
fn what_is_precomputed_is_of_the_current_weights() {
    let last = |program: &mut Program| program.commands.pop().unwrap();
    rejects(&DORA, "gain` has not been written … program train", |plan| last(&mut plan.programs.prepare));
    rejects(&DORA, "is not computed from the current weights", |plan| last(&mut plan.programs.update));
    rejects(&DORA, "is computed from before its update", |plan| {
        let early = last(&mut plan.programs.update);
        plan.programs.update.commands.insert(0, early);
    });
    rejects(&DORA, "is written outside its update", |plan| {
        plan.programs.train.commands.push(plan.programs.prepare.commands.last().unwrap().clone());
    });
}
