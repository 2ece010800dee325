//! Collectives among ranks: threads within a node, MPI between CPU nodes, NCCL between GPU nodes.
//!
//! Every rank issues the same collectives in the same order, whatever their scope. The ranks of a node meet at each
//! one and lend each other their buffers. Where a scope spans nodes, the thread that called [`Cluster::run`] borrows
//! the buffers instead, and is the only one that calls MPI.

mod cluster;
mod failure;
mod group;
mod mailbox;
mod mpi;
mod nccl;
mod rendezvous;
mod request;
#[cfg(test)]
pub mod tests;

use ftc_ir::plan::Scope;
use ftc_ir::{Diagnostic, Result};

pub use cluster::{Cluster, STACK_BYTES};
pub use mailbox::launch;
pub use nccl::{AcrossNodes, Introductions};

/// One rank's side of the collectives. A rank runs one at a time, from any of its threads.
///
/// Sums run in an order that the target alone fixes, and give every rank the same bits.
pub trait Collectives: Send + Sync {
    /// Among the ranks of all nodes.
    fn rank(&self) -> usize;

    /// Among `Scope::Shards`: `whole` becomes everyone's `shard`, in rank order.
    fn all_gather(&self, shard: &[u8], whole: &mut [u8]) -> Result<()>;

    /// Among `Scope::Shards`: adds this rank's piece of everyone's `whole` to `shard`.
    fn reduce_scatter(&self, whole: &[f32], shard: &mut [f32]) -> Result<()>;

    /// Replaces `values` with their sum over the scope.
    fn all_reduce(&self, values: &mut [f32], among: Scope) -> Result<()>;

    /// Every rank's small message, of any length, in rank order. It is also the barrier.
    fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// The job's failure, if it has failed.
    fn check(&self) -> Result<()>;

    /// Fails the job, and with it every collective that is waiting or yet to come.
    fn abort(&self, cause: &Diagnostic);
}
