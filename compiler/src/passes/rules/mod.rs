//! The rewrite rules over a block's graph, and the e-graph that applies them.

mod extract;
mod fuse;
mod language;
pub(crate) mod saturate;
mod storage;
#[cfg(test)]
mod tests;

use ftc_ir::plan::{Device, Rates};
use ftc_ir::{DType, Extent, Result};

pub(crate) use extract::Alternatives;
use language::{Context, Rule, Stage};

use super::BlockGraph;
use super::lower::Treatment;
use super::precompute::Precompute;

/// What the cost model needs to choose among equal graphs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prices<'a> {
    pub rates: &'a Rates,
    pub extent: Extent,
    pub precompute: Precompute,
}

/// Gives a lowered graph its dtypes, casts and storage.
pub(crate) fn assign_types(
    lowered: &BlockGraph,
    compute: DType,
    treatments: &[Treatment],
    prices: Prices,
) -> Result<BlockGraph> {
    // Priced at each use, decoding would lose to a cast of it, which the backward pass would then keep.
    let prices = Prices { precompute: Precompute::All, ..prices };
    rewrite(lowered, Stage::Lowered, Context::new(compute, treatments), storage::RULES)?.cheapest(prices)
}

/// The fusions that `device` has kernels for.
pub(crate) fn fuse(typed: &BlockGraph, device: &Device) -> Result<Alternatives> {
    let for_device = match device {
        Device::Cpu => fuse::CPU_RULES,
        Device::Cuda { .. } => fuse::CUDA_RULES,
    };
    rewrite(typed, Stage::Typed, Context::new(DType::F32, &[]), &[fuse::RULES, for_device].concat())
}

/// Each rule's name and purpose.
pub(crate) fn glossary() -> impl Iterator<Item = (&'static str, &'static str)> {
    [storage::RULES, fuse::CPU_RULES, fuse::CUDA_RULES, fuse::RULES]
        .into_iter()
        .flatten()
        .map(|rule| (rule.name, rule.purpose))
}

/// Whether the rule has a product decode its own weight.
pub(crate) fn decodes(rule: &str) -> bool {
    rule == fuse::DECODE_IN_EXPERTS || fuse::CPU_RULES.iter().any(|known| known.name == rule)
}

fn rewrite(block: &BlockGraph, stage: Stage, context: Context, rules: &[Rule]) -> Result<Alternatives> {
    let (egraph, roots) = language::enter(block, stage, context);
    Ok(Alternatives::new(saturate::saturate(egraph, rules.iter().copied())?, &roots, rules))
}

/// The passes as the tests run them: for one core, with nothing precomputed.
#[cfg(test)]
pub(crate) mod on_a_core {
    use std::sync::LazyLock;

    use super::*;

    static RATES: LazyLock<Rates> = LazyLock::new(|| crate::hardware::cpu_rates(1, 1, DType::F32));

    pub fn prices() -> Prices<'static> {
        Prices { rates: &RATES, extent: Extent { tokens: 1024, scored: 1024 }, precompute: Precompute::Nothing }
    }

    pub fn assign_types(lowered: &BlockGraph, compute: DType, treatments: &[Treatment]) -> Result<BlockGraph> {
        super::assign_types(lowered, compute, treatments, prices())
    }

    pub fn fuse(typed: &BlockGraph) -> Result<BlockGraph> {
        super::fuse(typed, &Device::Cpu)?.cheapest(prices())
    }
}
