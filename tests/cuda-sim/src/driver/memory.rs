//! Device memory and pinned host memory.

use std::sync::Arc;

use ftc_sim_ptx::Memory;
use memmap2::{MmapOptions, MmapRaw};

use super::call;
use crate::abi::Out;
use crate::knobs::KNOBS;
use crate::status::{Code, Result, require};
use crate::world::{Locked, World};

/// Device addresses lie above those of any host.
const FIRST_ADDRESS: u64 = 1 << 47;
const DEVICE_SPAN: u64 = 1 << 40;
/// `CU_MEMHOSTALLOC_PORTABLE`, `_DEVICEMAP` and `_WRITECOMBINED`.
const HOST_FLAGS: u32 = 7;

pub struct Allocation {
    pub device: usize,
    pub bytes: usize,
    /// For pinned host memory. Queued copies share it, so that none can outlive it.
    pub pages: Option<Arc<MmapRaw>>,
}

pub fn address_space(device: usize) -> Memory {
    Memory::new(FIRST_ADDRESS + device as u64 * DEVICE_SPAN)
}

pub fn is_device_address(address: u64) -> bool {
    address >= FIRST_ADDRESS
}

impl World {
    /// The allocation that `address` is in, which must hold all the bytes.
    pub fn allocation(&self, address: u64, bytes: usize) -> Result<Option<&Allocation>> {
        let Some((&base, allocation)) = self.allocations.range(..=address).next_back() else { return Ok(None) };
        let (offset, room) = ((address - base) as usize, allocation.bytes);
        if offset >= room {
            return Ok(None);
        }
        require!(
            bytes <= room - offset,
            InvalidValue,
            "{bytes} bytes at offset {offset} overrun an allocation of {room}"
        );
        Ok(Some(allocation))
    }

    pub fn require_on_device(&self, device: usize, what: &str, address: u64, bytes: usize) -> Result {
        let found = self.allocation(address, bytes)?.is_some_and(|it| it.device == device && it.pages.is_none());
        require!(found || bytes == 0, InvalidValue, "{what} at {address:#x} is not memory of device {device}");
        Ok(())
    }

    fn free_bytes(&self, device: usize) -> usize {
        let own = self.allocations.values().filter(|it| it.device == device && it.pages.is_none());
        KNOBS.free_memory - own.map(|allocation| allocation.bytes).sum::<usize>()
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> u32 {
    call("cuMemGetInfo", |world| {
        free.set(world.free_bytes(world.current()?))?;
        total.set(KNOBS.total_memory)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(pointer: Out<u64>, bytes: usize) -> u32 {
    call("cuMemAlloc", |mut world| {
        let device = world.current()?;
        world.forbid_during_capture()?;
        require!(bytes > 0, InvalidValue, "the size is 0");
        if bytes > world.free_bytes(device) {
            return Err(Code::OutOfMemory.quietly());
        }
        let address = world.devices[device].lock_memory().allocate(bytes);
        world.allocations.insert(address, Allocation { device, bytes, pages: None });
        pointer.set(address)
    })
}

/// Freeing may wait for the device, so it does, but promises no order.
fn free(mut world: Locked, address: u64, pinned: bool) -> Result {
    world.current()?;
    world.forbid_during_capture()?;
    let allocation = world.allocations.get(&address).filter(|allocation| allocation.pages.is_some() == pinned);
    let device = allocation.ok_or_else(|| Code::InvalidValue.because("no such allocation starts here"))?.device;
    world.allocations.remove(&address);
    let work = world.all_work(device);
    let world = World::complete(world, &work);
    if !pinned {
        world.devices[device].lock_memory().free(address).map_err(|fault| Code::InvalidValue.because(fault.message))?;
    }
    world.healthy(device)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    call("cuMemFree", |world| free(world, address, false))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<*mut u8>, bytes: usize, flags: u32) -> u32 {
    call("cuMemHostAlloc", |mut world| {
        let device = world.current()?;
        world.forbid_during_capture()?;
        require!(bytes > 0, InvalidValue, "the size is 0");
        require!(flags <= HOST_FLAGS, InvalidValue, "{flags:#x} are not flags of host memory");
        let mut pages = MmapOptions::new().len(bytes).map_anon().map_err(|_| Code::OutOfMemory.quietly())?;
        // Nothing promises zeros.
        pages.fill(super::copy::UNWRITTEN);
        let start = pages.as_mut_ptr();
        world.allocations.insert(start as u64, Allocation { device, bytes, pages: Some(Arc::new(pages.into())) });
        pointer.set(start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> u32 {
    call("cuMemFreeHost", |world| free(world, address, true))
}
