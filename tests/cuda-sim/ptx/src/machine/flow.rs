//! Runs a warp up to its next barrier, splitting it at divergent branches and joining it again.
//!
//! The lanes that are furthest behind run first, which joins most paths where their code joins. Correctness does not
//! rest on that: lanes wait at a warp-wide instruction until the others come, as they do on a GPU.

use super::{Action, Context, lanes};
use crate::{Fault, FaultKind};

/// How many instructions a block's loops may go back over. A short loop counts as `MIN_LOOP_COST`.
pub const LOOP_BUDGET: usize = 1 << 30;
const MIN_LOOP_COST: usize = 64;

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    pc: usize,
    lanes: u32,
    waiting: bool,
}

#[derive(Default)]
pub struct Flow {
    paths: Vec<Path>,
    /// The lanes that hold a thread: all but in the last warp of a block.
    pub present: u32,
    exited: u32,
    /// The instruction at which the warp last stopped or faulted.
    pub pc: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Barrier(usize),
    Exit,
}

impl Flow {
    pub fn reset(&mut self, present: u32) {
        self.paths.clear();
        (self.present, self.exited) = (present, 0);
        self.join(0, present);
    }

    pub fn run(&mut self, context: &mut Context, budget: &mut usize) -> Result<Stop, Fault> {
        while let Some(next) = (0..self.paths.len()).min_by_key(|&at| (self.paths[at].waiting, self.paths[at].pc)) {
            let path = self.paths.swap_remove(next);
            if path.waiting {
                self.pc = path.pc;
                context.lane = path.lanes.trailing_zeros() as usize;
                let message = format!("only the lanes {:#010x} reach an instruction that needs others", path.lanes);
                return Err(Fault::new(FaultKind::Divergence, message));
            }
            if let Some(stop) = self.follow(path, context, budget)? {
                return Ok(stop);
            }
        }
        Ok(Stop::Exit)
    }

    /// Runs a path until it meets another, splits, waits or ends.
    fn follow(&mut self, path: Path, context: &mut Context, budget: &mut usize) -> Result<Option<Stop>, Fault> {
        let code = &context.launch.program.code;
        let meeting = self.paths.iter().map(|other| other.pc).filter(|&pc| pc > path.pc).min();
        let mut next = path.pc;
        while Some(next) != meeting {
            let (pc, instruction) = (next, &code[next]);
            next += 1;
            let active = match instruction.guard {
                None => path.lanes,
                Some(guard) => {
                    path.lanes & (context.registers.mask(guard.predicate) ^ u32::from(guard.negated).wrapping_neg())
                }
            };
            if active == 0 {
                continue;
            }
            (self.pc, context.registers.active, context.lane) = (pc, active, active.trailing_zeros() as usize);
            context.memory.clock += 1;
            if !context.products.is_idle() {
                context.products.check(&instruction.touches)?;
            }
            match &instruction.action {
                Action::Run(op) => {
                    op(context)?;
                    continue;
                }
                Action::Collective(members, op) => {
                    let needed = match *members {
                        Some(members) => named_lanes(context, members)? & self.present & !self.exited,
                        None => u32::MAX,
                    };
                    if needed & !active == 0 {
                        op(context)?;
                        continue;
                    }
                    self.paths.push(Path { pc, lanes: active, waiting: true });
                }
                Action::Barrier(_) if active == self.present => {
                    self.join(next, active);
                    return Ok(Some(Stop::Barrier(pc)));
                }
                Action::Barrier(_) => self.paths.push(Path { pc, lanes: active, waiting: true }),
                &Action::Branch(target) => {
                    if target <= pc {
                        let runaway = || Fault::new(FaultKind::Runaway, "a loop does not end");
                        *budget = budget.checked_sub((pc - target).max(MIN_LOOP_COST)).ok_or_else(runaway)?;
                    }
                    if active == path.lanes && self.paths.is_empty() {
                        next = target;
                        continue;
                    }
                    self.join(target, active);
                }
                Action::Exit => {
                    self.exited |= active;
                    self.paths.iter_mut().for_each(|path| path.waiting = false);
                }
            }
            self.join(next, path.lanes & !active);
            return Ok(None);
        }
        self.join(next, path.lanes);
        Ok(None)
    }

    fn join(&mut self, pc: usize, lanes: u32) {
        if lanes == 0 {
            return;
        }
        match self.paths.iter_mut().find(|path| path.pc == pc) {
            Some(path) => *path = Path { pc, lanes: path.lanes | lanes, waiting: false },
            None => self.paths.push(Path { pc, lanes, waiting: false }),
        }
    }
}

/// The lanes that the active lanes name in their member masks, in which each must name itself.
fn named_lanes(context: &mut Context, members: super::Register) -> Result<u32, Fault> {
    let masks = context.registers.row(members);
    if masks.iter().fold(u32::MAX, |all, mask| all & mask) == u32::MAX {
        return Ok(u32::MAX);
    }
    if let Some(lane) = lanes(context.registers.active).find(|&lane| masks[lane] & 1 << lane == 0) {
        context.lane = lane;
        return Err(Fault::new(FaultKind::Divergence, format!("the lane is not in its mask, {:#010x}", masks[lane])));
    }
    Ok(lanes(context.registers.active).fold(0, |named, lane| named | masks[lane]))
}
