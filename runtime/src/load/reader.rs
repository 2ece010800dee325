//! One parameter's starting values, a piece at a time: read from a file, or made as the plan says.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ftc_ir::op::Scheme;
use ftc_ir::plan::{Origin, Parameter};
use ftc_ir::{DType, Diagnostic, Result};
use ftc_reference::codec;

use super::band::Band;
use super::{PIECE, Sources};
use crate::random::Random;

#[derive(bytemuck::Zeroable)]
pub struct Piece {
    pub values: [f32; PIECE],
    pub rounded: [u16; PIECE],
    pub codes: [u8; PIECE / 2],
    pub absmax: [f32; PIECE / Scheme::BLOCKS[0]],
}

impl Piece {
    /// The first `len` elements that [`Reader::read`] has left.
    pub fn bytes(&self, dtype: DType, len: usize) -> &[u8] {
        if dtype == DType::F32 { cast_slice(&self.values[..len]) } else { cast_slice(&self.rounded[..len]) }
    }
}

/// Where one parameter's values come from.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub sources: &'a Sources,
    pub parameter: &'a Parameter,
    pub seed: u64,
    /// The rows at hand of a parameter that is stored transposed.
    pub band: Option<&'a Band>,
}

impl Reader<'_> {
    pub fn band_for(self, elements: &Range<usize>) -> Result<Option<Band>> {
        let (&[rows, cols], true) = (&self.parameter.shape[..], self.parameter.stored_as.transposed) else {
            return Ok(None);
        };
        Band::read([rows, cols], elements, |first, values| self.read_f32(first, values)).map(Some)
    }

    pub fn read_f32(self, first: usize, values: &mut [f32]) -> Result<()> {
        if let Some(band) = self.band {
            values.iter_mut().zip(band.elements(first)).for_each(|(value, element)| *value = element);
            return Ok(());
        }
        if let Some((files, name)) = self.sources.find(self.parameter) {
            return files.read_f32(name, first, values);
        }
        if let Some(source) = self.sources.assembled(self.parameter) {
            return source.read(self.parameter, self.seed, first, values);
        }
        match &self.parameter.origin {
            Origin::Checkpoint | Origin::Buffer | Origin::NewRows { .. } | Origin::OutputNorms { .. } => {
                return Err(Diagnostic::bug(format!("`{}` has no source", self.parameter.name)));
            }
            Origin::Zeros => values.fill(0.0),
            Origin::Filled(value) => values.fill(*value),
            Origin::Identity => {
                let cols = self.parameter.shape[1];
                (first..)
                    .zip(values)
                    .for_each(|(index, value)| *value = f32::from(index / cols % cols == index % cols));
            }
            Origin::Uniform { bound } => {
                let random = Random::new(self.seed, &self.parameter.name);
                (first as u64..)
                    .zip(values)
                    .for_each(|(index, value)| *value = (2.0 * random.unit(index) - 1.0) * bound);
            }
            Origin::RopeTable { frequencies, amplitude, growth } => {
                let count = frequencies.len();
                for (index, value) in (first..).zip(values) {
                    let (position, column) = (index / (2 * count), index % (2 * count));
                    let angle = position as f32 * frequencies[column % count];
                    let grown =
                        growth.map_or(1.0, |(slope, period)| 1.0 + slope * libm::log1pf((position / period) as f32));
                    *value = grown * amplitude * if column < count { libm::cosf(angle) } else { libm::sinf(angle) };
                }
            }
        }
        Ok(())
    }

    /// Fills `piece.values` or `piece.rounded`, whichever has the type.
    pub fn read(self, elements: &Range<usize>, dtype: DType, piece: &mut Piece) -> Result<()> {
        let (values, rounded) = (&mut piece.values[..elements.len()], &mut piece.rounded[..elements.len()]);
        match self.sources.find(self.parameter).filter(|_| self.band.is_none()) {
            _ if dtype == DType::F32 => self.read_f32(elements.start, values),
            Some((files, name)) if dtype == DType::Bf16 => {
                files.read_bf16(name, elements.start, cast_slice_mut(rounded))
            }
            _ => self.read_f32(elements.start, values).map(|()| crate::halves::narrow(dtype, values, rounded)),
        }
    }

    /// Fills `piece.codes` and `piece.absmax`.
    pub fn quantize(self, elements: &Range<usize>, precision: DType, scheme: Scheme, piece: &mut Piece) -> Result<()> {
        // `transformers` too rounds a weight to the type that it loads in before it quantizes.
        self.read(elements, precision, piece)?;
        let (len, values) = (elements.len(), &mut piece.values[..elements.len()]);
        if precision != DType::F32 {
            crate::halves::widen(precision, &piece.rounded[..len], values);
        }
        let (codes, absmax) = (&mut piece.codes[..len.div_ceil(2)], &mut piece.absmax[..len.div_ceil(scheme.block)]);
        codec::quantize(scheme, values, codes, absmax);
        Ok(())
    }
}
