//! Where the ranks of one node meet.
//!
//! A round has two phases. While ranks arrive, a failure or the time-out sends them away. Once all have requested the
//! same op the round is *agreed*: their buffers are lent, and nobody leaves until the work on them is done.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use ftc_ir::plan::Scope;
use ftc_ir::{Diagnostic, Result};

use super::Collectives;
use super::failure::{Failure, name_ranks, stall, verdict};
use super::group::Topology;
use super::mailbox::Mailbox;
use super::request::{CollectiveRequest, Op, take_part};

pub struct Rendezvous {
    topology: Topology,
    stall_timeout: Duration,
    /// Where GPU nodes learn of each other's failures.
    mailbox: Option<Arc<Mailbox>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// For the round that is gathering, by local rank.
    arrivals: Vec<Option<CollectiveRequest>>,
    /// Of the last agreed round.
    requests: Vec<CollectiveRequest>,
    agreed_rounds: u64,
    /// Threads that have yet to do their part of the agreed round.
    working: usize,
    /// Whether the agreed round spans nodes and waits for [`Rendezvous::serve`].
    errand: bool,
    errand_failed: bool,
    /// From the last exchange among nodes.
    messages: Vec<Vec<u8>>,
    failures: Vec<Failure>,
    /// Local ranks that have failed or been told of a failure. Their later errors are only echoes.
    informed: Vec<bool>,
    /// Local ranks that have not ended.
    running: usize,
}

type Guard<'a> = MutexGuard<'a, State>;

impl Rendezvous {
    pub fn new(topology: Topology, stall_timeout: Duration, mailbox: Option<Arc<Mailbox>>) -> Self {
        let ranks = topology.per_node;
        let state = State {
            arrivals: vec![None; ranks],
            requests: Vec::with_capacity(ranks),
            informed: vec![false; ranks],
            running: ranks,
            ..State::default()
        };
        Self { topology, stall_timeout, mailbox, state: Mutex::new(state), changed: Condvar::new() }
    }

    fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(&self, state: Guard<'a>, limit: Duration, until: impl Fn(&State) -> bool) -> Guard<'a> {
        self.changed.wait_timeout_while(state, limit, |state| !until(state)).unwrap_or_else(PoisonError::into_inner).0
    }

    fn local(&self, rank: usize) -> usize {
        rank % self.topology.per_node
    }

    /// The error for `rank`, if the job has failed.
    fn inform(&self, state: &mut State, rank: usize) -> Result<()> {
        let Some(verdict) = verdict(&state.failures, self.topology.ranks) else { return Ok(()) };
        state.informed[self.local(rank)] = true;
        Err(verdict)
    }

    /// Posts, and waits until the round is agreed.
    fn arrive(&self, rank: usize, request: CollectiveRequest) -> Result<Guard<'_>> {
        let mut state = self.lock();
        self.inform(&mut state, rank)?;
        let round = state.agreed_rounds;
        let ranks = self.topology.ranks_on(self.topology.node);
        let mut arrived =
            ranks.clone().zip(&state.arrivals).filter_map(|(rank, request)| Some((rank, request.as_ref()?.op)));
        if let Some((other, op)) = arrived.next().filter(|(_, op)| *op != request.op) {
            let cause = format!("rank {rank} reached {} while rank {other} was at {op}", request.op);
            state.failures.push(Diagnostic::bug(cause).into());
        } else {
            state.arrivals[self.local(rank)] = Some(request);
            if state.arrivals.iter().all(Option::is_some) {
                self.agree(&mut state, request.op);
            }
            state = self.wait(state, self.stall_timeout, |now| now.agreed_rounds > round || !now.failures.is_empty());
            if state.agreed_rounds > round {
                return Ok(state);
            }
        }
        if state.failures.is_empty() {
            let absent = name_ranks(ranks.filter(|rank| state.arrivals[self.local(*rank)].is_none()));
            state.failures.push(stall(&absent, self.stall_timeout, request.op).into());
        }
        self.changed.notify_all();
        self.inform(&mut state, rank).map(|()| unreachable!("a failure has been recorded"))
    }

    fn agree(&self, state: &mut State, op: Op) {
        state.requests.clear();
        state.requests.extend(state.arrivals.iter_mut().filter_map(Option::take));
        state.agreed_rounds += 1;
        state.errand = self.spans_nodes(op);
        state.working = if state.errand { 1 } else { self.topology.per_node };
        self.changed.notify_all();
    }

    fn spans_nodes(&self, op: Op) -> bool {
        self.topology.partners(op.scope()).len > 1
    }

    fn part_done(&self) -> Guard<'_> {
        let mut state = self.lock();
        state.working -= 1;
        if state.working == 0 {
            self.changed.notify_all();
        }
        state
    }

    /// One round for `rank`. `requests` is its room for a copy of everyone's.
    fn meet(
        &self,
        rank: usize,
        request: CollectiveRequest,
        requests: &mut Vec<CollectiveRequest>,
    ) -> Result<Vec<Vec<u8>>> {
        let state = self.arrive(rank, request)?;
        if self.spans_nodes(request.op) {
            let mut state = self.wait(state, Duration::MAX, |state| state.working == 0);
            if state.errand_failed {
                self.inform(&mut state, rank)?;
            }
            return Ok(if request.op == Op::Exchange { state.messages.clone() } else { Vec::new() });
        }
        requests.clone_from(&state.requests);
        drop(state);
        // SAFETY: the round is agreed and stays on this node, so each rank makes this call once and then waits below.
        let messages =
            unsafe { take_part(requests, self.topology.neighbours(request.op.scope(), rank), self.local(rank)) };
        drop(self.wait(self.part_done(), Duration::MAX, |state| state.working == 0));
        Ok(messages)
    }

    /// Gives each round that spans nodes to `errand`, which has the requests' buffers to itself, until the ranks end
    /// or the job fails.
    pub fn serve(&self, mut errand: impl FnMut(&[CollectiveRequest]) -> Result<Vec<Vec<u8>>, Vec<Failure>>) {
        let mut requests = Vec::with_capacity(self.topology.per_node);
        loop {
            let called = |state: &State| state.errand || state.running == 0 || !state.failures.is_empty();
            let mut state = self.wait(self.lock(), Duration::MAX, called);
            if !std::mem::take(&mut state.errand) {
                return;
            }
            requests.clone_from(&state.requests);
            drop(state);
            let outcome = errand(&requests);
            let mut state = self.part_done();
            match outcome {
                Ok(messages) => state.messages = messages,
                Err(failures) => {
                    state.failures.extend(failures);
                    state.errand_failed = true;
                }
            }
        }
    }

    fn fail(&self, rank: usize, cause: &Diagnostic) {
        let mut state = self.lock();
        if !std::mem::replace(&mut state.informed[self.local(rank)], true) {
            let failure = Failure { rank: Some(rank), diagnostic: cause.clone() };
            let mailbox = self.mailbox.as_ref().filter(|_| state.failures.is_empty());
            state.failures.push(mailbox.map_or(failure.clone(), |mailbox| mailbox.report(failure)));
            self.changed.notify_all();
        }
    }

    fn check(&self, rank: usize) -> Result<()> {
        let news = self.mailbox.as_ref().and_then(|mailbox| mailbox.news());
        let mut state = self.lock();
        if news.is_some() && state.failures.is_empty() {
            state.failures.extend(news);
            self.changed.notify_all();
        }
        self.inform(&mut state, rank)
    }

    /// Records that `rank` has ended, and how.
    pub fn depart<T>(&self, rank: usize, outcome: Result<T>) -> Option<T> {
        let value = outcome.inspect_err(|cause| self.fail(rank, cause)).ok();
        self.lock().running -= 1;
        self.changed.notify_all();
        value
    }

    /// Whether every rank has ended, or does within `limit`.
    pub fn empties_within(&self, limit: Duration) -> bool {
        self.wait(self.lock(), limit, |state| state.running == 0).running == 0
    }

    pub fn failures(&self) -> Vec<Failure> {
        self.lock().failures.clone()
    }
}

/// One rank's handle.
pub struct Rank<'a> {
    rendezvous: &'a Rendezvous,
    rank: usize,
    /// Held through each collective, which keeps the rank's threads to one at a time.
    requests: Mutex<Vec<CollectiveRequest>>,
}

impl<'a> Rank<'a> {
    pub fn new(rendezvous: &'a Rendezvous, rank: usize) -> Self {
        Self { rendezvous, rank, requests: Mutex::new(Vec::with_capacity(rendezvous.topology.per_node)) }
    }

    fn meet(&self, request: CollectiveRequest) -> Result<Vec<Vec<u8>>> {
        self.rendezvous.meet(self.rank, request, &mut self.requests.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn meet_sharded(&self, request: CollectiveRequest, shard: usize, whole: usize) -> Result<()> {
        let shards = self.rendezvous.topology.shards;
        if shard.checked_mul(shards) != Some(whole) {
            let cause = Diagnostic::bug(format!("{} among {shards} shards has a whole of {whole}", request.op));
            self.abort(&cause);
            return Err(cause);
        }
        self.meet(request).map(drop)
    }

    pub fn finish(&self) -> Result<()> {
        self.meet(CollectiveRequest::new(Op::Finish, &[], &mut [])).map(drop)
    }
}

impl Collectives for Rank<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn all_gather(&self, shard: &[u8], whole: &mut [u8]) -> Result<()> {
        let (part, all) = (shard.len(), whole.len());
        self.meet_sharded(CollectiveRequest::new(Op::AllGather(part), shard, whole), part, all)
    }

    fn reduce_scatter(&self, whole: &[f32], shard: &mut [f32]) -> Result<()> {
        let (part, all) = (shard.len(), whole.len());
        self.meet_sharded(
            CollectiveRequest::new(Op::ReduceScatter(part), cast_slice(whole), cast_slice_mut(shard)),
            part,
            all,
        )
    }

    fn all_reduce(&self, values: &mut [f32], among: Scope) -> Result<()> {
        self.meet(CollectiveRequest::in_place(Op::AllReduce(values.len(), among), cast_slice_mut(values))).map(drop)
    }

    fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.meet(CollectiveRequest::new(Op::Exchange, mine, &mut []))
    }

    fn check(&self) -> Result<()> {
        self.rendezvous.check(self.rank)
    }

    fn abort(&self, cause: &Diagnostic) {
        self.rendezvous.fail(self.rank, cause);
    }
}
