//! Finding things in a plan, and breaking them.

use ftc_ir::op::Op;
use ftc_ir::plan::{Body, Buffer, BufferId, Call, Command, Group, Home, Program, Role, State, Transfer};
use ftc_ir::{Plan, verify};

/// Asserts that after `edit` the plan is rejected, with a message that has the parts of `expected` between the `…`.
#[track_caller]
pub fn rejects<T>(plan: &Plan, expected: &str, edit: impl FnOnce(&mut Plan) -> T) {
    let mut plan = plan.clone();
    edit(&mut plan);
    let Err(error) = verify(&plan) else { panic!("accepted a plan in which: {expected}") };
    let mut rest = &error.cause[..];
    for part in expected.split('…').map(str::trim) {
        let Some((_, after)) = rest.split_once(part) else { panic!("no `{part}` in: {error}") };
        rest = after;
    }
}

pub fn group(plan: &mut Plan, role: Role) -> &mut Group {
    plan.groups.iter_mut().find(|group| group.role == role).expect("a group of this role")
}

/// That of the `nth` trainable group.
pub fn state(plan: &Plan, nth: usize) -> State {
    plan.groups.iter().filter_map(|group| group.state.clone()).nth(nth).expect("enough trainable groups")
}

/// Adds a buffer beyond all the others, and returns it.
pub fn add_buffer(plan: &mut Plan, buffer: Buffer) -> BufferId {
    let offset = plan.memory.arena(buffer.space).next_multiple_of(ftc_ir::ALIGNMENT);
    match buffer.space {
        ftc_ir::plan::Space::Device => plan.memory.device_arena = offset + buffer.bytes,
        ftc_ir::plan::Space::Host => plan.memory.host_arena = offset + buffer.bytes,
    }
    plan.buffers.push(Buffer { offset, ..buffer });
    BufferId(plan.buffers.len() - 1)
}

pub fn has(body: &Body, wanted: impl Fn(&Op) -> bool) -> bool {
    body.instructions.iter().any(|instruction| wanted(&instruction.op))
}

/// The first body with such an op, and the instruction's number.
pub fn body_with(plan: &mut Plan, wanted: impl Fn(&Op) -> bool) -> (&mut Body, usize) {
    let body = plan.bodies.iter_mut().find(|body| has(body, &wanted)).expect("a body with this op");
    let index = body.instructions.iter().position(|instruction| wanted(&instruction.op)).expect("the op");
    (body, index)
}

/// The first call in `program` to a body with such an op.
pub fn call_with(plan: &Plan, program: &Program, wanted: impl Fn(&Op) -> bool) -> usize {
    let calls = |command: &Command| matches!(command, Command::Call(call) if has(&plan.bodies[call.body.0], &wanted));
    program.commands.iter().position(calls).expect("a call with this op")
}

pub fn call(program: &mut Program, index: usize) -> &mut Call {
    match &mut program.commands[index] {
        Command::Call(call) => call,
        other => panic!("{other:?} is not a call"),
    }
}

/// The first slot of the call at `index` in `train` that has this home and whose buffer is wanted.
pub fn slot(plan: &Plan, index: usize, home: Home, wanted: impl Fn(&Buffer) -> bool) -> usize {
    let Command::Call(call) = &plan.programs.train.commands[index] else { panic!("not a call") };
    let mut slots = plan.bodies[call.body.0].variables.iter().zip(&call.bindings);
    slots.position(|(slot, place)| slot.home == home && wanted(&plan.buffers[place.0.0])).expect("such a slot")
}

/// The first command that starts such a transfer, and the transfer.
pub fn start(program: &mut Program, wanted: impl Fn(Transfer) -> bool) -> (usize, &mut Transfer) {
    let starts = program.commands.iter_mut().enumerate().find_map(|(index, command)| match command {
        Command::Start { transfer, .. } if wanted(*transfer) => Some((index, transfer)),
        _ => None,
    });
    starts.expect("such a transfer")
}

/// Rewrites the transfers, each of which becomes any number, and waits for each as soon as it has started.
pub fn rewrite_transfers(program: &mut Program, mut rewrite: impl FnMut(Transfer) -> Vec<Transfer>) {
    let mut events = 0..;
    for command in std::mem::take(&mut program.commands) {
        match command {
            Command::Call(_) => program.commands.push(command),
            Command::Start { transfer, .. } => {
                for (transfer, event) in rewrite(transfer).into_iter().zip(&mut events) {
                    program.commands.extend([Command::Start { transfer, after: None }, Command::Wait(event)]);
                }
            }
            Command::Wait(_) => {}
        }
    }
}

/// Runs the transfers that are wanted `times` times instead of once.
pub fn repeat_transfers(program: &mut Program, times: usize, wanted: impl Fn(Transfer) -> bool) {
    rewrite_transfers(program, |transfer| vec![transfer; if wanted(transfer) { times } else { 1 }]);
}

pub fn is_attention(op: &Op) -> bool {
    matches!(op, Op::Attention(_))
}

pub fn is_gather(transfer: Transfer) -> bool {
    matches!(transfer, Transfer::AllGather { .. })
}

pub fn is_scatter(transfer: Transfer) -> bool {
    matches!(transfer, Transfer::ReduceScatter { .. })
}
