//! The search behind `Auto`: the fastest plan, by the cost model, that fits the budget.

use std::rc::Rc;

use ftc_ir::plan::{Device, Strategy};
use ftc_ir::units::bytes;
use ftc_ir::{Diagnostic, Result};

use crate::cost::{Estimate, estimate};
use crate::hardware::Hardware;
use crate::passes::compiled_blocks::{CompiledBlocks, TrainingCode};
use crate::passes::layout::{Layout, Placement};
use crate::passes::recompute::Keep;
use crate::passes::schedule::{Code, schedule, schedule_training_pass};
use crate::passes::wrap::{self, Unit};
use crate::spec::{self, Offload, Recompute, Spec, Wrap};

/// A unit may take this fraction of the budget. Two are present at once.
const UNITS_IN_BUDGET: usize = 32;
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

/// How a placement fared, for the plan's explanation.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
    Fits {
        seconds: f64,
    },
    /// Slower than one that fits, even with no recomputation.
    Slower,
    TooBig {
        peak: usize,
    },
}

pub(crate) enum Fit {
    Found(Box<Candidate>, Vec<(Placement, Verdict)>),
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
        let (mut best, mut nearest, mut verdicts) = (None::<Trial>, None::<Trial>, Vec::new());
        let (staying, moving) = (self.wraps(false)?, self.wraps(true)?);
        // Offloading pins host memory whose size is unknown here, so it is the last resort, not a way to gain speed.
        for offload in self.offloads() {
            for strategy in self.strategies() {
                let placement = Placement { strategy, ranks: self.hardware.ranks, offload };
                let mut verdict = Verdict::Slower;
                for units in if placement.moves_units() { &moving } else { &staying } {
                    let to_beat = best.as_ref().map_or(f64::INFINITY, |best| best.seconds);
                    let Some(trial) = self.least_recomputation(placement, units, to_beat) else { continue };
                    if self.fits(&trial) {
                        verdict = Verdict::Fits { seconds: trial.seconds };
                        best = best.filter(|_| to_beat <= trial.seconds).or(Some(trial));
                        break;
                    }
                    verdict = Verdict::TooBig { peak: trial.peak };
                    let distance = |trial: &Trial| (!self.fits_host(trial), trial.peak);
                    nearest = nearest.filter(|nearest| distance(nearest) <= distance(&trial)).or(Some(trial));
                }
                verdicts.push((placement, verdict));
            }
            if let Some(best) = best {
                return Ok(Fit::Found(Box::new(self.candidate(best)), verdicts));
            }
        }
        Ok(Fit::TooBig(nearest.expect("with none to beat, every placement gives a trial")))
    }

    /// The same search under another budget.
    pub fn within(&self, budget: usize) -> Result<Fit> {
        Search { hardware: &Hardware { budget, ..self.hardware.clone() }, ..*self }.run()
    }

    /// Sizes that are each within their limit can still have an absurd product.
    fn check_pass(&self) -> Result<()> {
        let needs = (0..self.compiled.lowered.blocks.len()).map(|block| {
            let TrainingCode { forward, backward, kept_bytes } = self.compiled.training(block, Keep::All);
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

    /// Coarsest first. Finer units save memory, and only cost time.
    fn wraps(&self, moving: bool) -> Result<Vec<Rc<Vec<Unit>>>> {
        let CompiledBlocks { lowered, compute, .. } = self.compiled;
        let by_rules = |limit| wrap::by_rules(lowered, *compute, limit);
        let mut wraps = match &self.spec.sharding.wrap {
            Wrap::Classes(classes) => vec![wrap::by_class(lowered, classes)?],
            Wrap::Auto if moving => {
                vec![by_rules(self.hardware.unit_bytes.min(self.hardware.budget / UNITS_IN_BUDGET))?, by_rules(0)?]
            }
            Wrap::Auto => vec![by_rules(usize::MAX)?],
        };
        wraps.dedup_by_key(|units| units.len());
        Ok(wraps.into_iter().map(Rc::new).collect())
    }

    fn fits_host(&self, trial: &Trial) -> bool {
        self.hardware.host_budget.is_none_or(|budget| trial.host <= budget)
    }

    fn fits(&self, trial: &Trial) -> bool {
        trial.peak <= self.hardware.budget && self.fits_host(trial)
    }

    /// The lowest rung that fits, or else the smallest trial; nothing if even the lowest rung is too slow.
    ///
    /// Each rung has one more block keep less: first every block goes from all to products, then to its input. The
    /// earliest blocks go first, as theirs are the activations that live longest.
    fn least_recomputation(&self, placement: Placement, units: &Rc<Vec<Unit>>, to_beat: f64) -> Option<Trial> {
        let CompiledBlocks { lowered, compute, adamw, .. } = self.compiled;
        let moments = if adamw.is_some() { 2 } else { 0 };
        let layout = Rc::new(Layout::new(&lowered.inventory.tensors, units, placement, *compute, moments));
        let blocks = 0..lowered.blocks.len();
        let keepers: Vec<usize> =
            blocks.filter(|block| self.compiled.training(*block, Keep::All).kept_bytes > 0).collect();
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
        let lowest = Some(on_rung(low)).filter(|lowest| lowest.seconds < to_beat)?;
        if self.fits(&lowest) || low == high {
            return Some(lowest);
        }
        let mut best = on_rung(high);
        if !self.fits(&best) {
            return Some(if lowest.peak < best.peak { lowest } else { best });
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
        Some(best)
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
