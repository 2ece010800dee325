//! Experts in MXFP4: `…_blocks` of codes as `[expert, out, in / 32, 16]`, and `…_scales` with an exponent for each block.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use ftc_ir::op::{RouterTopK, Scheme};
use ftc_ir::{Diagnostic, Result};

use super::{FourBit, FourBitPart, Tensor, TensorFiles};
use crate::tensors::{Dtype, TensorInfo};

const BLOCK: usize = Scheme::MXFP4.block;

/// The file and offset of a matrix's codes.
type Place = (usize, u64);

#[derive(Debug, Default)]
pub(super) struct Matrices {
    exponents: BTreeMap<Place, Tensor>,
    /// The one that was decoded last. A row of floats takes a code from every stored row, so a matrix is read whole.
    last: Mutex<Option<Arc<Whole>>>,
}

#[derive(Debug)]
struct Whole {
    place: Place,
    codes: Vec<u8>,
    exponents: Vec<u8>,
}

impl Tensor {
    pub(super) fn is_mxfp4(&self) -> bool {
        self.info.four_bit.is_some_and(|coded| coded.scheme == Scheme::MXFP4)
    }

    fn equal_part(&self, index: usize, count: usize, info: TensorInfo) -> Self {
        let bytes = self.bytes / count;
        Self { info, file: self.file, offset: self.offset + (index * bytes) as u64, bytes, scales: None }
    }
}

impl TensorFiles {
    /// Shows each expert's matrix as one tensor of `[in, out]`, as a checkpoint of floats has it.
    pub(crate) fn join_mxfp4(&mut self) -> Result<()> {
        let stacks = self.names().filter_map(|name| name.strip_suffix("_blocks")?.rsplit_once('.'));
        let stacks = stacks.filter(|(module, _)| module.ends_with(".experts"));
        for [module, layer] in Vec::from_iter(stacks.map(|(module, layer)| [module, layer].map(str::to_owned))) {
            let place = self.path_of(&format!("{module}.{layer}_blocks")).map(|path| path.display().to_string());
            self.join_stack(&module, &layer).map_err(|fault| {
                let cause = format!("`{module}.{layer}_blocks` is not a stack of MXFP4 matrices: {fault}");
                Diagnostic::new(cause, "copy or download the model again").at(place.unwrap_or_default())
            })?;
        }
        Ok(())
    }

    fn join_stack(&mut self, module: &str, layer: &str) -> Result<(), String> {
        let [codes, exponents] = ["blocks", "scales"].map(|part| {
            let name = format!("{module}.{layer}_{part}");
            let tensor = self.tensors.remove(&name).filter(|tensor| tensor.info.dtype == Dtype::U8);
            tensor.ok_or_else(|| format!("there is no `{name}` of type U8"))
        });
        let (codes, exponents) = (codes?, exponents?);
        let misfit = || format!("its shape is {:?}, and its scales' {:?}", codes.info.shape, exponents.info.shape);
        let &[experts @ 1..=RouterTopK::MAX_EXPERTS, outputs, blocks] = &exponents.info.shape[..] else {
            return Err(misfit());
        };
        if codes.bytes == 0 || codes.info.shape != [experts, outputs, blocks, BLOCK / 2] {
            return Err(misfit());
        }
        let four_bit = Some(FourBit { scheme: Scheme::MXFP4, transposed: true });
        for expert in 0..experts {
            let info = TensorInfo { four_bit, ..TensorInfo::new(vec![blocks * BLOCK, outputs], Dtype::F32) };
            let (own, name) = (codes.equal_part(expert, experts, info), format!("{module}.{expert}.{layer}.weight"));
            let info = TensorInfo::new(vec![outputs, blocks], Dtype::U8);
            self.mxfp4.exponents.insert((own.file, own.offset), exponents.equal_part(expert, experts, info));
            if self.tensors.insert(name.clone(), own).is_some() {
                return Err(format!("the weights hold `{name}` too"));
            }
        }
        Ok(())
    }

    /// The files have the first of two codes in a byte's low half, and plans in its high half.
    pub(super) fn read_mxfp4(&self, codes: &Tensor, part: FourBitPart, first: usize, out: &mut [u8]) -> Result<()> {
        let tensor = match part {
            FourBitPart::Codes => Some(codes),
            FourBitPart::Scales => self.mxfp4.exponents.get(&(codes.file, codes.offset)),
            FourBitPart::NestedScales => None,
        };
        let tensor = tensor.filter(|tensor| first + out.len() <= tensor.bytes);
        self.read_stored(tensor.ok_or_else(|| Diagnostic::bug("an MXFP4 matrix has no such bytes"))?, first, out)?;
        if part == FourBitPart::Codes {
            out.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        }
        Ok(())
    }

    fn whole_mxfp4(&self, tensor: &Tensor) -> Result<Arc<Whole>> {
        let (place, mut last) =
            ((tensor.file, tensor.offset), self.mxfp4.last.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(whole) = last.as_ref().filter(|whole| whole.place == place) {
            return Ok(Arc::clone(whole));
        }
        let (mut codes, mut exponents) = (vec![0; tensor.bytes], vec![0; 2 * tensor.bytes / BLOCK]);
        self.read_stored(tensor, 0, &mut codes)?;
        self.read_mxfp4(tensor, FourBitPart::Scales, 0, &mut exponents)?;
        Ok(Arc::clone(last.insert(Arc::new(Whole { place, codes, exponents }))))
    }

    pub(super) fn decode_mxfp4(&self, tensor: &Tensor, first: usize, out: &mut [f32]) -> Result<()> {
        let (whole, inputs, outputs) = (self.whole_mxfp4(tensor)?, tensor.info.shape[0], tensor.info.shape[1]);
        for (value, element) in out.iter_mut().zip(first..) {
            let at = element % outputs * inputs + element / outputs;
            let code = whole.codes[at / 2] >> (at % 2 * 4) & 0xf;
            *value = Scheme::E2M1[usize::from(code)] * Scheme::power_of_two(whole.exponents[at / BLOCK]);
        }
        Ok(())
    }
}
