//! A thread pool for jobs that last microseconds.
//!
//! Each thread has a contiguous share of a job's tasks, so that it tends to meet the same rows in one op after
//! another, and steals from the other shares once its own is done. A job ends when its tasks do: it never waits for a
//! worker that the OS has not scheduled.

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, mem};

/// A task, and the one of the same job that its thread ran just before.
#[derive(Clone, Copy)]
pub struct Turn {
    pub task: usize,
    pub previous: Option<usize>,
}

/// Takes its turn, then the number of the thread that runs it.
type Task<'a> = dyn Fn(Turn, usize) + Sync + 'a;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    /// The current job and its number of tasks.
    job: UnsafeCell<(&'static Task<'static>, usize)>,
    /// The unclaimed tasks of each thread's share.
    unclaimed: Box<[Counter]>,
    unfinished: Counter,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closing: AtomicBool,
    started: Signal,
    finished: Signal,
}

// SAFETY: `job` is written only while no task is unfinished, and read only by a thread that holds an unfinished task.
unsafe impl Sync for Shared {}

/// Has a pair of cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Waits for a condition on `SeqCst` atomics, and costs the waker nothing unless someone sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Signal {
    /// Spans the gap between two ops and the usual lag of a job's last task.
    const PATIENCE: Duration = Duration::from_micros(200);
    const SPINS_PER_YIELD: usize = 128;

    fn wait(&self, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while start.elapsed() < Self::PATIENCE {
            for _ in 0..Self::SPINS_PER_YIELD {
                if ready() {
                    return;
                }
                hint::spin_loop();
            }
            // Other ranks may be waiting for this core.
            thread::yield_now();
        }
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.wake.wait_while(lock(&self.lock), |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.lock));
            self.wake.notify_all();
        }
    }
}

impl Shared {
    /// Where a thread's share of `count` tasks ends. The caller's, which starts soonest, is never the smaller.
    fn share_end(&self, owner: usize, count: usize) -> usize {
        let threads = self.unclaimed.len();
        count / threads * (owner + 1) + (count % threads).min(owner + 1)
    }

    fn work(&self, thread: usize) {
        let (mut done, mut previous) = (0, None);
        for owner in (thread..self.unclaimed.len()).chain(0..thread) {
            while let Ok(left) = self.unclaimed[owner].0.fetch_update(AcqRel, Relaxed, |left| left.checked_sub(1)) {
                // SAFETY: the claim saw the store that published the job, which lasts until `done` is reported.
                let (task, count) = unsafe { *self.job.get() };
                let index = self.share_end(owner, count) - left;
                let turn = Turn { task: index, previous: previous.replace(index) };
                if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| task(turn, thread))) {
                    previous = None;
                    lock(&self.panic).get_or_insert(payload);
                }
                done += 1;
            }
        }
        if done > 0 && self.unfinished.0.fetch_sub(done, SeqCst) == done {
            self.finished.notify();
        }
    }

    fn serve(&self, thread: usize) {
        while !self.closing.load(SeqCst) {
            self.work(thread);
            self.started.wait(|| self.unclaimed[thread].0.load(SeqCst) > 0 || self.closing.load(SeqCst));
        }
    }
}

impl Pool {
    /// Whichever thread calls [`Pool::run`] is thread 0 of the `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            job: UnsafeCell::new((&|_, _| {}, 0)),
            unclaimed: (0..threads).map(|_| Counter::default()).collect(),
            unfinished: Counter::default(),
            panic: Mutex::new(None),
            closing: AtomicBool::new(false),
            started: Signal::default(),
            finished: Signal::default(),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for thread in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("ftc-cpu-{thread}"));
            pool.workers.push(builder.spawn(move || shared.serve(thread))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.unclaimed.len()
    }

    /// Runs every task below `count` once. A task's panic resumes here, after the others have finished.
    pub fn run(&mut self, count: usize, task: &Task<'_>) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(|index| task(Turn { task: index, previous: index.checked_sub(1) }, 0));
        }
        let shared = &*self.shared;
        // SAFETY: no task is unfinished, so no one reads the job; and this call outlasts every use of the borrow.
        unsafe { *shared.job.get() = (mem::transmute::<&Task<'_>, &'static Task<'static>>(task), count) };
        shared.unfinished.0.store(count, SeqCst);
        let mut start = 0;
        for (owner, unclaimed) in shared.unclaimed.iter().enumerate().take(count) {
            let end = shared.share_end(owner, count);
            unclaimed.0.store(end - mem::replace(&mut start, end), SeqCst);
        }
        shared.started.notify();
        shared.work(0);
        shared.finished.wait(|| shared.unfinished.0.load(SeqCst) == 0);
        let payload = lock(&shared.panic).take();
        if let Some(payload) = payload {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.started.notify();
        for worker in self.workers.drain(..) {
            // A worker catches its tasks' panics, so there is none to pass on.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        for threads in [1, 2, 5] {
            let mut pool = Pool::new(threads).unwrap();
            for count in (0..40).cycle().take(2000) {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                let last: Vec<_> = (0..threads).map(|_| Mutex::new(None)).collect();
                pool.run(count, &|Turn { task, previous }, thread| {
                    assert_eq!(last[thread].lock().unwrap().replace(task), previous);
                    runs[task].fetch_add(1, Relaxed);
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn sleeping_workers_wake_and_wake_the_caller() {
        let (mut pool, barrier) = (Pool::new(3).unwrap(), Barrier::new(3));
        thread::sleep(50 * Signal::PATIENCE);
        let threads = AtomicUsize::new(0);
        pool.run(3, &|_, thread| {
            barrier.wait();
            thread::sleep(Signal::PATIENCE * 20 * thread as u32);
            threads.fetch_or(1 << thread, Relaxed);
        });
        assert_eq!(threads.into_inner(), 0b111);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = Pool::new(3).unwrap();
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.run(9, &|turn, _| assert_ne!(turn.task, 7)))).is_err());
        let total = AtomicUsize::new(0);
        pool.run(9, &|turn, _| _ = total.fetch_add(turn.task, Relaxed));
        assert_eq!(total.into_inner(), 36);
    }
}
