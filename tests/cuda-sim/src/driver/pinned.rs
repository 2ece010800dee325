//! Pinned host memory, as copies and kernels reach it.

use std::ops::Range;
use std::sync::Arc;

use ftc_sim_ptx::Memory;
use memmap2::MmapRaw;

use crate::status::{Result, require};
use crate::world::{Outcome, World, is_device_address, span};

/// Part of a pinned allocation.
#[derive(Clone)]
pub struct Pinned {
    _pages: Arc<MmapRaw>,
    address: u64,
    pub bytes: usize,
}

impl Pinned {
    /// None for pageable memory.
    pub fn find(world: &World, address: u64, bytes: usize) -> Result<Option<Self>> {
        require!(address != 0 && !is_device_address(address), InvalidValue, "{address:#x} is no host address");
        let pages = world.allocation(address, bytes)?.and_then(|allocation| allocation.pages.clone());
        Ok(pages.map(|_pages| Self { _pages, address, bytes }))
    }

    pub fn range(&self) -> Range<u64> {
        span(self.address, self.bytes)
    }

    pub fn read(&self) -> Vec<u8> {
        // SAFETY: the range lies in `_pages`, and the caller of a copy promises to leave it alone meanwhile.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes) }.to_vec()
    }

    pub fn write(&self, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }.copy_from_slice(bytes);
    }

    /// The whole allocations that a kernel's parameters point into.
    pub fn among(world: &World, parameters: &[u8]) -> Vec<Self> {
        let is_used =
            |range: Range<u64>| parameters.as_chunks().0.iter().any(|word| range.contains(&u64::from_le_bytes(*word)));
        let used = world.allocations.iter().filter(|(address, allocation)| is_used(span(**address, allocation.bytes)));
        used.filter_map(|(&address, it)| Some(Self { _pages: it.pages.clone()?, address, bytes: it.bytes })).collect()
    }

    /// Runs a kernel with these allocations at their host addresses, as unified addressing has them.
    pub fn mapped(all: &[Self], memory: &mut Memory, run: impl FnOnce(&mut Memory) -> Outcome) -> Outcome {
        all.iter().for_each(|own| memory.map(own.address, own.read()));
        let outcome = run(memory);
        for own in all {
            for Range { start, end } in outcome.iter().flat_map(|footprint| footprint.writes.within(own.range())) {
                let bytes = (end - start) as usize;
                Self { address: start, bytes, ..own.clone() }.write(memory.read(start, bytes)?);
            }
            memory.free(own.address)?;
        }
        outcome
    }
}
