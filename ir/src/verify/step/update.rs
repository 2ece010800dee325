//! The optimizer's work on a group: one update, or two with whole matrices' work between them, as Muon has.
//!
//! The first of two takes the moments, and leaves a direction in a buffer of its own. Each parameter's step is then
//! added once to the cleared gradients, as a gradient would be, and the second update takes those to the masters.

use super::{Bound, Holds, Step};
use crate::plan::{BufferId, Call};
use crate::verify::Phase;
use crate::verify::body::Interface;
use crate::verify::fault::{Checked, ensure, reject};

impl Step<'_> {
    pub(super) fn update(&mut self, operands: &[Bound], working: Option<&Bound>) -> Checked {
        ensure!(self.phase == Phase::Update, Update, "this program must not run the optimizer");
        let group = self.gradients_of(operands[1].buffer);
        let Some((group, state)) = group.and_then(|group| Some((group, self.plan.groups[group].state.as_ref()?)))
        else {
            reject!(State, "`{}` is not a group's gradients", self.name(operands[1].buffer));
        };
        let (name, first, progress) = (&self.plan.groups[group].name, operands[0].buffer, self.progress[group]);
        let directs = self.owners[first.0].is_none() && !progress.directed;
        let moments = state.moments.iter().filter(|_| !progress.directed);
        let own = [if directs { &first } else { &state.masters }, &state.gradients].into_iter().chain(moments);
        let whole = operands.iter().chain(working).all(|operand| self.is_whole(*operand));
        let fits = whole && own.eq(operands.iter().map(|operand| &operand.buffer));
        ensure!(fits, State, "the operands are not the whole state of group {name}");
        ensure!(!progress.updated, Update, "group {name} is updated twice");
        let is_lacking = |piece: &&super::Piece| progress.directed && !self.has_step[piece.parameter];
        if let Some(piece) = self.pieces[group].iter().find(is_lacking) {
            reject!(Update, "{} gets no step", self.plan.parameters[piece.parameter].name);
        }

        let result = if directs { Holds::Direction } else { Holds::Weights { group, updated: true } };
        (self.progress[group].directed, self.progress[group].updated) = (directs, !directs);
        (self.holds[first.0], self.holds[state.gradients.0]) = (result, Holds::Zeros);
        working.map_or(Ok(()), |working| self.replace(working.buffer, result))
    }

    pub(super) fn take_step(&mut self, group: usize, parameter: usize) -> Checked {
        let name = &self.plan.parameters[parameter].name;
        ensure!(self.progress[group].directed, Update, "{name} gets a step, but not between two updates");
        ensure!(!std::mem::replace(&mut self.has_step[parameter], true), Update, "{name} gets two steps");
        Ok(())
    }

    /// In an update, one rank alone adds to what is then summed over the shards, and all ranks do everything else.
    pub(super) fn check_shard(&self, call: &Call, interface: &Interface) -> Checked {
        let is_scattered = |buffer: BufferId| self.phase == Phase::Update && !self.unscattered[buffer.0].is_empty();
        for (slot, place) in interface.slots.iter().zip(&call.bindings).filter(|(slot, _)| slot.writes) {
            let is_right = call.shard.is_some() == is_scattered(place.0);
            ensure!(is_right, Collectives, "`{}` is written by too few or too many ranks", slot.variable.name);
        }
        ensure!(
            call.shard.is_none_or(|shard| shard < self.plan.target.shards()),
            Collectives,
            "no rank has that shard"
        );
        Ok(())
    }
}
