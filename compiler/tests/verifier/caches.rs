//! What decoding keeps from one run to the next.

use ftc_ir::op::{Op, Zero};
use ftc_ir::plan::{
    Access, Body, BodyId, Buffer, BufferId, BufferKind, Call, Command, Home, Instruction, Place, Variable,
};
use ftc_ir::{DType, Extent, Plan, Type};

use crate::edit::{add_buffer, body_with, call_with, is_attention, rejects};
use crate::fixtures::{SHARDED, SINGLE};

fn is_cached(op: &Op) -> bool {
    matches!(op, Op::Cached(_))
}

fn cache(plan: &Plan, layer: usize) -> BufferId {
    let caches = (0..plan.buffers.len()).filter(|id| plan.buffers[*id].kind == BufferKind::Cache);
    caches.map(BufferId).nth(layer).expect("a cache for each layer")
}

fn rebind(plan: &mut Plan, from: BufferId, to: BufferId) {
    for command in &mut plan.programs.decode.commands {
        let Command::Call(call) = command else { continue };
        call.bindings.iter_mut().filter(|place| place.0 == from).for_each(|place| place.0 = to);
    }
}

/// A call that clears the start of a buffer.
fn clearing(plan: &mut Plan, buffer: BufferId) -> Command {
    let ty = Type::vector(DType::Bf16, 8);
    plan.bodies.push(Body {
        name: "clear".to_owned(),
        capacity: Extent::default(),
        variables: vec![Variable { name: "start".to_owned(), ty, home: Home::Slot(Access::Write), rules: vec![] }],
        instructions: vec![Instruction {
            op: Zero(ty).into(),
            inputs: vec![],
            outputs: vec![0],
            workspace: 0..0,
            rules: vec![],
        }],
        loops: Vec::new(),
        tile_rows: 0,
        frame_bytes: 0,
    });
    let body = BodyId(plan.bodies.len() - 1);
    Command::Call(Call {
        body,
        label: String::new(),
        block: 0,
        bindings: vec![Place(buffer, 0)],
        frame: None,
        shard: None,
    })
}

#[test]
fn caches_lie_where_training_has_its_activations() {
    let cache = &SINGLE.buffers[cache(&SINGLE, 0).0];
    let covers = |other: &Buffer| other.offset <= cache.offset && cache.offset < other.offset + other.bytes;
    assert!(SINGLE.buffers.iter().any(|other| other.kind == BufferKind::Activations && covers(other)));
}

#[test]
fn nothing_in_decoding_shares_a_caches_bytes_even_before_its_use() {
    rejects(&SINGLE, "layers.0.self_attn.cache … layers.1.self_attn.cache` share bytes in program decode", |plan| {
        let [first, second] = [0, 1].map(|layer| cache(plan, layer).0);
        plan.buffers[second].offset = plan.buffers[first].offset;
    });
    rejects(&SHARDED, "a cache belongs to one op … share bytes in program decode", |plan| {
        let last = plan.buffers[cache(plan, 2).0].clone();
        plan.buffers.push(Buffer { name: "squatter".to_owned(), kind: BufferKind::Activations, ..last });
        let clear = clearing(plan, BufferId(plan.buffers.len() - 1));
        plan.programs.decode.commands.insert(0, clear);
    });
}

#[test]
fn each_cached_op_has_a_cache_to_itself() {
    rejects(&SINGLE, "layers.0.self_attn.cache` serves two ops", |plan| rebind(plan, cache(plan, 1), cache(plan, 0)));
    rejects(&SINGLE, "which is not its cache", |plan| {
        let clear = clearing(plan, cache(plan, 0));
        plan.programs.decode.commands.push(clear);
    });
    rejects(&SINGLE, "`cached_attention … has no cache", |plan| {
        let (old, kind) = (cache(plan, 0), BufferKind::Activations);
        let new = add_buffer(plan, Buffer { kind, ..plan.buffers[old.0].clone() });
        rebind(plan, old, new);
        let clear = clearing(plan, new);
        let body = plan.bodies.last_mut().unwrap();
        body.variables[0].ty.cols = plan.buffers[old.0].bytes / DType::Bf16.size();
        body.instructions[0].op = Zero(body.variables[0].ty).into();
        plan.programs.decode.commands.insert(0, clear);
    });
}

#[test]
fn decoding_and_nothing_else_uses_caches() {
    rejects(&SINGLE, "sees no token of an earlier pass", |plan| {
        let mut score = plan.programs.score.commands.clone();
        score.truncate(call_with(plan, &plan.programs.score, is_attention) + 1);
        plan.programs.decode.commands.splice(..0, score);
    });
    rejects(&SINGLE, "which is not its cache … program train", |plan| {
        let clear = clearing(plan, cache(plan, 0));
        plan.programs.train.commands.push(clear);
    });
}

#[test]
fn a_cache_fits_its_op_and_its_buffer() {
    rejects(&SINGLE, "the cache is bf16[16, 32], not bf16[16, 64]", |plan| {
        let (body, at) = body_with(plan, is_cached);
        body.variables[body.instructions[at].inputs[0]].ty.cols /= 2;
    });
    rejects(&SINGLE, "slot `self_attn.cache` ends at", |plan| {
        let id = cache(plan, 0);
        plan.buffers[id.0].bytes /= 2;
    });
}
