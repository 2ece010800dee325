//! The thread that looks for errors and time-outs while its rank waits, and ends the rank's collectives on finding one.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::PoisonError;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ftc_ir::{Diagnostic, Result, units};

use super::{Communicator, Network, Peers};
use crate::ffi::call;

const PERIOD: Duration = Duration::from_millis(50);

impl Network {
    /// Makes a call that may wait for other ranks. An aborted collective leaves garbage and reports nothing to its
    /// stream, so the job's failure comes before the call's own outcome.
    pub(crate) fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let healthy = || self.failure.get().cloned().map_or(Ok(()), Err);
        let mark = |since| *self.waiting.lock().unwrap_or_else(PoisonError::into_inner) = since;
        healthy()?;
        mark(Some(Instant::now()));
        let outcome = call();
        mark(None);
        healthy().and(outcome)
    }

    /// Waits until `wait` returns, and checks that the collectives which it waited for succeeded.
    pub(crate) fn await_collectives(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        self.guard(|| wait().and_then(|()| self.asynchronous_error()))
    }

    fn asynchronous_error(&self) -> Result<()> {
        self.communicators.read().unwrap_or_else(PoisonError::into_inner).iter().try_for_each(|communicator| {
            let mut status = 0;
            // SAFETY: the communicator is live, and the pointer is to a local.
            unsafe { call!(self.nccl, ncclCommGetAsyncError(communicator.raw, &mut status)) }?;
            self.nccl.check("a collective", status)
        })
    }

    fn on_time(&self, timeout: Duration) -> Result<()> {
        let since = *self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        if since.is_none_or(|since| since.elapsed() < timeout) {
            return Ok(());
        }
        Err(Diagnostic::new(
            format!("a rank stalled: the GPU waited {} for a collective", units::duration(timeout.as_secs_f64())),
            "check every machine's GPUs, load and network, then continue with `ftc run --resume`",
        ))
    }

    /// Fails the job, and ends this rank's collectives.
    fn abort(&self, peers: &dyn Peers, cause: &Diagnostic) {
        // The others must have the cause before they see the connections close.
        peers.abort(cause);
        self.failure.get_or_init(|| cause.clone());
        let communicators = self.take_communicators();
        // Aborting one may wait for the device, and so for another's collective.
        thread::scope(|scope| {
            for communicator in &communicators {
                let abort = move || {
                    _ = self.context.bind();
                    // SAFETY: the communicator is live, and has left the list from which others borrow it.
                    unsafe { (self.nccl.ncclCommAbort)(communicator.raw) };
                };
                if thread::Builder::new().spawn_scoped(scope, abort).is_err() {
                    abort();
                }
            }
        });
    }

    fn take_communicators(&self) -> Vec<Communicator> {
        std::mem::take(&mut self.communicators.write().unwrap_or_else(PoisonError::into_inner))
    }

    fn close(&self) -> Result<()> {
        self.await_collectives(|| self.stream.synchronize())?;
        // SAFETY: the communicator is live and idle, and has left the list from which others borrow it.
        let destroy = |communicator: &Communicator| unsafe { call!(self.nccl, ncclCommDestroy(communicator.raw)) };
        self.guard(|| self.take_communicators().iter().rev().try_for_each(destroy))
    }

    pub(super) fn watched<T>(
        &self,
        peers: &dyn Peers,
        timeout: Duration,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        thread::scope(|scope| {
            let (_working, ended) = mpsc::channel::<()>();
            let watch = move || {
                while ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                    if let Err(cause) =
                        peers.check().and_then(|()| self.asynchronous_error()).and(self.on_time(timeout))
                    {
                        return self.abort(peers, &cause);
                    }
                }
            };
            thread::Builder::new().name("watchdog".to_owned()).spawn_scoped(scope, watch).map_err(|error| {
                Diagnostic::new(format!("cannot start a thread: {error}"), "use fewer ranks, or raise `ulimit -u`")
            })?;
            let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
                self.abort(peers, &Diagnostic::bug("a rank panicked"));
                resume_unwind(panic)
            });
            outcome.and_then(|value| self.close().map(|()| value)).inspect_err(|cause| self.abort(peers, cause))
        })
    }
}
