//! Fills a rank's buffers with its share of the starting weights.

mod added;
mod band;
mod carried;
mod effective;
mod four_bit;
mod names;
mod norms;
mod reader;
mod sources;
mod unlearned;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::cast_slice;
use ftc_formats::tensors::TensorFiles;
use ftc_ir::op::{Quantized, Scheme};
use ftc_ir::plan::{Member, Parameter, Place, Scope, Storage, host};
use ftc_ir::{DType, Diagnostic, Result};
use ftc_reference::codec;

pub use added::trained_rows;
pub use carried::Carried;
pub use effective::EffectiveWeights;
pub use names::check_weights;
pub use sources::{
    Sources, check_adapter, has_frozen_weights, needs_base, open_model, outlived_start, starting_adapter,
};
pub use unlearned::{check_unlearned, unlearned_tokens};

use self::reader::{Piece, Reader};
use crate::device::{BufferAccess, Executor};
use crate::event::{Event, Observer};
use crate::window::{Window, runs};

/// Elements that a thread reads and converts at a time: whole blocks of any size, that stay in its cache.
const PIECE: usize = 1 << 15;
const PIECES: usize = 16;
const _: () = assert!(PIECES * size_of::<Piece>() <= host::STAGING / 2);
// A band may overhang the pieces by two rows.
const _: () = assert!(2 * PIECES * PIECE * size_of::<f32>() <= host::STAGING / 2);

/// Which parameters to load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    All,
    /// A checkpoint has given the masters.
    Frozen,
    /// The frozen weights are in place already.
    Trainable,
}

struct Loader<'a, 'p> {
    executor: &'a mut Executor<'p>,
    pieces: Vec<Mutex<(Box<Piece>, Result<()>)>>,
    /// The weight whose output norms were taken last, and those.
    norms: (String, Vec<f32>),
}

impl Loader<'_, '_> {
    fn window(&self, member: Member, len: usize) -> Window {
        Window::of(self.executor.plan(), member, len, self.executor.shard())
    }

    /// Takes `elements` through the pieces: the compute threads `fill` them, and this one `drain`s them.
    fn stream(
        &mut self,
        reader: Reader,
        elements: Range<usize>,
        fill: impl Fn(Reader, &Range<usize>, &mut Piece) -> Result<()> + Sync,
        mut drain: impl FnMut(&Range<usize>, &Piece, &mut Executor) -> Result<()>,
    ) -> Result<()> {
        let lock = |index: usize| self.pieces[index].lock().unwrap_or_else(PoisonError::into_inner);
        for round in runs(elements, PIECE * PIECES) {
            let band = reader.band_for(&round)?;
            let reader = Reader { band: band.as_ref(), ..reader };
            let parts: Vec<_> = runs(round, PIECE).collect();
            self.executor.for_each(parts.len(), &|index| {
                let (piece, outcome) = &mut *lock(index);
                *outcome = fill(reader, &parts[index], piece);
            });
            for (index, part) in parts.iter().enumerate() {
                let (piece, outcome) = &*lock(index);
                outcome.clone()?;
                drain(part, piece, self.executor)?;
            }
        }
        Ok(())
    }

    fn dense(&mut self, reader: Reader, member: Member) -> Result<()> {
        let window = self.window(member, reader.parameter.elements());
        let group = &self.executor.plan().groups[member.group.0];
        let dtype = if group.state.is_some() { DType::F32 } else { group.dtype };
        self.stream(
            reader,
            window.held.clone(),
            |reader, part, piece| reader.read(part, dtype, piece),
            |part, piece, executor| {
                executor.write(window.buffer, window.offset(part.start), piece.bytes(dtype, part.len()))
            },
        )
    }

    /// Quantizes this rank's blocks. Gives the tensor's scales, with zeros for the other blocks.
    fn codes(&mut self, reader: Reader, weight: Quantized, member: Member) -> Result<Vec<f32>> {
        let (block, precision) = (weight.scheme.block, self.executor.plan().model.precision);
        let window = self.window(member, weight.elements().div_ceil(2));
        let mut absmax = vec![0.0; weight.blocks()];
        let held = 2 * window.held.start..(2 * window.held.end).min(weight.elements());
        if self.executor.quantizer().is_some() {
            return self.codes_on_device(reader, weight.scheme, &window, held, &mut absmax).map(|()| absmax);
        }
        self.stream(
            reader,
            held,
            |reader, part, piece| reader.quantize(part, precision, weight.scheme, piece),
            |part, piece, executor| {
                let blocks = part.len().div_ceil(block);
                absmax[part.start / block..][..blocks].copy_from_slice(&piece.absmax[..blocks]);
                executor.write(window.buffer, window.offset(part.start / 2), &piece.codes[..part.len().div_ceil(2)])
            },
        )?;
        Ok(absmax)
    }

    fn codes_on_device(
        &mut self,
        reader: Reader,
        scheme: Scheme,
        window: &Window,
        held: Range<usize>,
        absmax: &mut [f32],
    ) -> Result<()> {
        let (dtype, lost) = (self.executor.plan().model.precision, || Diagnostic::bug("the device cannot quantize"));
        let [weights, scales] = self.executor.quantizer().ok_or_else(lost)?.capacity();
        for run in runs(held, scales * scheme.block) {
            for slab in runs(run.clone(), weights) {
                self.stream(
                    reader,
                    slab.clone(),
                    |reader, part, piece| reader.read(part, dtype, piece),
                    |part, piece, executor| {
                        let offset = (part.start - slab.start) * dtype.size();
                        executor.quantizer().ok_or_else(lost)?.stage(offset, piece.bytes(dtype, part.len()))
                    },
                )?;
                let codes = Place(window.buffer, window.offset(slab.start / 2));
                self.executor.quantizer().ok_or_else(lost)?.quantize(scheme, dtype, slab.len(), codes)?;
            }
            let absmax = &mut absmax[run.start / scheme.block..run.end.div_ceil(scheme.block)];
            self.executor.quantizer().ok_or_else(lost)?.take_scales(absmax)?;
        }
        Ok(())
    }

    /// Writes what this rank holds of a whole tensor.
    fn keep<T: bytemuck::Pod>(&mut self, member: Member, tensor: &[T]) -> Result<()> {
        let window = self.window(member, tensor.len());
        let Some(held) = window.clip(&(0..tensor.len())) else { return Ok(()) };
        self.executor.write(window.buffer, window.offset(held.start), cast_slice(&tensor[held]))
    }

    fn parameter(&mut self, reader: Reader) -> Result<()> {
        match reader.parameter.storage {
            Storage::Dense(member) if let Some(weight) = reader.normed_weight() => {
                self.norms(reader, weight, member)?
            }
            Storage::Dense(member) => self.dense(reader, member)?,
            Storage::Quantized { weight, ref parts } => {
                let is_coded =
                    |(files, name): &(&TensorFiles, &str)| files.info(name).is_some_and(|it| it.four_bit.is_some());
                if let Some(source) = reader.sources.find(reader.parameter).filter(is_coded) {
                    return self.copy_four_bit(source, weight, parts);
                }
                let (codes, scales) = (parts[0], parts[1]);
                let mut absmax = self.codes(reader, weight, codes)?;
                let Some((nested, nested_type)) = parts.get(2).copied().zip(weight.nested()) else {
                    return self.keep(scales, &absmax);
                };
                // Every scale's byte depends on the mean of all. Adding zeros is exact, so any rank count agrees.
                if self.executor.plan().groups[codes.group.0].sharded {
                    self.executor.collectives().all_reduce(&mut absmax, Scope::Shards)?;
                }
                let (mut bytes, mut nested_scales) = (vec![0; absmax.len()], vec![0.0; nested_type.cols]);
                codec::compress_scales(&absmax, &mut bytes, &mut nested_scales);
                self.keep(scales, &bytes)?;
                self.keep(nested, &nested_scales)?;
            }
        }
        Ok(())
    }
}

/// All ranks load together. The `prepare` program comes next.
pub fn load(executor: &mut Executor, sources: &Sources, which: Load, observer: Observer) -> Result<()> {
    let plan = executor.plan();
    let parameters = plan
        .parameters
        .iter()
        .filter(|parameter| which == Load::All || parameter.trainable == (which == Load::Trainable));
    let size = |parameter: &Parameter| (parameter.elements() * plan.model.precision.size()) as u64;
    let (mut done, total) = (0, parameters.clone().map(size).sum());
    let pieces = (0..PIECES).map(|_| Mutex::new((bytemuck::zeroed_box(), Ok(())))).collect();
    let mut loader = Loader { executor, pieces, norms: Default::default() };
    for parameter in parameters.flat_map(Parameter::unstacked) {
        let parameter = &parameter;
        loader.parameter(Reader { sources, parameter, seed: plan.training.seed, band: None })?;
        done += size(parameter);
        observer(Event::Progress { what: "loading weights".to_owned(), done, total });
    }
    Ok(())
}
