//! Lays each unit's tensors out in flat groups, one for each dtype and role, and gives the groups their buffers.

use std::collections::BTreeMap;

use ftc_ir::graph::Form;
use ftc_ir::op::{Quantized, Scheme};
use ftc_ir::plan::{Buffer, BufferId, BufferKind, Group, GroupId, Member, Role, Space, State, Storage, Strategy};
use ftc_ir::{ALIGNMENT, DType};

use super::lower::{Tensor, Treatment};
use super::precompute::Precompute;
use super::wrap::Unit;

/// Where the weights rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub strategy: Strategy,
    pub ranks: usize,
    pub offload: bool,
    /// Anything but nothing needs the weights whole, and on the device.
    pub precompute: Precompute,
}

impl Placement {
    pub const fn shards(self) -> usize {
        self.strategy.shards(self.ranks)
    }

    pub const fn shards_weights(self) -> bool {
        self.shards() > 1 && !matches!(self.strategy, Strategy::GradOp)
    }

    /// Whether any unit is gathered, copied or reduced within a pass.
    pub const fn moves_units(self) -> bool {
        self.shards() > 1 || self.offload
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub placement: Placement,
    pub groups: Vec<Group>,
    /// For each group, the end of the tensors that weight decay reaches.
    pub decay_ends: Vec<usize>,
    /// For each tensor.
    pub storage: Vec<Storage>,
    /// Not yet placed.
    pub buffers: Vec<Buffer>,
    compute: DType,
    moments: &'static [&'static str],
}

/// Starts for pieces of the given lengths, and their end. Starts are multiples of `ALIGNMENT` elements, which aligns
/// them in every dtype, so a master and its working copy share one layout.
fn end_to_end(lengths: impl Iterator<Item = usize>, shards: usize) -> (Vec<usize>, usize) {
    let mut end = 0;
    let place = |length: usize| {
        let start = end;
        end += length.next_multiple_of(ALIGNMENT);
        start
    };
    let starts = lengths.map(place).collect();
    (starts, end.next_multiple_of(ALIGNMENT * shards))
}

impl Layout {
    pub fn new(
        tensors: &[Tensor],
        units: &[Unit],
        placement: Placement,
        compute: DType,
        moments: &'static [&'static str],
    ) -> Self {
        let storage = vec![Storage::Dense(Member { group: GroupId(0), start: 0 }); tensors.len()];
        let (groups, decay_ends, buffers) = (Vec::new(), Vec::new(), Vec::new());
        let mut layout = Self { placement, groups, decay_ends, storage, buffers, compute, moments };
        for unit in units.iter().enumerate() {
            layout.add_dense(tensors, unit, Treatment::Frozen, Role::Frozen);
            layout.add_quantized(tensors, unit);
            layout.add_dense(tensors, unit, Treatment::Constant, Role::Constants);
            layout.add_dense(tensors, unit, Treatment::Trained, Role::Trainable);
        }
        layout
    }

    pub fn member(&self, tensor: usize, form: Form) -> Member {
        let storage = &self.storage[tensor];
        let part = if let Form::Part(part) = form { storage.part(part) } else { None };
        part.unwrap_or(storage.members()[0])
    }

    /// Pieces that the length of a group that `travels` must divide into.
    const fn pieces(&self, role: Role) -> usize {
        if matches!(role, Role::Trainable) || self.placement.shards_weights() { self.placement.shards() } else { 1 }
    }

    fn add_dense(&mut self, tensors: &[Tensor], unit: (usize, &Unit), treatment: Treatment, role: Role) {
        let mut members: Vec<usize> =
            unit.1.tensors.iter().copied().filter(|t| tensors[*t].treatment == treatment).collect();
        if members.is_empty() {
            return;
        }
        // Matrices decay and vectors do not, so with matrices first the optimizer needs only one boundary.
        let is_vector = |tensor: &usize| tensors[*tensor].is_vector();
        members.sort_by_key(is_vector);
        let (travels, lengths) = (role != Role::Constants, members.iter().map(|tensor| tensors[*tensor].elements()));
        let (starts, len) = end_to_end(lengths, if travels { self.pieces(role) } else { 1 });
        let group = self.add_group(unit, (role, travels), if travels { self.compute } else { DType::F32 }, len);
        self.decay_ends[group.0] = members.iter().position(is_vector).map_or(len, |first| starts[first]);
        for (tensor, start) in members.into_iter().zip(starts) {
            self.storage[tensor] = Storage::Dense(Member { group, start });
        }
    }

    /// The parts are laid out in step, by blocks, so any cut between shards falls between blocks in all of them.
    fn add_quantized(&mut self, tensors: &[Tensor], unit: (usize, &Unit)) {
        let mut by_scheme = BTreeMap::<Scheme, Vec<(usize, Quantized)>>::new();
        for tensor in &unit.1.tensors {
            if let Treatment::Quantized(weight) = tensors[*tensor].treatment {
                by_scheme.entry(weight.scheme).or_default().push((*tensor, weight));
                self.storage[*tensor] = Storage::Quantized { weight, parts: Vec::new() };
            }
        }
        for (scheme, members) in by_scheme {
            for format in scheme.parts() {
                let (role, each) = (Role::Part(format.part), format.per_block.unwrap_or(1));
                let lengths = members.iter().map(|(_, weight)| weight.matrices * weight.stride(format) / each);
                let (starts, len) = end_to_end(lengths, format.per_block.map_or(1, |_| self.pieces(role)));
                let group = self.add_group(unit, (role, format.per_block.is_some()), format.dtype, len * each);
                for ((tensor, _), start) in members.iter().zip(starts) {
                    if let Storage::Quantized { parts, .. } = &mut self.storage[*tensor] {
                        parts.push(Member { group, start: start * each });
                    }
                }
            }
        }
    }

    /// A group that `travels` is sharded and offloaded with the rest. The others are tiny, and stay whole on a device.
    fn add_group(
        &mut self,
        (unit, Unit { name, .. }): (usize, &Unit),
        (role, travels): (Role, bool),
        dtype: DType,
        len: usize,
    ) -> GroupId {
        let name = format!("{name}/{}", role.name());
        let shard_len = len / self.placement.shards();
        let sharded = self.placement.shards_weights() && travels;
        let space = if self.placement.offload && travels { Space::Host } else { Space::Device };
        let mut buffer = |part: &str, kind, dtype: DType, space, len: usize| {
            let (name, bytes) = (format!("{name}{part}"), len * dtype.size());
            self.buffers.push(Buffer { name, kind, dtype: Some(dtype), space, offset: 0, bytes });
            BufferId(self.buffers.len() - 1)
        };

        let mut state_buffer = |part: &str, kind| buffer(part, kind, DType::F32, Space::Device, shard_len);
        let state = (role == Role::Trainable).then(|| State {
            masters: state_buffer(".masters", BufferKind::Masters),
            gradients: state_buffer(".gradients", BufferKind::Gradients),
            moments: self.moments.iter().map(|name| state_buffer(&format!(".{name}"), BufferKind::Moments)).collect(),
        });
        let held = if sharded { shard_len } else { len };
        let weights = match &state {
            Some(state) if dtype == DType::F32 && held == shard_len && space == Space::Device => state.masters,
            Some(_) => buffer("", BufferKind::Working, dtype, space, held),
            None => buffer("", BufferKind::Frozen, dtype, space, held),
        };
        self.groups.push(Group { name, unit, role, dtype, len, weights, sharded, state, rules: Vec::new() });
        self.decay_ends.push(0);
        GroupId(self.groups.len() - 1)
    }
}
