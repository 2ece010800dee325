//! The addresses of devices, and what is allocated at them and in pinned host memory.

use std::sync::Arc;

use ftc_sim_ptx::Memory;
use memmap2::MmapRaw;

use super::World;
use crate::knobs::KNOBS;
use crate::status::{Result, require};

/// Device addresses lie above those of any host.
const FIRST_ADDRESS: u64 = 1 << 47;
const DEVICE_SPAN: u64 = 1 << 40;
/// What an unwritten byte becomes when it leaves a device: NaN in every float, and an index out of any range.
pub const UNWRITTEN: u8 = 0xff;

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

    pub fn free_bytes(&self, device: usize) -> usize {
        let own = self.allocations.values().filter(|it| it.device == device && it.pages.is_none());
        let of_graphs = self.instances.iter().map(|instance| instance.bytes_on(device));
        let of_nccl = self.communicators.iter().map(|link| link.bytes_on(device));
        KNOBS.free_memory - own.map(|allocation| allocation.bytes).chain(of_graphs).chain(of_nccl).sum::<usize>()
    }

    /// For calls that may wait for all of the process's devices under the driver's lock. A peer's collective may be
    /// waiting there for one that this thread, or another that needs the lock, has yet to launch.
    pub fn forbid_beside_collectives(&self, device: usize) -> Result {
        let is_neighbour = |&(process, other): &(u32, usize)| process == std::process::id() && other != device;
        let connected = self.communicators.iter().any(|it| it.device == device && it.members.iter().any(is_neighbour));
        require!(!connected, IllegalState, "this can deadlock with a collective of another device of the process");
        Ok(())
    }
}
