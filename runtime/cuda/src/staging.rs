//! Pinned memory through which the host's bytes reach the device without the host waiting.

use std::sync::Arc;

use ftc_ir::{ALIGNMENT, Result};

use crate::driver::{Context, Event, PinnedMemory, Pointer, Stream};

/// Room for the batches of 400,000 tokens, so that a step seldom fills it.
const HALF: usize = 8 << 20;

/// Two halves: one fills while the device drains the other. It serves one stream.
pub struct Staging {
    memory: PinnedMemory,
    half: usize,
    used: usize,
    /// For each half, the end of its last upload, and whether that may still be to come.
    drained: [(Event, bool); 2],
}

impl Staging {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let drained = [(context.event(false)?, false), (context.event(false)?, false)];
        Ok(Self { memory: context.pin(2 * HALF)?, half: 0, used: 0, drained })
    }

    /// To be called when the stream is idle.
    pub fn reset(&mut self) {
        self.used = 0;
        self.drained.iter_mut().for_each(|(_, pending)| *pending = false);
    }

    fn claim(&mut self, stream: &Stream, len: usize) -> Result<*mut u8> {
        if self.used + len > HALF {
            stream.record(&self.drained[self.half].0)?;
            self.drained[self.half].1 = true;
            let (event, pending) = &self.drained[1 - self.half];
            if *pending {
                event.synchronize()?;
            }
            (self.half, self.used) = (1 - self.half, 0);
        }
        let start = self.half * HALF + self.used;
        self.used += len.next_multiple_of(ALIGNMENT);
        Ok(self.memory.at(start))
    }

    /// # Safety
    ///
    /// As for a [`Stream`], with `bytes.len()` bytes at `to`.
    pub unsafe fn upload(&mut self, stream: &Stream, to: Pointer, bytes: &[u8]) -> Result<()> {
        for (chunk, to) in bytes.chunks(HALF).zip((to..).step_by(HALF)) {
            let staged = self.claim(stream, chunk.len())?;
            // SAFETY: no upload that is under way reads what was claimed. The rest is the caller's promise.
            unsafe {
                staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                stream.upload(to, staged, chunk.len())?;
            }
        }
        Ok(())
    }
}
