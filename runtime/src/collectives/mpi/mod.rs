//! The link between CPU nodes, over an MPI library that is loaded at run time.
//!
//! Each round begins with a roll call, in which every node says what it is about to do or that it has failed. So all
//! learn of a failure or a mismatch in the same round, with nothing left in flight, and shut MPI down in good order.
//! Only after a node falls silent do the others leave without doing so, which has the launcher end the job.

mod abi;
mod discovery;
#[cfg(test)]
mod tests;
mod transfers;
mod wire;

use std::time::Duration;

use ftc_ir::plan::Scope;
use ftc_ir::{Diagnostic, Result};

pub use discovery::{is_in_slurm_shell, refuse_launcher};

use super::failure::{Failure, name_ranks, stall};
use super::group::Topology;
use super::request::{CollectiveRequest, Op};
use discovery::{Launcher, OTHER_LIBRARY};
use transfers::{MESSAGE_VALUES, Ring, Transfer};
use wire::{Break, Header, Wire};

/// Added to the time-out between nodes, so that a node has the time to name its own stalled rank.
const DEFERENCE: Duration = Duration::from_secs(3);
/// How long a failed node waits for the others to hear of it.
const FAREWELL: Duration = Duration::from_secs(10);

type Round<T> = Result<T, Vec<Failure>>;

pub struct Link {
    topology: Topology,
    /// `None` once the job has failed.
    wire: Option<Wire>,
    totals: Vec<f32>,
}

/// Why a round did not take place.
enum Upset {
    /// All nodes know of these failures.
    Shared(Vec<Failure>),
    Broken(Break),
}

impl From<Break> for Upset {
    fn from(cause: Break) -> Self {
        Self::Broken(cause)
    }
}

impl Link {
    /// Starts MPI, and sets this node's number in `topology`.
    pub fn join(topology: &mut Topology, stall_timeout: Duration) -> Result<Self> {
        let (library, path) = discovery::load()?;
        let path = path.display();
        let unusable = |error| Diagnostic::new(format!("cannot start MPI from {path}: {error}"), OTHER_LIBRARY);
        let mpi = abi::start(library).map_err(unusable)?;
        let (node, processes) = mpi.place().map_err(unusable)?;
        let nodes = topology.nodes();
        if processes != nodes {
            mpi.finalize();
            let cause = format!("the plan is for {nodes} nodes, but the size of the MPI world is {processes}");
            return Err(match Launcher::detect() {
                Some(launcher) if launcher.processes != processes => {
                    Diagnostic::new(format!("{cause}: {path} does not match the launcher"), launcher.remedy)
                }
                _ => Diagnostic::new(cause, format!("start one process a node: put `mpiexec -n {nodes}` before `ftc`")),
            });
        }
        topology.node = node;
        let wire = Wire::new(mpi, node, nodes, stall_timeout.saturating_add(DEFERENCE));
        Ok(Self { topology: *topology, wire: Some(wire), totals: vec![0.0; MESSAGE_VALUES] })
    }

    /// Waits with no time-out until every node has its files. The launcher ends the job if one dies meanwhile.
    pub fn await_ready(&mut self) -> Round<()> {
        self.round(Op::Exchange, |wire, topology, _| {
            let timeout = std::mem::replace(&mut wire.timeout, Duration::MAX);
            agree(wire, topology, Some(Op::Exchange), &[])?;
            wire.timeout = timeout;
            Ok(())
        })
    }

    /// Performs the collective that this node's ranks have requested. Returns an exchange's messages.
    ///
    /// # Safety
    /// The requests are lent to this call alone.
    pub unsafe fn carry(&mut self, requests: &[CollectiveRequest]) -> Round<Vec<Vec<u8>>> {
        let op = requests[0].op;
        let mut mine = Vec::new();
        if op == Op::Exchange {
            // SAFETY: the caller's promise.
            requests.iter().for_each(|request| pack(&mut mine, unsafe { request.message() }));
        }
        self.round(op, |wire, topology, totals| {
            let packed = agree(wire, topology, Some(op), &mine)?;
            let ring = Ring::new(topology.partners(op.scope()), topology.node);
            for rank in 0..requests.len() {
                let group = topology.neighbours(op.scope(), rank);
                if group.member(0) == rank {
                    // SAFETY: the caller's promise.
                    unsafe { Transfer { wire, ring, requests, group }.perform(op, totals) }?;
                }
            }
            Ok(packed.iter().flat_map(|packed| unpack(packed)).collect())
        })
    }

    /// Tells the other nodes of `failures`, unless they know. Returns those of all nodes that answer.
    pub fn report(&mut self, failures: Vec<Failure>) -> Vec<Failure> {
        let Some(mut wire) = self.wire.take() else { return failures };
        wire.timeout = wire.timeout.min(FAREWELL);
        let mine = serde_json::to_vec(&failures).expect("failures hold no maps");
        let Err(Upset::Shared(all)) = agree(&mut wire, &self.topology, None, &mine) else { return failures };
        wire.close();
        all
    }

    fn round<T>(
        &mut self,
        op: Op,
        body: impl FnOnce(&mut Wire, &Topology, &mut [f32]) -> Result<T, Upset>,
    ) -> Round<T> {
        let mut wire = self.wire.take().ok_or_else(|| vec![Diagnostic::bug("the job has already failed").into()])?;
        let name = |node: usize| format!("node {node} ({})", name_ranks(self.topology.ranks_on(node)));
        match body(&mut wire, &self.topology, &mut self.totals) {
            Ok(value) => {
                self.wire = Some(wire);
                Ok(value)
            }
            Err(Upset::Shared(failures)) => {
                wire.close();
                Err(failures)
            }
            Err(Upset::Broken(Break::Silent(node))) => Err(vec![stall(&name(node), wire.timeout, op).into()]),
            Err(Upset::Broken(Break::Lost(node, error))) => {
                let remedy = "check that machine and the network, then continue with `ftc run --resume`";
                Err(vec![Diagnostic::new(format!("lost {} at {op}: {error}", name(node)), remedy).into()])
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Shutting MPI down blocks with no time-out, so first make sure that every node is about to.
        if self.wire.is_some()
            && self.round(Op::Leave, |wire, topology, _| agree(wire, topology, Some(Op::Leave), &[])).is_ok()
            && let Some(wire) = self.wire.take()
        {
            wire.close();
        }
    }
}

/// The roll call, for `op` or with `None` for a failure. Returns each node's payload, or none if all are empty.
fn agree(wire: &mut Wire, topology: &Topology, op: Option<Op>, payload: &[u8]) -> Result<Vec<Vec<u8>>, Upset> {
    let headers = wire.roll_call(encode(op, payload.len()))?;
    if op.is_some() && headers.iter().all(|header| *header == encode(op, 0)) {
        return Ok(Vec::new());
    }
    let (ops, lengths): (Vec<_>, Vec<_>) = headers.iter().copied().map(decode).unzip();
    let payloads = Ring::new(topology.partners(Scope::World), topology.node).gather(wire, payload, &lengths)?;
    let Some(ops) = ops.iter().copied().collect::<Option<Vec<Op>>>() else {
        let reports = ops.iter().zip(&payloads).filter(|(op, _)| op.is_none());
        let failures = reports.flat_map(|(_, report)| {
            serde_json::from_slice(report).unwrap_or_else(|error| vec![Failure::from(Diagnostic::bug(error))])
        });
        return Err(Upset::Shared(failures.collect()));
    };
    let Some(node) = ops.iter().position(|op| *op != ops[0]) else { return Ok(payloads) };
    let cause = format!("node {node} reached {} while node 0 was at {}", ops[node], ops[0]);
    let remedy = "see that node's own error, if it has one; all nodes need the same ftc, plan and options";
    Err(Upset::Shared(vec![Diagnostic::new(cause, remedy).into()]))
}

/// Every kind of round, at the given size. A header holds an index into this.
const fn kinds(size: usize) -> [Op; 8] {
    [
        Op::Exchange,
        Op::Finish,
        Op::Leave,
        Op::AllGather(size),
        Op::ReduceScatter(size),
        Op::AllReduce(size, Scope::World),
        Op::AllReduce(size, Scope::Shards),
        Op::AllReduce(size, Scope::Replicas),
    ]
}

fn encode(op: Option<Op>, payload: usize) -> Header {
    let size = match op {
        Some(Op::AllGather(size) | Op::ReduceScatter(size) | Op::AllReduce(size, _)) => size,
        Some(Op::Exchange | Op::Finish | Op::Leave) | None => 0,
    };
    let kind = kinds(size).into_iter().position(|kind| Some(kind) == op).unwrap_or(usize::MAX);
    [kind, size, payload].map(|number| number as u64)
}

fn decode([kind, size, payload]: Header) -> (Option<Op>, usize) {
    (kinds(size as usize).get(kind as usize).copied(), payload as usize)
}

fn pack(packed: &mut Vec<u8>, message: &[u8]) {
    packed.extend((message.len() as u64).to_le_bytes());
    packed.extend(message);
}

fn unpack(mut packed: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let (len, rest) = packed.split_first_chunk()?;
        let (message, rest) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
        packed = rest;
        Some(message.to_vec())
    })
}
