//! The life of a sum: cleared, added to, reduced once across the ranks, and counted once in the norm.

use super::{Bound, Holds, Step};
use crate::DType;
use crate::plan::{BufferId, Port, Scope};
use crate::verify::Phase;
use crate::verify::command::ranks_in;
use crate::verify::fault::{Checked, ensure, reject};
use crate::verify::memory::Owner;

impl Step<'_> {
    /// The ranks whose terms `reduce` must add to a lasting sum.
    pub(super) fn scope_of(&self, buffer: BufferId) -> Option<Scope> {
        match self.owners[buffer.0] {
            Some(Owner::Port(Port::Loss)) => Some(Scope::World),
            Some(Owner::Port(Port::SquaredNorm)) => Some(Scope::Shards),
            _ => self.gradients_of(buffer).map(|_| Scope::Replicas),
        }
    }

    pub(super) fn finished(&self, sum: BufferId) -> Checked {
        let alone = self.scope_of(sum).is_some_and(|scope| ranks_in(scope, &self.plan.target) == 1);
        ensure!(alone || self.holds[sum.0] == Holds::Total, Reduction, "`{}` has not been reduced", self.name(sum));
        Ok(())
    }

    /// The phase in which a group's gradients may be added to now.
    fn summing_phase(&self) -> Phase {
        if self.phase == Phase::Update && self.progress.iter().any(|group| group.directed) {
            Phase::Update
        } else {
            Phase::Train
        }
    }

    pub(super) fn all_scattered(&self) -> Checked {
        match self.unscattered.iter().position(|gradients| !gradients.is_empty()) {
            Some(lost) => reject!(Reduction, "the sums in `{}` are never reduced", self.plan.buffers[lost].name),
            None => Ok(()),
        }
    }

    /// Marks a sum as added to.
    pub(super) fn add_to(&mut self, sum: BufferId, phase: Phase) -> Checked {
        let name = self.name(sum);
        ensure!(self.phase == phase, Reduction, "this program must not add to `{name}`");
        ensure!(self.holds[sum.0] != Holds::Total, Reduction, "`{name}` is added to after it was reduced");
        ensure!(matches!(self.holds[sum.0], Holds::Zeros | Holds::Partial), Reduction, "`{name}` was not cleared");
        self.holds[sum.0] = Holds::Partial;
        Ok(())
    }

    pub(super) fn accumulate(&mut self, sum: Bound, is_loss: bool) -> Checked {
        self.add_to(sum.buffer, if is_loss { Phase::Train } else { self.summing_phase() })?;
        let owner = self.owners[sum.buffer.0];
        let fits = is_loss == (owner == Some(Owner::Port(Port::Loss)));
        ensure!(fits, Reduction, "`{}` is not the place for this sum", self.name(sum.buffer));
        match owner {
            Some(Owner::Group(group)) => self.credit(group, sum)?,
            Some(Owner::Port(_) | Owner::Programs) => {}
            None => self.unscattered[sum.buffer.0].push(sum),
        }
        Ok(())
    }

    /// A loss takes statistics once, after the last block has added to them.
    pub(super) fn close_statistics(&mut self, statistics: Option<BufferId>) -> Checked {
        let open = |sum: &BufferId| self.holds[sum.0] == Holds::Partial && self.owners[sum.0].is_none();
        let Some(statistics) = statistics.filter(open) else { reject!(Reduction, "the loss has no fresh statistics") };
        self.holds[statistics.0] = Holds::Total;
        Ok(())
    }

    fn credit(&mut self, group: usize, gradient: Bound) -> Checked {
        let parameter = self.parameter_at(group, gradient, DType::F32)?;
        self.has_gradient[parameter] = true;
        if self.phase == Phase::Update { self.take_step(group, parameter) } else { Ok(()) }
    }

    pub(super) fn scatter(&mut self, whole: BufferId, shard: BufferId) -> Checked {
        let Some(group) = self.gradients_of(shard) else {
            reject!(Reduction, "`{}` is not a group's gradients", self.name(shard));
        };
        ensure!(self.holds[whole.0] != Holds::Total, Reduction, "`{}` is reduced twice", self.name(whole));
        let gradients = std::mem::take(&mut self.unscattered[whole.0]);
        ensure!(!gradients.is_empty(), Reduction, "`{}` holds no gradients", self.name(whole));
        self.holds[whole.0] = Holds::Total;
        self.add_to(shard, self.summing_phase())?;
        gradients.into_iter().try_for_each(|gradient| self.credit(group, gradient))
    }

    pub(super) fn total(&mut self, sum: BufferId, among: Scope) -> Checked {
        let (name, target) = (self.name(sum), &self.plan.target);
        let Some(scope) = self.scope_of(sum).filter(|_| self.phase == Phase::Reduce) else {
            reject!(Reduction, "this program must not reduce `{name}`");
        };
        let everyone = |scope| ranks_in(scope, target) == target.ranks;
        let same_ranks = among == scope || (everyone(among) && everyone(scope));
        ensure!(same_ranks, Collectives, "`{name}` must be reduced among {scope:?}");
        ensure!(self.holds[sum.0] != Holds::Total, Reduction, "`{name}` is reduced twice");
        self.holds[sum.0] = Holds::Total;
        Ok(())
    }

    /// A group's part in the gradient norm.
    pub(super) fn count(&mut self, norm: BufferId, gradients: Option<BufferId>) -> Checked {
        let is_norm = self.owners[norm.0] == Some(Owner::Port(Port::SquaredNorm));
        let group = gradients.and_then(|gradients| self.gradients_of(gradients)).filter(|_| is_norm);
        let Some((group, gradients)) = group.zip(gradients) else {
            reject!(Reduction, "only a group's whole gradients are squared, and only into the norm");
        };
        self.add_to(norm, Phase::Reduce)?;
        self.finished(gradients)?;
        let again = std::mem::replace(&mut self.progress[group].counted, true);
        ensure!(!again, Reduction, "`{}` counts twice in the norm", self.name(gradients));
        Ok(())
    }
}
