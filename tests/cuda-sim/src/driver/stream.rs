//! Streams and events.

use super::call;
use crate::abi::{Handle, Out};
use crate::status::{Code, Result, require};
use crate::world::{Event, Recorded, Stream, World};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const MILLISECONDS_A_TICK: f32 = 1e-6;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> u32 {
    call("cuStreamCreate", |mut world| {
        let device = world.current()?;
        require!(flags <= STREAM_NON_BLOCKING, InvalidValue, "{flags:#x} are not flags of a stream");
        let created = Stream::new(&mut world, device, flags != STREAM_NON_BLOCKING);
        stream.set(world.streams.insert(created))
    })
}

/// A priority is a hint that orders nothing.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _priority: i32) -> u32 {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> u32 {
    call("cuCtxGetStreamPriorityRange", |world| {
        world.current()?;
        // Either pointer may be null.
        least.set(0).ok();
        greatest.set(-5).or(Ok(()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> u32 {
    call("cuStreamDestroy", |mut world| {
        world.forbid_if_capturing(stream, "the stream is capturing")?;
        world.streams.remove(stream).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> u32 {
    call("cuStreamSynchronize", |mut world| {
        let work = world.stream_work(stream)?;
        World::synchronize(world, work)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> u32 {
    call("cuStreamQuery", |mut world| {
        let work = world.stream_work(stream)?;
        World::query(world, work)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> u32 {
    call("cuStreamWaitEvent", |mut world| {
        require!(flags == 0, NotSupported, "external waits are not modelled");
        world.wait_for_event(stream, event)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> u32 {
    call("cuEventCreate", |mut world| {
        let device = world.current()?;
        require!(
            flags & !(EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING) == 0,
            NotSupported,
            "flags {flags:#x} are not modelled"
        );
        let timed = flags & EVENT_DISABLE_TIMING == 0;
        event.set(world.events.insert(Event { device, timed, recorded: Recorded::Never }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> u32 {
    call("cuEventDestroy", |mut world| world.events.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> u32 {
    call("cuEventRecord", |mut world| world.record(event, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> u32 {
    call("cuEventSynchronize", |mut world| {
        let work = world.event_work(event)?;
        World::synchronize(world, work)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> u32 {
    call("cuEventQuery", |mut world| {
        let work = world.event_work(event)?;
        World::query(world, work)
    })
}

fn time_of(world: &mut World, event: Handle) -> Result<u64> {
    let (device, clock) = world.event_work(event)?;
    world.healthy(device)?;
    world.want(&clock);
    let event = world.events.get(event)?;
    require!(event.timed, InvalidHandle, "the event was created without timing");
    let Recorded::Queued(_, marker) = &event.recorded else {
        return Err(Code::InvalidHandle.because("the event has not been recorded"));
    };
    marker.0.get().copied().ok_or(Code::NotReady.quietly())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> u32 {
    call("cuEventElapsedTime", |mut world| {
        let (start, end) = (time_of(&mut world, start)?, time_of(&mut world, end)?);
        milliseconds.set(end.wrapping_sub(start) as i64 as f32 * MILLISECONDS_A_TICK)
    })
}

/// A driver older than 12.8 lacks this symbol. It cannot be hidden here, so it refuses.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> u32 {
    if crate::knobs::KNOBS.driver_version < 12080 {
        return call("cuEventElapsedTime_v2", |_| Err(Code::NotFound.because("this driver has no such function")));
    }
    cuEventElapsedTime(milliseconds, start, end)
}
