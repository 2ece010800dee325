//! Collectives: their rules, and their part in a stream.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use ftc_sim_ptx::Memory;

use super::link::Link;
use super::wire::{Kind, Reduction, Request, Signature};
use super::{REMOTE_ERROR, call};
use crate::abi::Handle;
use crate::driver::export;
use crate::knobs::{KNOBS, Trouble};
use crate::status::{Code, Result, require};
use crate::world::{Clock, Failure, Footprint, Outcome, Work, World, span};

thread_local! {
    /// For each open group, the collectives that are queued only when the outermost ends, and their streams.
    static GROUPS: RefCell<Vec<Vec<(Handle, Collective)>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
struct Collective {
    link: Arc<Link>,
    signature: Signature,
    input: Range<u64>,
    output: Range<u64>,
    /// Its place among the communicator's collectives, which it gets when it is queued.
    number: u64,
}

impl Work for Collective {
    fn name(&self) -> String {
        format!("NCCL's {}", self.signature)
    }

    fn queued(&self, world: &mut World, end: &Clock) -> Result<Option<Arc<dyn Work>>> {
        require!(!self.link.state().closed, IllegalState, "the communicator of {} is gone", self.name());
        let number = self.link.announce(world, self.signature);
        self.link.state().queued.insert(number, end.clone());
        self.link.serve_others(world);
        Ok(Some(Arc::new(Self { number, ..self.clone() })))
    }

    fn run(&self, memory: &mut Memory) -> Outcome {
        let input = export(memory, self.input.start, (self.input.end - self.input.start) as usize)?;
        self.link.state().waiting.push(self.number);
        match KNOBS.nccl_trouble {
            Some(Trouble::Error(from)) if self.number >= from => self.link.state().error = REMOTE_ERROR,
            Some(Trouble::Hang(from)) if self.number >= from => {}
            _ => self.link.send(&Request::Contribute(self.number), &input),
        }
        Ok(Footprint::new([self.input.clone()], [self.output.clone()]))
    }

    fn can_finish(&self) -> bool {
        let state = self.link.state();
        state.closed || state.outputs.contains_key(&self.number)
    }

    /// An aborted collective leaves its output as it was, and the stream goes on.
    fn finish(&self, memory: &mut Memory) -> std::result::Result<(), Failure> {
        let mut state = self.link.state();
        state.queued.remove(&self.number);
        state.waiting.retain(|&number| number != self.number);
        Ok(state.outputs.remove(&self.number).map_or(Ok(()), |output| memory.write(self.output.start, &output))?)
    }
}

fn reduction(number: u32) -> Result<Reduction> {
    match number {
        0 => Ok(Reduction::Sum),
        2 => Ok(Reduction::Max),
        3 => Ok(Reduction::Min),
        _ => Err(Code::InvalidValue.because(format!("reduction {number} is not modelled"))),
    }
}

fn issue(world: &mut World, signature: Signature, from: u64, to: u64, communicator: Handle, stream: Handle) -> Result {
    let link = Arc::clone(world.communicators.get(communicator)?);
    let Signature { kind, count, data_type } = signature;
    let size = signature.element_size().filter(|_| kind == Kind::AllGather || signature.float().is_some());
    let size =
        size.ok_or_else(|| Code::InvalidValue.because(format!("type {data_type} is not modelled for {kind:?}")))?;
    let stream = world.stream(stream)?;
    let device = world.streams.get(stream)?.device;
    require!(
        device == link.device,
        InvalidValue,
        "the stream is of device {device}, the communicator of {}",
        link.device
    );

    let piece = count.saturating_mul(size);
    let (whole, own) = (piece.saturating_mul(link.members.len()), piece.saturating_mul(link.rank) as u64);
    let (input, output, in_place) = match kind {
        Kind::AllGather => (piece, whole, from.wrapping_sub(to) == own),
        Kind::ReduceScatter(_) => (whole, piece, to.wrapping_sub(from) == own),
        Kind::AllReduce(_) | Kind::Split => (piece, piece, from == to),
    };
    world.require_on_device(device, "the input", from, input)?;
    world.require_on_device(device, "the output", to, output)?;
    require!((from | to).is_multiple_of(size as u64), InvalidValue, "a buffer is not aligned to an element");
    let (input, output) = (span(from, input), span(to, output));
    let apart = input.end <= output.start || output.end <= input.start;
    require!(apart || in_place, InvalidValue, "the buffers overlap, but not at this rank's own piece");

    link.connect(world)?;
    let collective = Collective { link, signature, input, output, number: 0 };
    GROUPS.with_borrow_mut(|groups| match groups.first_mut() {
        Some(group) => {
            group.push((stream, collective));
            Ok(())
        }
        None => world.submit_to(stream, Arc::new(collective)),
    })
}

pub fn in_group() -> bool {
    GROUPS.with_borrow(|groups| !groups.is_empty())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> u32 {
    GROUPS.with_borrow_mut(|groups| groups.push(Vec::new()));
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> u32 {
    call("ncclGroupEnd", |mut world| {
        let group = GROUPS.with_borrow_mut(Vec::pop).ok_or_else(|| Code::IllegalState.because("no group is open"))?;
        group.into_iter().try_for_each(|(stream, collective)| world.submit_to(stream, Arc::new(collective)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(from: u64, to: u64, count: usize, data_type: u32, among: Handle, stream: Handle) -> u32 {
    call("ncclAllGather", |mut world| {
        issue(&mut world, Signature { kind: Kind::AllGather, count, data_type }, from, to, among, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduceScatter(
    from: u64,
    to: u64,
    count: usize,
    data_type: u32,
    op: u32,
    among: Handle,
    stream: Handle,
) -> u32 {
    call("ncclReduceScatter", |mut world| {
        let kind = Kind::ReduceScatter(reduction(op)?);
        issue(&mut world, Signature { kind, count, data_type }, from, to, among, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    data_type: u32,
    op: u32,
    among: Handle,
    stream: Handle,
) -> u32 {
    call("ncclAllReduce", |mut world| {
        let kind = Kind::AllReduce(reduction(op)?);
        issue(&mut world, Signature { kind, count, data_type }, from, to, among, stream)
    })
}
