//! Streams and events: the only things that order work.

use std::sync::{Arc, OnceLock};

use ftc_sim_ptx::Memory;

use super::{Clock, Footprint, LaneId, Locked, Outcome, Work, World, linger_until};
use crate::abi::Handle;
use crate::status::{Code, Result, require};

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

pub struct Stream {
    pub device: usize,
    pub(super) lane: LaneId,
    /// Whether it takes turns with the legacy stream.
    pub(super) blocking: bool,
    /// The capture that it is part of, and its branch there.
    pub(super) capture: Option<(Handle, LaneId)>,
}

impl Stream {
    pub fn new(world: &mut World, device: usize, blocking: bool) -> Self {
        Self { device, lane: world.new_lane(device), blocking, capture: None }
    }
}

pub struct Event {
    pub device: usize,
    pub timed: bool,
    pub recorded: Recorded,
}

#[derive(Clone)]
pub enum Recorded {
    Never,
    Queued(Clock, Arc<Marker>),
    Captured(Handle, Clock),
}

/// Notes the device's clock when a stream reaches it.
#[derive(Default)]
pub struct Marker(pub OnceLock<u64>);

impl Work for Marker {
    fn name(&self) -> String {
        "an event".into()
    }

    fn run(&self, memory: &mut Memory) -> Outcome {
        self.0.get_or_init(|| memory.clock);
        Ok(Footprint::default())
    }
}

impl World {
    /// Resolves the caller's handle, which may name the current context's legacy stream.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        require!(handle != PER_THREAD, NotSupported, "the per-thread stream is not modelled");
        let handle = if handle <= LEGACY { self.devices[self.current()?].legacy } else { handle };
        let device = self.streams.get(handle)?.device;
        self.healthy(device)?;
        Ok(handle)
    }

    /// As [`World::stream`], for calls that give the stream work: it must be of the current context.
    pub fn own_stream(&mut self, handle: Handle) -> Result<Handle> {
        let (current, stream) = (self.current()?, self.stream(handle)?);
        let device = self.streams.get(stream)?.device;
        require!(device == current, InvalidHandle, "the stream is of device {device}, but {current} is current");
        Ok(stream)
    }

    pub(super) fn is_legacy(&self, stream: Handle) -> bool {
        self.devices.iter().any(|device| device.legacy == stream)
    }

    /// The lane of a stream that is not capturing, after the waits that the legacy stream implies.
    pub(super) fn ordered_lane(&mut self, stream: Handle) -> Result<LaneId> {
        let &mut Stream { device, lane, blocking, .. } = self.streams.get(stream)?;
        let mut before = Vec::new();
        if self.is_legacy(stream) {
            let peers = self.streams.values().filter(|peer| peer.device == device && peer.blocking);
            let captures: Vec<_> =
                peers.inspect(|peer| before.push(peer.lane)).filter_map(|peer| peer.capture).collect();
            if let Some(&(capture, _)) = captures.first() {
                let why = "the legacy stream is used while a blocking stream is capturing";
                return Err(self.spoil(capture, Code::CaptureImplicit, why));
            }
        } else if blocking {
            before.push(self.streams.get(self.devices[device].legacy)?.lane);
        }
        for other in before {
            let clock = self.lanes[other].clock.clone();
            self.lanes[lane].clock.join(&clock);
        }
        Ok(lane)
    }

    /// Queues work in a stream of the current context, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: Handle, work: impl Work + 'static) -> Result {
        let stream = self.own_stream(stream)?;
        self.submit_to(stream, Arc::new(work))
    }

    /// As [`World::submit`], whichever context is current.
    pub fn submit_to(&mut self, stream: Handle, work: Arc<dyn Work>) -> Result {
        if let Some((capture, branch)) = self.streams.get(stream)?.capture {
            return self.capture_work(capture, branch, work);
        }
        let lane = self.ordered_lane(stream)?;
        self.enqueue(lane, &work).map(drop)
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Result {
        let stream = self.stream(stream)?;
        let &mut Stream { device, capture, .. } = self.streams.get(stream)?;
        require!(self.events.get(event)?.device == device, InvalidHandle, "the event is of another context");
        self.events.get(event)?.recorded = match capture {
            Some((capture, branch)) => Recorded::Captured(capture, self.captured_so_far(capture, branch)?),
            None => {
                let (lane, marker) = (self.ordered_lane(stream)?, Arc::new(Marker::default()));
                Recorded::Queued(self.enqueue(lane, &(Arc::clone(&marker) as Arc<dyn Work>))?, marker)
            }
        };
        Ok(())
    }

    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result {
        let stream = self.stream(stream)?;
        match (self.events.get(event)?.recorded.clone(), self.streams.get(stream)?.capture) {
            (Recorded::Never, _) => {}
            (Recorded::Captured(capture, clock), _) => self.join_capture(stream, capture, &clock)?,
            (Recorded::Queued(..), Some((capture, _))) => {
                let why = "a capturing stream waits for an event that was recorded outside the capture";
                return Err(self.spoil(capture, Code::CaptureIsolation, why));
            }
            (Recorded::Queued(clock, _), None) => {
                let lane = self.ordered_lane(stream)?;
                self.lanes[lane].clock.join(&clock);
            }
        }
        Ok(())
    }

    /// What the host waits for if it waits for this stream, and the stream's device.
    pub fn stream_work(&mut self, stream: Handle) -> Result<(usize, Clock)> {
        let stream = self.stream(stream)?;
        self.forbid_if_capturing(stream, "the host cannot wait for a stream that is capturing")?;
        self.forbid_during_capture()?;
        let lane = self.ordered_lane(stream)?;
        Ok((self.streams.get(stream)?.device, self.lanes[lane].clock.clone()))
    }

    /// What the host waits for if it waits for this event, and the event's device.
    pub fn event_work(&mut self, event: Handle) -> Result<(usize, Clock)> {
        let event = self.events.get(event)?;
        let (device, recorded) = (event.device, event.recorded.clone());
        let clock = match recorded {
            Recorded::Never => Clock::default(),
            Recorded::Queued(clock, _) => clock,
            Recorded::Captured(capture, _) => {
                let why = "the host cannot wait for an event that was last recorded in a capture";
                return Err(self.spoil(capture, Code::CapturedEvent, why));
            }
        };
        self.forbid_during_capture()?;
        Ok((device, clock))
    }

    pub fn synchronize(world: Locked, (device, clock): (usize, Clock)) -> Result {
        let mut world = Self::complete(world, &clock);
        world.observe(&clock);
        world.healthy(device)
    }

    /// The first query of work that has not run always finds it unfinished.
    pub fn query(mut world: Locked, (device, clock): (usize, Clock)) -> Result {
        if world.wanted.covers(&clock) {
            world = linger_until(world, |world| world.is_done(&clock));
        }
        world.healthy(device)?;
        if !world.is_done(&clock) {
            world.want(&clock);
            return Err(Code::NotReady.quietly());
        }
        world.observe(&clock);
        Ok(())
    }
}
