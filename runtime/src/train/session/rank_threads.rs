//! The threads that hold a session's ranks between its calls.
//!
//! An executor borrows its job and its scoped threads, so it cannot be handed to the caller. The ranks stay where a run
//! has them, and wait for orders. They wait outside any collective, so a caller may take as long as it likes.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use ftc_ir::{Diagnostic, Result, Verified};

use crate::RunOptions;
use crate::collectives::{Cluster, STACK_BYTES};
use crate::event::{Event, first_only};
use crate::train::job::{Feed, Job};
use crate::train::trainer::Trainer;

/// What every rank does, given its number.
type Order = Arc<dyn Fn(usize, &mut Trainer) -> Result<()> + Send + Sync>;

enum Message {
    Event(Event),
    /// All ranks have carried out the order.
    Done,
}

pub struct RankThreads {
    /// One for each rank. Dropping the senders ends the threads.
    orders: Vec<Sender<Order>>,
    messages: Receiver<Message>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl RankThreads {
    pub fn hire(plan: Arc<Verified>, root: PathBuf, options: RunOptions) -> Result<Self> {
        let (orders, inboxes): (_, Vec<_>) =
            (0..plan.target.ranks).map(|_| channel()).map(|(orders, inbox)| (orders, Mutex::new(inbox))).unzip();
        let (outbox, messages) = channel();
        // A lone rank runs on this thread.
        let builder = thread::Builder::new().name("ftc session".to_owned()).stack_size(STACK_BYTES);
        let thread = builder.spawn(move || serve(&plan, &root, &options, &inboxes, &outbox)).map_err(|error| {
            Diagnostic::new(format!("cannot start a thread: {error}"), "raise this user's limit on threads")
        })?;
        Ok(Self { orders, messages, thread: Some(thread) })
    }

    /// Has every rank do `work`, and gives the first one's result. After an error the ranks are gone.
    pub fn order<T: Send + 'static>(
        &mut self,
        observer: &mut dyn FnMut(Event),
        work: impl Fn(&mut Trainer) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let (reply, replies) = channel();
        let order: Order = Arc::new(move |rank, trainer| {
            let result = work(trainer)?;
            if rank == 0 {
                _ = reply.send(result);
            }
            Ok(())
        });
        // Ranks that have failed take no orders, and the thread says why.
        self.orders.iter().for_each(|orders| _ = orders.send(Arc::clone(&order)));
        for message in &self.messages {
            match message {
                Message::Event(event) => observer(event),
                Message::Done => return replies.try_recv().map_err(Diagnostic::bug),
            }
        }
        let failure = self.thread.take().and_then(|thread| thread.join().ok()?.err());
        Err(failure.unwrap_or_else(|| Diagnostic::bug("the ranks of a session ended unasked")))
    }
}

impl Drop for RankThreads {
    /// Waits until the memory and the output folder are free.
    fn drop(&mut self) {
        self.orders.clear();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(
    plan: &Verified,
    root: &Path,
    options: &RunOptions,
    inboxes: &[Mutex<Receiver<Order>>],
    outbox: &Sender<Message>,
) -> Result<()> {
    let observer = |event| _ = outbox.send(Message::Event(event));
    let cluster = Cluster::join(&plan.target, true, options.stall_timeout)?.on_stuck(options.on_stuck);
    let job = &Job::open(plan, root, options, 0, Feed::Caller, &observer)?;
    let served = cluster.run(|collectives| {
        let rank = collectives.rank();
        job.devices.with_executor(collectives, &job.threads, |executor| {
            let mut trainer = Trainer::new(job, executor, first_only(rank, &observer));
            for order in inboxes[rank].lock().unwrap_or_else(PoisonError::into_inner).iter() {
                order(rank, &mut trainer)?;
                // So no rank goes to wait for an order while another fails.
                collectives.exchange(&[])?;
                if rank == 0 {
                    _ = outbox.send(Message::Done);
                }
            }
            Ok(())
        })
    });
    served.map(drop)
}
