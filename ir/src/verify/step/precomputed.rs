//! Values that are computed from weights between the steps, and only read in the passes.

use super::{Bound, Holds, Step};
use crate::verify::Phase;
use crate::verify::body::Slot;
use crate::verify::fault::{Checked, ensure, reject};
use crate::verify::memory::Owner;

impl Step<'_> {
    /// A call that writes such a value writes no other kind, and reads only the current weights. What it
    /// `patched` was precomputed before.
    pub(super) fn precompute<'a>(
        &mut self,
        slots: impl Iterator<Item = (Bound, &'a Slot<'a>)>,
        patched: &[Bound],
    ) -> Checked {
        let (written, read): (Vec<_>, Vec<_>) = slots.partition(|(_, used)| used.writes);
        let mut trains = false;
        for (Bound { buffer, .. }, _) in read.iter().chain(&written).filter(|(_, used)| used.reads) {
            if matches!(self.holds[buffer.0], Holds::Precomputed { .. })
                && patched.iter().any(|it| it.buffer == *buffer)
            {
                continue;
            }
            let Holds::Weights { group, updated } = self.holds[buffer.0] else {
                reject!(Update, "`{}` holds no weights to compute from", self.name(*buffer));
            };
            let trainable = self.plan.groups[group].state.is_some();
            let current = !trainable || updated == (self.phase == Phase::Update);
            ensure!(current, Update, "`{}` is computed from before its update", self.name(*buffer));
            trains |= trainable;
        }
        for (Bound { buffer, .. }, _) in written {
            let may =
                self.owners[buffer.0] == Some(Owner::Programs) && matches!(self.phase, Phase::Prepare | Phase::Update);
            ensure!(may, ReadOnly, "`{}` is written outside its update", self.name(buffer));
            self.holds[buffer.0] = Holds::Precomputed { trains, stale: false };
        }
        Ok(())
    }
}
