//! The host's way into the arenas, between programs. A range outside its buffer is a bug, and panics.
//!
//! A program ends with the computation waiting for all its transfers, so the compute stream orders these with all else.

use bytemuck::cast_slice_mut;
use ftc_ir::op::Scheme;
use ftc_ir::plan::{Place, Space};
use ftc_ir::{DType, Result};

use super::Gpu;
use crate::device::Operands;
use crate::kernels::{self, SCRATCH_BYTES};

/// Weights: whole blocks of any size, that fit the scratch memory with their codes and scales.
pub const QUANTIZED_AT_ONCE: usize = 4 << 20;
/// Offsets in the scratch memory, which starts with the weights.
const CODES: usize = QUANTIZED_AT_ONCE * size_of::<f32>();
const SCALES: usize = CODES + QUANTIZED_AT_ONCE / 2;
/// Scales gather there, so that the host waits for them seldom, and reads on while the device copies and quantizes.
pub const SCALES_AT_ONCE: usize = (SCRATCH_BYTES - SCALES) / size_of::<f32>();
const _: () = assert!(QUANTIZED_AT_ONCE / Scheme::BLOCKS[0] <= SCALES_AT_ONCE);

impl Gpu<'_> {
    /// Where in its arena a place is, which has room for `len` bytes.
    pub(super) fn offset(&self, Place(id, offset): Place, len: usize) -> usize {
        let buffer = &self.plan.buffers[id.0];
        let fits = |start: usize, len: usize, room: usize| start <= room && len <= room - start;
        assert!(
            fits(offset, len, buffer.bytes) && fits(buffer.offset, buffer.bytes, self.plan.memory.arena(buffer.space)),
            "{len} bytes at {offset} lie outside `{}`",
            buffer.name
        );
        buffer.offset + offset
    }

    pub(super) fn on_host(&self, Place(id, _): Place) -> bool {
        self.plan.buffers[id.0].space == Space::Host
    }

    fn host_bytes(&mut self, place: Place, len: usize) -> Result<&mut [u8]> {
        if self.uses_host {
            self.device.wait().and_then(|()| self.waited())?;
            self.uses_host = false;
        }
        // SAFETY: the range is in the arena, no copy or kernel is at work there, and none starts while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.host_arena.at(self.offset(place, len)), len) })
    }

    /// Does not wait for the device, unless much is on its way there.
    pub fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        if self.on_host(place) {
            return self.host_bytes(place, bytes.len()).map(|target| target.copy_from_slice(bytes));
        }
        // SAFETY: the range is in the arena.
        unsafe { self.device.upload(self.arena.at(self.offset(place, bytes.len())), bytes) }
    }

    /// Waits for the device, once for all parts if they are small.
    pub fn read(&mut self, parts: &mut [(Place, &mut [u8])]) -> Result<()> {
        let mut downloads = Vec::new();
        for (place, bytes) in parts {
            match self.on_host(*place) {
                true => bytes.copy_from_slice(self.host_bytes(*place, bytes.len())?),
                false => downloads.push((self.arena.at(self.offset(*place, bytes.len())), &mut **bytes)),
            }
        }
        // SAFETY: the ranges are in the arena.
        unsafe { self.device.download(downloads) }.and_then(|()| self.waited())
    }

    /// # Safety
    ///
    /// No unawaited transfer uses the range.
    pub unsafe fn fill(&mut self, place: Place, len: usize, byte: u8) -> Result<()> {
        if self.on_host(place) {
            return self.host_bytes(place, len).map(|bytes| bytes.fill(byte));
        }
        let to = self.arena.at(self.offset(place, len));
        // SAFETY: the caller's promise.
        self.device.guard(|device| unsafe { device.compute.fill(to, byte, len) })
    }

    /// Uploads weights for [`Self::quantize`], from `offset` bytes into them.
    pub fn stage(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= CODES);
        // SAFETY: the range is in the scratch memory, which is free between programs.
        unsafe { self.device.upload(self.device.scratch.at(offset), bytes) }
    }

    /// Quantizes the first `len` staged weights into `codes`. Their scales are kept for [`Self::take_scales`].
    pub fn quantize(&mut self, scheme: Scheme, dtype: DType, len: usize, codes: Place) -> Result<()> {
        let earlier = self.scales * size_of::<f32>();
        self.scales += len.div_ceil(scheme.block);
        assert!(len <= QUANTIZED_AT_ONCE && self.scales <= SCALES_AT_ONCE);
        let (scratch, offset, on_host) =
            (&self.device.scratch, self.offset(codes, len.div_ceil(2)), self.on_host(codes));
        let [values, made, scales] = [
            scratch.at(0),
            if on_host { scratch.at(CODES) } else { self.arena.at(offset) },
            scratch.at(SCALES + earlier),
        ];
        let operands = Operands { inputs: vec![values], outputs: vec![made, scales], workspace: 0 };
        // SAFETY: the sizes fit, as asserted, and both the scratch memory and the codes are free between programs.
        unsafe { self.device.issue(&kernels::quantize(scheme, dtype, len), &operands) }?;
        if !on_host {
            return Ok(());
        }
        let mut returned = vec![0; len.div_ceil(2)];
        // SAFETY: the kernel has left that many codes there.
        unsafe { self.device.download([(made, &mut returned[..])]) }?;
        self.write(codes, &returned)
    }

    /// Waits for all the scales that have been made since this was last called.
    pub fn take_scales(&mut self, scales: &mut [f32]) -> Result<()> {
        assert_eq!(scales.len(), std::mem::take(&mut self.scales));
        // SAFETY: that many are in the scratch memory.
        unsafe { self.device.download([(self.device.scratch.at(SCALES), cast_slice_mut(scales))]) }
    }
}
