//! Runs queued work as late as possible, and finds work that touches the same bytes with no order between.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ftc_sim_ptx::Memory;

use super::{Clock, Footprint, LaneId, Locked, World, lock, notify, wait_until};
use crate::status::Result;

/// What any work takes of the device's clock, beside its instructions.
const TICKS_TO_START: u64 = 100;

pub type Failure = Box<dyn std::error::Error>;
/// What work touched, or the fault that ended it.
pub type Outcome = std::result::Result<Footprint, Failure>;

/// Something that a stream does.
pub trait Work: Send + Sync {
    fn name(&self) -> String;

    /// Called each time that this is queued, so once for every launch of a graph. May give what to run instead.
    fn queued(&self, _world: &mut World, _end: &Clock) -> Result<Option<Arc<dyn Work>>> {
        Ok(None)
    }

    /// The pinned host memory that `run` writes.
    fn host_writes(&self) -> Option<Range<u64>> {
        None
    }

    fn run(&self, memory: &mut Memory) -> Outcome;

    /// Work that waits for other devices does so after `run`, and holds up its stream meanwhile.
    fn can_finish(&self) -> bool {
        true
    }

    fn finish(&self, _memory: &mut Memory) -> std::result::Result<(), Failure> {
        Ok(())
    }
}

struct Item {
    /// Includes the item itself.
    clock: Clock,
    work: Arc<dyn Work>,
    begun: bool,
}

/// Work that has begun, and that later work may yet turn out to race with.
struct Trace {
    number: u64,
    work: Arc<dyn Work>,
    footprint: Footprint,
}

pub struct Lane {
    device: usize,
    /// What the next item comes after.
    pub clock: Clock,
    queue: VecDeque<Item>,
    traces: VecDeque<Trace>,
}

impl World {
    pub fn new_lane(&mut self, device: usize) -> LaneId {
        self.lanes.push(Lane { device, clock: Clock::default(), queue: VecDeque::new(), traces: VecDeque::new() });
        self.lanes.len() - 1
    }

    /// Gives the point at which the work has finished.
    pub(super) fn enqueue(&mut self, id: LaneId, work: &Arc<dyn Work>) -> Result<Clock> {
        let mut clock = self.lanes[id].clock.clone();
        clock.join(&self.observed);
        clock.tick(id);
        let work = work.queued(self, &clock)?.unwrap_or_else(|| Arc::clone(work));
        let lane = &mut self.lanes[id];
        lane.clock = clock.clone();
        lane.queue.push_back(Item { clock: clock.clone(), work, begun: false });
        Ok(clock)
    }

    pub fn all_work(&self, device: usize) -> Clock {
        let mut clock = Clock::default();
        self.lanes.iter().filter(|lane| lane.device == device).for_each(|lane| clock.join(&lane.clock));
        clock
    }

    /// Whether work that has yet to run will write to this pinned memory.
    pub fn will_write(&self, range: &Range<u64>) -> bool {
        let mut writes = self.lanes.iter().flat_map(|lane| &lane.queue).filter_map(|item| item.work.host_writes());
        writes.any(|written| written.start < range.end && range.start < written.end)
    }

    pub fn want(&mut self, clock: &Clock) {
        self.wanted.join(clock);
        notify();
    }

    pub fn is_done(&self, clock: &Clock) -> bool {
        self.done.covers(clock)
    }

    /// Runs all that `clock` covers. That alone orders nothing: see [`World::observe`].
    pub fn complete(mut world: Locked, clock: &Clock) -> Locked {
        world.want(clock);
        wait_until(world, |world| world.is_done(clock))
    }

    /// The host knows that this work has finished, so all that it queues from now on comes after.
    pub fn observe(&mut self, clock: &Clock) {
        self.observed.join(clock);
        for id in 0..self.lanes.len() {
            let heads = self.lanes.iter().filter(|lane| lane.device == self.lanes[id].device);
            let heads = heads.filter_map(|lane| lane.queue.front());
            let past = heads.map(|item| item.clock.at(id)).fold(self.observed.at(id), u64::min);
            let traces = &mut self.lanes[id].traces;
            traces.drain(..traces.partition_point(|trace| trace.number <= past));
        }
    }

    fn runnable(&self, device: usize) -> Option<LaneId> {
        (0..self.lanes.len()).find(|&id| {
            let lane = &self.lanes[id];
            let Some(item) = lane.queue.front().filter(|_| lane.device == device) else { return false };
            if self.devices[device].faulted {
                return true;
            }
            if item.begun {
                return item.work.can_finish();
            }
            self.wanted.at(id) >= item.clock.at(id)
                && item.clock.counts().all(|(other, count)| other == id || self.done.at(other) >= count)
        })
    }

    /// Checks the work at the head of a lane against all that has run and is not ordered before it.
    fn trace(&mut self, id: LaneId, footprint: Footprint) -> std::result::Result<(), String> {
        let Item { clock, work, .. } = &self.lanes[id].queue[0];
        for (other, lane) in self.lanes.iter().enumerate().filter(|(_, lane)| lane.device == self.lanes[id].device) {
            for trace in lane.traces.iter().rev().take_while(|trace| trace.number > clock.at(other)) {
                if let Some((range, mine, theirs)) = footprint.conflict(&trace.footprint) {
                    return Err(format!(
                        "race between streams: {} {mine} {range:#x?}, which {} {theirs} in another stream, \
                         and no event or synchronization orders the two",
                        work.name(),
                        trace.work.name(),
                    ));
                }
            }
        }
        let trace = Trace { number: clock.at(id), work: Arc::clone(work), footprint };
        self.lanes[id].traces.push_back(trace);
        Ok(())
    }

    /// Work that stumbles over unwritten bytes has often overtaken what writes them, so name those it could overtake.
    fn unordered_with(&self, id: LaneId) -> String {
        let (device, item) = (self.lanes[id].device, &self.lanes[id].queue[0]);
        let others = self.lanes.iter().enumerate().filter(|&(other, lane)| other != id && lane.device == device);
        let heads = others.filter_map(|(_, lane)| lane.queue.front());
        let names: Vec<_> =
            heads.filter(|head| head.clock.at(id) < item.clock.at(id)).map(|head| head.work.name()).collect();
        if names.is_empty() { String::new() } else { format!(" (it did not wait for {})", names.join(", ")) }
    }
}

/// The thread that plays a device.
pub fn run_device(device: usize) {
    loop {
        let mut world = wait_until(lock(), |world| world.runnable(device).is_some());
        let Some(id) = world.runnable(device) else { continue };
        if !world.devices[device].faulted {
            let item = &mut world.lanes[id].queue[0];
            let (work, begun) = (Arc::clone(&item.work), std::mem::replace(&mut item.begun, true));
            let memory = Arc::clone(&world.devices[device].memory);
            drop(world);
            let outcome = {
                let memory = &mut memory.lock().expect("panics are caught under the lock");
                memory.clock += TICKS_TO_START;
                let step = || if begun { work.finish(memory).map(|()| None) } else { work.run(memory).map(Some) };
                catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| Err("the stand-in panicked".into()))
            };
            world = lock();
            let checked = match outcome {
                Ok(Some(footprint)) => world.trace(id, footprint),
                Ok(None) => Ok(()),
                Err(fault) => Err(format!("{}: {fault}{}", work.name(), world.unordered_with(id))),
            };
            match checked {
                Ok(()) if !begun => continue,
                Ok(()) => {}
                Err(message) => world.fault(device, &message),
            }
        }
        world.lanes[id].queue.pop_front();
        world.done.tick(id);
        notify();
    }
}
