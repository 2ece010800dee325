//! Calls, transfers and their order.

use ftc_ir::op::Op;
use ftc_ir::plan::{Access, Buffer, BufferKind, Call, Command, Home, Place, Port, Role, Scope, Space, Transfer};
use ftc_ir::{ALIGNMENT, DType, Plan};

use crate::edit::{add_buffer, call, call_with, group, is_attention, is_gather, rejects, repeat_transfers};
use crate::edit::{rewrite_transfers, slot, start};
use crate::fixtures::{HYBRID, OFFLOADED, SHARDED, SINGLE};

/// The first layer's forward call.
fn layer(plan: &Plan) -> usize {
    call_with(plan, &plan.programs.train, is_attention)
}

fn layer_call(plan: &mut Plan) -> &mut Call {
    let index = layer(plan);
    call(&mut plan.programs.train, index)
}

/// One of its bindings.
fn binding(plan: &mut Plan, access: Access, kind: BufferKind) -> &mut Place {
    let slot = slot(plan, layer(plan), Home::Slot(access), |buffer| buffer.kind == kind);
    &mut layer_call(plan).bindings[slot]
}

fn hidden(plan: &mut Plan) -> &mut Place {
    binding(plan, Access::Read, BufferKind::Activations)
}

fn result(plan: &mut Plan) -> &mut Place {
    binding(plan, Access::Write, BufferKind::Activations)
}

/// Binds the hidden state to a new buffer like its own.
fn move_hidden(plan: &mut Plan, change: impl FnOnce(&mut Buffer)) {
    let id = hidden(plan).0;
    let mut buffer = plan.buffers[id.0].clone();
    change(&mut buffer);
    hidden(plan).0 = add_buffer(plan, buffer);
}

#[test]
fn calls_fit_their_bodies() {
    rejects(&SINGLE, "no body 99 … in program train, command … call  ?99(", |plan| layer_call(plan).body.0 = 99);
    rejects(&SINGLE, "slots, and the call binds", |plan| layer_call(plan).bindings.pop());
    rejects(&SINGLE, "gives the body no frame", |plan| layer_call(plan).frame = None);
    rejects(&SINGLE, "is not a frame", |plan| layer_call(plan).frame = Some(hidden(plan).0));
    rejects(&SINGLE, "and the body's frame", |plan| {
        let frame = layer_call(plan).frame.unwrap();
        plan.buffers[frame.0].bytes = ALIGNMENT;
    });
    rejects(&SINGLE, "capacities hold every pass: the body holds", |plan| {
        let body = layer_call(plan).body;
        plan.bodies[body.0].capacity.tokens -= 1;
    });
}

#[test]
fn bindings_fit_their_buffers() {
    rejects(&SINGLE, "there is no buffer 9999", |plan| hidden(plan).0.0 = 9999);
    rejects(&SINGLE, "inside its buffer … slot … ends at", |plan| hidden(plan).1 = usize::MAX - 63);
    rejects(&SINGLE, "aligned: slot", |plan| binding(plan, Access::Read, BufferKind::Working).1 = 2);
    rejects(&SINGLE, "does not hold", |plan| move_hidden(plan, |buffer| buffer.dtype = Some(DType::F32)));
    rejects(&SINGLE, "touch only the device", |plan| move_hidden(plan, |buffer| buffer.space = Space::Host));
    rejects(&SINGLE, "no parameter of type", |plan| binding(plan, Access::Read, BufferKind::Working).1 += ALIGNMENT);
}

#[test]
fn frozen_weights_and_feeds_are_never_written() {
    rejects(&SINGLE, "read-only is never written", |plan| *result(plan) = Place(group(plan, Role::Frozen).weights, 0));
    rejects(&SINGLE, "read-only is never written … copy", |plan| {
        let ids = plan.port(Port::Ids).unwrap();
        let host = Buffer { kind: BufferKind::Transit, space: Space::Host, ..plan.buffers[ids.0].clone() };
        let transfer = Transfer::Copy { from: add_buffer(plan, host), to: ids };
        plan.programs.score.commands.push(Command::Start { transfer, after: None });
    });
}

#[test]
fn calls_read_what_was_written() {
    rejects(&SINGLE, "no read comes before a write … has not been written", |plan| move_hidden(plan, |_| ()));
    rejects(&SHARDED, "has not been written", |plan| repeat_transfers(&mut plan.programs.score, 0, is_gather));
    rejects(&SINGLE, "`dropout_keys` has not been written … program score", |plan| {
        plan.programs.score = plan.programs.train.clone();
    });
    rejects(&SINGLE, "only a part of", |plan| {
        let id = hidden(plan).0;
        let bytes = plan.buffers[id.0].bytes;
        let twice = Buffer { bytes: 2 * bytes, ..plan.buffers[id.0].clone() };
        add_buffer(plan, twice);
        plan.buffers.swap_remove(id.0);
        hidden(plan).1 = bytes;
    });
    rejects(&SINGLE, "was written as … at another offset", |plan| {
        let id = hidden(plan).0;
        let longer = Buffer { bytes: plan.buffers[id.0].bytes + ALIGNMENT, ..plan.buffers[id.0].clone() };
        add_buffer(plan, longer);
        plan.buffers.swap_remove(id.0);
        hidden(plan).1 += ALIGNMENT;
    });
}

#[test]
fn live_buffers_do_not_overlap() {
    rejects(&SINGLE, "are used at once", |plan| *result(plan) = *hidden(plan));
    rejects(&SINGLE, "`intruder` has overwritten", |plan| {
        let (index, embedding) = (layer(plan), call_with(plan, &plan.programs.train, |op| matches!(op, Op::Embed(_))));
        let victim = hidden(plan).0;
        plan.buffers.push(Buffer { name: "intruder".into(), ..plan.buffers[victim.0].clone() });
        let mut again = call(&mut plan.programs.train, embedding).clone();
        again.bindings.iter_mut().find(|place| place.0 == victim).unwrap().0.0 = plan.buffers.len() - 1;
        plan.programs.train.commands.insert(index, Command::Call(again));
    });
}

#[test]
fn programs_write_their_results() {
    rejects(&SINGLE, "port log_probs has not been written … end of program score", |plan| {
        plan.programs.score.commands.pop()
    });
    rejects(&SINGLE, "port logits has not been written", |plan| plan.programs.decode.commands.pop());
    rejects(&SINGLE, "port squared_norm has not been written", |plan| plan.programs.reduce.commands.clear());
}

#[test]
fn collectives_fit_the_target() {
    let replace = |plan: &mut Plan, wanted: fn(Transfer) -> bool, new: fn(Transfer) -> Transfer| {
        let (_, transfer) = start(&mut plan.programs.train, wanted);
        *transfer = new(*transfer);
    };
    rejects(&SHARDED, "2 shards of … do not make … all_gather", |plan| {
        replace(plan, is_gather, |old| Transfer::AllGather { shard: old.ends().1, whole: old.ends().0 });
    });
    rejects(&SHARDED, "sums are f32", |plan| {
        replace(plan, is_gather, |old| Transfer::ReduceScatter { shard: old.ends().0, whole: old.ends().1 });
    });
    rejects(&SHARDED, "from one arena to the other", |plan| {
        replace(plan, is_gather, |old| Transfer::Copy { from: old.ends().0, to: old.ends().1 });
    });
    rejects(&SHARDED, "are not of one dtype", |plan| {
        let to = start(&mut plan.programs.train, is_gather).1.ends().1;
        plan.buffers[to.0].dtype = Some(DType::Index);
    });
    rejects(&OFFLOADED, "bytes are copied into", |plan| {
        let to = start(&mut plan.programs.train, |_| true).1.ends().1;
        plan.buffers[to.0].bytes -= ALIGNMENT;
    });
    let among = |plan: &mut Plan, among| {
        rewrite_transfers(&mut plan.programs.reduce, |old| vec![Transfer::AllReduce { buffer: old.ends().0, among }]);
    };
    rejects(&SHARDED, "only one rank takes part", |plan| among(plan, Scope::Replicas));
    rejects(&HYBRID, "`loss` must be reduced among World", |plan| among(plan, Scope::Shards));
}

#[test]
fn events_order_every_use_across_streams() {
    let is_wait = |command: &Command| matches!(command, Command::Wait(_));
    rejects(&SHARDED, "events order … may still be using … call", |plan| {
        plan.programs.train.commands.retain(|command| !is_wait(command));
    });
    rejects(&SHARDED, "may still be running … end of program reduce", |plan| {
        plan.programs.reduce.commands.retain(|command| !is_wait(command));
    });
    rejects(&SHARDED, "e0 has not been started … wait  e0", |plan| {
        plan.programs.train.commands.insert(0, Command::Wait(0));
    });
    rejects(&OFFLOADED, "may still be using … all_gather", |plan| {
        for command in &mut plan.programs.train.commands {
            if let Command::Start { after, .. } = command {
                *after = None;
            }
        }
    });
}

#[test]
fn a_prefetch_stays_off_the_bytes_of_a_running_call() {
    rejects(&SHARDED, "may still be using … call", |plan| {
        // Nothing reads the stray gather, so only its address is at fault.
        let (index, frame) = (layer(plan), layer_call(plan).frame.unwrap());
        let (shard, whole) = start(&mut plan.programs.train, is_gather).1.ends();
        let whole = add_buffer(plan, plan.buffers[whole.0].clone());
        let room = Buffer { bytes: plan.buffers[frame.0].bytes, ..plan.buffers[whole.0].clone() };
        add_buffer(plan, room);
        plan.buffers[frame.0].offset = plan.buffers[whole.0].offset;
        let stray = Command::Start { transfer: Transfer::AllGather { shard, whole }, after: None };
        plan.programs.train.commands.insert(index, stray);
    });
}
