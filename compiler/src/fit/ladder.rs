//! One way to save memory, as steps that each save a little more and take a little longer, and the first that fits.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::rc::Rc;

use super::{Attempt, Search, Trial};
use crate::passes::layout::{Layout, Placement};
use crate::passes::recompute::Keep;
use crate::passes::schedule::{Keeping, schedule, schedule_training_pass};
use crate::spec::Recompute;

const AIMED_TRIES: usize = 5;

/// What one more rung does. The earliest blocks go first, as theirs are the activations that live longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ladder {
    /// A block keeps one level less. With `offloads`, all keep theirs on the host.
    Recompute { offloads: bool },
    /// A block keeps this level on the host, and not on the device.
    Offload(Keep),
    /// A unit's weights rest on the host. All blocks keep the least.
    Stream { offloads: bool },
}

/// The part of a trial that does not depend on what the blocks keep.
struct Rest {
    layout: Rc<Layout>,
    seconds: f64,
    device_arena: usize,
}

pub(super) struct Rungs<'a> {
    search: &'a Search<'a>,
    attempt: &'a Attempt,
    /// The blocks that have something to keep.
    keepers: Vec<usize>,
    /// As of the last rung.
    rest: RefCell<Option<Rest>>,
}

impl<'a> Rungs<'a> {
    pub fn new(search: &'a Search<'a>, attempt: &'a Attempt) -> Self {
        let keeps = |block: &usize| search.compiled.training(*block, attempt.form, Keep::All).kept_bytes > 0;
        let keepers = (0..search.compiled.lowered.blocks.len()).filter(keeps).collect();
        Self { search, attempt, keepers, rest: RefCell::default() }
    }

    /// The rungs of recomputation that the spec allows.
    fn recomputations(&self) -> RangeInclusive<usize> {
        let top = (Keep::LEVELS.len() - 1) * self.keepers.len();
        match self.search.spec.train.recompute {
            Recompute::Auto => 0..=top,
            Recompute::Never => 0..=0,
            Recompute::Layers => top..=top,
        }
    }

    fn all(&self) -> RangeInclusive<usize> {
        match self.attempt.ladder {
            Ladder::Recompute { .. } => self.recomputations(),
            Ladder::Offload(_) => 1..=self.search.compiled.lowered.blocks.len(),
            Ladder::Stream { .. } => 1..=self.attempt.units.len(),
        }
    }

    /// Ascending: where the peak stops falling in a line. The last is the top.
    fn bends(&self) -> Vec<usize> {
        let (all, level) = (self.all(), self.keepers.len());
        let levels = (1..Keep::LEVELS.len() - 1).map(|count| count * level);
        let is_recomputing = matches!(self.attempt.ladder, Ladder::Recompute { .. });
        levels.filter(|rung| is_recomputing && rung > all.start() && rung < all.end()).chain([*all.end()]).collect()
    }

    /// Where the peak may be lower than at the next bend. The last block to keep less needs the largest frame beside
    /// all that the others keep, and the last units to leave need the largest buffers.
    fn dips(&self) -> Vec<usize> {
        let dips = match self.attempt.ladder {
            Ladder::Recompute { .. } => self.bends().into_iter().map(|bend| bend.saturating_sub(1)).collect(),
            Ladder::Offload(_) => Vec::new(),
            Ladder::Stream { .. } => vec![self.all().end().saturating_sub(2)],
        };
        dips.into_iter().filter(|rung| rung > self.all().start()).collect()
    }

    fn choices(&self, rung: usize) -> (Placement, Keeping) {
        let (mut placement, everyone) = (self.attempt.placement, |offloads| if offloads { usize::MAX } else { 0 });
        let (recomputation, offloaded) = match self.attempt.ladder {
            Ladder::Recompute { offloads } => (rung, everyone(offloads)),
            Ladder::Offload(keep) => (keep as usize * self.keepers.len(), rung),
            Ladder::Stream { offloads } => {
                placement.on_host.units = rung;
                (*self.recomputations().end(), everyone(offloads))
            }
        };
        let (mut keeps, count) = (vec![Keep::All; self.search.compiled.lowered.blocks.len()], self.keepers.len());
        for (order, block) in self.keepers.iter().enumerate() {
            keeps[*block] = Keep::LEVELS[recomputation / count + usize::from(order < recomputation % count)];
        }
        (placement, Keeping { keeps, offloaded })
    }

    pub fn trial(&self, rung: usize) -> Trial {
        let (Self { search, attempt, .. }, (placement, keeping)) = (self, self.choices(rung));
        let mut rest = self.rest.borrow_mut();
        rest.take_if(|rest| rest.layout.placement != placement);
        let Rest { layout, seconds, device_arena } = rest.get_or_insert_with(|| {
            let layout = Rc::new(search.layout(placement, &attempt.units));
            let mut code = schedule(search.compiled, &layout, attempt.form, &Keeping::default());
            Rest { seconds: search.price(&mut code, &layout).0.seconds, device_arena: code.memory.device_arena, layout }
        });
        let mut code = schedule_training_pass(search.compiled, layout, attempt.form, &keeping);
        code.memory.device_arena = code.memory.device_arena.max(*device_arena);
        let (passes, peak) = search.price(&mut code, layout);
        let transient = code.memory.at_peak.iter().filter(|(kind, _)| !kind.persists()).map(|(_, bytes)| bytes).sum();
        Trial {
            attempt: Attempt::clone(attempt),
            layout: Rc::clone(layout),
            keeping,
            seconds: passes.seconds + *seconds,
            peak,
            transient,
            host: code.memory.on_host().saturating_mul(search.hardware.ranks / search.hardware.nodes),
        }
    }

    pub fn smallest(&self) -> Trial {
        let is_recomputing = matches!(self.attempt.ladder, Ladder::Recompute { .. });
        let rungs = [self.dips(), self.bends()].concat().into_iter().chain(is_recomputing.then(|| *self.all().start()));
        rungs.map(|rung| self.trial(rung)).min_by_key(|trial| trial.peak).expect("the top is a bend")
    }

    /// The lowest rung that fits the device, or else the smallest that was tried. Only seconds, once a rung that is too
    /// big is also too slow.
    pub fn lowest_that_fits(&self, to_beat: f64) -> Result<Trial, f64> {
        let (budget, (start, top)) = (self.search.hardware.budget, self.all().into_inner());
        let mut nearest = self.trial(start);
        if nearest.peak <= budget || start == top {
            return Ok(nearest);
        }
        let mut too_big = vec![(start, nearest.peak, nearest.seconds)];
        for rung in [self.bends(), self.dips()].concat() {
            let &(low, low_peak, seconds) =
                too_big.iter().filter(|it| it.0 < rung).max_by_key(|it| it.0).unwrap_or(&too_big[0]);
            if seconds >= to_beat {
                return Err(seconds);
            }
            let trial = self.trial(rung);
            if trial.peak <= budget {
                return Ok(self.between((low, low_peak), (rung, trial)));
            }
            // No dip saves half of what the top has in flight.
            let is_hopeless = rung == top && trial.peak - trial.transient / 2 > budget;
            too_big.push((rung, trial.peak, trial.seconds));
            nearest = if trial.peak < nearest.peak { trial } else { nearest };
            if is_hopeless {
                break;
            }
        }
        Ok(nearest)
    }

    /// From a rung that is too big, with its peak, to one that fits. A few aimed tries find the first that fits, however
    /// many there are. Halving takes over where they do not.
    fn between(&self, (mut low, mut low_peak): (usize, usize), (mut high, mut best): (usize, Trial)) -> Trial {
        let (budget, mut tries) = (self.search.hardware.budget, 0);
        while high - low > 1 {
            let (excess, fall) = ((low_peak - budget) as u128, (low_peak - best.peak) as u128);
            let aimed = (low + (excess * (high - low) as u128).div_ceil(fall) as usize).min(high - 1);
            let rung = if tries < AIMED_TRIES { aimed } else { low.midpoint(high) };
            match self.trial(rung) {
                trial if trial.peak <= budget => (best, high) = (trial, rung),
                trial => (low_peak, low) = (trial.peak, rung),
            }
            tries += 1;
        }
        best
    }
}
