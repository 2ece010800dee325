//! Pinned staging memory is not reused while the device has yet to read it, which the stand-in would report.

use ftc_cuda::{Bench, Cuda, Layout};
use ftc_ir::Scalars;
use ftc_sim_harness::on_sim;

#[test]
fn more_bytes_than_the_staging_memory_holds_come_back_whole() {
    on_sim(&[], || {
        let device_contexts =
            Cuda::find().unwrap().device_contexts(1, 1, env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
        let pattern = Vec::from_iter(0..251u8);
        let sent = [3, 20 << 20, 5 << 20, 1001, 7 << 20]
            .map(|len: usize| pattern.repeat(len / 251 + 2)[len % 7..][..len].to_vec());
        let mut buffers = sent.clone();
        // SAFETY: there are no steps.
        let outcome = unsafe {
            Bench::new(&device_contexts[0]).unwrap().run(&[], Scalars::default(), &mut buffers, &Layout::default())
        };
        assert!(outcome == Ok(Ok(())) && buffers == sent);
    });
}
