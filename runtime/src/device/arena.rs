//! A rank's two arenas, in the host's memory.

use ftc_ir::plan::{BufferId, Space};
use ftc_ir::{Diagnostic, Plan, Result, units};
use memmap2::{MmapMut, MmapRaw};

/// Pages come zeroed from the system, and take no memory until they are touched.
pub struct Arenas<'p> {
    plan: &'p Plan,
    device: MmapRaw,
    host: MmapRaw,
}

fn allocate(bytes: usize) -> Result<MmapRaw> {
    let pages = MmapMut::map_anon(bytes.max(1)).map_err(|error| {
        Diagnostic::new(
            format!("cannot allocate the plan's arena of {}: {error}", units::bytes(bytes)),
            "free some memory, raise the limit on address space, or compile with a smaller `target.memory`",
        )
    })?;
    // Huge pages lie wholly inside the mapping, all of which the plan counts. A kernel without them is only slower.
    #[cfg(target_os = "linux")]
    pages.advise(memmap2::Advice::HugePage).ok();
    Ok(pages.into())
}

impl<'p> Arenas<'p> {
    pub fn allocate(plan: &'p Plan) -> Result<Self> {
        Ok(Self { plan, device: allocate(plan.memory.device_arena)?, host: allocate(plan.memory.host_arena)? })
    }

    /// `len` bytes of a buffer, from `offset`. They are valid for as long as `self` is.
    pub fn range(&self, buffer: BufferId, offset: usize, len: usize) -> *mut [u8] {
        let buffer = &self.plan.buffers[buffer.0];
        let arena = match buffer.space {
            Space::Device => &self.device,
            Space::Host => &self.host,
        };
        let fits = |start: usize, len: usize, room: usize| start <= room && len <= room - start;
        assert!(
            fits(offset, len, buffer.bytes) && fits(buffer.offset, buffer.bytes, arena.len()),
            "{len} bytes at {offset} lie outside `{}`",
            buffer.name
        );
        std::ptr::slice_from_raw_parts_mut(arena.as_mut_ptr().wrapping_add(buffer.offset + offset), len)
    }

    /// A buffer from `offset` to its end.
    pub fn rest(&self, buffer: BufferId, offset: usize) -> *mut [u8] {
        self.range(buffer, offset, self.plan.buffers[buffer.0].bytes.saturating_sub(offset))
    }
}
