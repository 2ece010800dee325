//! The functions of `libnccl`: here, the life of a communicator.

mod collective;
mod hub;
mod link;
mod wire;

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

pub use link::Link;
pub use wire::Member;
use wire::{Kind, Request, Signature};

use crate::abi::{Handle, Out};
use crate::knobs::KNOBS;
use crate::status::{Code, Result, conclude, require};
use crate::world::{Clock, Locked, World, lock, wait_until};

const INVALID_USAGE: u32 = 5;
const REMOTE_ERROR: u32 = 6;
const NO_COLOR: i32 = -1;
const ID_BYTES: usize = 128;

/// `ncclUniqueId`: the path of a hub's socket, and zeros.
#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; ID_BYTES]);

/// How every version of `ncclConfig_t` begins.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

/// Runs the body of the function `name`, and gives its `ncclResult_t`.
fn call(name: &str, body: impl FnOnce(Locked) -> Result) -> u32 {
    conclude(name, body(lock()), |code| match code {
        Code::OperatingSystem => 2,
        Code::InvalidValue | Code::InvalidHandle => 4,
        Code::IllegalState | Code::NotSupported => INVALID_USAGE,
        _ => 1,
    })
}

impl UniqueId {
    fn new() -> Result<Self> {
        let path =
            hub::open().map_err(|error| Code::OperatingSystem.because(format!("cannot open a socket: {error}")))?;
        let (path, mut id) = (path.as_os_str().as_bytes(), [0; ID_BYTES]);
        // A socket's path has at most 108 bytes.
        id[..path.len()].copy_from_slice(path);
        Ok(Self(id))
    }

    fn join(&self, world: Locked, rank: usize, ranks: usize, device: usize) -> Result<Handle> {
        drop(world);
        let path =
            CStr::from_bytes_until_nul(&self.0).map_err(|_| Code::InvalidValue.because("this is no unique id"))?;
        let link = Link::join(Path::new(OsStr::from_bytes(path.to_bytes())), rank, ranks, device)?;
        Ok(lock().communicators.insert(link))
    }
}

/// The rules common to the calls that make a communicator.
fn check_creation(world: &mut World, config: Option<&Config>) -> Result {
    require!(!collective::in_group(), NotSupported, "making communicators in a group is not modelled");
    if let Some(config) = config {
        let initialized = config.magic == 0xcafe_beef && config.size >= size_of::<Config>() && config.version > 0;
        require!(initialized, InvalidValue, "the config does not come from `NCCL_CONFIG_INITIALIZER`");
        require!([1, i32::MIN].contains(&config.blocking), NotSupported, "only blocking communicators are modelled");
    }
    world.forbid_during_capture()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<i32>) -> u32 {
    call("ncclGetVersion", |_| version.set(22707))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(result: u32) -> *const c_char {
    match result {
        0 => c"no error",
        1 => c"unhandled cuda error",
        2 => c"unhandled system error",
        4 => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"unknown result code",
    }
    .as_ptr()
}

/// The details are on stderr already.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> u32 {
    call("ncclGetUniqueId", |_| id.set(UniqueId::new()?))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(communicator: Out<Handle>, ranks: i32, id: UniqueId, rank: i32) -> u32 {
    ncclCommInitRankConfig(communicator, ranks, id, rank, None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    communicator: Out<Handle>,
    ranks: i32,
    id: UniqueId,
    rank: i32,
    config: Option<&Config>,
) -> u32 {
    call("ncclCommInitRank", |mut world| {
        let device = world.current()?;
        check_creation(&mut world, config)?;
        require!((0..ranks).contains(&rank), InvalidValue, "there is no rank {rank} among {ranks}");
        let may_use_nvls = KNOBS.capability.0 >= 9 && std::env::var_os("NCCL_NVLS_ENABLE").is_none_or(|it| it != "0");
        require!(!may_use_nvls, NotSupported, "NVLS, whose sums vary from run to run, is not modelled");
        communicator.set(id.join(world, rank as usize, ranks as usize, device)?)
    })
}

/// Every rank's message, in rank order, with no stream involved.
fn exchange(mut world: Locked, link: &Link, message: &[u8]) -> Result<Vec<u8>> {
    let number = link.announce(&mut world, Signature { kind: Kind::Split, count: message.len(), data_type: 0 });
    link.state().waiting.push(number);
    link.send(&Request::Contribute(number), message);
    let _world = wait_until(world, |_| {
        let state = link.state();
        state.closed || state.async_error() != 0 || state.outputs.contains_key(&number)
    });
    let mut state = link.state();
    state.waiting.retain(|&waiting| waiting != number);
    state.outputs.remove(&number).ok_or(Code::OperatingSystem.quietly())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(parent: Handle, color: i32, key: i32, child: Out<Handle>, config: Option<&Config>) -> u32 {
    call("ncclCommSplit", |mut world| {
        let link = Arc::clone(world.communicators.get(parent)?);
        check_creation(&mut world, config)?;
        require!(color >= NO_COLOR, InvalidValue, "{color} is no color");
        require!(link.state().queued.is_empty(), IllegalState, "the communicator has collectives outstanding");
        let wishes = exchange(world, &link, &[color.to_le_bytes(), key.to_le_bytes()].concat())?;
        let wishes: Vec<_> = wishes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect();
        let mut group: Vec<_> = (0..link.members.len()).filter(|rank| wishes[2 * rank] == color).collect();
        group.sort_by_key(|rank| wishes[2 * rank + 1]);
        let rank = group.iter().position(|&rank| rank == link.rank).expect("a rank has its own color");
        let id = if rank == 0 && color != NO_COLOR { UniqueId::new()?.0 } else { [0; ID_BYTES] };
        let id = UniqueId(exchange(lock(), &link, &id)?.as_chunks().0[group[0]]);
        child.set(if color == NO_COLOR { 0 } else { id.join(lock(), rank, group.len(), link.device)? })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: Handle, error: Out<u32>) -> u32 {
    call("ncclCommGetAsyncError", |mut world| error.set(world.communicators.get(communicator)?.state().async_error()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Handle) -> u32 {
    call("ncclCommAbort", |mut world| world.communicators.remove(communicator).map(|link| link.close()))
}

/// It waits for the communicator's collectives, so only an abort gets rid of a stuck one.
#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Handle) -> u32 {
    call("ncclCommDestroy", |mut world| {
        let link = world.communicators.remove(communicator)?;
        link.send(&Request::Leave, &[]);
        let mut outstanding = Clock::default();
        link.state().queued.values().for_each(|clock| outstanding.join(clock));
        let _world = World::complete(world, &outstanding);
        link.close();
        Ok(())
    })
}
