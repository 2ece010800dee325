//! Which bytes hold what, at real addresses: a write to one buffer kills whatever else held its bytes.

use super::Phase;
use super::body::varies;
use super::command::Touch;
use super::fault::{Checked, ensure};
use super::memory::Owner;
use super::ranges::SpanMap;
use crate::plan::{Buffer, BufferKind, Port};
use crate::{Plan, Type};

pub(super) struct Contents<'a> {
    plan: &'a Plan,
    owners: &'a [Option<Owner>],
    /// For each buffer, whether it has been written. A lasting one overlaps nothing, and `Step` sees that it is first
    /// written whole, so that is all there is to know of it.
    filled: Vec<bool>,
    /// The last write to each byte of the other buffers.
    transient: SpanMap<Touch>,
}

impl<'a> Contents<'a> {
    pub fn new(plan: &'a Plan, owners: &'a [Option<Owner>]) -> Self {
        let loaded = |kind| matches!(kind, BufferKind::Frozen | BufferKind::Masters | BufferKind::Moments);
        let filled = plan.buffers.iter().map(|buffer| loaded(buffer.kind)).collect();
        Self { plan, owners, filled, transient: SpanMap::default() }
    }

    pub fn begin(&mut self, phase: Phase) {
        self.transient = SpanMap::default();
        for (filled, owner) in self.filled.iter_mut().zip(self.owners) {
            *filled = match owner {
                Some(Owner::Group(_) | Owner::Programs) => *filled,
                Some(Owner::Port(port)) => port.is_read_by(phase),
                None => false,
            };
        }
    }

    /// A transfer's touches, with as many columns written as its source has.
    pub fn with_copied_columns(&self, mut touches: Vec<Touch>) -> Vec<Touch> {
        let source = touches.iter().find(|touch| touch.reads).and_then(|it| self.transient.within(it.span).next());
        let cols = source.map_or(0, |(_, write)| write.cols);
        touches.iter_mut().filter(|touch| !touch.reads).for_each(|touch| touch.cols = cols);
        touches
    }

    pub fn apply(&mut self, touches: &[Touch]) -> Checked {
        touches.iter().filter(|touch| touch.reads).try_for_each(|touch| self.read(touch))?;
        for touch in touches.iter().filter(|touch| touch.writes) {
            self.filled[touch.buffer.0] = true;
            // What is updated in place has been read, so it is recorded already.
            if self.owners[touch.buffer.0].is_none() && !touch.reads {
                self.transient.insert(touch.span, *touch);
            }
        }
        Ok(())
    }

    pub fn end(&self, phase: Phase) -> Checked {
        for result in Port::all().filter(|port| port.is_written_by(phase)) {
            let written = self.plan.port(result).is_some_and(|id| self.filled[id.0]);
            ensure!(written, Ports, "port {} has not been written", result.name());
        }
        Ok(())
    }

    fn read(&self, touch: &Touch) -> Checked {
        let Buffer { name, kind, .. } = &self.plan.buffers[touch.buffer.0];
        // An earlier run wrote it, and `caches` sees that it is as that one left it.
        if *kind == BufferKind::Cache {
            return Ok(());
        }
        ensure!(self.filled[touch.buffer.0], Initialized, "`{name}` has not been written");
        if self.owners[touch.buffer.0].is_some() {
            return Ok(());
        }
        let mut next = touch.span.start;
        for (run, write) in self.transient.within(touch.span) {
            if run.start > next {
                break;
            }
            let intruder = &self.plan.buffers[write.buffer.0].name;
            ensure!(write.buffer == touch.buffer, Overlap, "`{intruder}` has overwritten `{name}`");
            if let Some((written, read)) = write.ty.zip(touch.ty) {
                let same = readable(written, read, write.span == touch.span);
                ensure!(same, Types, "`{name}` was written as {written}, and is read as {read} or at another offset");
                ensure!(
                    !varies(read) || touch.cols <= write.cols,
                    Initialized,
                    "only some columns of `{name}` have been written"
                );
            }
            next = run.end;
        }
        ensure!(next >= touch.span.end, Initialized, "only a part of `{name}` has been written");
        Ok(())
    }
}

/// A flat buffer can be read in pieces. A tensor that grows with the pass fills only the start of its bytes, so it
/// must be read as it was written.
fn readable(written: Type, read: Type, same_bytes: bool) -> bool {
    if varies(written) || varies(read) { written == read && same_bytes } else { written.dtype == read.dtype }
}
