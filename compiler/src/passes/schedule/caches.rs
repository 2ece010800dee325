//! Decoding's caches. They take the bytes that the other programs need and decoding does not, so they add nothing to
//! the peak unless those are too few for the least that it must hold.

use std::rc::Rc;

use ftc_ir::plan::{BodyId, BufferId, Command, Operand};
use ftc_ir::{Extent, Rows, Type};

use super::Scheduler;
use crate::passes::allocate::aligned;

struct Cache {
    buffer: BufferId,
    body: BodyId,
    slot: Operand,
    ty: Type,
    grows: bool,
}

impl Cache {
    fn with_room(&self, room: usize) -> Type {
        if self.grows { Type { rows: Rows::Fixed(room), ..self.ty } } else { self.ty }
    }

    fn bytes(&self, room: usize) -> usize {
        self.with_room(room).bytes(Extent::default())
    }
}

impl Scheduler<'_> {
    /// Sizes the caches of the program being written, and lays them end to end from `start`. Returns their end.
    pub(super) fn place_caches(&mut self, start: usize) -> usize {
        let caches = self.caches();
        // What a plan to generate with has to spare is the machine's, so it leaves half.
        let spare =
            self.ceiling.map_or(self.memory.device_arena.saturating_sub(start), |it| it.saturating_sub(start) / 2);
        let room = room(&caches, spare, self.cached_tokens);
        caches.iter().fold(start, |offset, cache| {
            Rc::make_mut(&mut self.bodies[cache.body.0]).body.variables[cache.slot].ty = cache.with_room(room);
            let buffer = &mut self.buffers[cache.buffer.0];
            (buffer.offset, buffer.bytes) = (offset, cache.bytes(room));
            offset + aligned(buffer.bytes)
        })
    }

    fn caches(&self) -> Vec<Cache> {
        let mut caches = Vec::new();
        for command in &self.commands {
            let Command::Call(call) = command else { continue };
            let body = &self.bodies[call.body.0].body;
            caches.extend(body.caches().map(|(op, slot)| {
                let (buffer, ty) = (call.bindings[slot].0, body.variables[slot].ty);
                Cache { buffer, body: call.body, slot, ty, grows: op.grows() }
            }));
        }
        caches
    }
}

/// The tokens that `caches` can hold in `spare` bytes, however each is padded.
fn room(caches: &[Cache], spare: usize, [least, most]: [usize; 2]) -> usize {
    let bytes = |room| caches.iter().map(|cache| cache.bytes(room) + aligned(1)).sum::<usize>();
    let fitting = spare.saturating_sub(bytes(0)).checked_div(bytes(1) - bytes(0));
    fitting.unwrap_or(most).max(least).min(most)
}
