use std::ffi::c_void;
use std::io::{Read, Write};
use std::process::Stdio;
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::nccl::sys::ncclDataType_t::{self as Type, *};
use cudarc::nccl::sys::ncclRedOp_t::{self, ncclSum};
use cudarc::nccl::sys::ncclResult_t::{self as Status, *};
use cudarc::nccl::sys::{ncclComm_t as Comm, ncclUniqueId};
use libloading::Library;

use crate::capture::graph;
use crate::gpu::*;

const TWO: (&str, &str) = ("FTC_SIM_DEVICES", "2");

/// cudarc does not look for NCCL by its real name.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libnccl.so.2") }.unwrap());

macro_rules! nccl {
    ($name:ident($($argument:expr => $ty:ty),*)) => {{
        let function = unsafe { LIBRARY.get::<extern "C" fn($($ty),*) -> Status>(stringify!($name)) }.unwrap();
        function($($argument),*)
    }};
}

fn unique_id() -> ncclUniqueId {
    let mut id = ncclUniqueId { internal: [0; 128] };
    assert_eq!(nccl!(ncclGetUniqueId(&mut id => *mut ncclUniqueId)), ncclSuccess);
    id
}

#[derive(Clone, Copy)]
struct Rank {
    index: i32,
    comm: Comm,
    stream: CUstream,
}

impl Rank {
    fn join(id: ncclUniqueId, ranks: i32, index: i32, device: i32) -> Self {
        open(device);
        let mut comm = null_mut();
        assert_eq!(
            nccl!(ncclCommInitRank(&mut comm => *mut Comm, ranks => i32, id => ncclUniqueId, index => i32)),
            ncclSuccess
        );
        Self { index, comm, stream: stream() }
    }

    fn split(self, color: i32, key: i32) -> Self {
        let mut comm = null_mut();
        assert_eq!(
            nccl!(ncclCommSplit(self.comm => Comm, color => i32, key => i32, &mut comm => *mut Comm, null_mut() => *mut c_void)),
            ncclSuccess
        );
        Self { comm, ..self }
    }

    fn all_gather(self, from: u64, to: u64, count: usize) -> Status {
        nccl!(ncclAllGather(from => u64, to => u64, count => usize, ncclFloat32 => Type, self.comm => Comm, self.stream => CUstream))
    }

    fn reduce_scatter(self, from: u64, to: u64, count: usize) -> Status {
        nccl!(ncclReduceScatter(from => u64, to => u64, count => usize, ncclFloat32 => Type, ncclSum => ncclRedOp_t, self.comm => Comm, self.stream => CUstream))
    }

    fn all_reduce(self, at: u64, count: usize, ty: Type) -> Status {
        nccl!(ncclAllReduce(at => u64, at => u64, count => usize, ty => Type, ncclSum => ncclRedOp_t, self.comm => Comm, self.stream => CUstream))
    }

    fn async_error(self) -> Status {
        let mut error = ncclSuccess;
        assert_eq!(nccl!(ncclCommGetAsyncError(self.comm => Comm, &mut error => *mut Status)), ncclSuccess);
        error
    }

    fn destroy(self) {
        assert_eq!(nccl!(ncclCommDestroy(self.comm => Comm)), ncclSuccess);
    }

    fn abort(self) {
        assert_eq!(nccl!(ncclCommAbort(self.comm => Comm)), ncclSuccess);
    }
}

fn on_ranks(ranks: i32, body: impl Fn(Rank) + Sync) {
    let (id, body) = (unique_id(), &body);
    std::thread::scope(|scope| {
        (0..ranks).for_each(|index| _ = scope.spawn(move || body(Rank::join(id, ranks, index, index))))
    });
}

#[test]
fn collectives_give_every_rank_its_part() {
    on_sim(&[("FTC_SIM_DEVICES", "4")], || {
        on_ranks(4, |rank| {
            let me = rank.index as f32;
            let (whole, piece, pair) = (upload(&[me; 4]), allocate(4), allocate(8));
            let partner = rank.split(rank.index % 2, -rank.index);
            assert_eq!(rank.all_gather(whole + 4 * rank.index as u64, whole, 1), ncclSuccess);
            assert_eq!(download(whole, 4), [0.0, 1.0, 2.0, 3.0]);
            let instance = graph(rank.stream, || {
                assert_eq!(nccl!(ncclGroupStart()), ncclSuccess);
                assert_eq!(rank.reduce_scatter(whole, piece, 1), ncclSuccess);
                assert_eq!(nccl!(ncclGroupEnd()), ncclSuccess);
                assert_eq!(partner.all_gather(piece, pair, 1), ncclSuccess);
            });
            ok(unsafe { cuGraphLaunch(instance, rank.stream) });
            assert_eq!(download(piece, 1), [4.0 * me]);
            assert_eq!(download(pair, 2), [4.0 * (me % 2.0) + 8.0, 4.0 * (me % 2.0)]);
            [partner, rank].into_iter().for_each(Rank::destroy);
        });
    });
}

#[test]
fn pinning_memory_beside_a_peer_is_refused() {
    objects(&[TWO], &["can deadlock with a collective of another device"], || {
        let both = std::sync::Barrier::new(2);
        on_ranks(2, |rank| {
            rank.all_reduce(upload(&[1.0f32]), 1, ncclFloat32);
            ok(finish());
            both.wait();
            assert_ne!(unsafe { cuMemHostAlloc(&mut null_mut(), 4, 0) }, CUDA_SUCCESS);
            both.wait();
            rank.destroy();
        });
    });
}

#[test]
fn a_first_collective_takes_memory() {
    on_sim(&[TWO], || {
        on_ranks(2, |rank| {
            let (at, free) = (upload(&[1.0f32]), || out(|free| unsafe { cuMemGetInfo_v2(free, &mut 0) }));
            let before = free();
            rank.all_reduce(at, 1, ncclFloat32);
            ok(finish());
            assert_eq!(before - free(), 64 << 20);
            rank.destroy();
        });
    });
}

#[test]
fn a_first_collective_beside_an_unfinished_one_is_refused() {
    objects(&[TWO], &["a first collective can deadlock"], || {
        // A rank that went on to wait would finish the other's collective too.
        let both_refused = std::sync::Barrier::new(2);
        on_ranks(2, |rank| {
            let (other, at) = (rank.split(0, 0), upload(&[1.0f32]));
            assert_eq!(rank.all_reduce(at, 1, ncclFloat32), ncclSuccess);
            let second = other.all_reduce(at, 1, ncclFloat32);
            both_refused.wait();
            assert_ne!(second, ncclSuccess);
            ok(finish());
        });
    });
}

#[test]
fn nvls_must_be_off_on_hopper() {
    objects(&[("FTC_SIM_CAPABILITY", "9.0")], &["NVLS"], || {
        open(0);
        let status =
            nccl!(ncclCommInitRank(&mut null_mut() => *mut Comm, 1 => i32, unique_id() => ncclUniqueId, 0 => i32));
        assert_ne!(status, ncclSuccess);
    });
}

/// The two ranks disagree in `issue`, and both must learn of it.
fn mismatch(words: &str, issue: impl Fn(Rank, u64) + Sync) {
    objects(&[TWO], &["mismatched collectives", words], || {
        on_ranks(2, |rank| {
            issue(rank, upload(&[1.0f32; 8]));
            assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
        });
    });
}

#[test]
fn collectives_of_different_kinds_are_reported() {
    mismatch("AllGather", |rank, at| {
        _ = if rank.index == 0 { rank.all_gather(at, at, 2) } else { rank.all_reduce(at, 2, ncclFloat32) }
    });
}

#[test]
fn collectives_of_different_counts_are_reported() {
    mismatch("of 3 elements", |rank, at| _ = rank.all_reduce(at, 2 + rank.index as usize, ncclFloat32));
}

#[test]
fn collectives_of_different_types_are_reported() {
    mismatch("of type 6", |rank, at| _ = rank.all_reduce(at, 2, [ncclFloat32, ncclFloat16][rank.index as usize]));
}

#[test]
fn communicators_used_in_different_orders_are_reported() {
    mismatch("different orders", |rank, at| {
        let mut both = [rank, rank.split(0, 0)];
        for rank in both {
            rank.all_reduce(at, 2, ncclFloat32);
            ok(finish());
        }
        both.rotate_left(rank.index as usize);
        both.into_iter().for_each(|rank| _ = rank.all_reduce(at, 2, ncclFloat32));
    });
}

#[test]
fn a_collective_that_a_rank_skips_is_reported() {
    objects(&[TWO], &["rank 1 left without taking part"], || {
        on_ranks(2, |rank| {
            if rank.index == 1 {
                return rank.destroy();
            }
            rank.all_reduce(upload(&[1.0f32]), 1, ncclFloat32);
            assert_eq!((finish(), rank.async_error()), (CUDA_ERROR_LAUNCH_FAILED, ncclInvalidUsage));
        });
    });
}

#[test]
fn a_collective_in_place_needs_the_right_offset() {
    objects(&[TWO], &["own piece"], || {
        on_ranks(2, |rank| {
            let whole = upload(&[1.0f32; 2]);
            assert_eq!(rank.all_gather(whole + 4 * (1 - rank.index as u64), whole, 1), ncclInvalidArgument);
        });
    });
}

/// A collective stays unfinished, with this error, until an abort frees the stream.
fn stuck(rank: Rank, error: Status) {
    assert_eq!(rank.all_reduce(upload(&[1.0f32]), 1, ncclFloat32), ncclSuccess);
    let mut polls = 0;
    while polls < 5 || rank.async_error() != error {
        assert_eq!(unsafe { cuStreamQuery(rank.stream) }, CUDA_ERROR_NOT_READY);
        polls += 1;
    }
    rank.abort();
    ok(finish());
}

#[test]
fn an_error_can_be_injected() {
    on_sim(&[TWO, ("FTC_SIM_NCCL", "error:0")], || on_ranks(2, |rank| stuck(rank, ncclRemoteError)));
}

#[test]
fn a_hang_can_be_injected() {
    on_sim(&[("FTC_SIM_NCCL", "hang:0")], || on_ranks(1, |rank| stuck(rank, ncclSuccess)));
}

#[test]
fn an_abort_reaches_the_other_ranks() {
    on_sim(&[TWO], || on_ranks(2, |rank| if rank.index == 0 { rank.abort() } else { stuck(rank, ncclRemoteError) }));
}

#[test]
fn ranks_can_be_processes() {
    let sum = |id, index| {
        let (rank, value) = (Rank::join(id, 2, index, 0), upload(&[1.0 + index as f32]));
        assert_eq!(rank.all_reduce(value, 1, ncclFloat32), ncclSuccess);
        assert_eq!(download(value, 1), [3.0]);
        rank.destroy();
    };
    on_sim(&[], || {
        if std::env::var_os("SECOND_RANK").is_some() {
            let mut id = [0; 128];
            std::io::stdin().read_exact(&mut id).unwrap();
            return sum(ncclUniqueId { internal: id.map(|byte| byte as _) }, 1);
        }
        let mut second = ftc_sim_harness::this_test().env("SECOND_RANK", "1").stdin(Stdio::piped()).spawn().unwrap();
        let id = unique_id();
        second.stdin.take().unwrap().write_all(&id.internal.map(|byte| byte.to_ne_bytes()[0])).unwrap();
        sum(id, 0);
        assert!(second.wait().unwrap().success());
    });
}
