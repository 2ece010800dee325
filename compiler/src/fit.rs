//! The search behind `Auto`: the fastest plan, by the cost model, that fits the budget.

use std::rc::Rc;

use ftc_ir::plan::{Device, Strategy};
use ftc_ir::units::bytes;
use ftc_ir::{Diagnostic, Result};

use crate::cost::{Estimate, TransferCost, estimate, transfer_costs};
use crate::hardware::Hardware;
use crate::passes::compiled_blocks::{CompiledBlocks, TrainingCode};
use crate::passes::layout::{Layout, Placement};
use crate::passes::precompute::Precompute;
use crate::passes::recompute::Keep;
use crate::passes::schedule::{Code, schedule, schedule_training_pass};
use crate::passes::wrap::{self, Cuts, Unit};
use crate::spec::{self, Offload, Recompute, Spec, Wrap};

/// A unit may take this fraction of the budget. Two are present at once.
const UNITS_IN_BUDGET: usize = 32;
/// A coarser cut takes more memory, so it must leave at most this share of the step.
const COARSER_STEP: f64 = 0.999;
const AIMED_TRIES: usize = 5;
/// Far above any machine's memory, and low enough that no offset overflows.
const MAX_PASS_BYTES: usize = 1 << 56;

/// What one way to run the job would cost.
#[derive(Debug)]
pub(crate) struct Trial {
    units: Rc<Vec<Unit>>,
    layout: Rc<Layout>,
    keeps: Vec<Keep>,
    seconds: f64,
    pub peak: usize,
    /// The host arenas of one node.
    pub host: usize,
}

/// The way that the search chose, scheduled and placed.
#[derive(Debug)]
pub(crate) struct Candidate {
    pub units: Rc<Vec<Unit>>,
    pub layout: Rc<Layout>,
    pub keeps: Vec<Keep>,
    pub code: Code,
    pub estimate: Estimate,
    pub peak: usize,
}

/// A placement and a number of units that the search tried, for the plan's explanation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tried {
    pub placement: Placement,
    pub units: usize,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
    Fits {
        seconds: f64,
    },
    /// Too big with no recomputation, and even so slower than one that fits: it takes this long.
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

impl Fit {
    pub fn peak(&self) -> usize {
        match self {
            Self::Found(candidate, _) => candidate.peak,
            Self::TooBig(nearest) => nearest.peak,
        }
    }
}

pub(crate) struct Search<'a> {
    pub spec: &'a Spec,
    pub hardware: &'a Hardware,
    pub compiled: &'a CompiledBlocks,
    pub reserves: &'a [(String, usize)],
}

impl Search<'_> {
    pub fn run(&self) -> Result<Fit> {
        self.check_pass()?;
        let (mut standing, cuts) = (Standing::default(), self.cuts()?);
        // Offloading pins host memory whose size is unknown here, so it is the last resort, not a way to gain speed.
        for offload in self.offloads() {
            for placement in self.placements(offload) {
                self.wraps(placement, cuts.as_ref())?
                    .into_iter()
                    .for_each(|units| self.try_one(placement, units, 1.0, &mut standing));
            }
            let Some(placement) = standing.best.as_ref().map(|best| best.layout.placement) else { continue };
            // The cuts' own price is rough, so the winner tries coarser ones for as long as they are faster.
            for units in
                cuts.iter().filter(|_| placement.moves_units()).flat_map(|cuts| self.coarser_wraps(placement, cuts))
            {
                let count = units.len();
                self.try_one(placement, units, COARSER_STEP, &mut standing);
                if standing.best.as_ref().is_none_or(|best| best.units.len() != count) {
                    break;
                }
            }
            break;
        }
        Ok(match standing {
            Standing { best: Some(best), tried, .. } => Fit::Found(Box::new(self.candidate(best)), tried),
            Standing { nearest, .. } => Fit::TooBig(nearest.expect("with none to beat, every placement gives a trial")),
        })
    }

    /// It wins if it fits, and takes less than `share` of the best one's time.
    fn try_one(
        &self,
        placement: Placement,
        units: Vec<Unit>,
        share: f64,
        Standing { best, nearest, tried }: &mut Standing,
    ) {
        let (count, to_beat) = (units.len(), best.as_ref().map_or(f64::INFINITY, |best| share * best.seconds));
        let verdict = match self.least_recomputation(placement, &Rc::new(units), to_beat) {
            Err(seconds) => Verdict::Slower { seconds },
            Ok(trial @ Trial { seconds, .. }) if self.fits(&trial) => {
                *best = best.take().filter(|_| to_beat <= seconds).or(Some(trial));
                Verdict::Fits { seconds }
            }
            Ok(trial @ Trial { peak, .. }) => {
                let distance = |trial: &Trial| (!self.fits_host(trial), trial.peak);
                *nearest = nearest.take().filter(|nearest| distance(nearest) <= distance(&trial)).or(Some(trial));
                Verdict::TooBig { peak }
            }
        };
        tried.push(Tried { placement, units: count, verdict });
    }

    /// The same search under another budget.
    pub fn within(&self, budget: usize) -> Result<Fit> {
        Search { hardware: &Hardware { budget, ..self.hardware.clone() }, ..*self }.run()
    }

    /// Sizes that are each within their limit can still have an absurd product.
    fn check_pass(&self) -> Result<()> {
        let needs = (0..self.compiled.lowered.blocks.len()).map(|block| {
            let TrainingCode { forward, backward, kept_bytes } =
                self.compiled.training(block, Precompute::Nothing, Keep::All);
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
    fn placements(&self, offload: bool) -> Vec<Placement> {
        let placements = self.strategies().into_iter().flat_map(|strategy| {
            self.compiled.levels().map(move |precompute| Placement {
                strategy,
                ranks: self.hardware.ranks,
                offload,
                precompute,
            })
        });
        placements.filter(|it| it.precompute == Precompute::Nothing || !(it.offload || it.shards_weights())).collect()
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

    fn offloads(&self) -> Vec<bool> {
        match (self.spec.sharding.offload, &self.hardware.device) {
            (Offload::Never, _) | (Offload::Auto, Device::Cpu) => vec![false],
            (Offload::Auto, Device::Cuda { .. }) => vec![false, true],
            (Offload::Params, _) => vec![true],
        }
    }

    /// `None` if the spec leaves no choice of units, or if no unit can move.
    fn cuts(&self) -> Result<Option<Cuts<'_>>> {
        let moves =
            self.offloads().into_iter().flat_map(|offload| self.placements(offload)).any(Placement::moves_units);
        let (CompiledBlocks { lowered, settings, .. }, limit) = (self.compiled, self.hardware.budget / UNITS_IN_BUDGET);
        (moves && self.spec.sharding.wrap == Wrap::Auto)
            .then(|| Cuts::new(lowered, settings.compute, limit))
            .transpose()
    }

    /// The cut whose transfers cost least, and the finest, whose memory may save more in recomputation.
    fn wraps(&self, placement: Placement, cuts: Option<&Cuts>) -> Result<Vec<Vec<Unit>>> {
        let mut wraps = match (&self.spec.sharding.wrap, cuts.filter(|_| placement.moves_units())) {
            (Wrap::Classes(classes), _) => vec![wrap::by_class(&self.compiled.lowered, classes)?],
            (Wrap::Auto, Some(cuts)) => vec![cuts.cheapest(transfer_costs(self.hardware, placement)), cuts.finest()],
            (Wrap::Auto, None) => vec![wrap::whole(&self.compiled.lowered)],
        };
        wraps.dedup_by_key(|units| units.len());
        Ok(wraps)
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
        let CompiledBlocks { lowered, settings, .. } = self.compiled;
        Layout::new(&lowered.inventory.tensors, units, placement, settings.compute, settings.optimizer.moments())
    }

    fn fits_host(&self, trial: &Trial) -> bool {
        self.hardware.host_budget.is_none_or(|budget| trial.host <= budget)
    }

    fn fits(&self, trial: &Trial) -> bool {
        trial.peak <= self.hardware.budget && self.fits_host(trial)
    }

    /// The lowest rung that fits, or else the smallest trial; only its seconds if even the lowest rung is too slow.
    ///
    /// Each rung has one more block keep less: first every block goes from all to products, then to its input. The
    /// earliest blocks go first, as theirs are the activations that live longest.
    fn least_recomputation(
        &self,
        placement: Placement,
        units: &Rc<Vec<Unit>>,
        to_beat: f64,
    ) -> std::result::Result<Trial, f64> {
        let (lowered, layout) = (&self.compiled.lowered, Rc::new(self.layout(placement, units)));
        let blocks = 0..lowered.blocks.len();
        let keepers: Vec<usize> = blocks
            .filter(|block| self.compiled.training(*block, placement.precompute, Keep::All).kept_bytes > 0)
            .collect();
        let (beside, beside_peak) = self.price(&mut schedule(self.compiled, &layout, &[]), &layout);
        let on_rung = |rung: usize| {
            let mut keeps = vec![Keep::All; lowered.blocks.len()];
            for (order, block) in keepers.iter().enumerate() {
                keeps[*block] = Keep::LEVELS[usize::from(order < rung) + usize::from(keepers.len() + order < rung)];
            }
            let mut code = schedule_training_pass(self.compiled, &layout, &keeps);
            let (passes, peak) = self.price(&mut code, &layout);
            Trial {
                units: Rc::clone(units),
                layout: Rc::clone(&layout),
                keeps,
                seconds: passes.seconds + beside.seconds,
                peak: peak.max(beside_peak),
                host: code.memory.host_arena.saturating_mul(self.hardware.ranks / self.hardware.nodes),
            }
        };

        let top = 2 * keepers.len();
        let (mut low, mut high) = match self.spec.train.recompute {
            Recompute::Auto => (0, top),
            Recompute::Never => (0, 0),
            Recompute::Layers => (top, top),
        };
        let lowest = on_rung(low);
        if self.fits(&lowest) || low == high {
            return Ok(lowest);
        }
        if lowest.seconds >= to_beat {
            return Err(lowest.seconds);
        }
        let mut best = on_rung(high);
        if !self.fits(&best) {
            return Ok(if lowest.peak < best.peak { lowest } else { best });
        }
        // The peak falls nearly in a line on each half of the ladder, so after one halving a few aimed tries find
        // the rung, however many there are. Halving takes over where they do not.
        let (mut low_peak, mut tries) = (lowest.peak, 0);
        while high - low > 1 {
            let (excess, fall) = ((low_peak - self.hardware.budget) as u128, (low_peak - best.peak) as u128);
            let aimed = (low + (excess * (high - low) as u128).div_ceil(fall) as usize).min(high - 1);
            let rung = if (1..=AIMED_TRIES).contains(&tries) { aimed } else { low.midpoint(high) };
            match on_rung(rung) {
                trial if self.fits(&trial) => (best, high) = (trial, rung),
                trial => (low_peak, low) = (trial.peak, rung),
            }
            tries += 1;
        }
        Ok(best)
    }

    /// The step and the peak, as far as `code` has the programs.
    fn price(&self, code: &mut Code, layout: &Layout) -> (Estimate, usize) {
        code.memory.reserves = self.reserves.to_vec();
        let estimate = estimate(code, self.hardware, layout.placement.shards(), self.spec.train.accumulate);
        (estimate, code.memory.peak(&self.hardware.device))
    }

    fn candidate(&self, Trial { units, layout, keeps, peak: tried, .. }: Trial) -> Candidate {
        let mut code = schedule(self.compiled, &layout, &keeps);
        let (estimate, peak) = self.price(&mut code, &layout);
        debug_assert_eq!(peak, tried);
        Candidate { units, layout, keeps, code, estimate, peak }
    }
}
