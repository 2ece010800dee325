//! Groups, and the buffers that hold their weights and optimizer state.

use super::fault::{Checked, ensure, find, reject};
use super::memory::misfit;
use crate::op::MomentFormat;
use crate::plan::{BufferKind, Group, Role, Space, State, Strategy};
use crate::{ALIGNMENT, DType, Plan};

pub(super) fn check(plan: &Plan) -> Checked {
    plan.groups.iter().try_for_each(|group| {
        role(group).and_then(|()| buffers(plan, group)).map_err(|fault| fault.within(format!("group {}", group.name)))
    })
}

fn role(group: &Group) -> Checked {
    let Group { role, dtype, .. } = *group;
    let fits = match role {
        Role::Frozen | Role::Tables | Role::Constants | Role::Trainable => dtype.is_float(),
        // `parameters` holds each part to the dtype of its format.
        Role::Part(_) => matches!(dtype, DType::U8 | DType::F32),
    };
    ensure!(fits, Groups, "a {} group cannot be {dtype}", role.name());
    ensure!(group.len > 0, Groups, "the group is empty");
    ensure!(group.state.is_some() == (role == Role::Trainable), State, "trainable groups, and no others, have state");
    Ok(())
}

/// The size of one of `shards` equal, aligned pieces of the group in `dtype`.
fn shard_bytes(group: &Group, dtype: DType, shards: usize) -> Checked<usize> {
    let bytes = (group.len / shards).saturating_mul(dtype.size());
    let even = shards == 1 || (group.len.is_multiple_of(shards) && bytes.is_multiple_of(ALIGNMENT));
    ensure!(even, Alignment, "{} elements of {dtype} do not make {shards} equal, aligned shards", group.len);
    Ok(bytes)
}

fn buffers(plan: &Plan, group: &Group) -> Checked {
    find(&plan.units, group.unit, "unit")?;
    let (weights, target) = (find(&plan.buffers, group.weights.0, "buffer")?, &plan.target);
    if group.role == Role::Constants {
        resident(plan, group)?;
    }
    let shards_weights = matches!(target.strategy, Strategy::Full | Strategy::Hybrid { .. });
    ensure!(shards_weights || !group.sharded, Groups, "{} does not shard weights", target.strategy);

    let kind = match &group.state {
        None => BufferKind::Frozen,
        Some(state) if state.masters == group.weights => BufferKind::Masters,
        Some(_) => BufferKind::Working,
    };
    let bytes = shard_bytes(group, group.dtype, if group.sharded { target.shards() } else { 1 })?;
    if let Some(difference) = misfit(weights, kind, group.dtype, bytes) {
        reject!(Groups, "{difference}");
    }
    group.state.as_ref().map_or(Ok(()), |state| optimizer_state(plan, group, state))
}

pub(super) fn resident(plan: &Plan, group: &Group) -> Checked {
    ensure!(!group.sharded && !plan.offloads(group), Groups, "{} must be whole and on the device", group.role.name());
    Ok(())
}

/// That the optimizer takes just these moments is seen at its update.
fn optimizer_state(plan: &Plan, group: &Group, state: &State) -> Checked {
    let len = shard_bytes(group, DType::F32, plan.target.shards())? / DType::F32.size();
    let moments = state.moments.iter().map(|id| (*id, BufferKind::Moments, state.moment_format));
    let sums = [(state.masters, BufferKind::Masters), (state.gradients, BufferKind::Gradients)];
    for (id, kind, format) in sums.map(|(id, kind)| (id, kind, MomentFormat::F32)).into_iter().chain(moments) {
        let buffer = find(&plan.buffers, id.0, "buffer")?;
        if let Some(difference) = misfit(buffer, kind, format.ty(len).dtype, format.bytes(len)) {
            reject!(State, "{difference}");
        }
        let is_placed = kind != BufferKind::Gradients || buffer.space == Space::Device;
        ensure!(is_placed, State, "`{}` is not on the device", buffer.name);
    }
    Ok(())
}
