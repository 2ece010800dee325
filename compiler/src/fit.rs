//! The search behind `Auto`: the fastest plan, by the cost model, that fits the budget.

use std::rc::Rc;

use ftc_ir::Result;
use ftc_ir::plan::{Device, Strategy};

use crate::cost::{Estimate, estimate};
use crate::hardware::Hardware;
use crate::library::Library;
use crate::passes::layout::{Layout, Placement};
use crate::passes::recompute::Keep;
use crate::passes::schedule::{Code, schedule};
use crate::passes::wrap::{self, Unit};
use crate::spec::{self, Offload, Recompute, Spec, Wrap};

/// A unit may take this fraction of the budget. Two are present at once.
const UNITS_IN_BUDGET: usize = 32;

/// One way to run the job, scheduled and placed.
#[derive(Debug)]
pub(crate) struct Candidate {
    pub units: Rc<Vec<Unit>>,
    pub layout: Rc<Layout>,
    pub keeps: Vec<Keep>,
    pub code: Code,
    pub estimate: Estimate,
    pub peak: usize,
    /// The host arenas of one node.
    pub host: usize,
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
    Found(Candidate, Vec<(Placement, Verdict)>),
    /// The candidate that came nearest.
    TooBig(Candidate),
}

pub(crate) struct Search<'a> {
    pub spec: &'a Spec,
    pub hardware: &'a Hardware,
    pub library: &'a Library,
    pub reserves: &'a [(String, usize)],
}

impl Search<'_> {
    pub fn run(&self) -> Result<Fit> {
        let (mut best, mut nearest, mut verdicts) = (None::<Candidate>, None::<Candidate>, Vec::new());
        let (staying, moving) = (self.wraps(false)?, self.wraps(true)?);
        // Offloading pins host memory whose size is unknown here, so it is the last resort, not a way to gain speed.
        for offload in self.offloads() {
            for strategy in self.strategies() {
                let placement = Placement { strategy, ranks: self.hardware.ranks, offload };
                let mut verdict = Verdict::Slower;
                for units in if placement.moves_units() { &moving } else { &staying } {
                    let to_beat = best.as_ref().map_or(f64::INFINITY, |best| best.estimate.seconds);
                    let Some(candidate) = self.least_recomputation(placement, units, to_beat) else { continue };
                    if self.fits(&candidate) {
                        verdict = Verdict::Fits { seconds: candidate.estimate.seconds };
                        best = best.filter(|_| to_beat <= candidate.estimate.seconds).or(Some(candidate));
                        break;
                    }
                    verdict = Verdict::TooBig { peak: candidate.peak };
                    let distance = |candidate: &Candidate| (!self.fits_host(candidate), candidate.peak);
                    nearest = nearest.filter(|nearest| distance(nearest) <= distance(&candidate)).or(Some(candidate));
                }
                verdicts.push((placement, verdict));
            }
            if let Some(best) = best {
                return Ok(Fit::Found(best, verdicts));
            }
        }
        Ok(Fit::TooBig(nearest.expect("with none to beat, every placement gives a candidate")))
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
        let Library { lowered, compute, .. } = self.library;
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

    fn fits_host(&self, candidate: &Candidate) -> bool {
        self.hardware.host_budget.is_none_or(|budget| candidate.host <= budget)
    }

    fn fits(&self, candidate: &Candidate) -> bool {
        candidate.peak <= self.hardware.budget && self.fits_host(candidate)
    }

    /// The lowest rung that fits, or else the smallest candidate; nothing if even the lowest rung is too slow.
    ///
    /// Each rung has one more block keep less: first every block goes from all to products, then to its input. The
    /// earliest blocks go first, as theirs are the activations that live longest.
    fn least_recomputation(&self, placement: Placement, units: &Rc<Vec<Unit>>, to_beat: f64) -> Option<Candidate> {
        let Library { lowered, compute, adamw, .. } = self.library;
        let moments = if adamw.is_some() { 2 } else { 0 };
        let layout = Rc::new(Layout::new(&lowered.inventory.tensors, units, placement, *compute, moments));
        let blocks = 0..lowered.blocks.len();
        let keepers: Vec<usize> =
            blocks.filter(|block| self.library.training(*block, Keep::All).kept_bytes > 0).collect();
        let on_rung = |rung: usize| {
            let mut keeps = vec![Keep::All; lowered.blocks.len()];
            for (order, block) in keepers.iter().enumerate() {
                keeps[*block] = Keep::LEVELS[usize::from(order < rung) + usize::from(keepers.len() + order < rung)];
            }
            self.candidate(units, &layout, keeps)
        };

        let top = 2 * keepers.len();
        let (mut low, mut high) = match self.spec.train.recompute {
            Recompute::Auto => (0, top),
            Recompute::Never => (0, 0),
            Recompute::Layers => (top, top),
        };
        let lowest = Some(on_rung(low)).filter(|lowest| lowest.estimate.seconds < to_beat)?;
        if self.fits(&lowest) || low == high {
            return Some(lowest);
        }
        let mut best = on_rung(high);
        if !self.fits(&best) {
            return Some(if lowest.peak < best.peak { lowest } else { best });
        }
        while high - low > 1 {
            let middle = low.midpoint(high);
            match on_rung(middle) {
                candidate if self.fits(&candidate) => (best, high) = (candidate, middle),
                _ => low = middle,
            }
        }
        Some(best)
    }

    fn candidate(&self, units: &Rc<Vec<Unit>>, layout: &Rc<Layout>, keeps: Vec<Keep>) -> Candidate {
        let mut code = schedule(self.library, layout, &keeps);
        code.memory.reserves = self.reserves.to_vec();
        Candidate {
            units: Rc::clone(units),
            layout: Rc::clone(layout),
            keeps,
            estimate: estimate(&code, self.hardware, layout.placement.shards(), self.spec.train.accumulate),
            peak: code.memory.peak(&self.hardware.device),
            host: code.memory.host_arena.saturating_mul(self.hardware.ranks / self.hardware.nodes),
            code,
        }
    }
}
