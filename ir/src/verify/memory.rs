//! Arenas, buffers and ports.

use super::fault::{Checked, ensure, find, reject};
use super::ranges::{Span, clash};
use crate::plan::{Buffer, BufferId, BufferKind, Port, Space};
use crate::units::bytes;
use crate::{ALIGNMENT, DType, Extent, Plan};

/// No arena or dimension is larger, so a sum that saturates is out of bounds and a few sizes add up without overflow.
pub(super) const LARGEST: usize = usize::MAX >> 4;

/// What a lasting buffer belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Group(usize),
    Port(Port),
    /// Nothing but the programs, which compute it from weights.
    Programs,
}

/// Where a buffer lies, with the host's arena placed after the device's.
pub(super) fn address(plan: &Plan, buffer: &Buffer) -> Span {
    let base = match buffer.space {
        Space::Device => 0,
        Space::Host => plan.memory.device_arena,
    };
    Span::new(base + buffer.offset, buffer.bytes)
}

pub(super) fn check(plan: &Plan) -> Checked {
    let memory = &plan.memory;
    ensure!(memory.device_arena.max(memory.host_arena) <= LARGEST, Bounds, "an arena is larger than any machine");
    let (peak, budget) = (plan.peak_bytes_per_rank(), plan.target.budget);
    ensure!(peak <= budget.min(LARGEST), Budget, "a rank takes {} of {}", bytes(peak), bytes(budget));
    if let Some(budget) = plan.target.host_budget {
        let needs = plan.host_bytes_per_node();
        ensure!(needs <= budget, Budget, "a node takes {} of {} on its host", bytes(needs), bytes(budget));
    }
    let live = memory.at_peak.iter().map(|(_, bytes)| *bytes).fold(0, usize::saturating_add);
    ensure!(live <= memory.device_arena, Bounds, "more is said to be live than the device's arena holds");

    plan.buffers.iter().try_for_each(|buffer| placed(buffer, memory.arena(buffer.space)))?;
    let mut buffers: Vec<_> = plan.buffers.iter().map(|buffer| (address(plan, buffer), buffer)).collect();
    buffers.sort_unstable_by_key(|(span, _)| span.start);
    if let Some(((_, first), (_, second))) = clash(&buffers, |(span, buffer)| (*span, buffer.kind.persists())) {
        reject!(Overlap, "`{}` and `{}` share bytes, and one outlasts its program", first.name, second.name);
    }
    ports(plan)
}

fn placed(buffer: &Buffer, arena: usize) -> Checked {
    let Buffer { name, offset, bytes, .. } = buffer;
    let end = Span::new(*offset, *bytes).end;
    ensure!(end <= arena, Bounds, "buffer `{name}` ends at {end} in an arena of {arena} bytes");
    ensure!(offset.is_multiple_of(ALIGNMENT), Alignment, "buffer `{name}` starts at {offset}");
    match buffer.dtype {
        Some(dtype) => ensure!(bytes.is_multiple_of(dtype.size()), Types, "buffer `{name}` ends inside an element"),
        None => {
            let mixes = matches!(buffer.kind, BufferKind::Frame | BufferKind::Activations);
            ensure!(mixes, Types, "buffer `{name}` has no dtype");
        }
    }
    Ok(())
}

/// How a buffer differs from what its owner needs, if it does.
pub(super) fn misfit(buffer: &Buffer, kind: BufferKind, dtype: DType, bytes: usize) -> Option<String> {
    let name = &buffer.name;
    if buffer.kind != kind {
        Some(format!("`{name}` counts as {}, not as {}", buffer.kind.label(), kind.label()))
    } else if buffer.dtype != Some(dtype) {
        Some(format!("`{name}` does not hold {dtype}"))
    } else {
        (buffer.bytes != bytes).then(|| format!("`{name}` has {} bytes, not {bytes}", buffer.bytes))
    }
}

fn ports(plan: &Plan) -> Checked {
    let (train, score) = (plan.programs.train.capacity, plan.programs.score.capacity);
    let pass = Extent { tokens: train.tokens.max(score.tokens), scored: train.scored.max(score.scored) };
    let vocabulary = plan.model.vocabulary;
    for port in Port::all() {
        let mut entries = plan.ports.iter().filter(|(known, _)| *known == port);
        let (Some((_, id)), None) = (entries.next(), entries.next()) else {
            reject!(Ports, "port {} does not stand exactly once", port.name());
        };
        let buffer = find(&plan.buffers, id.0, "buffer")?;
        let bytes = port.bytes(vocabulary, pass, plan.programs.decode.capacity);
        if let Some(difference) = misfit(buffer, BufferKind::Port, port.ty(vocabulary).dtype, bytes) {
            reject!(Ports, "{difference}");
        }
        ensure!(buffer.space == Space::Device, Ports, "port {} is not on the device", port.name());
    }
    Ok(())
}

/// Each buffer's owner. Exactly the lasting ones have one.
pub(super) fn owners(plan: &Plan) -> Checked<Vec<Option<Owner>>> {
    let mut owners = vec![None; plan.buffers.len()];
    let mut claim = |id: BufferId, owner| {
        ensure!(owners[id.0].replace(owner).is_none(), Ownership, "`{}` is claimed twice", plan.buffers[id.0].name);
        Ok(())
    };
    plan.ports.iter().try_for_each(|(port, id)| claim(*id, Owner::Port(*port)))?;
    for (index, group) in plan.groups.iter().enumerate() {
        if group.state.as_ref().is_none_or(|state| state.masters != group.weights) {
            claim(group.weights, Owner::Group(index))?;
        }
        if let Some(state) = &group.state {
            let mut buffers = [&state.masters, &state.gradients].into_iter().chain(&state.moments);
            buffers.try_for_each(|id| claim(*id, Owner::Group(index)))?;
        }
    }
    let precomputed = |id: &BufferId| plan.buffers[id.0].kind == BufferKind::Precomputed;
    (0..plan.buffers.len()).map(BufferId).filter(precomputed).try_for_each(|id| claim(id, Owner::Programs))?;
    for (buffer, owner) in plan.buffers.iter().zip(&owners) {
        ensure!(owner.is_some() || !buffer.kind.persists(), Ownership, "`{}` belongs to nothing", buffer.name);
    }
    Ok(owners)
}
