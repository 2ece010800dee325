//! The threads that run transfers beside the computation, one for each stream that the plan uses.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};

use bytemuck::{cast_slice, cast_slice_mut};
use ftc_ir::plan::{Command, Program, Stream, Transfer};
use ftc_ir::{Diagnostic, Extent, Plan, Result};

use super::arena::Arenas;
use crate::collectives::Collectives;

const STREAMS: [Stream; 2] = [Stream::Communication, Stream::Copy];

#[derive(Clone, Copy)]
struct Queued {
    event: usize,
    transfer: Transfer,
    after: Option<usize>,
    extent: Extent,
}

struct State {
    /// A transfer stays at the front of its queue while it runs.
    queues: [VecDeque<Queued>; STREAMS.len()],
    /// Which events of the running program have happened.
    happened: Vec<bool>,
    /// Once set, transfers are dropped instead of run.
    failure: Option<Diagnostic>,
    closed: bool,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Streams(Arc<Shared>);

fn transfers(program: &Program) -> impl Iterator<Item = Transfer> {
    program.commands.iter().filter_map(|command| match command {
        Command::Start { transfer, .. } => Some(*transfer),
        Command::Call(_) | Command::Wait(_) => None,
    })
}

impl Shared {
    fn when(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed.wait_while(state, |state| !ready(state)).unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.when(|_| true));
        self.changed.notify_all();
    }

    /// Waits until the stream's next transfer may begin, and tells whether to run it. `None` once closed.
    fn next(&self, stream: Stream) -> Option<(Queued, bool)> {
        let ready = |state: &State| {
            let next = state.queues[stream as usize].front().copied();
            next.filter(|next| next.after.is_none_or(|event| state.happened[event]))
        };
        let state = self.when(|state| state.closed || ready(state).is_some());
        ready(&state).filter(|_| !state.closed).map(|next| (next, state.failure.is_none()))
    }

    fn serve(&self, stream: Stream, arenas: &Arenas, collectives: &dyn Collectives) {
        while let Some((next, healthy)) = self.next(stream) {
            // SAFETY: the transfer is of a verified program, and all that it is ordered after has ended.
            let run = AssertUnwindSafe(|| unsafe { run(next.transfer, next.extent, arenas, collectives) });
            // Unwinding past the event would leave the rank waiting for ever.
            let outcome = if healthy { catch_unwind(run) } else { Ok(Ok(())) };
            let outcome = outcome.unwrap_or_else(|_| Err(Diagnostic::bug("a transfer panicked")));
            self.change(|state| {
                state.queues[stream as usize].pop_front();
                state.happened[next.event] = true;
                state.failure = state.failure.take().or(outcome.err());
            });
        }
    }
}

/// # Safety
///
/// Meanwhile nothing else may write the transfer's source or touch its destination, and two different buffers of one
/// transfer may not overlap. The verifier proves this of a transfer that runs when its `Command::Start` says.
unsafe fn run(transfer: Transfer, extent: Extent, arenas: &Arenas, collectives: &dyn Collectives) -> Result<()> {
    let (from, to) = transfer.ends();
    let bytes = |buffer| match transfer {
        Transfer::CopyRows { offset, ty, .. } => arenas.range(buffer, offset, ty.bytes(extent)),
        _ => arenas.rest(buffer, 0),
    };
    // SAFETY: the caller's promise. A sum in place, whose ends are one buffer, never asks for its source.
    let source = || unsafe { &*bytes(from) };
    // SAFETY: the caller's promise.
    let destination = unsafe { &mut *bytes(to) };
    match transfer {
        Transfer::AllGather { .. } => collectives.all_gather(source(), destination),
        Transfer::ReduceScatter { .. } => collectives.reduce_scatter(cast_slice(source()), cast_slice_mut(destination)),
        Transfer::AllReduce { among, .. } => collectives.all_reduce(cast_slice_mut(destination), among),
        Transfer::Copy { .. } | Transfer::CopyRows { .. } => {
            destination.copy_from_slice(source());
            Ok(())
        }
    }
}

impl Streams {
    pub fn spawn<'s>(
        scope: &'s Scope<'s, '_>,
        plan: &Plan,
        arenas: &Arc<Arenas<'s>>,
        collectives: &'s dyn Collectives,
    ) -> Result<Self> {
        let programs = plan.programs.named().map(|(_, program)| program);
        let events = programs.iter().map(|program| transfers(program).count()).max().unwrap_or(0);
        let queues = STREAMS.map(|_| VecDeque::with_capacity(events));
        let state = State { queues, happened: vec![false; events], failure: None, closed: false };
        let streams = Self(Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() }));
        for stream in STREAMS {
            if programs.into_iter().flat_map(transfers).any(|transfer| transfer.stream() == stream) {
                let (shared, arenas) = (Arc::clone(&streams.0), Arc::clone(arenas));
                let thread = thread::Builder::new().name(format!("{stream:?}").to_lowercase());
                thread.spawn_scoped(scope, move || shared.serve(stream, &arenas, collectives)).map_err(|error| {
                    Diagnostic::new(format!("cannot start a thread: {error}"), "use fewer ranks, or raise `ulimit -u`")
                })?;
            }
        }
        Ok(streams)
    }

    pub fn start(&self, event: usize, transfer: Transfer, after: Option<usize>, extent: Extent) {
        self.0.change(|state| {
            state.queues[transfer.stream() as usize].push_back(Queued { event, transfer, after, extent })
        });
    }

    pub fn wait(&self, event: usize) -> Result<()> {
        self.0.when(|state| state.happened[event]).failure.clone().map_or(Ok(()), Err)
    }

    pub fn drain(&self) -> Result<()> {
        let mut state = self.0.when(|state| state.queues.iter().all(VecDeque::is_empty));
        state.happened.fill(false);
        state.failure.clone().map_or(Ok(()), Err)
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.0.change(|state| state.closed = true);
    }
}
