//! Messages between nodes, with a time-out.
//!
//! MPI cannot take back a request that has timed out, and may use its buffer at any later time. So it sees only
//! buffers that are never freed, and a wire that has failed is dropped and never looked at again.

use std::ptr;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::abi::{Mpi, Outcome, Request};

/// The longest message.
pub const MESSAGE_BYTES: usize = 1 << 20;
/// Polling gives way to naps after this long.
const EAGERNESS: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// What a node says to all others at the start of a round.
pub type Header = [u64; 3];

pub enum Break {
    Silent(usize),
    Lost(usize, String),
}

pub struct Wire {
    mpi: Box<dyn Mpi>,
    node: usize,
    headers: &'static mut [Header],
    outbox: &'static mut [u32],
    inbox: &'static mut [u32],
    /// With each request, the node that it waits for.
    pending: Vec<(usize, Request)>,
    pub timeout: Duration,
}

impl Wire {
    pub fn new(mpi: Box<dyn Mpi>, node: usize, nodes: usize, timeout: Duration) -> Self {
        let buffer = || vec![0; MESSAGE_BYTES / size_of::<u32>()].leak();
        let (headers, pending) = (vec![Header::default(); nodes].leak(), Vec::with_capacity(2 * nodes));
        Self { mpi, node, headers, outbox: buffer(), inbox: buffer(), pending, timeout }
    }

    /// Every node's header. Each comes straight from its node, so that a silent one is known by name.
    pub fn roll_call(&mut self, mine: Header) -> Result<&[Header], Break> {
        self.headers[self.node] = mine;
        let (me, nodes, headers) = (self.node, self.headers.len(), self.headers.as_mut_ptr());
        let bytes = |node| ptr::slice_from_raw_parts_mut(headers.wrapping_add(node).cast(), size_of::<Header>());
        for peer in (0..nodes).filter(|peer| *peer != me) {
            // SAFETY: the headers are never freed, and are next used only if `complete` succeeds.
            unsafe {
                self.track(peer, self.mpi.receive(bytes(peer), peer))?;
                self.track(peer, self.mpi.send(bytes(me), peer))?;
            }
        }
        self.complete()?;
        Ok(self.headers)
    }

    pub fn outbox<T: Pod>(&mut self, len: usize) -> &mut [T] {
        &mut cast_slice_mut(self.outbox)[..len]
    }

    /// Sends the first `sent` elements of the outbox to one node while it receives `expected` from another.
    pub fn pass<T: Pod>(&mut self, to: usize, sent: usize, from: usize, expected: usize) -> Result<&[T], Break> {
        let outgoing = ptr::from_ref(&cast_slice::<_, u8>(self.outbox)[..sent * size_of::<T>()]);
        let incoming = ptr::from_mut(&mut cast_slice_mut::<_, u8>(self.inbox)[..expected * size_of::<T>()]);
        // SAFETY: the boxes are never freed, and are next used only if `complete` succeeds.
        unsafe {
            self.track(from, self.mpi.receive(incoming, from))?;
            self.track(to, self.mpi.send(outgoing, to))?;
        }
        self.complete()?;
        Ok(&cast_slice(self.inbox)[..expected])
    }

    fn track(&mut self, peer: usize, request: Outcome<Request>) -> Result<(), Break> {
        self.pending.push((peer, request.map_err(|error| Break::Lost(peer, error))?));
        Ok(())
    }

    fn complete(&mut self) -> Result<(), Break> {
        let start = Instant::now();
        while let Some((peer, request)) = self.pending.last_mut() {
            // SAFETY: a request leaves the list when it is complete.
            if unsafe { self.mpi.test(request) }.map_err(|error| Break::Lost(*peer, error))? {
                self.pending.pop();
                continue;
            }
            match start.elapsed() {
                waited if waited > self.timeout => return Err(Break::Silent(*peer)),
                waited if waited < EAGERNESS => thread::yield_now(),
                // A nap in proportion to the wait so far adds little to it, and a long wait costs almost no CPU time.
                waited => thread::sleep((waited / 32).min(LONGEST_NAP)),
            }
        }
        Ok(())
    }

    pub fn close(self) {
        self.mpi.finalize();
    }
}
