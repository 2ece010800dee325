use crate::gpu::*;

/// One stream sets values to 0 and another adds 2 to them. Their first values are valid, so only the order tells.
fn clear_then_add(wait: bool) -> (u64, [CUstream; 2]) {
    open(0);
    let (streams @ [first, second], values, add) = ([stream(), stream()], upload(&[1.0f32; 8]), Kernel::load(c"add"));
    let result = allocate(32);
    ok(unsafe { cuMemsetD8Async(values + 16, 0, 16, first) });
    if wait {
        order(first, second);
    }
    add.add(second, result, values, 2.0, 8);
    (result, streams)
}

#[test]
fn a_missing_wait_is_caught_though_the_order_was_lucky() {
    objects(&[], &["race between streams", "kernel `add`", "a memset"], || {
        clear_then_add(false);
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn a_missing_wait_is_caught_when_the_reader_runs_first() {
    objects(&[], &["race between streams", "kernel `add`", "a memset"], || {
        let (_, [_, reader]) = clear_then_add(false);
        unsafe { cuStreamSynchronize(reader) };
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn an_event_orders_two_streams() {
    on_sim(&[], || assert_eq!(download(clear_then_add(true).0, 8), [3.0, 3.0, 3.0, 3.0, 2.0, 2.0, 2.0, 2.0]));
}

#[test]
fn streams_may_share_what_they_read_and_write_side_by_side() {
    on_sim(&[], || {
        open(0);
        let (values, result, add) = (upload(&[1.0f32; 2]), allocate(16), Kernel::load(c"add"));
        add.add(stream(), result, values, 1.0, 2);
        add.add(stream(), result + 8, values, 2.0, 2);
        assert_eq!(download(result, 4), [2.0, 2.0, 3.0, 3.0]);
    });
}

#[test]
fn the_host_orders_streams_by_waiting() {
    on_sim(&[], || {
        open(0);
        let (first, values, add) = (stream(), upload(&[1.0f32]), Kernel::load(c"add"));
        let start = record(first);
        add.add(first, values, values, 1.0, 1);
        let end = record(first);
        assert_eq!(unsafe { cuEventQuery(end) }, CUDA_ERROR_NOT_READY);
        ok(unsafe { cuEventSynchronize(end) });
        add.add(stream(), values, values, 1.0, 1);
        assert_eq!(download(values, 1), [3.0]);
        assert!(out(|time| unsafe { cuEventElapsedTime_v2(time, start, end) }) > 0.0);
    });
}

/// Copies 1 to the device, and overwrites the source with 2 without waiting.
fn reuse_source(source: *mut f32) -> u64 {
    let address = allocate(4);
    unsafe {
        source.write(1.0);
        ok(cuMemcpyHtoDAsync_v2(address, source.cast(), 4, stream()));
        source.write(2.0);
    }
    address
}

#[test]
fn pinned_memory_must_not_change_under_a_copy() {
    objects(&[], &["pinned source changed"], || {
        open(0);
        reuse_source(pinned(1));
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn pageable_memory_is_staged_at_the_call() {
    on_sim(&[], || {
        open(0);
        assert_eq!(download(reuse_source(&mut 0.0), 1), [1.0]);
    });
}

#[test]
fn a_copy_to_pinned_memory_arrives_only_with_a_wait() {
    on_sim(&[], || unsafe {
        open(0);
        let (queue, host, there, back) = (stream(), pinned(1), upload(&[5.0f32]), allocate(4));
        ok(cuMemcpyDtoHAsync_v2(host.cast(), there, 4, queue));
        ok(cuMemcpyHtoDAsync_v2(back, host.cast(), 4, queue));
        assert!(host.read().is_nan());
        assert_eq!((download(back, 1)[0], host.read()), (5.0, 5.0));
    });
}
