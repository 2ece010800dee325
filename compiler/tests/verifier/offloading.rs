//! What rests on the host, and Muon's two updates.

use ftc_ir::op::Op;
use ftc_ir::plan::{BufferKind, Command, Role, Space, Transfer};
use ftc_ir::{DType, Plan, Type};

use crate::edit::{call, call_with, group, is_scatter, rejects, repeat_transfers, start};
use crate::fixtures::{MUON, TILED};

fn is_copy(transfer: Transfer) -> bool {
    matches!(transfer, Transfer::CopyRows { .. })
}

#[test]
fn a_backward_call_waits_for_its_activations() {
    let commands = &TILED.programs.train.commands;
    let waits = Vec::from_iter((0..commands.len()).filter(|at| matches!(commands[*at], Command::Wait(_))));
    assert_eq!(waits.len(), 4, "the last layer's input stays");
    for &wait in &waits[2..] {
        rejects(&TILED, "may still be using", |plan| plan.programs.train.commands.remove(wait));
    }
}

#[test]
fn an_activation_comes_back_as_it_left() {
    let edit_copy = |expected, edit: fn(&mut usize, &mut Type)| {
        rejects(&TILED, expected, |plan| {
            let Transfer::CopyRows { offset, ty, .. } = start(&mut plan.programs.train, is_copy).1 else {
                unreachable!()
            };
            edit(offset, ty);
        });
    };
    edit_copy("the copy ends at", |offset, _| *offset += 64);
    edit_copy("holds no activations of f32", |_, ty| ty.dtype = DType::F32);
    edit_copy("was written as … is read as", |_, ty| ty.cols /= 2);
    rejects(&TILED, "has not been written", |plan| {
        let first = *start(&mut plan.programs.train, is_copy).1;
        repeat_transfers(&mut plan.programs.train, 0, |transfer| transfer == first);
    });
}

#[test]
fn only_a_lookup_or_a_sweep_reaches_the_host() {
    assert_eq!(
        [&TILED, &MUON].map(|plan| plan.offloaded()),
        [vec!["activations", "embeddings"], vec!["optimizer state"]]
    );
    rejects(&TILED, "frozen` is on the host", |plan| {
        let (weights, end) = (group(plan, Role::Frozen).weights, plan.memory.host_arena);
        (plan.buffers[weights.0].space, plan.buffers[weights.0].offset) = (Space::Host, end);
        plan.memory.host_arena += plan.buffers[weights.0].bytes;
    });
}

#[test]
fn a_node_stays_within_its_hosts_budget() {
    rejects(&MUON, "a node takes … on its host", |plan| {
        plan.target.host_budget = Some(2 * plan.memory.host_arena - 1)
    });
}

#[test]
fn each_matrix_gets_one_step_from_one_rank() {
    let first = |plan: &Plan| call_with(plan, &plan.programs.update, |op| matches!(op, Op::Accumulate(_)));
    let at = first(&MUON);
    rejects(&MUON, "gets no step", |plan| plan.programs.update.commands.remove(at));
    rejects(&MUON, "gets two steps", |plan| {
        let again = plan.programs.update.commands[at].clone();
        plan.programs.update.commands.insert(at, again);
    });
    rejects(&MUON, "too few or too many ranks", |plan| call(&mut plan.programs.update, at).shard = None);
    rejects(&MUON, "no rank has that shard", |plan| call(&mut plan.programs.update, at).shard = Some(2));
    rejects(&MUON, "too few or too many ranks", |plan| {
        let at = call_with(plan, &plan.programs.train, crate::edit::is_attention);
        call(&mut plan.programs.train, at).shard = Some(0);
    });
    rejects(&MUON, "gets no step", |plan| repeat_transfers(&mut plan.programs.update, 0, is_scatter));
    assert!(MUON.buffers.iter().all(|buffer| buffer.kind != BufferKind::Moments || buffer.name.ends_with(".momentum")));
}
