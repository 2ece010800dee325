//! Devices, their primary contexts, and which of them is a thread's current one.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard};

use ftc_sim_ptx::Memory;

use super::memory::address_space;
use super::{Stream, World, notify, schedule};
use crate::abi::{Handle, fresh_handle};
use crate::knobs::KNOBS;
use crate::status::{Code, Result, report, require};

thread_local! {
    /// The thread's stack of contexts. The last is current.
    pub static CONTEXTS: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub struct Device {
    pub context: Handle,
    pub retained: usize,
    /// The stream that a null handle means.
    pub legacy: Handle,
    /// Never locked by someone who then waits for the world's lock.
    pub memory: Arc<Mutex<Memory>>,
    /// After a fault, every call in the context fails until it is reset.
    pub faulted: bool,
}

impl Device {
    pub fn lock_memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("panics are caught under this lock")
    }
}

impl World {
    pub fn initialize(&mut self) {
        for device in self.devices.len()..KNOBS.devices {
            let legacy = Stream::new(self, device, true);
            self.devices.push(Device {
                context: fresh_handle(),
                retained: 0,
                legacy: self.streams.insert(legacy),
                memory: Arc::new(Mutex::new(address_space(device))),
                faulted: false,
            });
            std::thread::spawn(move || schedule::run_device(device));
        }
    }

    pub fn require_initialized(&self) -> Result {
        require!(!self.devices.is_empty(), NotInitialized, "`cuInit` has not succeeded");
        Ok(())
    }

    pub fn ordinal(&self, ordinal: i32) -> Result<usize> {
        self.require_initialized()?;
        let device = usize::try_from(ordinal).ok().filter(|&device| device < self.devices.len());
        device.ok_or(Code::InvalidDevice.quietly())
    }

    pub fn device_of(&self, context: Handle) -> Result<usize> {
        self.require_initialized()?;
        let device = self.devices.iter().position(|device| device.context == context && device.retained > 0);
        device.ok_or_else(|| Code::InvalidContext.because(format!("{context:#x} is no retained context")))
    }

    /// The device of this thread's context, even after a fault.
    pub fn current_device(&self) -> Result<usize> {
        self.require_initialized()?;
        let context = CONTEXTS.with_borrow(|stack| stack.last().copied());
        self.device_of(context.ok_or_else(|| Code::InvalidContext.because("this thread has no current context"))?)
    }

    /// The device of this thread's context, if it can still work.
    pub fn current(&self) -> Result<usize> {
        let device = self.current_device()?;
        self.healthy(device)?;
        Ok(device)
    }

    pub fn healthy(&self, device: usize) -> Result {
        if self.devices[device].faulted { Err(Code::LaunchFailed.quietly()) } else { Ok(()) }
    }

    /// Ends all work on the device. Only the first fault is reported, as the rest follow from it.
    pub fn fault(&mut self, device: usize, message: &str) {
        if !std::mem::replace(&mut self.devices[device].faulted, true) {
            report(format_args!("device {device}: {message}"));
        }
        notify();
    }

    /// Destroys all that the primary context owns. Its work must have ended.
    pub fn reset(&mut self, device: usize) {
        self.streams.retain(|stream| stream.device != device);
        self.events.retain(|event| event.device != device);
        self.modules.retain(|module| module.device != device);
        self.functions.retain(|function| function.device != device);
        self.allocations.retain(|_, allocation| allocation.device != device);
        let legacy = Stream::new(self, device, true);
        let state = &mut self.devices[device];
        state.legacy = self.streams.insert(legacy);
        state.memory = Arc::new(Mutex::new(address_space(device)));
        state.faulted = false;
        self.observe(&self.all_work(device));
    }
}
