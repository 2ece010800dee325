//! One rank's NCCL communicators.
//!
//! All its collectives go on one stream, in an order that every rank shares, so two communicators never wait for each
//! other. A collective whose peer has died never ends by itself: the [`watchdog`] ends it.

mod host;
mod watchdog;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use cudarc::nccl::sys as nccl;
use ftc_ir::plan::{Scope, Target};
use ftc_ir::{Diagnostic, Result};

use crate::driver::{Context, Pointer, Stream};
use crate::ffi::{Nccl, Status, call, text};
use crate::survey::Version;

const F32: nccl::ncclDataType_t = nccl::ncclDataType_t::ncclFloat32;
const BYTES: nccl::ncclDataType_t = nccl::ncclDataType_t::ncclUint8;
const SUM: nccl::ncclRedOp_t = nccl::ncclRedOp_t::ncclSum;

/// Variables that NCCL should find set, unless the user has set them. Its NVLS sums vary from run to run, and without
/// the second it allocates inside later collectives.
pub const NCCL_SETTINGS: [(&str, &str); 2] = [("NCCL_NVLS_ENABLE", "0"), ("NCCL_RUNTIME_CONNECT", "0")];

/// What a rank knows of the others without NCCL.
pub trait Peers: Sync {
    fn rank(&self) -> usize;

    /// Every rank's message. It is used once, for NCCL's id.
    fn introduce(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// The job's failure, if it has failed.
    fn check(&self) -> Result<()>;

    fn abort(&self, cause: &Diagnostic);
}

impl Nccl {
    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give strings that the library keeps, and the second ignores its argument.
        let [name, detail] =
            unsafe { [text((self.ncclGetErrorString)(status)), text((self.ncclGetLastError)(null_mut()))] };
        let detail = if detail.trim().is_empty() { String::new() } else { format!(" ({})", detail.trim()) };
        let remedy = "check the other ranks' machines and the network (NCCL_DEBUG=WARN says more), then continue with \
                      `ftc run --resume`";
        Err(Diagnostic::new(format!("NCCL failed in {function}: {name}{detail}"), remedy))
    }

    pub fn version(&self) -> Result<Version> {
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, ncclGetVersion(&mut number)) }?;
        Ok(Version(number as u32 / 10_000, number as u32 % 10_000 / 100))
    }
}

struct Communicator {
    raw: nccl::ncclComm_t,
    ranks: usize,
    scope: Scope,
}

// SAFETY: one thread at a time issues a rank's collectives, and NCCL lets another ask for errors meanwhile.
unsafe impl Send for Communicator {}
// SAFETY: likewise.
unsafe impl Sync for Communicator {}

pub struct Network {
    nccl: &'static Nccl,
    context: Arc<Context>,
    pub(crate) stream: Stream,
    target: Target,
    /// The world's, then those of smaller groups. Ending them takes the write lock, so no call ever has a dead one.
    communicators: RwLock<Vec<Communicator>>,
    bounce: Mutex<host::Bounce>,
    failure: OnceLock<Diagnostic>,
    /// Since when the rank has been in a call that may wait for other ranks.
    waiting: Mutex<Option<Instant>>,
}

impl Network {
    /// Connects to all other ranks, and watches over `work`. If any rank fails, the error is the first cause.
    pub(crate) fn run<T>(
        nccl: &'static Nccl,
        context: &Arc<Context>,
        target: &Target,
        peers: &dyn Peers,
        timeout: Duration,
        work: impl FnOnce(&Arc<Self>) -> Result<T>,
    ) -> Result<T> {
        let network = Arc::new(Self {
            nccl,
            context: Arc::clone(context),
            // Or a gather would queue behind the very products that it is meant to overlap.
            stream: context.stream(true)?,
            target: target.clone(),
            communicators: RwLock::default(),
            bounce: Mutex::new(host::Bounce::new(context)?),
            failure: OnceLock::new(),
            waiting: Mutex::new(None),
        });
        let id = network.agree_on_id(peers)?;
        network.watched(peers, timeout, || {
            network.connect(id, peers.rank()).and_then(|()| network.warm_up()).and_then(|()| work(&network))
        })
    }

    fn agree_on_id(&self, peers: &dyn Peers) -> Result<nccl::ncclUniqueId> {
        let mut id = nccl::ncclUniqueId { internal: [0; 128] };
        if peers.rank() == 0 {
            // SAFETY: the pointer is to a local.
            unsafe { call!(self.nccl, ncclGetUniqueId(&mut id)) }?;
        }
        let all = peers.introduce(bytemuck::cast_slice(&id.internal))?;
        let first = all.first().and_then(|first| bytemuck::cast_slice(first).try_into().ok());
        first.map(|internal| nccl::ncclUniqueId { internal }).ok_or_else(|| Diagnostic::bug("rank 0 gave no id"))
    }

    fn members(&self, scope: Scope) -> usize {
        match scope {
            Scope::World => self.target.ranks,
            Scope::Shards => self.target.shards(),
            Scope::Replicas => self.target.ranks / self.target.shards(),
        }
    }

    fn connect(&self, id: nccl::ncclUniqueId, rank: usize) -> Result<()> {
        let keep = |raw, scope| {
            let communicator = Communicator { raw, ranks: self.members(scope), scope };
            self.communicators.write().unwrap_or_else(PoisonError::into_inner).push(communicator);
        };
        let (ranks, shards, mut raw) = (self.target.ranks, self.target.shards(), null_mut());
        // SAFETY: the pointer is to a local.
        self.guard(|| unsafe { call!(self.nccl, ncclCommInitRank(&mut raw, ranks as i32, id, rank as i32)) })?;
        keep(raw, Scope::World);
        if shards == 1 || shards == ranks {
            return Ok(());
        }
        for (scope, group) in [(Scope::Shards, rank / shards), (Scope::Replicas, rank % shards)] {
            // SAFETY: the world's communicator is live, and a null configuration means its own.
            self.among(Scope::World, |world| unsafe {
                call!(self.nccl, ncclCommSplit(world, group as i32, rank as i32, &mut raw, null_mut()))
            })?;
            keep(raw, scope);
        }
        Ok(())
    }

    /// Lends the communicator of a scope of several ranks. A scope that is everyone has the world's.
    fn among(&self, scope: Scope, call: impl FnOnce(nccl::ncclComm_t) -> Result<()>) -> Result<()> {
        self.guard(|| {
            let communicators = self.communicators.read().unwrap_or_else(PoisonError::into_inner);
            let serves = |known: &&Communicator| {
                known.ranks == self.members(scope) && (known.scope == scope || known.scope == Scope::World)
            };
            let found = communicators.iter().find(serves);
            call(found.ok_or_else(|| Diagnostic::bug(format!("there is no communicator for {scope:?}")))?.raw)
        })
    }

    /// # Safety
    ///
    /// As for a [`Stream`], with `bytes` at `shard` and that many for each member at `whole`.
    pub(crate) unsafe fn queue_all_gather(
        &self,
        shard: Pointer,
        whole: Pointer,
        bytes: usize,
        scope: Scope,
    ) -> Result<()> {
        let (from, to, stream) = (shard as *const c_void, whole as *mut c_void, self.stream.raw());
        // SAFETY: the caller's promise.
        self.among(scope, |group| unsafe { call!(self.nccl, ncclAllGather(from, to, bytes, BYTES, group, stream)) })
    }

    /// Among `Scope::Shards`, in place: `own` is this rank's piece of `whole`, of `len` values.
    ///
    /// # Safety
    ///
    /// As for a [`Stream`].
    pub(crate) unsafe fn queue_reduce_scatter(&self, whole: Pointer, own: Pointer, len: usize) -> Result<()> {
        let (from, to, stream) = (whole as *const c_void, own as *mut c_void, self.stream.raw());
        // SAFETY: the caller's promise.
        self.among(Scope::Shards, |group| unsafe {
            call!(self.nccl, ncclReduceScatter(from, to, len, F32, SUM, group, stream))
        })
    }

    /// # Safety
    ///
    /// As for a [`Stream`], with `len` values at `values`.
    pub(crate) unsafe fn queue_all_reduce(&self, values: Pointer, len: usize, scope: Scope) -> Result<()> {
        let (values, stream) = (values as *mut c_void, self.stream.raw());
        // SAFETY: the caller's promise.
        self.among(scope, |group| unsafe {
            call!(self.nccl, ncclAllReduce(values, values, len, F32, SUM, group, stream))
        })
    }
}
