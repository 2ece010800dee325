//! All the state that the three libraries share, under one lock.

mod capture;
mod clock;
mod context;
mod footprint;
mod memory;
mod schedule;
mod stream;

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

pub use capture::{Graph, Mode, exchange_thread_mode};
pub use clock::{Clock, LaneId};
pub use context::{CONTEXTS, Device};
pub use footprint::{Footprint, Ranges, span};
pub use memory::{Allocation, UNWRITTEN, is_device_address};
pub use schedule::{Failure, Outcome, Work};
pub use stream::{Event, Recorded, Stream};

use crate::abi::Table;
use crate::cublaslt::Objects;
use crate::driver::{Function, Instance, Module};
use crate::nccl::{Link, Member};

pub struct World {
    /// Empty before `cuInit`.
    pub devices: Vec<Device>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub graphs: Table<Graph>,
    pub instances: Table<Instance>,
    pub communicators: Table<Arc<Link>>,
    /// How many collectives a device has queued together with another, over all communicators.
    pub collectives_between: BTreeMap<(usize, Member), u64>,
    pub cublaslt: Objects,
    /// Device memory and pinned host memory, by address.
    pub allocations: BTreeMap<u64, Allocation>,
    captures: Table<capture::Capture>,
    lanes: Vec<schedule::Lane>,
    /// The work that has run.
    done: Clock,
    /// The work that someone waits for. No other work runs.
    wanted: Clock,
    /// The work that the host has seen finish.
    observed: Clock,
}

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(|| {
    Mutex::new(World {
        devices: Vec::new(),
        streams: Table::new("stream"),
        events: Table::new("event"),
        modules: Table::new("module"),
        functions: Table::new("function"),
        graphs: Table::new("graph"),
        instances: Table::new("executable graph"),
        communicators: Table::new("communicator"),
        collectives_between: BTreeMap::new(),
        cublaslt: Objects::new(),
        allocations: BTreeMap::new(),
        captures: Table::new("capture"),
        lanes: Vec::new(),
        done: Clock::default(),
        wanted: Clock::default(),
        observed: Clock::default(),
    })
});
static CHANGED: Condvar = Condvar::new();

pub type Locked = MutexGuard<'static, World>;

const UNPOISONED: &str = "the stand-in does not panic under its lock";

pub fn lock() -> Locked {
    WORLD.lock().expect(UNPOISONED)
}

/// Wakes all who wait for the world to change.
pub fn notify() {
    CHANGED.notify_all();
}

pub fn wait_until(world: Locked, mut ready: impl FnMut(&mut World) -> bool) -> Locked {
    CHANGED.wait_while(world, |world| !ready(world)).expect(UNPOISONED)
}

/// As [`wait_until`], but gives up soon. It keeps a caller that polls from starving the devices' threads.
pub fn linger_until(world: Locked, mut ready: impl FnMut(&mut World) -> bool) -> Locked {
    CHANGED.wait_timeout_while(world, Duration::from_millis(20), |world| !ready(world)).expect(UNPOISONED).0
}
