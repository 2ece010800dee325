//! Collectives on the host's memory, for ranks that share no process. They wait for all earlier collectives.

use std::sync::{Arc, PoisonError};

use bytemuck::cast_slice_mut;
use ftc_ir::Result;
use ftc_ir::plan::Scope;

use super::Network;
use crate::driver::{Context, DeviceMemory, PinnedMemory, Pointer};

const BOUNCE_BYTES: usize = 2 << 20;
/// Of a message, in the round that also carries its length. Most fit.
const FIRST_BYTES: usize = 56;

pub struct Bounce {
    device: DeviceMemory,
    host: PinnedMemory,
}

impl Bounce {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { device: context.allocate(2 * BOUNCE_BYTES)?, host: context.pin(BOUNCE_BYTES)? })
    }
}

impl Network {
    /// Uploads `sent` to the start of the bounce buffer, has `collective` queue its work there, and fills `received`
    /// from `offset` in it. Neither may exceed [`BOUNCE_BYTES`].
    fn round_trip(
        &self,
        sent: &[u8],
        received: &mut [u8],
        offset: usize,
        collective: impl FnOnce(Pointer) -> Result<()>,
    ) -> Result<()> {
        assert!(sent.len().max(received.len()).max(offset) <= BOUNCE_BYTES);
        self.context.bind()?;
        let Bounce { device, host } = &*self.bounce.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the sizes fit, the lock makes the buffers this call's own, and each call waits for its copies.
        unsafe {
            host.at(0).copy_from_nonoverlapping(sent.as_ptr(), sent.len());
            self.stream.upload(device.at(0), host.at(0), sent.len())?;
            collective(device.at(0))?;
            self.stream.download(host.at(0), device.at(offset), received.len())?;
            self.await_collectives(|| self.stream.synchronize())?;
            host.at(0).copy_to_nonoverlapping(received.as_mut_ptr(), received.len());
        }
        Ok(())
    }

    /// Gives each communicator its first collective with nothing else under way, as NCCL may connect and allocate in that.
    pub(super) fn warm_up(&self) -> Result<()> {
        let scopes =
            Vec::from_iter(self.communicators.read().unwrap_or_else(PoisonError::into_inner).iter().map(|it| it.scope));
        scopes.into_iter().try_for_each(|scope| self.all_reduce(&mut [0.0], scope))
    }

    /// Replaces `values` with their sum over the scope.
    pub fn all_reduce(&self, values: &mut [f32], among: Scope) -> Result<()> {
        if self.members(among) == 1 {
            return Ok(());
        }
        cast_slice_mut::<_, u8>(values).chunks_mut(BOUNCE_BYTES).try_for_each(|chunk| {
            let (len, sent) = (chunk.len() / size_of::<f32>(), chunk.to_vec());
            // SAFETY: the values are in the bounce buffer, which only this stream uses.
            self.round_trip(&sent, chunk, 0, |at| unsafe { self.queue_all_reduce(at, len, among) })
        })
    }

    /// Every rank's `piece`, all of one length, end to end.
    fn gather(&self, piece: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; piece.len() * self.target.ranks];
        // SAFETY: the piece is in the bounce buffer's first half, and all fit its second.
        self.round_trip(piece, &mut all, BOUNCE_BYTES, |at| unsafe {
            self.queue_all_gather(at, at + BOUNCE_BYTES as Pointer, piece.len(), Scope::World)
        })?;
        Ok(all)
    }

    /// Every rank's message, of any length, in rank order.
    pub fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let padded = |start: usize, len: usize| mine.iter().copied().skip(start).chain(std::iter::repeat(0)).take(len);
        let first: Vec<u8> = (mine.len() as u64).to_le_bytes().into_iter().chain(padded(0, FIRST_BYTES)).collect();
        let all = self.gather(&first)?;
        let heads = all.chunks(first.len()).filter_map(<[u8]>::split_first_chunk);
        let (lengths, mut messages): (Vec<_>, Vec<_>) =
            heads.map(|(len, start)| (u64::from_le_bytes(*len) as usize, start.to_vec())).unzip();
        let (longest, most) = (lengths.iter().copied().max().unwrap_or(0), BOUNCE_BYTES / self.target.ranks);
        for start in (FIRST_BYTES..longest).step_by(most) {
            let piece: Vec<u8> = padded(start, most.min(longest - start)).collect();
            let all = self.gather(&piece)?;
            messages.iter_mut().zip(all.chunks(piece.len())).for_each(|(message, piece)| message.extend(piece));
        }
        messages.iter_mut().zip(lengths).for_each(|(message, len)| message.truncate(len));
        Ok(messages)
    }
}
