//! The passes from lowering to bodies. They run once for each kind of block, whatever the depth and the target's size.

use std::collections::BTreeMap;
use std::rc::Rc;

use ftc_ir::graph::External;
use ftc_ir::op::AdamW;
use ftc_ir::plan::Device;
use ftc_ir::{DType, Extent, Result};

use super::bodies::{self, Kept, Routine};
use super::cache::add_caches;
use super::differentiate::differentiate;
use super::gradient_flow::{GradientFlow, gradient_flows};
use super::lower::{Kind, Lowered};
use super::recompute::{self, Keep};
use super::{BlockGraph, rules};

/// A block's part in a training pass.
#[derive(Debug)]
pub(crate) struct TrainingCode {
    pub forward: Rc<Routine>,
    /// `None` where no gradient reaches, and for the head, whose one call does both.
    pub backward: Option<Rc<Routine>>,
    pub kept_bytes: usize,
}

#[derive(Debug)]
pub(crate) struct KindCode {
    pub score: Rc<Routine>,
    pub decode: Rc<Routine>,
    /// For each way that gradients flow through blocks of the kind, the code at each level.
    training: BTreeMap<GradientFlow, [TrainingCode; Keep::LEVELS.len()]>,
}

/// The bodies that a plan may call.
#[derive(Debug)]
pub(crate) struct CompiledBlocks {
    pub lowered: Lowered,
    pub kinds: Vec<KindCode>,
    /// For each block.
    pub flows: Vec<GradientFlow>,
    pub vocabulary: usize,
    pub compute: DType,
    /// `None` for SGD.
    pub adamw: Option<AdamW>,
    pub pass: Extent,
    pub decode: Extent,
    pub max_len: usize,
}

impl CompiledBlocks {
    /// Fills `kinds` and `flows` from `lowered`.
    pub fn compile(mut self, device: &Device) -> Result<Self> {
        self.flows = gradient_flows(&self.lowered)?;
        for (number, kind) in self.lowered.kinds.iter().enumerate() {
            let typed = |graph| rules::assign_types(graph, self.compute, &kind.treatments);
            let fused = |graph| rules::fuse(&typed(graph)?, device);
            let score = one_call(format!("{}.score", kind.name), &fused(&kind.score)?, self.pass);
            let cached = add_caches(&fused(&kind.decode)?, self.max_len);
            let decode = one_call(format!("{}.decode", kind.name), &cached, self.decode);

            let (forward, mut training) = (typed(&kind.train)?, BTreeMap::new());
            for (_, flow) in self.lowered.blocks.iter().zip(&self.flows).filter(|(block, _)| block.kind == number) {
                if !training.contains_key(flow) {
                    let fused = rules::fuse(&differentiate(&forward, &kind.treatments, flow)?, device)?;
                    let variant = variant(flow, training.keys());
                    training
                        .insert(flow.clone(), Keep::LEVELS.map(|keep| split(kind, &variant, &fused, keep, self.pass)));
                }
            }
            self.kinds.push(KindCode { score, decode, training });
        }
        Ok(self)
    }

    pub fn training(&self, block: usize, keep: Keep) -> &TrainingCode {
        &self.kinds[self.lowered.blocks[block].kind].training[&self.flows[block]][keep as usize]
    }
}

fn one_call(name: String, block: &BlockGraph, capacity: Extent) -> Rc<Routine> {
    Rc::new(bodies::build(name, block, (&recompute::whole(block), &block.roots), &Kept::default(), capacity))
}

/// What tells the names of a flow's bodies from those of the kind's `earlier` flows.
fn variant<'a>(flow: &GradientFlow, earlier: impl Iterator<Item = &'a GradientFlow>) -> String {
    let first = if flow.wanted.is_empty() { ", no input gradient" } else { "" };
    match earlier.filter(|other| other.wanted.is_empty() == flow.wanted.is_empty()).count() {
        0 => first.to_owned(),
        others => format!("{first}, variant {}", others + 1),
    }
}

fn split(kind: &Kind, variant: &str, block: &BlockGraph, keep: Keep, capacity: Extent) -> TrainingCode {
    let [result, gradients] = block.roots_by_direction();
    if matches!(result[0].0, External::Port(_)) || gradients.is_empty() {
        let purpose = if gradients.is_empty() { "forward" } else { "train" };
        let forward = one_call(format!("{}.{purpose}", kind.name), block, capacity);
        return TrainingCode { forward, backward: None, kept_bytes: 0 };
    }
    let split = recompute::split(block, keep);
    let kept = Kept::new(&split.kept, capacity);
    let body = |direction: &str, work| {
        Rc::new(bodies::build(
            format!("{}.{direction}[{}{variant}]", kind.name, keep.label()),
            block,
            work,
            &kept,
            capacity,
        ))
    };
    let (forward, backward) =
        (body("forward", (&split.forward, result)), body("backward", (&split.backward, gradients)));
    TrainingCode { forward, backward: Some(backward), kept_bytes: kept.bytes }
}
