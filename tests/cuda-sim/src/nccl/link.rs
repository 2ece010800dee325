//! A rank's connection to its hub.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use super::wire::{Member, Reply, Request, Signature, receive, send};
use super::{INVALID_USAGE, REMOTE_ERROR};
use crate::status::{Code, Result, require};
use crate::world::{Clock, World, lock, notify};

/// What a communicator takes of its device's memory once it has connected.
const BUFFER_BYTES: usize = 64 << 20;

pub struct Link {
    pub device: usize,
    pub rank: usize,
    pub members: Vec<Member>,
    socket: UnixStream,
    /// Taken after the world's lock, never before. It also keeps messages from mixing.
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    announced: u64,
    connected: bool,
    /// The point in its stream of each unfinished collective.
    pub queued: BTreeMap<u64, Clock>,
    /// Other ranks wait in collectives below this number.
    pub wanted: u64,
    pub outputs: BTreeMap<u64, Vec<u8>>,
    /// As `ncclResult_t`.
    pub error: u32,
    /// A peer has aborted or died. That is an error once a collective needs the peer.
    cut_off: bool,
    /// The collectives that the stream has reached, and that have not finished.
    pub waiting: Vec<u64>,
    pub closed: bool,
}

impl State {
    /// After an error, collectives hang until the communicator is aborted, as real ones may.
    pub fn async_error(&self) -> u32 {
        let stuck = self.cut_off && self.waiting.iter().any(|number| !self.outputs.contains_key(number));
        if self.error == 0 && stuck { REMOTE_ERROR } else { self.error }
    }
}

impl Link {
    /// Waits for all ranks, so the caller must not hold the world's lock.
    pub fn join(hub: &Path, rank: usize, ranks: usize, device: usize) -> Result<Arc<Self>> {
        let lost = |error| Code::OperatingSystem.because(format!("cannot meet the other ranks at {hub:?}: {error}"));
        let socket = UnixStream::connect(hub).map_err(lost)?;
        send(&socket, &Request::Join { rank, ranks, member: (std::process::id(), device) }, &[]).map_err(lost)?;
        let members = match receive(&socket).map_err(lost)?.0 {
            Reply::Ready(members) => members,
            Reply::Misuse(why) => return Err(Code::IllegalState.because(why)),
            _ => unreachable!("a hub first answers the request to join"),
        };
        let link = Arc::new(Self { device, rank, members, socket, state: Mutex::default() });
        let listener = Arc::clone(&link);
        std::thread::spawn(move || listener.listen());
        Ok(link)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    pub fn bytes_on(&self, device: usize) -> usize {
        if self.device == device && self.state().connected { BUFFER_BYTES } else { 0 }
    }

    /// NCCL connects inside a communicator's first collective. That allocates, and holds the host until the peers come.
    pub fn connect(&self, world: &World) -> Result {
        if self.state().connected {
            return Ok(());
        }
        let is_busy = world.communicators.iter().any(|it| it.device == self.device && !it.state().queued.is_empty());
        require!(!is_busy, IllegalState, "a first collective can deadlock with another communicator's unfinished one");
        if world.free_bytes(self.device) < BUFFER_BYTES {
            return Err(Code::OutOfMemory.quietly());
        }
        self.state().connected = true;
        Ok(())
    }

    pub fn send(&self, request: &Request, payload: &[u8]) {
        let _turn = self.state();
        // `listen` notices a hub that has gone.
        send(&self.socket, request, payload).ok();
    }

    /// Tells the hub of the next collective, and gives its number.
    pub fn announce(&self, world: &mut World, signature: Signature) -> u64 {
        let count = |&member: &Member| {
            let count = world.collectives_between.entry((self.device, member)).or_default();
            std::mem::replace(count, *count + 1)
        };
        self.send(&Request::Announce { signature, earlier: self.members.iter().map(count).collect() }, &[]);
        let mut state = self.state();
        state.announced += 1;
        state.announced - 1
    }

    /// Lets the collectives run that other ranks wait in.
    pub fn serve_others(&self, world: &mut World) {
        let state = self.state();
        state.queued.range(..state.wanted).for_each(|(_, clock)| world.want(clock));
    }

    /// Ends the collectives that are waiting. The caller holds the world's lock.
    pub fn close(&self) {
        self.state().closed = true;
        self.socket.shutdown(Shutdown::Both).ok();
        notify();
    }

    fn listen(&self) {
        while let Ok((reply, payload)) = receive(&self.socket) {
            let mut world = lock();
            match reply {
                Reply::Ready(_) => unreachable!("a hub is ready once"),
                Reply::Wanted(number) => {
                    let mut state = self.state();
                    state.wanted = state.wanted.max(number + 1);
                    drop(state);
                    self.serve_others(&mut world);
                }
                Reply::Finished(number) => _ = self.state().outputs.insert(number, payload),
                Reply::Misuse(why) => {
                    self.state().error = INVALID_USAGE;
                    world.fault(self.device, &format!("mismatched collectives: {why}"));
                }
                Reply::Lost => self.state().cut_off = true,
            }
            notify();
        }
        let _world = lock();
        self.state().cut_off = true;
        notify();
    }
}
