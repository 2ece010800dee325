//! A decoded kernel.

use std::ops::Range;

use super::{Context, Register, Touches, WARP};
use crate::Fault;

/// What an instruction does to the active lanes of a warp.
pub type Op = Box<dyn Fn(&mut Context) -> Result<(), Fault> + Send + Sync>;

/// Boxes an op. Given an `#[inline(always)]` closure, it compiles the loops over lanes to vector instructions.
pub fn op(run: impl Fn(&mut Context) -> Result<(), Fault> + Send + Sync + 'static) -> Op {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2(run: impl Fn(&mut Context) -> Result<(), Fault> + Send + Sync + 'static) -> Op {
            // The new closure is what gets the target features.
            Box::new(move |context| run(context))
        }
        assert!(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"), "the interpreter needs AVX2");
        // SAFETY: both features were just detected.
        unsafe { with_avx2(run) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    Box::new(run)
}

pub enum Action {
    Run(Op),
    /// Runs once all the lanes that the register names, or else the whole warp, have come here.
    Collective(Option<Register>, Op),
    Barrier(Option<Tally>),
    Branch(usize),
    Exit,
}

/// A barrier's reduction of a predicate over the block.
#[derive(Clone, Copy)]
pub struct Tally {
    pub destination: Register,
    pub predicate: Register,
    /// The result, from the number of threads whose predicate is true and the number of all threads.
    pub result: fn(u32, u32) -> u32,
}

#[derive(Clone, Copy)]
pub struct Guard {
    pub predicate: Register,
    pub negated: bool,
}

pub struct Instruction {
    pub guard: Option<Guard>,
    pub action: Action,
    pub touches: Touches,
    pub line: u32,
}

/// The value of a register that instructions only read.
#[derive(Clone, Copy)]
pub enum Preset {
    Constant(u64),
    ThreadIndex(usize),
    BlockSize(usize),
    BlockIndex(usize),
    GridSize(usize),
    DynamicSharedBytes,
    OfLane(fn(u32) -> u32),
}

impl Preset {
    pub fn special(name: &str) -> Option<Self> {
        let (name, axis) = name.split_once('.').unwrap_or((name, ""));
        Some(match (name, ["x", "y", "z"].iter().position(|&known| known == axis)) {
            ("%tid", Some(axis)) => Self::ThreadIndex(axis),
            ("%ntid", Some(axis)) => Self::BlockSize(axis),
            ("%ctaid", Some(axis)) => Self::BlockIndex(axis),
            ("%nctaid", Some(axis)) => Self::GridSize(axis),
            ("%dynamic_smem_size", None) => Self::DynamicSharedBytes,
            ("WARP_SZ", None) => Self::Constant(WARP as u64),
            ("%laneid", None) => Self::OfLane(|lane| lane),
            ("%lanemask_eq", None) => Self::OfLane(|lane| 1 << lane),
            ("%lanemask_lt", None) => Self::OfLane(|lane| !(u32::MAX << lane)),
            ("%lanemask_le", None) => Self::OfLane(|lane| u32::MAX >> (31 - lane)),
            ("%lanemask_gt", None) => Self::OfLane(|lane| !(u32::MAX >> (31 - lane))),
            ("%lanemask_ge", None) => Self::OfLane(|lane| u32::MAX << lane),
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct Program {
    pub code: Vec<Instruction>,
    /// The size of a warp's register file.
    pub rows: u32,
    pub presets: Vec<(Register, Preset)>,
    pub constants: Vec<u8>,
    /// For each thread.
    pub local_bytes: usize,
    /// The addresses of the static shared variables, in order.
    pub shared: Vec<Range<usize>>,
    /// What those variables take on a device, where no gaps lie between them.
    pub static_shared_bytes: usize,
    pub dynamic_shared_start: usize,
}

impl Program {
    pub fn fresh(&mut self, wide: bool) -> Register {
        let row = self.rows;
        self.rows += 1 + u32::from(wide);
        Register { row, wide }
    }
}
