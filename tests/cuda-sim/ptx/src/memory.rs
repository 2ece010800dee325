//! A device's global memory, with the history of every byte.

use std::ops::Range;

use crate::accesses::{Accesses, untagged};
use crate::{Fault, FaultKind};

// Each byte has a stamp: one of these three, or the serial number of the block that wrote it last.
const UNWRITTEN: u32 = 0;
const HOST: u32 = 1;
const GUARD: u32 = u32::MAX;

/// What `cuMemAlloc` promises. Allocations get no more than this, so that nothing can rely on more.
const ALIGNMENT: u64 = 256;
/// Unmapped addresses between allocations.
const GAP: u64 = 1 << 20;

pub(crate) struct Allocation {
    base: u64,
    pub(crate) bytes: Vec<u8>,
    stamps: Vec<u32>,
}

/// The block that makes an access.
#[derive(Clone, Copy)]
pub(crate) struct Accessor {
    serial: u32,
    /// Writes stamped below this happened before the block's accesses.
    horizon: u32,
}

impl Accessor {
    const HOST: Self = Self { serial: HOST, horizon: GUARD };

    /// Orders the block after all that ran before it.
    pub(crate) fn acquire(&mut self) {
        self.horizon = self.serial;
    }

    #[inline(always)]
    fn follows(self, stamp: u32) -> bool {
        (stamp < self.horizon) | (stamp == self.serial)
    }
}

/// Bytes on their way between memories, each remembering whether it was ever written.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub bytes: Vec<u8>,
    pub written: Vec<bool>,
}

/// One device's address space. Addresses are never reused, so a use after `free` faults.
pub struct Memory {
    /// The device's time: a tick for each instruction that a warp has run.
    pub clock: u64,
    allocations: Vec<Allocation>,
    next_address: u64,
    next_serial: u32,
    /// The allocation that the latest access fell in.
    recent: usize,
    /// Of the latest launch, for each tag.
    accesses: Vec<Accesses>,
}

impl Default for Memory {
    fn default() -> Self {
        Self::new(1 << 40)
    }
}

impl Memory {
    /// An empty memory whose addresses start above `base`, which must be below 2^48.
    pub fn new(base: u64) -> Self {
        Self {
            clock: 0,
            allocations: Vec::new(),
            next_address: base,
            next_serial: HOST + 1,
            recent: 0,
            accesses: Vec::new(),
        }
    }

    /// Allocates `len` unwritten bytes. Pages cost the host nothing until they are touched.
    pub fn allocate(&mut self, len: usize) -> u64 {
        let base = self.next_address.next_multiple_of(GAP) + GAP + ALIGNMENT;
        self.next_address = base + len as u64;
        self.allocations.push(Allocation { base, bytes: vec![0; len], stamps: vec![UNWRITTEN; len] });
        base
    }

    /// Makes these bytes an allocation at `base`, which lies below all that `allocate` gives and in no other allocation.
    pub fn map(&mut self, base: u64, bytes: Vec<u8>) {
        let at = self.allocations.partition_point(|allocation| allocation.base < base);
        self.allocations.insert(at, Allocation { base, stamps: vec![HOST; bytes.len()], bytes });
    }

    /// Frees the allocation that starts at `address`, and returns its length.
    pub fn free(&mut self, address: u64) -> Result<usize, Fault> {
        match self.allocations.binary_search_by_key(&address, |allocation| allocation.base) {
            Ok(index) => Ok(self.allocations.remove(index).bytes.len()),
            Err(_) => Err(Fault::new(FaultKind::OutOfBounds, "no allocation starts here").at_address(address)),
        }
    }

    /// The addresses of the allocation that holds `address`.
    pub fn allocation(&self, address: u64) -> Option<Range<u64>> {
        let allocation = &self.allocations[self.preceding(address)?];
        Some(allocation.base..allocation.base + allocation.bytes.len() as u64).filter(|range| range.contains(&address))
    }

    /// Makes every access to the range a fault, until [`Self::forget`].
    pub fn forbid(&mut self, address: u64, len: usize) -> Result<(), Fault> {
        self.restamp(address, len, GUARD)
    }

    /// Makes the range unwritten, and lifts any guard in it.
    pub fn forget(&mut self, address: u64, len: usize) -> Result<(), Fault> {
        self.restamp(address, len, UNWRITTEN)
    }

    /// Reads bytes that must all have been written.
    pub fn read(&self, address: u64, len: usize) -> Result<&[u8], Fault> {
        if len == 0 {
            return Ok(&[]);
        }
        let (index, offset) = self.locate(address, len)?;
        self.allocations[index].load(offset, len, Accessor::HOST)
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        if bytes.is_empty() { Ok(()) } else { self.put(address, bytes, Accessor::HOST) }
    }

    /// Copies a range out, written or not. A guard in it is a fault.
    pub fn snapshot(&self, address: u64, len: usize) -> Result<Snapshot, Fault> {
        if len == 0 {
            return Ok(Snapshot::default());
        }
        let (index, offset) = self.locate(address, len)?;
        let allocation = &self.allocations[index];
        let stamps = &allocation.stamps[offset..offset + len];
        if let Some(at) = stamps.iter().position(|&stamp| stamp == GUARD) {
            return Err(allocation.refusal(offset + at, "read"));
        }
        let written = stamps.iter().map(|&stamp| stamp != UNWRITTEN).collect();
        Ok(Snapshot { bytes: allocation.bytes[offset..offset + len].to_vec(), written })
    }

    /// Copies a snapshot in. Its unwritten bytes stay unwritten.
    pub fn restore(&mut self, address: u64, snapshot: &Snapshot) -> Result<(), Fault> {
        if snapshot.bytes.is_empty() {
            return Ok(());
        }
        self.write(address, &snapshot.bytes)?;
        let (allocation, offset) = self.find(address, snapshot.bytes.len())?;
        for (stamp, &written) in allocation.stamps[offset..].iter_mut().zip(&snapshot.written) {
            *stamp = if written { HOST } else { UNWRITTEN };
        }
        Ok(())
    }

    /// What the latest launch touched through the pointers of each tag. See [`crate::tagged`].
    pub fn take_accesses(&mut self) -> Vec<Accesses> {
        std::mem::take(&mut self.accesses)
    }

    /// Numbers the blocks of a launch, which follow all earlier work but not one another.
    pub(crate) fn begin_launch(&mut self, blocks: u64) -> Result<impl Iterator<Item = Accessor> + use<>, Fault> {
        self.accesses.clear();
        let horizon = self.next_serial;
        self.next_serial = u32::try_from(u64::from(horizon) + blocks)
            .map_err(|_| Fault::unsupported("running more than 2^32 blocks on a device"))?;
        Ok((horizon..self.next_serial).map(move |serial| Accessor { serial, horizon }))
    }

    #[inline(always)]
    pub(crate) fn load(&mut self, address: u64, len: usize, by: Accessor) -> Result<&[u8], Fault> {
        let address = self.note(address, len, false);
        let (allocation, offset) = self.find(address, len)?;
        allocation.load(offset, len, by)
    }

    #[inline(always)]
    pub(crate) fn store(&mut self, address: u64, bytes: &[u8], by: Accessor) -> Result<(), Fault> {
        let address = self.note(address, bytes.len(), true);
        self.put(address, bytes, by)
    }

    /// Logs a kernel's access, and gives its address without the tag.
    #[inline(always)]
    fn note(&mut self, address: u64, len: usize, write: bool) -> u64 {
        let (tag, address) = untagged(address);
        if self.accesses.len() <= tag {
            self.accesses.resize_with(tag + 1, Accesses::default);
        }
        self.accesses[tag].note(address, len, write);
        address
    }

    #[inline(always)]
    fn put(&mut self, address: u64, bytes: &[u8], by: Accessor) -> Result<(), Fault> {
        let (allocation, offset) = self.find(address, bytes.len())?;
        let range = offset..offset + bytes.len();
        if !allocation.stamps[range.clone()].iter().fold(true, |all, &stamp| all & by.follows(stamp)) {
            allocation.check_contested_store(offset, bytes, by)?;
        }
        allocation.stamps[range.clone()].fill(by.serial);
        allocation.bytes[range].copy_from_slice(bytes);
        Ok(())
    }

    /// The bytes for an atomic update, which may follow any block's.
    pub(crate) fn update(&mut self, address: u64, len: usize, by: Accessor) -> Result<&mut [u8], Fault> {
        let address = self.note(address, len, true);
        let (allocation, offset) = self.find(address, len)?;
        allocation.load(offset, len, Accessor::HOST)?;
        allocation.stamps[offset..offset + len].fill(by.serial);
        Ok(&mut allocation.bytes[offset..offset + len])
    }

    fn restamp(&mut self, address: u64, len: usize, stamp: u32) -> Result<(), Fault> {
        if len > 0 {
            let (allocation, offset) = self.find(address, len)?;
            allocation.stamps[offset..offset + len].fill(stamp);
        }
        Ok(())
    }

    #[inline(always)]
    fn find(&mut self, address: u64, len: usize) -> Result<(&mut Allocation, usize), Fault> {
        let offset = match self.allocations.get(self.recent).and_then(|recent| recent.offset_of(address, len)) {
            Some(offset) => offset,
            None => {
                let (index, offset) = self.locate(address, len)?;
                self.recent = index;
                offset
            }
        };
        Ok((&mut self.allocations[self.recent], offset))
    }

    fn preceding(&self, address: u64) -> Option<usize> {
        self.allocations.partition_point(|allocation| allocation.base <= address).checked_sub(1)
    }

    fn locate(&self, address: u64, len: usize) -> Result<(usize, usize), Fault> {
        let preceding = self.preceding(address);
        preceding.and_then(|index| Some((index, self.allocations[index].offset_of(address, len)?))).ok_or_else(|| {
            let near = preceding.map_or(String::new(), |index| {
                let Allocation { base, bytes, .. } = &self.allocations[index];
                format!(" (offset {} from one of {} bytes)", address - base, bytes.len())
            });
            Fault::new(FaultKind::OutOfBounds, format!("an access of {len} bytes is outside every allocation{near}"))
                .at_address(address)
        })
    }
}

impl Allocation {
    #[inline(always)]
    fn offset_of(&self, address: u64, len: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.base) as usize;
        (offset < self.bytes.len() && len <= self.bytes.len() - offset).then_some(offset)
    }

    #[inline(always)]
    fn load(&self, offset: usize, len: usize, by: Accessor) -> Result<&[u8], Fault> {
        let readable = |stamp: u32| (stamp != UNWRITTEN) & by.follows(stamp);
        let stamps = &self.stamps[offset..offset + len];
        if stamps.iter().fold(true, |all, &stamp| all & readable(stamp)) {
            return Ok(&self.bytes[offset..offset + len]);
        }
        Err(self.refusal(offset + stamps.iter().take_while(|&&stamp| readable(stamp)).count(), "read"))
    }

    /// Blocks may all store the same value, as they do to raise a flag.
    #[cold]
    fn check_contested_store(&self, offset: usize, bytes: &[u8], by: Accessor) -> Result<(), Fault> {
        for (at, &byte) in (offset..).zip(bytes) {
            if self.stamps[at] == GUARD || (!by.follows(self.stamps[at]) && self.bytes[at] != byte) {
                return Err(self.refusal(at, "write"));
            }
        }
        Ok(())
    }

    #[cold]
    fn refusal(&self, offset: usize, access: &str) -> Fault {
        let (kind, what) = match self.stamps[offset] {
            UNWRITTEN => (FaultKind::Unwritten, "global memory that nothing has written"),
            GUARD => (FaultKind::Guard, "a guard range"),
            _ => (FaultKind::GlobalRace, "global memory that another block of this launch writes"),
        };
        Fault::new(kind, format!("{access} of {what} (offset {offset} in an allocation of {} bytes)", self.bytes.len()))
            .at_address(self.base + offset as u64)
    }
}
