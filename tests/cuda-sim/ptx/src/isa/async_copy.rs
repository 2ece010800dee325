//! `cp.async` and its groups.

use super::access::cache_hints;
use crate::decode::{Address, Decoding};
use crate::machine::{AsyncCopy, Context, Op, Register, lanes, op, resolve};
use crate::syntax::{Space, Type};
use crate::{Fault, FaultKind};

pub fn decode(i: &mut Decoding) -> Result<Op, Fault> {
    i.require_flags(&["async"])?;
    let (commits, pending) = match i.one_of(&["commit_group", "wait_group", "wait_all"]) {
        Some("commit_group") => (true, None),
        Some("wait_group") => (false, Some(i.immediate()?)),
        Some(_) => (true, Some(0)),
        None => return copy(i),
    };
    Ok(op(move |context| {
        if commits {
            lanes(context.registers.active).for_each(|lane| context.copies.committed[lane] += 1);
        }
        if let Some(pending) = pending {
            wait(context, pending);
        }
        Ok(())
    }))
}

/// Completes each active lane's committed groups, but for the `pending` most recent.
#[inline(always)]
fn wait(Context { copies, shared, registers, first_thread, .. }: &mut Context, pending: u64) {
    copies.in_flight.retain(|&AsyncCopy { start, len, lane, group }| {
        let done = registers.active & 1 << lane != 0 && u64::from(copies.committed[lane] - group) > pending;
        if done {
            shared.finish_copy(start, len, *first_thread + lane);
        }
        !done
    });
}

fn copy(i: &mut Decoding) -> Result<Op, Fault> {
    let level = i.one_of(&["ca", "cg"]);
    cache_hints(i);
    let spaces = (i.space(), i.space());
    i.require(spaces == (Space::Shared, Space::Global))?;
    let (destination, source, size) = (i.address(Space::Shared)?, i.address(Space::Global)?, i.immediate()?);
    let source_size = if i.peek(0).is_some() { i.source(Type::U32)? } else { i.names.constant(size, false) };
    match (level, size) {
        (Some("ca"), 4) => Ok(copy_bytes::<4>(destination, source, source_size)),
        (Some("ca"), 8) => Ok(copy_bytes::<8>(destination, source, source_size)),
        (Some(_), 16) => Ok(copy_bytes::<16>(destination, source, source_size)),
        _ => Err(i.unsupported()),
    }
}

/// Reads `source_size` bytes, and fills the rest of the `N` with zeros.
fn copy_bytes<const N: usize>(destination: Address, source: Address, source_size: Register) -> Op {
    op(
        #[inline(always)]
        move |context| {
            let (destinations, sources) = (destination.lanes(&context.registers), source.lanes(&context.registers));
            let source_sizes = *context.registers.row(source_size);
            for lane in lanes(context.registers.active) {
                context.lane = lane;
                let mut bytes = [0; N];
                match source_sizes[lane] as usize {
                    0 => {}
                    len if len == N => bytes = *context.load(Space::Global, sources[lane])?,
                    len if len < N => {
                        resolve(Space::Global, sources[lane], N)?;
                        bytes[..len].copy_from_slice(context.memory.load(sources[lane], len, *context.accessor)?);
                    }
                    len => return Err(Fault::new(FaultKind::Trap, format!("a copy of {N} bytes reads {len}"))),
                }
                let (_, start) = resolve(Space::Shared, destinations[lane], N)?;
                context.shared.begin_copy(start, bytes, context.thread())?;
                let group = context.copies.committed[lane];
                context.copies.in_flight.push(AsyncCopy { start: start as usize, len: N, lane, group });
            }
            Ok(())
        },
    )
}
