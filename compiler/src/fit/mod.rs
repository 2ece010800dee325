//! The search behind `Auto`: the fastest plan, by the cost model, that fits the budget.

mod generation;
mod ladder;
mod stages;

use std::rc::Rc;

use ftc_ir::plan::Strategy;
use ftc_ir::units::bytes;
use ftc_ir::{Diagnostic, Result};
use ladder::{Ladder, Rungs};

use crate::cost::{Estimate, TransferCost, estimate, transfer_costs};
use crate::hardware::Hardware;
use crate::passes::compiled_blocks::{BodyForm, CompiledBlocks, TrainingCode};
use crate::passes::layout::{Layout, OnHost, Placement};
use crate::passes::precompute::Precompute;
use crate::passes::recompute::Keep;
use crate::passes::schedule::{Code, Keeping, schedule};
use crate::passes::wrap::{self, Cuts, Unit};
use crate::reserves::Reserves;
use crate::spec::{self, Spec, Wrap};

/// A unit may take this fraction of the budget. Two are present at once.
const UNITS_IN_BUDGET: usize = 32;
/// A coarser cut takes more memory, so it must leave at most this share of the step.
const COARSER_STEP: f64 = 0.999;
/// Tiles change roundings and offloading pins host memory, so for speed alone they must leave at most this share.
const WORTHWHILE_STEP: f64 = 0.98;
/// Far above any machine's memory, and low enough that no offset overflows.
const MAX_PASS_BYTES: usize = 1 << 56;

/// All that the search settles before it climbs a ladder.
#[derive(Clone, Debug)]
struct Attempt {
    placement: Placement,
    form: BodyForm,
    units: Rc<Vec<Unit>>,
    ladder: Ladder,
}

/// What one way to run the job would cost.
#[derive(Debug)]
pub(crate) struct Trial {
    attempt: Attempt,
    layout: Rc<Layout>,
    keeping: Keeping,
    seconds: f64,
    pub peak: usize,
    /// The part of a training pass's peak that does not outlast it.
    transient: usize,
    /// Of one node.
    pub host: usize,
}

/// The way that the search chose, scheduled and placed.
#[derive(Debug)]
pub(crate) struct Candidate {
    pub units: Rc<Vec<Unit>>,
    pub layout: Rc<Layout>,
    pub form: BodyForm,
    pub keeping: Keeping,
    pub code: Code,
    pub estimate: Estimate,
    pub peak: usize,
}

/// What the search tried, for the plan's explanation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tried {
    pub placement: Placement,
    pub form: BodyForm,
    pub units: usize,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
    Fits {
        seconds: f64,
    },
    /// Too big on its first rung, and even so slower than one that fits: it takes this long.
    Slower {
        seconds: f64,
    },
    TooBig {
        peak: usize,
    },
}

impl Verdict {
    /// The faster, or else the smaller.
    pub fn better(self, other: Self) -> Self {
        let distance = |verdict| match verdict {
            Self::Fits { seconds } | Self::Slower { seconds } => (0, seconds),
            Self::TooBig { peak } => (peak, 0.0),
        };
        if distance(other) < distance(self) { other } else { self }
    }
}

/// How far a search has come.
#[derive(Default)]
struct Standing {
    best: Option<Trial>,
    /// Of those that do not fit.
    nearest: Option<Trial>,
    tried: Vec<Tried>,
}

pub(crate) enum Fit {
    Found(Box<Candidate>, Vec<Tried>),
    /// The trial that came nearest.
    TooBig(Trial),
}

#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub spec: &'a Spec,
    pub hardware: &'a Hardware,
    pub compiled: &'a CompiledBlocks,
    pub reserves: &'a Reserves,
    /// The rows of a tile that it may choose, most first. `None` is the whole pass.
    pub tiles: &'a [Option<usize>],
}

impl Trial {
    fn recomputes(&self) -> bool {
        self.keeping.keeps.iter().any(|keep| *keep != Keep::All)
    }
}

impl Search<'_> {
    pub fn run(&self) -> Result<Fit> {
        self.check_pass()?;
        let (mut standing, cuts) = (Standing::default(), self.cuts()?);
        for stage in self.stages() {
            if standing.best.as_ref().is_some_and(|best| !stage.competes || !best.recomputes()) {
                break;
            }
            let to_beat = standing.best.as_ref().map_or(f64::INFINITY, |best| WORTHWHILE_STEP * best.seconds);
            let attempts = self.attempts(&stage.ways, cuts.as_ref())?;
            attempts.iter().for_each(|attempt| self.try_one(attempt, 1.0, to_beat, &mut standing));
            // Only the fastest tries tiles, unless nothing fits without them.
            let attempts = standing
                .best
                .as_ref()
                .map_or(attempts, |best| Vec::from_iter(best.recomputes().then(|| best.attempt.clone())));
            for &tile_rows in &self.tiles[1..] {
                let to_beat = standing.best.as_ref().map_or(to_beat, |best| WORTHWHILE_STEP * best.seconds);
                for attempt in &attempts {
                    let tiled = Attempt { form: BodyForm { tile_rows, ..attempt.form }, ..attempt.clone() };
                    self.try_one(&tiled, 1.0, to_beat, &mut standing);
                }
                // Smaller tiles are slower, and save little more.
                if standing.best.as_ref().is_some_and(|best| best.attempt.form.tile_rows != tile_rows) {
                    break;
                }
            }
        }
        if let (Some(cuts), Some(best)) = (&cuts, &standing.best) {
            self.try_coarser(cuts, &best.attempt.clone(), &mut standing);
        }
        Ok(match standing {
            Standing { best: Some(best), tried, .. } => Fit::Found(Box::new(self.candidate(best)), tried),
            Standing { nearest, .. } => Fit::TooBig(self.nearer(nearest, self.least()?)),
        })
    }

    /// The cuts' own price is rough, so the winner tries coarser ones for as long as they are faster.
    fn try_coarser(&self, cuts: &Cuts, winner: &Attempt, standing: &mut Standing) {
        if !winner.placement.moves_units() || matches!(winner.ladder, Ladder::Stream { .. }) {
            return;
        }
        for units in self.coarser_wraps(winner.placement, cuts).map(Rc::new) {
            self.try_one(
                &Attempt { units: Rc::clone(&units), ..winner.clone() },
                COARSER_STEP,
                f64::INFINITY,
                standing,
            );
            if standing.best.as_ref().is_none_or(|best| best.attempt.units.len() != units.len()) {
                break;
            }
        }
    }

    /// It wins if it fits, takes less than `share` of the best one's time, and less than `limit`.
    fn try_one(&self, attempt: &Attempt, share: f64, limit: f64, Standing { best, nearest, tried }: &mut Standing) {
        let to_beat = best.as_ref().map_or(limit, |best| limit.min(share * best.seconds));
        let verdict = match Rungs::new(self, attempt).lowest_that_fits(to_beat) {
            Err(seconds) => Verdict::Slower { seconds },
            Ok(trial @ Trial { seconds, .. }) if trial.peak <= self.hardware.budget && self.fits_host(&trial) => {
                *best = best.take().filter(|_| to_beat <= seconds).or(Some(trial));
                Verdict::Fits { seconds }
            }
            Ok(trial @ Trial { peak, .. }) => {
                *nearest = Some(self.nearer(nearest.take(), trial));
                Verdict::TooBig { peak }
            }
        };
        tried.push(Tried { placement: attempt.placement, form: attempt.form, units: attempt.units.len(), verdict });
    }

    /// One that only the host cannot hold is nearer than any that is too big for the device.
    fn nearer(&self, known: Option<Trial>, trial: Trial) -> Trial {
        let distance = |trial: &Trial| match trial.peak <= self.hardware.budget {
            true => (0, trial.host),
            false => (1 + usize::from(!self.fits_host(trial)), trial.peak),
        };
        known.filter(|known| distance(known) <= distance(&trial)).unwrap_or(trial)
    }

    /// The trial that takes the least of the device, among the leanest few that the host can hold.
    pub fn least(&self) -> Result<Trial> {
        self.check_pass()?;
        let (cuts, tile_rows, mut least) = (self.cuts()?, self.tiles[self.tiles.len() - 1], None::<Trial>);
        for (on_host, ladder) in self.stages().into_iter().flat_map(|stage| stage.ways).rev() {
            for (placement, precompute) in self.placements(on_host).filter(|(_, level)| *level < Precompute::All) {
                let (form, units) =
                    (BodyForm { precompute, tile_rows }, Rc::new(self.finest(placement, cuts.as_ref())?));
                let trial = Rungs::new(self, &Attempt { placement, form, units, ladder }).smallest();
                let size = |trial: &Trial| {
                    (!self.fits_host(trial), if self.fits_host(trial) { trial.peak } else { trial.host })
                };
                least = least.filter(|least| size(least) <= size(&trial)).or(Some(trial));
            }
            if least.as_ref().is_some_and(|least| self.fits_host(least)) {
                break;
            }
        }
        least.ok_or_else(|| Diagnostic::bug("there is no way to place the job"))
    }

    /// The same search under another budget.
    pub fn within(&self, budget: usize) -> Result<Fit> {
        Search { hardware: &Hardware { budget, ..self.hardware.clone() }, ..*self }.run()
    }

    /// Sizes that are each within their limit can still have an absurd product.
    fn check_pass(&self) -> Result<()> {
        let needs = (0..self.compiled.lowered.blocks.len()).map(|block| {
            let TrainingCode { forward, backward, kept_bytes } =
                &*self.compiled.training(block, BodyForm::PLAIN, Keep::All);
            kept_bytes + forward.body.frame_bytes + backward.as_ref().map_or(0, |routine| routine.body.frame_bytes)
        });
        if needs.fold(0, usize::saturating_add) <= MAX_PASS_BYTES {
            return Ok(());
        }
        let cause = format!("a pass through this model would compute over {} of values", bytes(MAX_PASS_BYTES));
        let remedy = "check the sizes in its config.json, and lower `data.max_len` or `train.micro_batch`";
        Err(Diagnostic::new(cause, remedy).in_field("model.source"))
    }

    /// Simplest first, which wins a tie.
    fn attempts(&self, ways: &[(OnHost, Ladder)], cuts: Option<&Cuts>) -> Result<Vec<Attempt>> {
        let mut attempts = Vec::new();
        for &(on_host, ladder) in ways {
            for (placement, precompute) in self.placements(on_host) {
                let (form, mut wraps) =
                    (BodyForm { precompute, tile_rows: self.tiles[0] }, vec![self.finest(placement, cuts)?]);
                // The finest takes the least memory, which may save more in recomputation than the cheapest's transfers do.
                if let Some(cuts) = cuts.filter(|_| placement.moves_units() && !matches!(ladder, Ladder::Stream { .. }))
                {
                    wraps.insert(0, cuts.cheapest(transfer_costs(self.hardware, placement)));
                }
                wraps.dedup_by_key(|units| units.len());
                attempts.extend(wraps.into_iter().map(|units| Attempt {
                    placement,
                    form,
                    units: Rc::new(units),
                    ladder,
                }));
            }
        }
        Ok(attempts)
    }

    fn placements(&self, on_host: OnHost) -> impl Iterator<Item = (Placement, Precompute)> {
        self.strategies().into_iter().flat_map(move |strategy| {
            let placement = Placement { strategy, ranks: self.hardware.ranks, on_host };
            let is_at_hand = on_host.units == 0 && !placement.shards_weights();
            let levels = self.compiled.levels().filter(move |level| is_at_hand || *level == Precompute::Nothing);
            levels.map(move |level| (placement, level))
        })
    }

    fn strategies(&self) -> Vec<Strategy> {
        let (ranks, group) = (self.hardware.ranks, self.hardware.ranks / self.hardware.nodes);
        match self.spec.sharding.strategy {
            spec::Strategy::Auto if ranks == 1 => vec![Strategy::Replicate],
            spec::Strategy::Auto => {
                let by_node = (1 < group && group < ranks).then_some(Strategy::Hybrid { group });
                [Strategy::Replicate, Strategy::GradOp].into_iter().chain(by_node).chain([Strategy::Full]).collect()
            }
            spec::Strategy::Replicate => vec![Strategy::Replicate],
            spec::Strategy::GradOp => vec![Strategy::GradOp],
            spec::Strategy::Full => vec![Strategy::Full],
            spec::Strategy::Hybrid { group } => vec![Strategy::Hybrid { group }],
        }
    }

    /// `None` if the spec leaves no choice of units, or if no unit can move.
    fn cuts(&self) -> Result<Option<Cuts<'_>>> {
        let mut placements =
            self.stages().into_iter().flat_map(|stage| stage.ways).flat_map(|way| self.placements(way.0));
        let (CompiledBlocks { lowered, settings, .. }, limit) = (self.compiled, self.hardware.budget / UNITS_IN_BUDGET);
        (placements.any(|(placement, _)| self.needs_units(placement)) && self.spec.sharding.wrap == Wrap::Auto)
            .then(|| Cuts::new(lowered, settings.compute, limit))
            .transpose()
    }

    /// Muon holds the directions of a whole group at once.
    fn needs_units(&self, placement: Placement) -> bool {
        placement.moves_units() || self.compiled.settings.optimizers.muon.is_some()
    }

    /// The units that take the least memory.
    fn finest(&self, placement: Placement, cuts: Option<&Cuts>) -> Result<Vec<Unit>> {
        Ok(match (&self.spec.sharding.wrap, cuts.filter(|_| self.needs_units(placement))) {
            (Wrap::Classes(classes), _) => wrap::by_class(&self.compiled.lowered, classes)?,
            (Wrap::Auto, Some(cuts)) => cuts.finest(),
            (Wrap::Auto, None) => wrap::whole(&self.compiled.lowered),
        })
    }

    /// The cuts that would be cheapest if transfers took ever longer to start.
    fn coarser_wraps(&self, placement: Placement, cuts: &Cuts) -> impl Iterator<Item = Vec<Unit>> {
        let costs = transfer_costs(self.hardware, placement);
        let cheapest =
            move |times: f64| cuts.cheapest(costs.map(|cost| TransferCost { fixed: cost.fixed * times, ..cost }));
        let mut fewest = cheapest(1.0).len();
        let is_coarser = move |units: &Vec<Unit>| units.len() < std::mem::replace(&mut fewest, units.len());
        [4.0, 16.0, 256.0, 1e9].into_iter().map(cheapest).filter(is_coarser)
    }

    fn layout(&self, placement: Placement, units: &[Unit]) -> Layout {
        Layout::new(&self.compiled.lowered, units, placement, &self.compiled.settings)
    }

    fn fits_host(&self, trial: &Trial) -> bool {
        self.hardware.host_budget.is_none_or(|budget| trial.host <= budget)
    }

    /// The step and the peak, as far as `code` has the programs.
    fn price(&self, code: &mut Code, layout: &Layout) -> (Estimate, usize) {
        (code.memory.reserves, code.memory.host_reserves) = (self.reserves.device.clone(), self.reserves.host.clone());
        let estimate = estimate(code, self.hardware, layout.placement.shards(), self.spec.train.accumulate);
        (estimate, code.memory.peak(&self.hardware.device))
    }

    fn candidate(
        &self,
        Trial { attempt: Attempt { units, form, .. }, layout, keeping, peak: tried, .. }: Trial,
    ) -> Candidate {
        let mut code = schedule(self.compiled, &layout, form, &keeping);
        let (estimate, peak) = self.price(&mut code, &layout);
        debug_assert_eq!(peak, tried);
        Candidate { units, layout, form, keeping, code, estimate, peak }
    }
}
