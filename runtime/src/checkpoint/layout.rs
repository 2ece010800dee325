//! Which elements of which parameters a rank holds, and where.

use std::collections::BTreeMap;
use std::ops::Range;

use ftc_ir::op::MomentFormat;
use ftc_ir::plan::{BufferId, Storage};
use ftc_ir::{Plan, Result};

use super::identity::different_job;
use super::manifest::Manifest;
use crate::window::Window;

pub struct Layout<'a> {
    pub shard: usize,
    /// Every trainable parameter, by name.
    pub holdings: BTreeMap<&'a str, Holding>,
}

/// A rank's part of one parameter.
pub struct Holding {
    total: usize,
    /// In the masters. The moments are laid out alike.
    pub window: Window,
    /// The masters, then the moments.
    pub arrays: Vec<(BufferId, MomentFormat)>,
}

impl Holding {
    pub fn formats(&self) -> Vec<MomentFormat> {
        self.arrays.iter().map(|(_, format)| *format).collect()
    }

    /// Where in a buffer of this format some held elements lie. They start on a block.
    pub fn bytes(&self, format: MomentFormat, elements: &Range<usize>) -> Range<usize> {
        let start = format.bytes(self.window.offset(elements.start) / size_of::<f32>());
        start..start + format.bytes(elements.len())
    }
}

/// The bytes in the shards of one of the plan's checkpoints.
pub fn size(plan: &Plan) -> usize {
    let bytes = |holding: &Holding| holding.arrays.iter().map(|(_, format)| format.bytes(holding.total)).sum::<usize>();
    Layout::of(plan, 0).holdings.values().map(bytes).sum()
}

impl<'a> Layout<'a> {
    pub fn of(plan: &'a Plan, rank: usize) -> Self {
        let shard = rank % plan.target.shards();
        let holdings = plan.parameters.iter().filter_map(|parameter| {
            let Storage::Dense(member) = parameter.storage else { return None };
            let (state, total) = (plan.groups[member.group.0].state.as_ref()?, parameter.elements());
            let moments = state.moments.iter().map(|moment| (*moment, state.moment_format));
            let arrays = [(state.masters, MomentFormat::F32)].into_iter().chain(moments).collect();
            let holding = Holding { total, window: Window::of(plan, member, total, shard), arrays };
            Some((parameter.name.as_str(), holding))
        });
        Self { shard, holdings: holdings.collect() }
    }

    /// The most values for one element: its master and its moments.
    pub fn states(&self) -> usize {
        self.holdings.values().map(|holding| holding.arrays.len()).max().unwrap_or(1)
    }

    /// Refuses a checkpoint that does not hold exactly this job's state.
    pub fn admit(&self, manifest: &Manifest) -> Result<()> {
        let differs = |what: &str, then: usize, now: usize| {
            if then == now {
                return Ok(());
            }
            Err(different_job(&format!("\n  {what}: {then} in the checkpoint, {now} now")))
        };
        differs("the optimizer's values for each weight", manifest.states, self.states())?;
        let saved = manifest.sizes().unwrap_or_default();
        saved.keys().chain(self.holdings.keys()).try_for_each(|name| {
            let now = self.holdings.get(name).map_or(0, |holding| holding.total);
            differs(&format!("trained elements of {name}"), saved.get(name).copied().unwrap_or(0), now)
        })?;
        manifest.shards.iter().flatten().try_for_each(|piece| {
            let now = self.holdings.get(piece.parameter.as_str()).map(Holding::formats).unwrap_or_default();
            match manifest.formats(piece).eq(now) {
                true => Ok(()),
                false => Err(different_job(&format!("\n  the optimizer's state for {}", piece.parameter))),
            }
        })
    }
}
