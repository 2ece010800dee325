//! The passes from lowering to bodies. They run once for each kind of block, whatever the depth and the target's size.

use std::collections::BTreeMap;
use std::rc::Rc;

use ftc_ir::op::AdamW;
use ftc_ir::plan::Device;
use ftc_ir::{DType, Extent, Result};

use super::bodies::{self, Kept, Routine};
use super::cache::add_caches;
use super::differentiate::differentiate;
use super::lower::{Kind, Lowered};
use super::recompute::{self, Keep};
use super::{BlockGraph, Root, rules};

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
    /// By whether the input's gradient is wanted, and by level.
    training: BTreeMap<(bool, Keep), TrainingCode>,
}

/// The bodies that a plan may call.
#[derive(Debug)]
pub(crate) struct CompiledBlocks {
    pub lowered: Lowered,
    pub kinds: Vec<KindCode>,
    pub vocabulary: usize,
    pub compute: DType,
    /// `None` for SGD.
    pub adamw: Option<AdamW>,
    pub pass: Extent,
    pub decode: Extent,
    pub max_len: usize,
}

impl CompiledBlocks {
    /// Fills `kinds` from `lowered`.
    pub fn compile(mut self, device: &Device) -> Result<Self> {
        for (number, kind) in self.lowered.kinds.iter().enumerate() {
            let typed = |graph| rules::assign_types(graph, self.compute, &kind.treatments);
            let fused = |graph| rules::fuse(&typed(graph)?, device);
            let score = one_call(format!("{}.score", kind.name), &fused(&kind.score)?, self.pass);
            let cached = add_caches(&fused(&kind.decode)?, self.max_len);
            let decode = one_call(format!("{}.decode", kind.name), &cached, self.decode);

            let (forward, mut training) = (typed(&kind.train)?, BTreeMap::new());
            for block in self.lowered.blocks.iter().filter(|block| block.kind == number) {
                let wants_grad_input = block.wants_grad_input;
                if !training.contains_key(&(wants_grad_input, Keep::All)) {
                    let fused = rules::fuse(&differentiate(&forward, &kind.treatments, wants_grad_input)?, device)?;
                    training.extend(
                        Keep::LEVELS.map(|keep| ((wants_grad_input, keep), split(kind, &fused, keep, self.pass))),
                    );
                }
            }
            self.kinds.push(KindCode { score, decode, training });
        }
        Ok(self)
    }

    pub fn training(&self, block: usize, keep: Keep) -> &TrainingCode {
        let block = &self.lowered.blocks[block];
        &self.kinds[block.kind].training[&(block.wants_grad_input, keep)]
    }
}

fn one_call(name: String, block: &BlockGraph, capacity: Extent) -> Rc<Routine> {
    Rc::new(bodies::build(name, block, (&recompute::whole(block), &block.roots), &Kept::default(), capacity))
}

fn split(kind: &Kind, block: &BlockGraph, keep: Keep, capacity: Extent) -> TrainingCode {
    let [result, gradients] = block.roots_by_direction();
    if result[0].0 != Root::Hidden || gradients.is_empty() {
        let purpose = if gradients.is_empty() { "forward" } else { "train" };
        let forward = one_call(format!("{}.{purpose}", kind.name), block, capacity);
        return TrainingCode { forward, backward: None, kept_bytes: 0 };
    }
    let split = recompute::split(block, keep);
    let kept = Kept::new(&split.kept, capacity);
    let first = if gradients[0].0 == Root::GradInput { "" } else { ", no input gradient" };
    let body = |direction: &str, work| {
        Rc::new(bodies::build(
            format!("{}.{direction}[{}{first}]", kind.name, keep.label()),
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
