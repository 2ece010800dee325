//! The rewrite rules over a block's graph, and the e-graph that applies them.

mod extract;
mod fuse;
mod language;
pub(crate) mod saturate;
mod storage;
#[cfg(test)]
mod tests;

use ftc_ir::plan::Device;
use ftc_ir::{DType, Result};

use language::{Context, Rule, Stage};

use super::BlockGraph;
use super::lower::Treatment;

/// Gives a lowered graph its dtypes, casts and storage.
pub(crate) fn assign_types(lowered: &BlockGraph, compute: DType, treatments: &[Treatment]) -> Result<BlockGraph> {
    let context = Context::new(compute, treatments);
    rewrite(lowered, Stage::Lowered, context, storage::RULES)
}

/// Fuses ops as `device` favours.
pub(crate) fn fuse(typed: &BlockGraph, device: &Device) -> Result<BlockGraph> {
    let for_device = match device {
        Device::Cpu => fuse::CPU_RULES,
        Device::Cuda { .. } => fuse::CUDA_RULES,
    };
    rewrite(typed, Stage::Typed, Context::new(DType::F32, &[]), &[for_device, fuse::RULES].concat())
}

/// Each rule's name and purpose.
pub(crate) fn glossary() -> impl Iterator<Item = (&'static str, &'static str)> {
    [storage::RULES, fuse::CPU_RULES, fuse::CUDA_RULES, fuse::RULES]
        .into_iter()
        .flatten()
        .map(|rule| (rule.name, rule.purpose))
}

fn rewrite(block: &BlockGraph, stage: Stage, context: Context, rules: &[Rule]) -> Result<BlockGraph> {
    let (egraph, roots) = language::enter(block, stage, context);
    extract::extract(&saturate::saturate(egraph, rules.iter().copied())?, &roots)
}
