//! What the programs mean together: weights are followed from the masters to the kernels that read them, and sums
//! from the kernels that add to them, across the ranks, to the optimizer.

mod precomputed;
mod sums;
mod update;

use super::Phase;
use super::body::Interface;
use super::fault::{Checked, ensure, reject};
use super::memory::Owner;
use super::parameters::Piece;
use crate::op::{Effect, Sum};
use crate::plan::{Body, BufferId, BufferKind, Call, Instruction, Operand, Place, Port, Role, Transfer};
use crate::{DType, Extent, Plan, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holds {
    Other,
    /// A group's weights or a shard of them, from before or after the update.
    Weights {
        group: usize,
        updated: bool,
    },
    /// Computed from weights. It is stale from the start of an update of those until it is computed again.
    Precomputed {
        trains: bool,
        stale: bool,
    },
    /// What the first of two updates has made of a group's gradients.
    Direction,
    Zeros,
    /// A sum that still lacks other ranks' terms, if there are any.
    Partial,
    /// A sum that has been through its collective.
    Total,
}

/// What has happened to a trainable group.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    counted: bool,
    /// Whether it is between two updates.
    directed: bool,
    updated: bool,
}

/// A slot as one call binds it.
#[derive(Clone, Copy, Debug)]
struct Bound {
    buffer: BufferId,
    offset: usize,
    ty: Type,
}

pub(super) struct Step<'a> {
    plan: &'a Plan,
    owners: &'a [Option<Owner>],
    pieces: &'a [Vec<Piece>],
    phase: Phase,
    /// By buffer.
    holds: Vec<Holds>,
    /// By buffer: the gradients added to it that have yet to be scattered, and so to be given a group.
    unscattered: Vec<Vec<Bound>>,
    /// By group.
    progress: Vec<Progress>,
    /// By parameter.
    has_gradient: Vec<bool>,
    has_step: Vec<bool>,
}

impl<'a> Step<'a> {
    pub fn new(plan: &'a Plan, owners: &'a [Option<Owner>], pieces: &'a [Vec<Piece>]) -> Self {
        let mut holds = vec![Holds::Other; plan.buffers.len()];
        for (index, group) in plan.groups.iter().enumerate() {
            let loaded = group.state.as_ref().map_or(group.weights, |state| state.masters);
            holds[loaded.0] = Holds::Weights { group: index, updated: false };
        }
        Self {
            plan,
            owners,
            pieces,
            phase: Phase::Prepare,
            holds,
            unscattered: vec![Vec::new(); plan.buffers.len()],
            progress: vec![Progress::default(); plan.groups.len()],
            has_gradient: vec![false; plan.parameters.len()],
            has_step: vec![false; plan.parameters.len()],
        }
    }

    pub fn begin(&mut self, phase: Phase) {
        self.phase = phase;
        // Each program starts afresh with the other buffers, and `reduce` with the norm.
        for (holds, owner) in self.holds.iter_mut().zip(self.owners) {
            if matches!(owner, None | Some(Owner::Port(Port::SquaredNorm))) {
                *holds = Holds::Other;
            } else if let Holds::Precomputed { trains, stale } = holds {
                *stale = *trains && phase == Phase::Update;
            }
        }
    }

    pub fn call(&mut self, call: &Call, interface: &Interface) -> Checked {
        self.follow(call, interface)?;
        self.check_shard(call, interface)
    }

    fn follow(&mut self, call: &Call, interface: &Interface) -> Checked {
        let slot = |operand: Operand| {
            let (slot, Place(buffer, offset)) = interface.slots.get(operand).zip(call.bindings.get(operand))?;
            Some(Bound { buffer: *buffer, offset: *offset, ty: slot.variable.ty })
        };
        let bound = || (0..).map_while(slot).zip(&interface.slots);
        let precomputes =
            bound().any(|(bound, used)| used.writes && self.owners[bound.buffer.0] == Some(Owner::Programs));
        for (bound, used) in bound() {
            match (self.owners[bound.buffer.0], self.holds[bound.buffer.0]) {
                (Some(Owner::Port(port)), _) => {
                    let fits = bound.offset == 0 && bound.ty == port.ty(self.plan.model.vocabulary);
                    ensure!(fits, Ports, "slot `{}` is not the whole of port {}", used.variable.name, port.name());
                }
                (Some(Owner::Programs), _) => {
                    ensure!(
                        self.is_whole(bound),
                        Parameters,
                        "slot `{}` is not the whole of its buffer",
                        used.variable.name
                    );
                }
                (_, Holds::Weights { group, .. })
                    if used.reads && (precomputes || Phase::PASSES.contains(&self.phase)) =>
                {
                    self.parameter_at(group, bound, self.plan.groups[group].dtype)?;
                }
                _ => {}
            }
        }
        if precomputes {
            let only_patches = |it: &&Instruction| it.outputs.len() == 1 && it.op.effect(0) == Effect::Patch(0);
            let patched = Vec::from_iter(
                interface.effects.iter().copied().filter(only_patches).filter_map(|it| slot(it.outputs[0])),
            );
            return self.precompute(bound(), &patched);
        }
        interface
            .effects
            .iter()
            .try_for_each(|instruction| self.effect(&self.plan.bodies[call.body.0], instruction, &slot))
    }

    fn effect(&mut self, body: &Body, instruction: &Instruction, slot: &dyn Fn(Operand) -> Option<Bound>) -> Checked {
        let Instruction { op, inputs, outputs, .. } = instruction;
        if let Effect::Optimize(_) = op.effect(0) {
            let Some(operands) = outputs.iter().map(|output| slot(*output)).collect::<Option<Vec<_>>>() else {
                reject!(Update, "the optimizer works on a temporary");
            };
            let (state, working) = operands.split_at(inputs.len());
            return self.update(state, working.first());
        }
        for (index, output) in outputs.iter().enumerate() {
            let Some(result) = slot(body.view(*output).0) else { continue };
            let whole =
                |input: usize| slot(inputs[input]).filter(|bound| self.is_whole(*bound)).map(|bound| bound.buffer);
            match op.effect(index) {
                Effect::Add(_, Sum::Gradient) => self.accumulate(result, false)?,
                Effect::Add(_, Sum::Statistics) => {
                    ensure!(self.owners[result.buffer.0].is_none(), Reduction, "statistics last for only one pass");
                    self.add_to(result.buffer, Phase::Train)?;
                }
                Effect::Add(_, Sum::Loss { statistics }) => {
                    statistics.map(whole).map_or(Ok(()), |statistics| self.close_statistics(statistics))?;
                    self.accumulate(result, true)?;
                }
                Effect::Add(_, Sum::SquaredNorm) => self.count(result.buffer, whole(inputs.len() - 1))?,
                Effect::Clear if self.is_whole(result) => self.replace(result.buffer, Holds::Zeros)?,
                Effect::Convert(input) if self.is_whole(result) => {
                    // Constants have no working copy: a block converts one for itself, and may keep that.
                    let new = match whole(input).map_or(Holds::Other, |source| self.weights_in(source)) {
                        Holds::Weights { group, .. } if self.plan.groups[group].role == Role::Constants => Holds::Other,
                        source => source,
                    };
                    self.replace(result.buffer, new)?;
                }
                Effect::Write
                | Effect::Clear
                | Effect::Convert(_)
                | Effect::Patch(_)
                | Effect::Cache(_)
                | Effect::Optimize(_) => {
                    self.replace(result.buffer, Holds::Other)?;
                }
            }
        }
        Ok(())
    }

    pub fn transfer(&mut self, transfer: Transfer) -> Checked {
        match transfer {
            Transfer::AllGather { shard: from, whole: to } | Transfer::Copy { from, to } => {
                let weights = self.weights_in(from);
                ensure!(weights != Holds::Other, Collectives, "`{}` holds no weights", self.name(from));
                self.replace(to, weights)
            }
            Transfer::CopyRows { from, to, .. } => {
                ensure!(self.holds[from.0] != Holds::Partial, Reduction, "`{}` holds a sum", self.name(from));
                self.replace(to, Holds::Other)
            }
            Transfer::ReduceScatter { whole, shard } => self.scatter(whole, shard),
            Transfer::AllReduce { buffer, among } => self.total(buffer, among),
        }
    }

    fn name(&self, buffer: BufferId) -> &'a str {
        &self.plan.buffers[buffer.0].name
    }

    fn is_whole(&self, bound: Bound) -> bool {
        bound.ty.bytes(Extent::default()) == self.plan.buffers[bound.buffer.0].bytes
    }

    fn weights_in(&self, buffer: BufferId) -> Holds {
        Some(self.holds[buffer.0])
            .filter(|holds| matches!(holds, Holds::Weights { .. } | Holds::Direction))
            .unwrap_or(Holds::Other)
    }

    /// The group whose gradients these are.
    fn gradients_of(&self, buffer: BufferId) -> Option<usize> {
        match (self.owners[buffer.0], self.plan.buffers[buffer.0].kind) {
            (Some(Owner::Group(group)), BufferKind::Gradients) => Some(group),
            _ => None,
        }
    }

    /// The parameter that a slot is, in a buffer that is laid out as the whole group in `dtype`.
    fn parameter_at(&self, group: usize, Bound { buffer, offset, ty }: Bound, dtype: DType) -> Checked<usize> {
        let (name, pieces) = (self.name(buffer), &self.pieces[group]);
        let whole = self.plan.buffers[buffer.0].bytes == self.plan.groups[group].len.saturating_mul(dtype.size());
        ensure!(whole, Parameters, "`{name}` is not the whole of group {}", self.plan.groups[group].name);
        let found = pieces.binary_search_by_key(&(offset / dtype.size()), |piece| piece.span.start);
        match found.map(|index| pieces[index]) {
            Ok(piece) if piece.ty.with_dtype(dtype) == ty => Ok(piece.parameter),
            _ => reject!(Parameters, "no parameter of type {ty} starts at {offset} in `{name}`"),
        }
    }

    /// A write that does not build on what was there.
    fn replace(&mut self, buffer: BufferId, new: Holds) -> Checked {
        let name = self.name(buffer);
        let between_steps = matches!(self.phase, Phase::Prepare | Phase::Update);
        match self.owners[buffer.0] {
            None => ensure!(self.unscattered[buffer.0].is_empty(), Reduction, "the sums in `{name}` are lost"),
            Some(Owner::Port(Port::Loss)) => {
                ensure!(between_steps && new == Holds::Zeros, Reduction, "the loss in `{name}` is lost");
            }
            Some(Owner::Port(Port::SquaredNorm)) => {
                let summing = self.phase == Phase::Reduce && self.progress.iter().any(|group| group.counted);
                ensure!(!summing, Reduction, "the sums in `{name}` are lost");
            }
            Some(Owner::Port(_)) => {}
            Some(Owner::Programs) => reject!(ReadOnly, "`{name}` is written by a transfer"),
            Some(Owner::Group(owner)) if self.gradients_of(buffer).is_some() => {
                let spent = self.phase == Phase::Prepare || (between_steps && self.progress[owner].updated);
                ensure!(spent && new == Holds::Zeros, Reduction, "the sums in `{name}` are lost");
            }
            Some(Owner::Group(owner)) => {
                let working = self.plan.buffers[buffer.0].kind == BufferKind::Working;
                let derived = matches!(new, Holds::Weights { group, .. } if group == owner);
                ensure!(working && between_steps, ReadOnly, "`{name}` is written outside its update");
                ensure!(derived, Update, "`{name}` is given something other than its masters");
            }
        }
        self.holds[buffer.0] = new;
        Ok(())
    }

    pub fn end(&self) -> Checked {
        let plan = self.plan;
        let mut groups = plan.groups.iter().enumerate().filter(|(_, group)| group.state.is_some());
        let mut sums = (0..plan.buffers.len()).map(BufferId).filter(|buffer| self.scope_of(*buffer).is_some());
        match self.phase {
            Phase::Prepare | Phase::Update => {
                let updated = self.phase == Phase::Update;
                self.all_scattered()?;
                for (index, group) in groups {
                    ensure!(self.progress[index].updated == updated, Update, "group {} is not updated", group.name);
                    let current = self.holds[group.weights.0] == Holds::Weights { group: index, updated };
                    ensure!(current, Update, "`{}` is not derived from the current masters", self.name(group.weights));
                }
                if let Some(stale) =
                    self.holds.iter().position(|holds| matches!(holds, Holds::Precomputed { stale: true, .. }))
                {
                    reject!(Update, "`{}` is not computed from the current weights", plan.buffers[stale].name);
                }
                for sum in sums.filter(|sum| self.owners[sum.0] != Some(Owner::Port(Port::SquaredNorm))) {
                    ensure!(self.holds[sum.0] == Holds::Zeros, Reduction, "`{}` is not cleared", self.name(sum));
                }
            }
            Phase::Train => {
                self.all_scattered()?;
                for (parameter, has_gradient) in plan.parameters.iter().zip(&self.has_gradient) {
                    ensure!(*has_gradient || !parameter.trainable, Update, "{} gets no gradient", parameter.name);
                }
                let summed = plan.port(Port::Loss).is_some_and(|loss| self.holds[loss.0] == Holds::Partial);
                ensure!(summed, Ports, "nothing is added to the loss");
            }
            Phase::Reduce => {
                sums.try_for_each(|sum| self.finished(sum))?;
                if let Some((_, group)) = groups.find(|(index, _)| !self.progress[*index].counted) {
                    reject!(Reduction, "group {} is missing from the norm", group.name);
                }
            }
            Phase::Score | Phase::Decode => {}
        }
        Ok(())
    }
}
