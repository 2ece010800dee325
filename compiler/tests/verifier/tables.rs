//! The job, the buffers, the groups and the parameters.

use ftc_ir::job::{Cadence, DataFacts, SplitFacts};
use ftc_ir::op::{Part, Quantized};
use ftc_ir::plan::{Buffer, BufferId, BufferKind, Member, Origin, Parameter, Port, Role, Space, Storage, Strategy};
use ftc_ir::{ALIGNMENT, DType, Plan};

use crate::edit::{add_buffer, group, rejects, state};
use crate::fixtures::{self, HYBRID, OFFLOADED, SHARDED, SINGLE};

fn buffer(plan: &mut Plan, kind: BufferKind) -> &mut Buffer {
    plan.buffers.iter_mut().find(|buffer| buffer.kind == kind).expect("a buffer of this kind")
}

fn parameter(plan: &mut Plan, wanted: impl Fn(&Parameter) -> bool) -> &mut Parameter {
    plan.parameters.iter_mut().find(|parameter| wanted(parameter)).expect("such a parameter")
}

fn is_quantized(parameter: &Parameter) -> bool {
    matches!(parameter.storage, Storage::Quantized { .. })
}

/// The first 4-bit weight, and its parts.
fn quantized(plan: &mut Plan) -> (&mut Quantized, &mut Vec<Member>) {
    match &mut parameter(plan, is_quantized).storage {
        Storage::Quantized { weight, parts } => (weight, parts),
        Storage::Dense(_) => unreachable!(),
    }
}

#[test]
fn ranks_divide_among_nodes_and_groups() {
    rejects(&SINGLE, "numbers make sense: there are 0 ranks", |plan| plan.target.ranks = 0);
    rejects(&SHARDED, "0 nodes cannot share 2 ranks", |plan| plan.target.nodes = 0);
    rejects(&HYBRID, "3 nodes cannot share 4 ranks", |plan| plan.target.nodes = 3);
    rejects(&HYBRID, "do not form groups of 3", |plan| plan.target.strategy = Strategy::Hybrid { group: 3 });
    rejects(&HYBRID, "do not form groups of 0", |plan| plan.target.strategy = Strategy::Hybrid { group: 0 });
    rejects(&HYBRID, "groups of 2 ranks straddle nodes of 3", |plan| (plan.target.ranks, plan.target.nodes) = (6, 2));
}

#[test]
fn counts_are_not_zero() {
    rejects(&SINGLE, "thread_cap is 0", |plan| plan.target.thread_cap = 0);
    rejects(&SINGLE, "micro_batch is 0", |plan| plan.training.micro_batch = 0);
    rejects(&SINGLE, "accumulate is 0", |plan| plan.training.accumulate = 0);
    rejects(&SINGLE, "evaluation is 0", |plan| plan.training.evaluate = Cadence::PerEpoch(0));
    rejects(&SINGLE, "saving is 0", |plan| plan.output.save = Cadence::EverySteps(0));
    rejects(&SINGLE, "keep is 0", |plan| plan.output.keep = 0);
    rejects(&SINGLE, "the precision is u8", |plan| plan.model.precision = DType::U8);
}

#[test]
fn capacities_hold_the_longest_pass() {
    rejects(&SINGLE, "capacities hold every pass: program train", |plan| plan.training.micro_batch += 1);
    rejects(&SINGLE, "program train holds", |plan| plan.programs.train.capacity.scored = 1);
    rejects(&SINGLE, "program decode holds", |plan| plan.programs.decode.capacity.scored = 0);
    rejects(&SINGLE, "program score holds … 999 tokens", |plan| {
        plan.training.micro_batch = 1;
        let eval = Some(SplitFacts { longest: 999, ..SplitFacts::default() });
        plan.data.facts = Some(DataFacts { eval, ..DataFacts::default() });
    });
}

#[test]
fn the_peak_is_within_the_budget() {
    rejects(&SINGLE, "within the budget", |plan| plan.target.budget = plan.peak_bytes_per_rank() - 1);
    rejects(&SINGLE, "larger than any machine", |plan| plan.memory.device_arena = usize::MAX);
    rejects(&SINGLE, "more is said to be live", |plan| plan.memory.at_peak[0].1 = usize::MAX);
}

#[test]
fn buffers_lie_aligned_and_apart_in_their_arenas() {
    rejects(&SINGLE, "inside its buffer, frame and arena: buffer", |plan| plan.buffers[0].offset = usize::MAX - 63);
    rejects(&OFFLOADED, "in an arena of 0 bytes", |plan| plan.memory.host_arena = 0);
    rejects(&SINGLE, "everything is aligned: buffer", |plan| plan.buffers[0].offset += 4);
    rejects(&SINGLE, "has no dtype", |plan| buffer(plan, BufferKind::Masters).dtype = None);
    rejects(&SINGLE, "ends inside an element", |plan| buffer(plan, BufferKind::Masters).bytes -= 1);
    rejects(&SINGLE, "do not overlap … one outlasts its program", |plan| {
        let offset = buffer(plan, BufferKind::Activations).offset;
        buffer(plan, BufferKind::Port).offset = offset;
    });
}

#[test]
fn lasting_buffers_have_one_owner() {
    rejects(&SINGLE, "one owner … belongs to nothing", |plan| {
        let stray = buffer(plan, BufferKind::Moments).clone();
        add_buffer(plan, stray)
    });
    rejects(&SINGLE, "is claimed twice", |plan| {
        let moments = &mut group(plan, Role::Trainable).state.as_mut().unwrap().moments;
        moments[1] = moments[0];
    });
}

#[test]
fn ports_stand_once_with_their_sizes() {
    rejects(&SINGLE, "does not stand exactly once", |plan| plan.ports.pop());
    rejects(&SINGLE, "does not stand exactly once", |plan| plan.ports.push(plan.ports[0]));
    rejects(&SINGLE, "names something: there is no buffer 9999", |plan| plan.ports[0].1 = BufferId(9999));
    let ids = SINGLE.port(Port::Ids).unwrap().0;
    rejects(&SINGLE, "as the host expects … bytes, not", |plan| plan.buffers[ids].bytes -= 4);
    rejects(&SINGLE, "does not hold index", |plan| plan.buffers[ids].dtype = Some(DType::F32));
    rejects(&SINGLE, "port ids is not on the device", |plan| {
        plan.buffers[ids].space = Space::Host;
        plan.memory.host_arena = plan.memory.device_arena;
    });
}

#[test]
fn groups_have_one_dtype_and_integers_never_train() {
    rejects(&SINGLE, "a trainable group cannot be u8", |plan| {
        group(plan, Role::Part(Part::Codes)).role = Role::Trainable
    });
    rejects(&SINGLE, "a codes group cannot be bf16", |plan| group(plan, Role::Part(Part::Codes)).dtype = DType::Bf16);
    rejects(&SINGLE, "does not hold f32 … in group", |plan| group(plan, Role::Frozen).dtype = DType::F32);
    rejects(&SINGLE, "the group is empty", |plan| group(plan, Role::Frozen).len = 0);
    rejects(&SINGLE, "there is no unit 99", |plan| group(plan, Role::Frozen).unit = 99);
}

#[test]
fn groups_are_sharded_as_the_target_says() {
    rejects(&SHARDED, "one dtype … bytes, not", |plan| group(plan, Role::Part(Part::Codes)).sharded = false);
    rejects(&SHARDED, "2 equal, aligned shards", |plan| group(plan, Role::Part(Part::Codes)).len += 2);
    rejects(&SHARDED, "nested_scales must be whole", |plan| {
        let nested = group(plan, Role::Part(Part::NestedScales));
        (nested.sharded, nested.len) = (true, 2 * nested.len);
    });
    rejects(&SHARDED, "GradOp does not shard weights", |plan| plan.target.strategy = Strategy::GradOp);
}

#[test]
fn optimizer_state_lies_beside_its_shard() {
    rejects(&SHARDED, "trainable groups, and no others", |plan| group(plan, Role::Trainable).state = None);
    rejects(&SHARDED, "beside its shard … bytes, not", |plan| buffer(plan, BufferKind::Moments).bytes -= ALIGNMENT);
    rejects(&SHARDED, "variance` belongs to nothing", |plan| {
        group(plan, Role::Trainable).state.as_mut().unwrap().moments.pop()
    });
    rejects(&SHARDED, "counts as f32 masters, not as gradients", |plan| {
        let masters = state(plan, 0).masters;
        group(plan, Role::Trainable).state.as_mut().unwrap().gradients = masters;
    });
    rejects(&SHARDED, "beside its shard … is not on the device", |plan| {
        buffer(plan, BufferKind::Gradients).space = Space::Host;
        plan.memory.host_arena = plan.memory.device_arena;
    });
}

#[test]
fn parameters_lie_aligned_and_apart_in_their_groups() {
    rejects(&SINGLE, "two parameters are called", |plan| plan.parameters[1].name = plan.parameters[0].name.clone());
    rejects(&SINGLE, "the shape is [] … in parameter", |plan| plan.parameters[0].shape.clear());
    rejects(&SINGLE, "there is no group 99", |plan| quantized(plan).1[0].group.0 = 99);
    rejects(&SINGLE, "inside its buffer … ends at element", |plan| quantized(plan).1[0].start = usize::MAX - 63);
    rejects(&SINGLE, "aligned: it starts at element", |plan| quantized(plan).1[0].start += 1);
    rejects(&SINGLE, "is not for bf16 frozen", |plan| parameter(plan, |known| known.trainable).trainable = false);
    rejects(&SINGLE, "and twin overlap", |plan| {
        let twin = Parameter { name: "twin".into(), ..parameter(plan, |known| known.trainable).clone() };
        plan.parameters.push(twin);
    });
    rejects(&SINGLE, "frequencies do not fill the shape", |plan| {
        parameter(plan, |known| matches!(known.origin, Origin::RopeTable { .. })).shape[1] -= 2;
    });
}

#[test]
fn four_bit_weights_match_their_parts() {
    rejects(&SINGLE, "only a frozen weight", |plan| parameter(plan, is_quantized).trainable = true);
    rejects(&SINGLE, "only a 4-bit weight is transposed", |plan| {
        parameter(plan, |p| !is_quantized(p)).stored_as.transposed = true
    });
    rejects(&SINGLE, "and the codes are of", |plan| quantized(plan).0.rows -= 1);
    rejects(&SINGLE, "no block has 0", |plan| quantized(plan).0.scheme.block = 0);
    rejects(&SINGLE, "it has 2 parts", |plan| quantized(plan).1.pop());
    rejects(&SHARDED, "parts a block's codes from its scale", |plan| {
        let shard = group(plan, Role::Part(Part::Codes)).len / 2;
        quantized(plan).1[0].start = shard - ALIGNMENT;
    });
}

#[test]
fn new_rows_fit_their_table() {
    let plan = &fixtures::plan(1, fixtures::ADDED, 1, "Replicate", "Never");
    let is_table = |parameter: &Parameter| parameter.stored_as.grown_from.is_some();
    rejects(plan, "do not grow [96, 80] to [97, 80]", |plan| {
        parameter(plan, is_table).stored_as.grown_from = Some(vec![96, 80]);
    });
    rejects(plan, "do not grow [96, 64]", |plan| plan.model.added.stored_rows -= 1);
    rejects(plan, "do not follow the old", |plan| plan.model.added.new_rows.start += 1);
    rejects(plan, "not the new rows of a table", |plan| plan.model.added.new_rows.start -= 1);
    rejects(plan, "not the new rows of a table", |plan| parameter(plan, is_table).stored_as.grown_from = None);
}
