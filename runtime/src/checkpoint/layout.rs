//! Which elements of which parameters a rank holds, and where.

use std::collections::BTreeMap;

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
    pub buffers: Vec<BufferId>,
}

impl<'a> Layout<'a> {
    pub fn of(plan: &'a Plan, rank: usize) -> Self {
        let shard = rank % plan.target.shards();
        let holdings = plan.parameters.iter().filter_map(|parameter| {
            let Storage::Dense(member) = parameter.storage else { return None };
            let (state, total) = (plan.groups[member.group.0].state.as_ref()?, parameter.elements());
            let buffers = [state.masters].into_iter().chain(state.moments.iter().copied()).collect();
            let holding = Holding { total, window: Window::of(plan, member, total, shard), buffers };
            Some((parameter.name.as_str(), holding))
        });
        Self { shard, holdings: holdings.collect() }
    }

    /// Values for each element: its master and its moments.
    pub fn states(&self) -> usize {
        self.holdings.values().next().map_or(1, |holding| holding.buffers.len())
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
        })
    }
}
