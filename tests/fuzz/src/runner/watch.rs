//! Notices a case that panics on any thread, takes too much memory or does not end.

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Inputs have at most a few hundred KiB. The largest fixed buffer that a reader may want is Zstandard's 128 MiB.
const MOST_BYTES: usize = 256 << 20;
/// Past this an allocation fails, which ends the process before it harms the machine.
const REFUSED_BYTES: usize = 1 << 30;
/// Hundreds of times what a case takes. The second is for one that waits.
const MOST_WORK: Duration = Duration::from_secs(20);
const MOST_TIME: Duration = Duration::from_secs(600);

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static PANIC: Mutex<Option<Fault>> = Mutex::new(None);
static BEGAN: Mutex<Option<(Duration, Instant)>> = Mutex::new(None);

pub struct Fault {
    /// The same for faults that are likely to have one cause.
    pub key: String,
    pub text: String,
}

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
        PEAK.fetch_max(live, Relaxed);
    }
    if live <= REFUSED_BYTES {
        return allocate();
    }
    LIVE.fetch_sub(layout.size(), Relaxed);
    std::ptr::null_mut()
}

/// The processor time of all threads so far.
pub fn work() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Call it before ftc runs. A panic that the command would have printed is a fault, even if ftc then catches it.
pub fn start() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if ftc_formats::panics::are_contained() {
            return;
        } else if BEGAN.lock().unwrap().is_none() {
            return print(panic);
        }
        let message = panic.payload_as_str().unwrap_or_default().chars().filter(char::is_ascii_alphabetic);
        let key = format!("{:?}{}", panic.location(), String::from_iter(message.take(30)));
        PANIC.lock().unwrap().get_or_insert(Fault { key, text: panic.to_string() });
    }));
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_secs(1));
            if BEGAN.lock().unwrap().is_some_and(|(done, at)| work() - done > MOST_WORK || at.elapsed() > MOST_TIME) {
                eprintln!("the case does not end");
                std::process::abort();
            }
        }
    });
}

pub fn watched<T>(case: impl FnOnce() -> T) -> Result<T, Fault> {
    *BEGAN.lock().unwrap() = Some((work(), Instant::now()));
    let outcome = catch_unwind(AssertUnwindSafe(case));
    *BEGAN.lock().unwrap() = None;
    let fault = |text: String| Fault { key: "other".into(), text };
    match (PANIC.lock().unwrap().take(), PEAK.swap(0, Relaxed), outcome) {
        (Some(panic), ..) => Err(panic),
        (None, 0, outcome) => outcome.map_err(|_| fault("a silent panic was not caught".into())),
        (None, peak, _) => Err(fault(format!("the case asked for {}", ftc_ir::units::bytes(peak)))),
    }
}
