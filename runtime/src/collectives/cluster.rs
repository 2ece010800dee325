//! Starting a node's ranks and seeing them to their end.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ftc_ir::plan::Target;
use ftc_ir::{Diagnostic, Plan, Result};

use super::Collectives;
use super::failure::{Failure, verdict};
use super::group::Topology;
use super::mailbox::{Mailbox, launched_as};
use super::mpi::{Link, refuse_launcher};
use super::rendezvous::{Rank, Rendezvous};
use super::request::Op;

/// What a main thread has, so that a rank can do whatever it can do alone.
pub const STACK_BYTES: usize = 8 << 20;
/// How long after a failure the other ranks have to show that they fail alike.
const SETTLING: Duration = Duration::from_secs(1);
/// How much longer they have to end before they count as stuck.
const GRACE: Duration = Duration::from_secs(3);

type StuckHandler = Box<dyn Fn(&Diagnostic)>;

/// This process's place in the job.
pub struct Cluster {
    topology: Topology,
    stall_timeout: Duration,
    /// Between CPU nodes.
    link: Option<RefCell<Link>>,
    /// Between GPU nodes.
    mailbox: Option<Arc<Mailbox>>,
    on_stuck: StuckHandler,
}

impl Cluster {
    /// Joins the other nodes, if `target` has any. With `local_only`, all its ranks run in this process.
    ///
    /// MPI starts once in a process's life, so only one cluster in a process can span nodes.
    pub fn join(target: &Target, local_only: bool, stall_timeout: Duration) -> Result<Self> {
        let mut topology = Topology::new(target, if local_only { 1 } else { target.nodes })?;
        let mut link = None;
        if topology.nodes() > 1 {
            let joined = Link::join(&mut topology, stall_timeout).map_err(|error| error.in_field("target.nodes"))?;
            link = Some(RefCell::new(joined));
        } else if !local_only {
            refuse_launcher()?;
        }
        Ok(Self { topology, stall_timeout, link, mailbox: None, on_stuck: Box::new(|_| {}) })
    }

    /// Joins the other nodes of a plan for GPUs through `output`, its output folder. Of the collectives that span
    /// nodes this carries one exchange, with which the ranks start NCCL for the rest.
    pub fn join_by_mail(plan: &Plan, output: &Path, stall_timeout: Duration) -> Result<Self> {
        let nodes = plan.target.nodes;
        let topology = Topology { node: launched_as(nodes)?, ..Topology::new(&plan.target, nodes)? };
        let join =
            || Mailbox::join(output, topology.node, nodes, plan.fingerprint(), stall_timeout).map(Mailbox::beating);
        let mailbox = (nodes > 1).then(join).transpose()?;
        Ok(Self { topology, stall_timeout, link: None, mailbox, on_stuck: Box::new(|_| {}) })
    }

    /// A thread cannot be stopped, and [`Self::run`] cannot return while one still borrows its work. So when the job
    /// has failed and a rank does not end within seconds, `handler` gets the error. A program reports it and exits;
    /// if the handler returns, `run` goes on waiting.
    #[must_use]
    pub fn on_stuck(mut self, handler: impl Fn(&Diagnostic) + 'static) -> Self {
        self.on_stuck = Box::new(handler);
        self
    }

    pub const fn node(&self) -> usize {
        self.topology.node
    }

    /// Runs `work` on each of this node's ranks, and returns their results in rank order once all nodes are done.
    /// If any rank of any node fails, panics or stalls, the error names it. The time-out starts when all nodes have
    /// called this, so that one may take its time to download a model.
    pub fn run<T: Send>(&self, work: impl Fn(&dyn Collectives) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.await_ready()?;
        let rendezvous = &Rendezvous::new(self.topology, self.stall_timeout, self.mailbox.clone());
        let live = &|rank: usize| {
            let collectives = Rank::new(rendezvous, rank);
            let outcome = unless_panic(|| work(&collectives)).and_then(|value| collectives.finish().map(|()| value));
            rendezvous.depart(rank, outcome)
        };
        let ranks = self.topology.ranks;
        if ranks == 1 {
            let value = live(0);
            return verdict(&rendezvous.failures(), ranks).map_or_else(|| Ok(Vec::from_iter(value)), Err);
        }
        thread::scope(|scope| {
            let start = |rank: usize| {
                let builder = thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK_BYTES);
                builder.spawn_scoped(scope, move || live(rank)).map_or_else(
                    |error| {
                        let remedy = "use fewer ranks, or raise this user's limit on threads";
                        rendezvous.depart(rank, Err(Diagnostic::new(format!("cannot start a thread: {error}"), remedy)))
                    },
                    Some,
                )
            };
            let threads: Vec<_> = self.topology.ranks_on(self.node()).filter_map(start).collect();
            let failures = self.supervise(rendezvous);
            if let Some(failure) = &verdict(&failures, ranks)
                && !rendezvous.empties_within(GRACE)
            {
                (self.on_stuck)(failure);
            }
            let values = threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect();
            // Nodes stand by the account that they have agreed on. One node alone can hear its slowest rank too.
            let failures = if self.link.is_some() { failures } else { rendezvous.failures() };
            verdict(&failures, ranks).map_or(Ok(values), Err)
        })
    }

    fn await_ready(&self) -> Result<()> {
        self.mailbox.iter().try_for_each(|mailbox| mailbox.await_ready())?;
        let failures = self.link.as_ref().and_then(|link| link.borrow_mut().await_ready().err()).unwrap_or_default();
        verdict(&failures, self.topology.ranks).map_or(Ok(()), Err)
    }

    /// Carries the ranks' traffic between nodes until they end or fail. Returns the failures of all nodes.
    fn supervise(&self, rendezvous: &Rendezvous) -> Vec<Failure> {
        let mut link = self.link.as_ref().map(RefCell::borrow_mut);
        rendezvous.serve(|requests| {
            if let Some(mailbox) = &self.mailbox {
                // SAFETY: `serve` lends the requests to this call alone.
                let messages = requests.iter().map(|request| unsafe { request.message() }.to_vec());
                return match requests[0].op {
                    Op::Exchange => mailbox.exchange(messages.collect()).map_err(|failure| vec![failure]),
                    // The ranks have just met on NCCL.
                    Op::Finish => Ok(Vec::new()),
                    op => Err(vec![Diagnostic::bug(format!("{op} cannot travel as a file")).into()]),
                };
            }
            let link = link.as_mut().expect("only a job of several nodes has rounds that span them");
            // SAFETY: `serve` lends the requests to this call alone.
            unsafe { link.carry(requests) }
        });
        rendezvous.empties_within(SETTLING);
        match (rendezvous.failures(), link) {
            (failures, Some(mut link)) if !failures.is_empty() => link.report(failures),
            (failures, _) => failures,
        }
    }
}

fn unless_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Diagnostic::bug(format!("panic: {}", message.unwrap_or("no message"))))
    })
}
