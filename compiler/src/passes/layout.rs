//! Lays each unit's tensors out in flat groups, one for each dtype and role, and gives the groups their buffers.

use std::collections::BTreeMap;

use ftc_ir::graph::Form;
use ftc_ir::op::{MomentFormat, Quantized, Scheme};
use ftc_ir::plan::{Buffer, BufferId, BufferKind, Group, GroupId, Member, Role, Space, State, Storage, Strategy};
use ftc_ir::{ALIGNMENT, DType};

use super::compiled_blocks::Settings;
use super::lower::{Lowered, Tensor, Treatment};
use super::update::Optimizers;
use super::wrap::{self, Unit};

/// Where the weights rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub strategy: Strategy,
    pub ranks: usize,
    pub on_host: OnHost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OnHost {
    /// Frozen embeddings, of which only the rows that are looked up reach the device.
    pub tables: bool,
    /// Masters and moments, which the update sweeps where they are.
    pub state: bool,
    /// How many units' weights are copied in for each use.
    pub units: usize,
}

impl OnHost {
    pub const ALL_UNITS: usize = usize::MAX;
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
        self.shards() > 1 || self.on_host.units > 0
    }
}

/// What the optimizer needs to know of a group.
#[derive(Clone, Debug, Default)]
pub(crate) struct GroupUpdate {
    /// The end of the tensors that weight decay reaches.
    pub decay_end: usize,
    /// If Muon takes the group: its tensors.
    pub matrices: Vec<usize>,
}

/// What a unit's floats are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Class {
    role: Role,
    takes_muon: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub placement: Placement,
    pub groups: Vec<Group>,
    /// For each group.
    pub updates: Vec<GroupUpdate>,
    /// For each tensor.
    pub storage: Vec<Storage>,
    /// Not yet placed.
    pub buffers: Vec<Buffer>,
    compute: DType,
    optimizers: Optimizers,
    /// For each unit, whether its weights rest on the host.
    streamed: Vec<bool>,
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
        lowered: &Lowered,
        units: &[Unit],
        placement: Placement,
        &Settings { compute, optimizers, trains, .. }: &Settings,
    ) -> Self {
        let tensors = &lowered.inventory.tensors;
        let storage = vec![Storage::Dense(Member { group: GroupId(0), start: 0 }); tensors.len()];
        let (groups, updates, buffers, mut streamed) = (Vec::new(), Vec::new(), Vec::new(), vec![false; units.len()]);
        wrap::streaming_order(lowered, units).take(placement.on_host.units).for_each(|unit| streamed[unit] = true);
        let mut layout = Self { placement, groups, updates, storage, buffers, compute, optimizers, streamed };
        // A lookup needs its table whole.
        let looks_up = placement.on_host.tables && !placement.shards_weights();
        let outside = lowered.outside_layers();
        let class = |number: usize| {
            let Tensor { name, shape, treatment, is_only_looked_up, .. } = &tensors[number];
            let role = match treatment {
                Treatment::Frozen if looks_up && *is_only_looked_up => Role::Tables,
                Treatment::Frozen => Role::Frozen,
                Treatment::Constant => Role::Constants,
                Treatment::Trained if trains => Role::Trainable,
                Treatment::Trained => Role::Frozen,
                Treatment::Quantized(_) => return None,
            };
            let is_linear =
                || shape.len() == 2 && name.ends_with(".weight") && !is_only_looked_up && !outside.contains(&number);
            Some(Class { role, takes_muon: role == Role::Trainable && optimizers.muon.is_some() && is_linear() })
        };
        for unit in units.iter().enumerate() {
            let add = |layout: &mut Self, role, takes_muon| {
                let members =
                    unit.1.tensors.iter().copied().filter(|it| class(*it) == Some(Class { role, takes_muon }));
                layout.add_dense(tensors, unit, Class { role, takes_muon }, members.collect());
            };
            add(&mut layout, Role::Frozen, false);
            add(&mut layout, Role::Tables, false);
            layout.add_quantized(tensors, unit);
            add(&mut layout, Role::Constants, false);
            add(&mut layout, Role::Trainable, false);
            add(&mut layout, Role::Trainable, true);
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

    fn add_dense(
        &mut self,
        tensors: &[Tensor],
        unit: (usize, &Unit),
        class @ Class { role, .. }: Class,
        mut members: Vec<usize>,
    ) {
        if members.is_empty() {
            return;
        }
        // Matrices decay and vectors do not, so with matrices first the optimizer needs only one boundary.
        let is_vector = |tensor: &usize| tensors[*tensor].is_vector();
        members.sort_by_key(is_vector);
        let (travels, lengths) = (role != Role::Constants, members.iter().map(|tensor| tensors[*tensor].elements()));
        let (starts, len) = end_to_end(lengths, if travels { self.pieces(role) } else { 1 });
        let group = self.add_group(unit, (class, travels), if travels { self.compute } else { DType::F32 }, len);
        self.updates[group.0] = GroupUpdate {
            decay_end: members.iter().position(is_vector).map_or(len, |first| starts[first]),
            matrices: if class.takes_muon { members.clone() } else { Vec::new() },
        };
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
                let group = self.add_group(
                    unit,
                    (Class { role, takes_muon: false }, format.per_block.is_some()),
                    format.dtype,
                    len * each,
                );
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
        (Class { role, takes_muon }, travels): (Class, bool),
        dtype: DType,
        len: usize,
    ) -> GroupId {
        let name = format!("{name}/{}", if takes_muon { "matrices" } else { role.name() });
        let (optimizer, moment_format) = match self.optimizers.muon.filter(|_| takes_muon) {
            Some([momentum, _]) => (momentum, MomentFormat::F32),
            None => (self.optimizers.usual, self.optimizers.moments),
        };
        let shard_len = len / self.placement.shards();
        let sharded = self.placement.shards_weights() && travels;
        let on = |is_host| if is_host { Space::Host } else { Space::Device };
        let (space, state_space) =
            (on(role == Role::Tables || (self.streamed[unit] && travels)), on(self.placement.on_host.state));
        let mut buffer = |part: &str, kind, dtype: DType, space, len: usize| {
            let (name, bytes) = (format!("{name}{part}"), len * dtype.size());
            self.buffers.push(Buffer { name, kind, dtype: Some(dtype), space, offset: 0, bytes });
            BufferId(self.buffers.len() - 1)
        };

        let moment = moment_format.ty(shard_len);
        let state = (role == Role::Trainable).then(|| State {
            masters: buffer(".masters", BufferKind::Masters, DType::F32, state_space, shard_len),
            gradients: buffer(".gradients", BufferKind::Gradients, DType::F32, Space::Device, shard_len),
            moments: (optimizer.moments().iter())
                .map(|name| buffer(&format!(".{name}"), BufferKind::Moments, moment.dtype, state_space, moment.cols))
                .collect(),
            moment_format,
        });
        let held = if sharded { shard_len } else { len };
        let weights = match &state {
            Some(state) if dtype == DType::F32 && held == shard_len && [space, state_space] == [Space::Device; 2] => {
                state.masters
            }
            Some(_) => buffer("", BufferKind::Working, dtype, space, held),
            None => buffer("", BufferKind::Frozen, dtype, space, held),
        };
        self.groups.push(Group { name, unit, role, dtype, len, weights, sharded, state, rules: Vec::new() });
        self.updates.push(GroupUpdate::default());
        GroupId(self.groups.len() - 1)
    }
}
