//! A parameter's values as a run sees them, on the host and a row at a time, for merging.

use bytemuck::cast_slice_mut;
use ftc_formats::tensors::{FourBitPart, TensorFiles};
use ftc_ir::op::{Quantized, Scheme};
use ftc_ir::plan::{Parameter, Storage};
use ftc_ir::{DType, Plan, Result};
use ftc_reference::codec;
use rayon::prelude::*;

use super::four_bit::check_tables;
use super::{PIECE, PIECES, Piece, Reader, Sources};
use crate::window::runs;

/// Its rows are those of a plain checkpoint: never transposed, and with no marker columns.
pub struct EffectiveWeights<'a> {
    reader: Reader<'a>,
    coded: Option<Coded>,
}

/// A whole 4-bit matrix. Each doubly quantized scale depends on all the others, so no part can be decoded sooner.
struct Coded {
    weight: Quantized,
    codes: Vec<u8>,
    absmax: Vec<f32>,
}

impl<'a> EffectiveWeights<'a> {
    /// `parameter` is not a stack. If it is to be held in 4 bits, this quantizes it on the current thread pool.
    pub fn open(plan: &Plan, sources: &'a Sources, parameter: &'a Parameter) -> Result<Self> {
        let reader = Reader { sources, parameter, seed: plan.training.seed, band: None };
        let Storage::Quantized { weight, .. } = parameter.storage else { return Ok(Self { reader, coded: None }) };
        let coded = match sources.find(parameter) {
            Some((files, name)) if files.info(name).is_some_and(|info| info.four_bit.is_some()) => {
                Coded::stored(files, name, weight)
            }
            _ => Coded::quantized(reader, weight, plan.model.precision),
        };
        Ok(Self { reader, coded: Some(coded?) })
    }

    /// `parameter` as its file holds it, even if the run quantized it.
    pub fn original(plan: &Plan, sources: &'a Sources, parameter: &'a Parameter) -> Self {
        Self { reader: Reader { sources, parameter, seed: plan.training.seed, band: None }, coded: None }
    }

    /// The shape of `parameter` in a plain checkpoint.
    pub fn shape(parameter: &Parameter) -> Vec<usize> {
        match (&parameter.shape[..], parameter.stored_as.grown_from.as_deref()) {
            (&[rows, cols], _) if parameter.stored_as.transposed => vec![cols, rows],
            (&[rows, _], Some(&[_, cols])) => vec![rows, cols],
            (shape, _) => shape.to_vec(),
        }
    }

    /// Fills `values` with whole rows of `cols` elements, from row `first` on. They are not rounded to the precision.
    pub fn read_rows(&self, first: usize, cols: usize, values: &mut [f32]) -> Result<()> {
        let parameter = self.reader.parameter;
        let mut rows = (first..).zip(values.chunks_mut(cols));
        match (&self.coded, parameter.shape.get(1)) {
            (Some(coded), _) if parameter.stored_as.transposed => {
                rows.for_each(|(row, values)| coded.decode(row, coded.weight.cols, values));
            }
            (Some(coded), _) => coded.decode(first * cols, 1, values),
            (None, Some(width)) if parameter.stored_as.grown_from.is_some() => {
                rows.try_for_each(|(row, values)| self.reader.read_f32(row * width, values))?;
            }
            (None, _) => self.reader.read_f32(first * cols, values)?,
        }
        Ok(())
    }
}

impl Coded {
    fn stored(files: &TensorFiles, name: &str, weight: Quantized) -> Result<Self> {
        check_tables(files, name, weight)?;
        let (mut codes, mut absmax) = (vec![0; weight.elements().div_ceil(2)], vec![0.0; weight.blocks()]);
        files.read_four_bit(name, FourBitPart::Codes, 0, &mut codes)?;
        if weight.scheme.has_exponents() {
            let mut exponents = vec![0; absmax.len()];
            files.read_four_bit(name, FourBitPart::Scales, 0, &mut exponents)?;
            return Ok(Self { weight, codes, absmax: exponents.into_iter().map(Scheme::power_of_two).collect() });
        }
        let Some(nested) = weight.nested() else {
            files.read_four_bit(name, FourBitPart::Scales, 0, cast_slice_mut(&mut absmax))?;
            return Ok(Self { weight, codes, absmax });
        };
        let (mut bytes, mut nested) = (vec![0; absmax.len()], vec![0.0; nested.cols]);
        files.read_four_bit(name, FourBitPart::Scales, 0, &mut bytes)?;
        files.read_four_bit(name, FourBitPart::NestedScales, 0, cast_slice_mut(&mut nested))?;
        Ok(Self { weight, codes, absmax: codec::expand_scales(&bytes, &nested) })
    }

    fn quantized(reader: Reader, weight: Quantized, precision: DType) -> Result<Self> {
        const ROUND: usize = PIECE * PIECES;
        let block = weight.scheme.block;
        let (mut codes, mut absmax) = (vec![0; weight.elements().div_ceil(2)], vec![0.0; weight.blocks()]);
        let rounds = codes.par_chunks_mut(ROUND / 2).zip(absmax.par_chunks_mut(ROUND / block)).enumerate();
        rounds.try_for_each(|(round, (codes, absmax))| -> Result<()> {
            let elements = round * ROUND..weight.elements().min((round + 1) * ROUND);
            let (band, mut piece) = (reader.band_for(&elements)?, bytemuck::zeroed_box::<Piece>());
            let reader = Reader { band: band.as_ref(), ..reader };
            let results = codes.chunks_mut(PIECE / 2).zip(absmax.chunks_mut(PIECE / block));
            for (part, (codes, absmax)) in runs(elements, PIECE).zip(results) {
                reader.quantize(&part, precision, weight.scheme, &mut piece)?;
                codes.copy_from_slice(&piece.codes[..codes.len()]);
                absmax.copy_from_slice(&piece.absmax[..absmax.len()]);
            }
            Ok(())
        })?;
        if let Some(nested) = weight.nested() {
            let (mut bytes, mut nested) = (vec![0; absmax.len()], vec![0.0; nested.cols]);
            codec::compress_scales(&absmax, &mut bytes, &mut nested);
            absmax = codec::expand_scales(&bytes, &nested);
        }
        Ok(Self { weight, codes, absmax })
    }

    fn decode(&self, first: usize, stride: usize, values: &mut [f32]) {
        codec::decode(self.weight.scheme, (&self.codes, &self.absmax), first, stride, values);
    }
}
