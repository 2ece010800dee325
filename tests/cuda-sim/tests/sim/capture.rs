use std::ptr::null_mut;

use CUstreamCaptureMode::{CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as LOCAL};

use crate::gpu::*;

pub fn graph(stream: CUstream, work: impl FnOnce()) -> CUgraphExec {
    ok(unsafe { cuStreamBeginCapture_v2(stream, LOCAL) });
    work();
    unsafe { out(|instance| cuGraphInstantiateWithFlags(instance, out(|graph| cuStreamEndCapture(stream, graph)), 0)) }
}

/// How a capture ends in which `work` is done.
fn ending(mode: CUstreamCaptureMode, work: impl FnOnce(CUstream)) -> CUresult {
    let stream = stream();
    ok(unsafe { cuStreamBeginCapture_v2(stream, mode) });
    work(stream);
    unsafe { cuStreamEndCapture(stream, &mut null_mut()) }
}

#[test]
fn a_forked_graph_runs_only_when_launched_and_every_time() {
    on_sim(&[], || {
        open(0);
        let (main, side, values, add) = (stream(), stream(), upload(&[0.0f32; 2]), Kernel::load(c"add"));
        let instance = graph(main, || {
            add.add(main, values, values, 1.0, 2);
            order(main, side);
            add.add(side, values, values, 10.0, 1);
            add.add(main, values + 4, values + 4, 100.0, 1);
            order(side, main);
        });
        assert_eq!(download(values, 2), [0.0, 0.0]);
        // Launches of one graph follow each other, even in different streams.
        [main, side].into_iter().for_each(|stream| ok(unsafe { cuGraphLaunch(instance, stream) }));
        assert_eq!(download(values, 2), [22.0, 202.0]);
    });
}

#[test]
fn branches_of_a_graph_can_race() {
    objects(&[], &["race between streams"], || {
        open(0);
        let (main, side, values, add) = (stream(), stream(), upload(&[0.0f32]), Kernel::load(c"add"));
        let instance = graph(main, || {
            order(main, side);
            [main, side].into_iter().for_each(|stream| add.add(stream, values, values, 1.0, 1));
            order(side, main);
        });
        ok(unsafe { cuGraphLaunch(instance, main) });
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn violations_invalidate_the_capture() {
    let words = ["this thread's capture", "stream that is capturing", "outside the capture", "pageable"];
    objects(&[], &words, || unsafe {
        open(0);
        let (address, outside) = (allocate(4), record(stream()));
        let violations: [(&dyn Fn(CUstream) -> CUresult, _); 6] = [
            (&|_| cuMemAlloc_v2(&mut 0, 4), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (&|_| finish(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (&|stream| cuStreamSynchronize(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (&|stream| cuEventQuery(record(stream)), CUDA_ERROR_CAPTURED_EVENT),
            (&|stream| cuStreamWaitEvent(stream, outside, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
            (
                &|stream| cuMemcpyHtoDAsync_v2(address, [0u8].as_ptr().cast(), 1, stream),
                CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            ),
        ];
        for (violation, error) in violations {
            let ended = ending(LOCAL, |stream| assert_eq!(violation(stream), error));
            assert_eq!(ended, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        }
    });
}

#[test]
fn a_fork_must_be_joined() {
    objects(&[], &["has not waited for a memset"], || {
        open(0);
        let (side, address) = (stream(), allocate(4));
        let ended = ending(LOCAL, |main| {
            order(main, side);
            ok(unsafe { cuMemsetD8Async(address, 0, 4, side) });
        });
        assert_eq!(ended, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    });
}

#[test]
fn only_a_global_capture_binds_other_threads() {
    objects(&[("FTC_SIM_DEVICES", "2")], &["another thread's global capture"], || {
        open(0);
        let allocate_elsewhere = |_| {
            let other = std::thread::spawn(|| {
                open(1);
                unsafe { cuMemAlloc_v2(&mut 0, 4) }
            });
            other.join().unwrap();
        };
        ok(ending(LOCAL, allocate_elsewhere));
        assert_eq!(ending(GLOBAL, allocate_elsewhere), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}
