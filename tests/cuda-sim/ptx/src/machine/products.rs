//! A warp's `wgmma` operations that have not been waited for, with the registers and tiles that they are using.

use super::{Register, Shared};
use crate::{Fault, FaultKind};

/// What an instruction does with registers, as far as a product under way cares.
pub enum Touches {
    /// Reads or writes these rows.
    Rows(Box<[u32]>),
    /// A `mov`. An assembler gives both ends one register, so the copy is in use as long as its source is.
    Copy { to: u32, from: u32 },
    /// A `wgmma`, which may add to sums that are under way.
    Product,
}

#[derive(Default)]
pub struct Products {
    /// Whether there has been a `wgmma.fence` since the last wait.
    pub fenced: bool,
    pub committed: u32,
    /// Since the block began.
    pub issued: usize,
    /// Rows of registers, each with its group.
    held: Vec<(u32, u32)>,
    /// Lines of shared memory, each with its group and the time at which that read it.
    lines: Vec<(usize, u32, u32)>,
}

fn in_flight(message: &str) -> Fault {
    Fault::new(FaultKind::ProductInFlight, message)
}

impl Products {
    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    pub fn begin(&mut self) -> Result<(), Fault> {
        self.issued += 1;
        if self.fenced { Ok(()) } else { Err(Fault::new(FaultKind::Unfenced, "no `wgmma.fence` since the last wait")) }
    }

    pub fn hold(&mut self, register: Register) {
        self.held.push((register.row, self.committed));
    }

    #[inline(always)]
    pub fn read(&mut self, shared: &mut Shared, address: usize, thread: usize) -> Result<[u8; 16], Fault> {
        self.lines.push((address, self.committed, shared.now()));
        shared.load_for_product(address, thread)
    }

    /// Ends the committed groups, but for the `pending` most recent.
    pub fn wait(&mut self, pending: u32, shared: &mut Shared, thread: usize) -> Result<(), Fault> {
        let ended = self.committed.saturating_sub(pending);
        self.fenced = false;
        self.held.retain(|(_, group)| *group >= ended);
        let count = self.lines.partition_point(|(_, group, _)| *group < ended);
        for (address, _, time) in self.lines.drain(..count) {
            if !shared.read_until_now(address, time, thread) {
                return Err(in_flight("a tile was written while a `wgmma` was reading it").at_address(address as u64));
            }
        }
        Ok(())
    }

    pub fn check(&mut self, touches: &Touches) -> Result<(), Fault> {
        let group = |row: &u32| self.held.iter().rfind(|(held, _)| held == row).map(|(_, group)| *group);
        let is_touched = match touches {
            Touches::Product => false,
            Touches::Rows(rows) => rows.iter().any(|row| group(row).is_some()),
            Touches::Copy { to, from } => match group(from) {
                Some(group) => {
                    self.held.push((*to, group));
                    false
                }
                None => group(to).is_some(),
            },
        };
        if is_touched { Err(in_flight("a register of a `wgmma` is used before its wait")) } else { Ok(()) }
    }
}
