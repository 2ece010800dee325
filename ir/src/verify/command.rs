//! What one command touches, and all that can be checked of it without knowing what came before.

use super::body::{Interface, Slot};
use super::fault::{Checked, ensure, find, reject};
use super::memory::address;
use super::ranges::{Span, clash};
use crate::plan::{Buffer, BufferId, BufferKind, Call, Place, Scope, Space, Stream, Target, Transfer};
use crate::{ALIGNMENT, DType, Extent, Plan, Type, text};

/// A command's use of a range of bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Touch {
    pub buffer: BufferId,
    /// As `address` gives it.
    pub span: Span,
    /// `None` for a frame.
    pub ty: Option<Type>,
    /// Of a slot, as [`Slot::cols`].
    pub cols: usize,
    pub reads: bool,
    pub writes: bool,
}

pub(super) fn ranks_in(scope: Scope, target: &Target) -> usize {
    match scope {
        Scope::World => target.ranks,
        Scope::Shards => target.shards(),
        Scope::Replicas => target.ranks / target.shards(),
    }
}

/// A call's touches at the program's capacity, ascending.
pub(super) fn call(plan: &Plan, interfaces: &[Interface], capacity: Extent, call: &Call) -> Checked<Vec<Touch>> {
    let (body, interface) = (find(&plan.bodies, call.body.0, "body")?, &interfaces[call.body.0]);
    if interface.varies && !body.capacity.holds(capacity) {
        reject!(Capacity, "the body holds {}, and the program {}", text::extent(body.capacity), text::extent(capacity));
    }
    let (slots, bindings) = (interface.slots.len(), call.bindings.len());
    ensure!(slots == bindings, Types, "the body has {slots} slots, and the call binds {bindings}");

    let mut touches = Vec::with_capacity(slots + 1);
    for (slot, place) in interface.slots.iter().zip(&call.bindings) {
        let touch = binding(plan, slot, *place, capacity)?;
        touches.extend((touch.reads || touch.writes).then_some(touch));
    }
    if let Some(id) = call.frame {
        let frame = on_device(plan, id)?;
        ensure!(frame.kind == BufferKind::Frame, Types, "`{}` is not a frame", frame.name);
        let (has, needs) = (frame.bytes, body.frame_bytes);
        ensure!(needs <= has, Bounds, "`{}` has {has} bytes, and the body's frame {needs}", frame.name);
        let span = Span::new(address(plan, frame).start, needs);
        touches.push(Touch { buffer: id, span, ty: None, cols: 0, reads: false, writes: true });
    } else {
        ensure!(body.frame_bytes == 0, Bounds, "the call gives the body no frame");
    }
    apart(plan, touches)
}

fn on_device(plan: &Plan, id: BufferId) -> Checked<&Buffer> {
    let buffer = find(&plan.buffers, id.0, "buffer")?;
    ensure!(buffer.space == Space::Device, Device, "`{}` is on the host", buffer.name);
    Ok(buffer)
}

fn binding(plan: &Plan, slot: &Slot, Place(id, offset): Place, capacity: Extent) -> Checked<Touch> {
    let (buffer, name, ty) = (find(&plan.buffers, id.0, "buffer")?, &slot.variable.name, slot.variable.ty);
    if !(slot.may_be_on_host && buffer.kind.persists()) {
        on_device(plan, id)?;
    }
    let fits = buffer.kind != BufferKind::Frame && buffer.dtype.is_none_or(|dtype| dtype == ty.dtype);
    ensure!(fits, Types, "slot `{name}` is {ty}, which `{}` does not hold", buffer.name);
    ensure!(slot.cols == ty.cols || !buffer.kind.persists(), Types, "only some columns of `{}` are used", buffer.name);
    let bytes = ty.bytes(capacity);
    let end = Span::new(offset, bytes).end;
    ensure!(
        end <= buffer.bytes,
        Bounds,
        "slot `{name}` ends at {end} in `{}`, which has {}",
        buffer.name,
        buffer.bytes
    );
    ensure!(offset.is_multiple_of(ALIGNMENT), Alignment, "slot `{name}` starts at {offset} in `{}`", buffer.name);
    let span = Span::new(address(plan, buffer).start + offset, bytes);
    Ok(Touch { buffer: id, span, ty: Some(ty), cols: slot.cols, reads: slot.reads, writes: slot.writes })
}

/// Sorts a command's touches, and checks that it may write what it writes and uses those bytes for nothing else.
fn apart(plan: &Plan, mut touches: Vec<Touch>) -> Checked<Vec<Touch>> {
    for touch in touches.iter().filter(|touch| touch.writes) {
        let Buffer { name, kind, dtype, .. } = &plan.buffers[touch.buffer.0];
        ensure!(*kind != BufferKind::Frozen && *dtype != Some(DType::Index), ReadOnly, "`{name}` is written");
    }
    touches.sort_unstable_by_key(|touch| touch.span.start);
    if let Some((first, second)) = clash(&touches, |touch| (touch.span, touch.writes)) {
        let [first, second] = [first, second].map(|touch| &plan.buffers[touch.buffer.0].name);
        reject!(Overlap, "`{first}` and `{second}` are used at once, share bytes, and one is written");
    }
    Ok(touches)
}

/// A transfer's touches. All ranks run one program, so they agree on a collective if its sizes fit the target.
pub(super) fn transfer(plan: &Plan, capacity: Extent, transfer: Transfer) -> Checked<Vec<Touch>> {
    let ends = transfer.ends();
    let (from, to) = (find(&plan.buffers, ends.0.0, "buffer")?, find(&plan.buffers, ends.1.0, "buffer")?);
    let crosses = transfer.stream() != Stream::Copy || from.space != to.space;
    ensure!(crosses, Types, "a copy goes from one arena to the other");
    if let Transfer::CopyRows { offset, ty, .. } = transfer {
        let touch = |id, buffer: &Buffer, reads: bool| {
            let (Buffer { name, kind, dtype, bytes, .. }, span) = (buffer, Span::new(offset, ty.bytes(capacity)));
            let fits = *kind == BufferKind::Activations && dtype.is_none_or(|dtype| dtype == ty.dtype);
            ensure!(fits, Types, "`{name}` holds no activations of {}", ty.dtype);
            ensure!(span.end <= *bytes, Bounds, "the copy ends at {} in `{name}`, which has {bytes}", span.end);
            let span = Span::new(address(plan, buffer).start + offset, ty.bytes(capacity));
            Ok(Touch { buffer: id, span, ty: Some(ty), cols: 0, reads, writes: !reads })
        };
        return apart(plan, vec![touch(ends.0, from, true)?, touch(ends.1, to, false)?]);
    }
    let Some(dtype) = from.dtype.filter(|_| from.dtype == to.dtype) else {
        reject!(Types, "`{}` and `{}` are not of one dtype", from.name, to.name);
    };
    let collective = |scope, sums: bool| {
        on_device(plan, ends.0).and(on_device(plan, ends.1))?;
        ensure!(ranks_in(scope, &plan.target) > 1, Collectives, "only one rank takes part");
        ensure!(!sums || dtype == DType::F32, Types, "sums are f32, not {dtype}");
        Ok(())
    };
    let cut = |whole: &Buffer, shard: &Buffer| {
        let shards = plan.target.shards();
        let fits = shard.bytes.saturating_mul(shards) == whole.bytes;
        ensure!(fits, Collectives, "{shards} shards of {} bytes do not make {}", shard.bytes, whole.bytes);
        Ok(())
    };
    let touch = |id, buffer: &Buffer, reads, writes| {
        let ty = Some(Type::vector(dtype, buffer.bytes / dtype.size()));
        Touch { buffer: id, span: address(plan, buffer), ty, cols: 0, reads, writes }
    };
    let adds = match transfer {
        Transfer::AllGather { .. } => collective(Scope::Shards, false).and_then(|()| cut(to, from)).map(|()| false)?,
        Transfer::ReduceScatter { .. } => {
            collective(Scope::Shards, true).and_then(|()| cut(from, to)).map(|()| true)?
        }
        Transfer::AllReduce { among, .. } => {
            collective(among, true)?;
            return apart(plan, vec![touch(ends.1, to, true, true)]);
        }
        Transfer::Copy { .. } | Transfer::CopyRows { .. } => {
            ensure!(from.bytes == to.bytes, Bounds, "{} bytes are copied into {}", from.bytes, to.bytes);
            false
        }
    };
    apart(plan, vec![touch(ends.0, from, true, adds), touch(ends.1, to, adds, true)])
}
