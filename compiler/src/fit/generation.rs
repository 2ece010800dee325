//! The search for a plan to generate with. Its choices have a plain order of speed, so it takes the first that fits.

use std::cmp::Reverse;
use std::rc::Rc;

use ftc_ir::Result;
use ftc_ir::plan::{Device, Memory};

use super::{Candidate, Search};
use crate::passes::compiled_blocks::BodyForm;
use crate::passes::layout::OnHost;
use crate::passes::schedule::{Keeping, schedule_generation};
use crate::spec::Offload;

/// Caches with fewer tokens are the last resort.
const ROOMY: usize = 4096;

impl Search<'_> {
    /// The first candidate that fits, or else the least peak.
    pub fn generation(&self) -> Result<Result<Candidate, usize>> {
        let offloads = self.hardware.device != Device::Cpu && self.spec.sharding.offload != Offload::Never;
        let streamed = OnHost { tables: true, state: false, units: OnHost::ALL_UNITS };
        let reserves =
            Memory { reserves: self.reserves.device.clone(), ..Memory::default() }.peak(&self.hardware.device);
        let (cuts, budget, mut least) = (self.cuts()?, self.hardware.budget, usize::MAX);
        for on_host in [OnHost::default()].into_iter().chain(offloads.then_some(streamed)) {
            let mut ways = Vec::from_iter(self.placements(on_host));
            ways.sort_by_key(|(placement, precompute)| (placement.shards_weights(), Reverse(*precompute)));
            for tokens in [ROOMY, self.compiled.settings.cached_tokens[0]] {
                for &(placement, precompute) in &ways {
                    let (units, form) =
                        (self.finest(placement, cuts.as_ref())?, BodyForm { precompute, tile_rows: None });
                    let layout = Rc::new(self.layout(placement, &units));
                    let mut code =
                        schedule_generation(self.compiled, &layout, form, (tokens, budget.saturating_sub(reserves)));
                    let (estimate, peak) = self.price(&mut code, &layout);
                    if peak <= budget {
                        let (units, keeping) = (Rc::new(units), Keeping::default());
                        return Ok(Ok(Candidate { units, layout, form, keeping, code, estimate, peak }));
                    }
                    least = least.min(peak);
                }
            }
        }
        Ok(Err(least))
    }
}
