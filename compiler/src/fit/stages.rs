//! What may rest on the host, in the order in which the search turns to it.

use ftc_ir::plan::Device;

use super::Search;
use super::ladder::Ladder;
use crate::passes::layout::OnHost;
use crate::passes::recompute::Keep;
use crate::spec::{Offload, Recompute};

/// Ways to save memory that the cost model chooses among.
pub(super) struct Stage {
    pub ways: Vec<(OnHost, Ladder)>,
    /// Whether it is tried for speed, where an earlier stage fits.
    pub competes: bool,
}

impl Search<'_> {
    /// The last way of the last stage leaves the least on the device.
    pub(super) fn stages(&self) -> Vec<Stage> {
        let (offload, is_cpu) = (self.spec.sharding.offload, self.hardware.device == Device::Cpu);
        // A CPU has one memory, so it offloads just what the spec names.
        let offloads = is_cpu && offload == Offload::Activations;
        let asked = OnHost {
            tables: offloads || offload == Offload::Params,
            state: offload == Offload::Optimizer,
            units: if offload == Offload::Params { OnHost::ALL_UNITS } else { 0 },
        };
        let mut stages = vec![Stage { ways: vec![(asked, Ladder::Recompute { offloads })], competes: false }];
        if is_cpu || offload == Offload::Never {
            return stages;
        }

        // Host memory of unknown size is the last resort, not a way to gain speed.
        let competes = self.hardware.host_budget.is_some() || offload == Offload::Activations;
        let levels: &[Keep] = match self.spec.train.recompute {
            Recompute::Never => &[Keep::All],
            Recompute::Auto if competes => &[Keep::Attention, Keep::Input],
            Recompute::Auto | Recompute::Layers => &[Keep::Input],
        };
        let ways = |on_host| {
            let ladders = [Ladder::Recompute { offloads: false }].into_iter();
            Vec::from_iter(ladders.chain(levels.iter().copied().map(Ladder::Offload)).map(|ladder| (on_host, ladder)))
        };
        let with_tables = OnHost { tables: true, ..asked };
        stages.push(Stage { ways: ways(with_tables), competes });
        if offload == Offload::Activations {
            return stages;
        }

        let mut last = if asked.state { Vec::new() } else { ways(OnHost { state: true, ..with_tables }) };
        for state in [false, true].into_iter().filter(|state| *state >= asked.state && asked.units == 0) {
            let on_host = OnHost { tables: true, state, units: OnHost::ALL_UNITS };
            last.extend([false, true].map(|offloads| (on_host, Ladder::Stream { offloads })));
        }
        stages.push(Stage { ways: last, competes: false });
        stages
    }
}
