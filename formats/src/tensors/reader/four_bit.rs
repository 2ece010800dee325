//! Matrices as bitsandbytes saves them in 4 bits: a tensor of codes, with others whose names extend its own.

use bytemuck::Pod;
use ftc_ir::op::{Codebook, Scheme};
use ftc_ir::{Diagnostic, Result};
use serde::Deserialize;

use super::{Tensor, TensorFiles};
use crate::tensors::{Dtype, TensorInfo};

const STATE: &str = ".quant_state.bitsandbytes__";
const LARGEST_STATE: usize = 1 << 12;
const CODES: usize = 16;
const SCALE_CODES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FourBit {
    pub scheme: Scheme,
    /// Whether the codes are of the transpose of the tensor's shape. Only MXFP4 can then be read as floats.
    pub transposed: bool,
}

/// The parts of a 4-bit matrix, each as the bytes of one operand of [`ftc_ir::op::Quantized`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FourBitPart {
    Codes,
    Scales,
    NestedScales,
}

/// The JSON object in the bytes of the state tensor.
#[derive(Deserialize)]
struct State {
    quant_type: String,
    blocksize: usize,
    shape: [u32; 2],
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// All that it takes to decode a matrix's codes.
#[derive(Debug)]
pub(super) struct Scales {
    block: usize,
    table: Tensor,
    absmax: Tensor,
    nested: Option<Nested>,
}

#[derive(Debug)]
struct Nested {
    table: Tensor,
    absmax: Tensor,
    offset: f32,
}

impl TensorFiles {
    /// Shows each 4-bit matrix as one tensor. `transposed` tells those that a checkpoint of floats holds transposed.
    pub(crate) fn join_four_bit(&mut self, transposed: impl Fn(&str) -> bool) -> Result<()> {
        let states: Vec<_> = self.names().filter(|name| name.contains(STATE)).map(str::to_owned).collect();
        for state in states {
            let (name, _) = state.split_once(STATE).unwrap_or_default();
            let place = self.path_of(&state).map(|path| path.display().to_string()).unwrap_or_default();
            self.join(name, &state, transposed(name)).map_err(|fault| {
                let cause = format!("the 4-bit tensor `{name}` is not as bitsandbytes saves one: {fault}");
                Diagnostic::new(cause, "copy or download the model again, or use the unquantized one").at(place)
            })?;
        }
        Ok(())
    }

    fn join(&mut self, name: &str, state: &str, transposed: bool) -> Result<(), String> {
        let state = self.tensors.remove(state).filter(|state| state.bytes <= LARGEST_STATE);
        let state = state.ok_or("its state is too long")?;
        let text = self.run_of::<u8>(&state, 0, state.bytes).map_err(|error| error.cause)?;
        let state: State = serde_json::from_slice(&text).map_err(|error| format!("in its state, {error}"))?;
        let codebook = match state.quant_type.as_str() {
            "nf4" => Codebook::Nf4,
            "fp4" => Codebook::Fp4,
            other => return Err(format!("its type is `{other}`")),
        };
        let (block, double) = (state.blocksize, state.nested_offset.is_some());
        if !Scheme::BLOCKS.contains(&block) || state.nested_blocksize != double.then_some(Scheme::NESTED_BLOCK) {
            return Err(format!("its blocks hold {block} weights and {} scales", state.nested_blocksize.unwrap_or(0)));
        }

        let mut take = |suffix: &str, dtype: Option<Dtype>, bytes: usize| {
            let name = format!("{name}{suffix}");
            let part = self.tensors.remove(&name).ok_or_else(|| format!("there is no `{name}`"))?;
            if part.bytes != bytes || dtype.is_some_and(|dtype| dtype != part.info.dtype) {
                return Err(format!("`{name}` is {} {:?}, which does not fit", part.info.dtype, part.info.shape));
            }
            Ok(part)
        };
        let mut shape = state.shape.map(|size| size as usize).to_vec();
        let (elements, float) = (shape[0] * shape[1], Some(Dtype::F32));
        let blocks = elements.div_ceil(block);
        // The codes' own type is only a label, which lets FSDP put them in one buffer with floats.
        let codes = take("", None, elements.div_ceil(2))?;
        let table = take(".quant_map", float, 4 * CODES)?;
        let absmax =
            if double { take(".absmax", Some(Dtype::U8), blocks) } else { take(".absmax", float, 4 * blocks) }?;
        let nested = |offset| -> Result<_, String> {
            let table = take(".nested_quant_map", float, 4 * SCALE_CODES)?;
            let absmax = take(".nested_absmax", float, 4 * blocks.div_ceil(Scheme::NESTED_BLOCK))?;
            Ok(Nested { table, absmax, offset })
        };
        let scales = Scales { block, table, absmax, nested: state.nested_offset.map(nested).transpose()? };

        if transposed {
            shape.reverse();
        }
        let four_bit = Some(FourBit { scheme: Scheme { codebook, block, double }, transposed });
        let info = TensorInfo { four_bit, ..TensorInfo::new(shape, Dtype::F32) };
        self.tensors.insert(name.to_owned(), Tensor { info, scales: Some(Box::new(scales)), ..codes });
        Ok(())
    }

    fn run_of<T: Pod>(&self, tensor: &Tensor, first: usize, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.read_stored(tensor, first, &mut values).map(|()| values)
    }

    fn four_bit(&self, name: &str) -> Result<(&Tensor, &Scales)> {
        let found = self.tensors.get(name).and_then(|codes| Some((codes, codes.scales.as_deref()?)));
        found.ok_or_else(|| Diagnostic::bug(format!("`{name}` is not a 4-bit tensor")))
    }

    /// What a 4-bit matrix's codes stand for, and its scales' bytes if it has those.
    pub fn four_bit_tables(&self, name: &str) -> Result<(Vec<f32>, Option<Vec<f32>>)> {
        let (_, Scales { table, nested, .. }) = self.four_bit(name)?;
        let of_scales = nested.as_ref().map(|nested| self.run_of(&nested.table, 0, SCALE_CODES));
        Ok((self.run_of(table, 0, CODES)?, of_scales.transpose()?))
    }

    /// Fills `out` from a part of a 4-bit matrix as it is stored, starting at `first_byte`.
    pub fn read_four_bit(&self, name: &str, part: FourBitPart, first_byte: usize, out: &mut [u8]) -> Result<()> {
        if let Some(codes) = self.tensors.get(name).filter(|tensor| tensor.is_mxfp4()) {
            return self.read_mxfp4(codes, part, first_byte, out);
        }
        let (codes, scales) = self.four_bit(name)?;
        let wanted = first_byte..first_byte + out.len();
        let outside = || Diagnostic::bug(format!("`{name}` has no bytes {wanted:?} in its {part:?}"));
        let tensor = match (part, &scales.nested) {
            (FourBitPart::Codes, _) => codes,
            (FourBitPart::Scales, _) => &scales.absmax,
            (FourBitPart::NestedScales, None) => return Err(outside()),
            (FourBitPart::NestedScales, Some(Nested { absmax, offset, .. })) => {
                let bytes = [&self.run_of(absmax, 0, absmax.bytes)?[..], &offset.to_le_bytes()].concat();
                return bytes.get(wanted.clone()).map(|bytes| out.copy_from_slice(bytes)).ok_or_else(outside);
            }
        };
        if wanted.end <= tensor.bytes { self.read_stored(tensor, first_byte, out) } else { Err(outside()) }
    }

    pub(super) fn decode(&self, codes: &Tensor, scales: &Scales, first: usize, out: &mut [f32]) -> Result<()> {
        // The groups of `size` that hold some of `count` items from `first` on.
        let groups =
            |first: usize, count: usize, size: usize| (first / size, (first + count).div_ceil(size) - first / size);
        let (first_block, blocks) = groups(first, out.len(), scales.block);
        let absmax: Vec<f32> = match &scales.nested {
            None => self.run_of(&scales.absmax, first_block, blocks)?,
            Some(nested) => {
                let (first_group, count) = groups(first_block, blocks, Scheme::NESTED_BLOCK);
                let outer: Vec<f32> = self.run_of(&nested.absmax, first_group, count)?;
                let table: Vec<f32> = self.run_of(&nested.table, 0, SCALE_CODES)?;
                let scale = |(byte, block): (u8, usize)| {
                    table[usize::from(byte)] * outer[block / Scheme::NESTED_BLOCK - first_group] + nested.offset
                };
                self.run_of(&scales.absmax, first_block, blocks)?.into_iter().zip(first_block..).map(scale).collect()
            }
        };
        let (first_byte, bytes) = groups(first, out.len(), 2);
        let (bytes, table): (Vec<u8>, Vec<f32>) =
            (self.run_of(codes, first_byte, bytes)?, self.run_of(&scales.table, 0, CODES)?);
        for (value, at) in out.iter_mut().zip(first..) {
            let code = bytes[at / 2 - first_byte] >> (if at % 2 == 0 { 4 } else { 0 }) & 0xf;
            *value = table[usize::from(code)] * absmax[at / scales.block - first_block];
        }
        Ok(())
    }
}
