use crate::gpu::*;

fn reverse(name: &std::ffi::CStr) -> u64 {
    open(0);
    let (to, from) = (allocate(256), upload(&Vec::from_iter((0..64u8).map(f32::from))));
    ok(Kernel::load(name).launch(stream(), 64, 256, &[to, from]));
    to
}

#[test]
fn a_missing_barrier_is_a_sticky_fault() {
    objects(&[], &["kernel `reverse_without_barrier`", "shared memory"], || {
        reverse(c"reverse_without_barrier");
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
        assert_eq!(unsafe { cuMemAlloc_v2(&mut 0, 4) }, CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn a_kernel_with_its_barrier_runs() {
    on_sim(&[], || assert_eq!(download(reverse(c"reverse"), 64), Vec::from_iter((0..64u8).rev().map(f32::from))));
}

#[test]
fn an_overrun_of_an_allocation_is_caught() {
    objects(&[], &["outside every allocation"], || {
        open(0);
        Kernel::load(c"add").add(stream(), allocate(64), upload(&[1.0f32; 17]), 1.0, 17);
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

/// Adds 1 to `count` values, in an arena where the 16 of the input are followed by the output.
fn add_in_arena(count: u32) -> u64 {
    open(0);
    let arena = upload(&[1.0f32; 64]);
    Kernel::load(c"add").add(stream(), arena + 64, arena, 1.0, count);
    arena
}

#[test]
fn an_overrun_between_tensors_of_one_arena_is_caught() {
    objects(&[], &["kernel `add`: overrun between tensors"], || {
        add_in_arena(17);
        assert_eq!(finish(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn tensors_may_be_adjacent() {
    on_sim(&[], || assert_eq!(download(add_in_arena(16), 32), [[1.0; 16], [2.0; 16]].concat()));
}

#[test]
fn much_shared_memory_needs_opting_in() {
    objects(&[("FTC_SIM_CAPABILITY", "8.9")], &["opted in to only 49152", "exceed 101376"], || {
        open(0);
        let (kernel, parameters) = (Kernel::load(c"reverse"), [allocate(256), upload(&[1.0f32; 64])]);
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        assert_eq!(kernel.launch(stream(), 64, 49 << 10, &parameters), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(unsafe { cuFuncSetAttribute(kernel.0, attribute, 100 << 10) }, CUDA_ERROR_INVALID_VALUE);
        ok(unsafe { cuFuncSetAttribute(kernel.0, attribute, 99 << 10) });
        ok(kernel.launch(stream(), 64, 49 << 10, &parameters));
        ok(finish());
    });
}

fn load() -> CUresult {
    open(0);
    unsafe { cuModuleLoadData(&mut std::ptr::null_mut(), cubin().as_ptr().cast()) }
}

#[test]
fn a_cubin_must_suit_the_device() {
    objects(&[("FTC_SIM_CAPABILITY", "9.0")], &["sm_80"], || assert_eq!(load(), CUDA_ERROR_NO_BINARY_FOR_GPU));
}

#[test]
fn a_cubin_must_suit_the_driver() {
    objects(&[("FTC_SIM_DRIVER_VERSION", "12080")], &["CUDA 13"], || assert_eq!(load(), CUDA_ERROR_INVALID_IMAGE));
}
