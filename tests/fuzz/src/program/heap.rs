//! Ends the program when its heap is too large. libFuzzer's own limit on `malloc` needs a sanitizer.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Inputs have at most a few hundred KiB. The largest fixed buffer that a reader may want is Zstandard's 128 MiB.
pub const MOST_BYTES: usize = 256 << 20;

static LIVE: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: all memory comes from the system's allocator, and goes back to it with the same layout.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        counted(layout, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        counted(layout, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn counted(layout: Layout, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let live = LIVE.fetch_add(layout.size(), Relaxed) + layout.size();
    if live > MOST_BYTES {
        // The standard error stream has no buffer, so this allocates nothing.
        eprintln!("the input asks for {live} bytes of heap");
        std::process::abort();
    }
    allocate()
}
