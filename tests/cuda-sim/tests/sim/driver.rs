use crate::gpu::*;

#[test]
fn a_machine_can_have_no_device() {
    on_sim(&[("FTC_SIM_DEVICES", "0")], || {
        assert_eq!(unsafe { cuInit(0) }, CUDA_ERROR_NO_DEVICE);
        let name = out(|name| unsafe { cuGetErrorName(CUDA_ERROR_NO_DEVICE, name) });
        assert_eq!(unsafe { std::ffi::CStr::from_ptr(name) }, c"CUDA_ERROR_NO_DEVICE");
    });
}

#[test]
fn memory_runs_out() {
    on_sim(&[("FTC_SIM_TOTAL_MEMORY", "4096"), ("FTC_SIM_FREE_MEMORY", "3072")], || {
        open(0);
        let (address, mut free, mut total) = (allocate(2048), 0, 0);
        ok(unsafe { cuMemGetInfo_v2(&mut free, &mut total) });
        assert_eq!((free, total), (1024, 4096));
        assert_eq!(unsafe { cuMemAlloc_v2(&mut 0, 2048) }, CUDA_ERROR_OUT_OF_MEMORY);
        ok(unsafe { cuMemFree_v2(address) });
        allocate(3072);
    });
}

#[test]
fn objects_belong_to_the_current_context() {
    let words = ["no current context", "the stream is of device 0", "not memory of device 1", "another context"];
    objects(&[("FTC_SIM_DEVICES", "2")], &words, || {
        open(0);
        let (first, address, kernel) = (stream(), allocate(4), Kernel::load(c"add"));
        assert_eq!(std::thread::spawn(finish).join().unwrap(), CUDA_ERROR_INVALID_CONTEXT);
        open(1);
        assert_eq!(unsafe { cuMemsetD8Async(allocate(4), 0, 4, first) }, CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(unsafe { cuMemsetD8Async(address, 0, 4, stream()) }, CUDA_ERROR_INVALID_VALUE);
        assert_eq!(kernel.launch(stream(), 1, 0, &[0; 4]), CUDA_ERROR_INVALID_HANDLE);
    });
}

#[test]
fn unwritten_memory_reaches_the_host_as_nan() {
    on_sim(&[], || {
        open(0);
        assert!(download(allocate(4), 1)[0].is_nan());
    });
}
