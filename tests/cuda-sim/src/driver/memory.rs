//! Device memory and pinned host memory.

use std::sync::Arc;

use memmap2::MmapOptions;

use super::call;
use crate::abi::Out;
use crate::knobs::KNOBS;
use crate::status::{Code, Result, require};
use crate::world::{Allocation, Locked, UNWRITTEN, World};

/// `CU_MEMHOSTALLOC_PORTABLE`, `_DEVICEMAP` and `_WRITECOMBINED`.
const HOST_FLAGS: u32 = 7;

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
    let current = world.current()?;
    world.forbid_during_capture()?;
    if pinned {
        world.forbid_beside_collectives(current)?;
    }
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
        world.forbid_beside_collectives(device)?;
        require!(flags <= HOST_FLAGS, InvalidValue, "{flags:#x} are not flags of host memory");
        let mut pages = MmapOptions::new().len(bytes).map_anon().map_err(|_| Code::OutOfMemory.quietly())?;
        // Nothing promises zeros.
        pages.fill(UNWRITTEN);
        let start = pages.as_mut_ptr();
        world.allocations.insert(start as u64, Allocation { device, bytes, pages: Some(Arc::new(pages.into())) });
        pointer.set(start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> u32 {
    call("cuMemFreeHost", |world| free(world, address, true))
}
