//! Copies and memsets, by the driver's "API synchronization behavior".

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ftc_sim_ptx::{Fault, Memory};

use super::call;
use super::pinned::Pinned;
use crate::abi::Handle;
use crate::status::{Result, require};
use crate::world::{Clock, Footprint, Locked, Outcome, UNWRITTEN, Work, World, span};

const PAGEABLE_IN_CAPTURE: &str = "a copy of pageable memory cannot be captured";

pub fn export(memory: &Memory, address: u64, bytes: usize) -> std::result::Result<Vec<u8>, Fault> {
    let snapshot = memory.snapshot(address, bytes)?;
    Ok(snapshot.bytes.iter().zip(snapshot.written).map(|(&byte, known)| if known { byte } else { UNWRITTEN }).collect())
}

enum Transfer {
    /// `expected` is what the source held when the copy was queued, unless the device was yet to write it.
    FromPinned {
        to: u64,
        from: Pinned,
        expected: Option<Vec<u8>>,
    },
    FromStaging {
        to: u64,
        bytes: Vec<u8>,
    },
    ToPinned {
        to: Pinned,
        from: u64,
    },
    ToStaging {
        to: Arc<OnceLock<Vec<u8>>>,
        from: u64,
        bytes: usize,
    },
    Within {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: usize,
    },
}

impl Work for Transfer {
    fn name(&self) -> String {
        match self {
            Self::FromPinned { .. } | Self::FromStaging { .. } => "a copy to the device",
            Self::ToPinned { .. } | Self::ToStaging { .. } => "a copy to the host",
            Self::Within { .. } => "a copy within the device",
            Self::Fill { .. } => "a memset",
        }
        .into()
    }

    fn queued(&self, world: &mut World, _: &Clock) -> Result<Option<Arc<dyn Work>>> {
        let Self::FromPinned { to, from, .. } = self else { return Ok(None) };
        let expected = (!world.will_write(&from.range())).then(|| from.read());
        Ok(Some(Arc::new(Self::FromPinned { to: *to, from: from.clone(), expected })))
    }

    fn host_writes(&self) -> Option<Range<u64>> {
        if let Self::ToPinned { to, .. } = self { Some(to.range()) } else { None }
    }

    fn run(&self, memory: &mut Memory) -> Outcome {
        Ok(match self {
            Self::FromPinned { to, from, expected } => {
                let bytes = from.read();
                if expected.as_ref().is_some_and(|expected| *expected != bytes) {
                    return Err("its pinned source changed after the copy was queued, with no wait for the copy".into());
                }
                memory.write(*to, &bytes)?;
                Footprint::new([from.range()], [span(*to, bytes.len())])
            }
            Self::FromStaging { to, bytes } => {
                memory.write(*to, bytes)?;
                Footprint::new([], [span(*to, bytes.len())])
            }
            Self::ToPinned { to, from } => {
                to.write(&export(memory, *from, to.bytes)?);
                Footprint::new([span(*from, to.bytes)], [to.range()])
            }
            Self::ToStaging { to, from, bytes } => {
                to.set(export(memory, *from, *bytes)?).ok();
                Footprint::new([span(*from, *bytes)], [])
            }
            Self::Within { to, from, bytes } => {
                let snapshot = memory.snapshot(*from, *bytes)?;
                memory.restore(*to, &snapshot)?;
                Footprint::new([span(*from, *bytes)], [span(*to, *bytes)])
            }
            Self::Fill { to, pattern, count } => {
                memory.write(*to, &pattern.repeat(*count))?;
                Footprint::new([], [span(*to, pattern.len() * count)])
            }
        })
    }
}

fn wait_for(mut world: Locked, stream: Handle) -> Result {
    let work = world.stream_work(stream)?;
    World::synchronize(world, work)
}

/// No stream means the call without `Async`. From pageable memory, even that returns before the copy has finished.
fn upload(mut world: Locked, to: u64, from: *const u8, bytes: usize, stream: Option<Handle>) -> Result {
    let queue = world.own_stream(stream.unwrap_or(0))?;
    if bytes == 0 {
        return Ok(());
    }
    world.require_on_device(world.current()?, "the destination", to, bytes)?;
    if let Some(from) = Pinned::find(&world, from as u64, bytes)? {
        world.submit(queue, Transfer::FromPinned { to, from, expected: None })?;
        return if stream.is_some() { Ok(()) } else { wait_for(world, queue) };
    }
    world.forbid_if_capturing(queue, PAGEABLE_IN_CAPTURE)?;
    // SAFETY: the caller of a copy has `bytes` bytes at its source.
    let bytes = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
    world.submit(queue, Transfer::FromStaging { to, bytes })
}

/// To pageable memory, even the call with `Async` returns only when the copy has finished.
fn download(mut world: Locked, to: *mut u8, from: u64, bytes: usize, stream: Option<Handle>) -> Result {
    let queue = world.own_stream(stream.unwrap_or(0))?;
    if bytes == 0 {
        return Ok(());
    }
    world.require_on_device(world.current()?, "the source", from, bytes)?;
    if let Some(to) = Pinned::find(&world, to as u64, bytes)? {
        world.submit(queue, Transfer::ToPinned { to, from })?;
        return if stream.is_some() { Ok(()) } else { wait_for(world, queue) };
    }
    world.forbid_if_capturing(queue, PAGEABLE_IN_CAPTURE)?;
    let staging = Arc::new(OnceLock::new());
    world.submit(queue, Transfer::ToStaging { to: Arc::clone(&staging), from, bytes })?;
    wait_for(world, queue)?;
    let staged = staging.get().expect("the copy ran without a fault");
    // SAFETY: the caller of a copy has `bytes` bytes at its destination, and so many were staged.
    unsafe { to.copy_from_nonoverlapping(staged.as_ptr(), bytes) };
    Ok(())
}

fn fill(mut world: Locked, to: u64, pattern: &[u8], count: usize, stream: Handle) -> Result {
    require!(to.is_multiple_of(pattern.len() as u64), InvalidValue, "the destination is not aligned to an element");
    world.require_on_device(world.current()?, "the destination", to, count.saturating_mul(pattern.len()))?;
    world.submit(stream, Transfer::Fill { to, pattern: pattern.to_vec(), count })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> u32 {
    call("cuMemcpyHtoD", |world| upload(world, to, from, bytes, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) -> u32 {
    call("cuMemcpyHtoDAsync", |world| upload(world, to, from, bytes, Some(stream)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> u32 {
    call("cuMemcpyDtoH", |world| download(world, to, from, bytes, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) -> u32 {
    call("cuMemcpyDtoHAsync", |world| download(world, to, from, bytes, Some(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> u32 {
    call("cuMemcpyDtoDAsync", |mut world| {
        world.require_on_device(world.current()?, "the destination", to, bytes)?;
        world.require_on_device(world.current()?, "the source", from, bytes)?;
        require!(to.abs_diff(from) >= bytes as u64, InvalidValue, "the source and the destination overlap");
        world.submit(stream, Transfer::Within { to, from, bytes })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) -> u32 {
    call("cuMemsetD8Async", |world| fill(world, to, &[value], count, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) -> u32 {
    call("cuMemsetD32Async", |world| fill(world, to, &value.to_le_bytes(), count, stream))
}
