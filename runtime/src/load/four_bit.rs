//! Loads a matrix that the checkpoint holds in 4 bits already, byte for byte.

use ftc_formats::tensors::{FourBitPart, TensorFiles};
use ftc_ir::op::Quantized;
use ftc_ir::plan::Member;
use ftc_ir::{Diagnostic, Result};
use ftc_reference::codec;

use super::{Loader, PIECE, PIECES};
use crate::device::BufferAccess;
use crate::window::runs;

/// Releases of bitsandbytes and of PyTorch differ in the last bits of their tables.
const TABLE_TOLERANCE: f32 = 1e-6;

impl Loader<'_, '_> {
    /// `members` are the places of its parts.
    pub(super) fn copy_four_bit(
        &mut self,
        (files, name): (&TensorFiles, &str),
        weight: Quantized,
        members: &[Member],
    ) -> Result<()> {
        check_tables(files, name, weight)?;
        let parts = [FourBitPart::Codes, FourBitPart::Scales, FourBitPart::NestedScales];
        let mut bytes = Vec::new();
        for ((part, member), (_, ty)) in parts.into_iter().zip(members).zip(weight.parts()) {
            let window = self.window(*member, ty.cols);
            for run in runs(window.held.clone(), PIECE * PIECES) {
                bytes.resize(run.len() * ty.dtype.size(), 0);
                files.read_four_bit(name, part, run.start * ty.dtype.size(), &mut bytes)?;
                self.executor.write(window.buffer, window.offset(run.start), &bytes)?;
            }
        }
        Ok(())
    }
}

/// The kernels decode by their own tables. An MXFP4 checkpoint has none.
pub(super) fn check_tables(files: &TensorFiles, name: &str, weight: Quantized) -> Result<()> {
    if weight.scheme.has_exponents() {
        return Ok(());
    }
    let (of_codes, of_scales) = files.four_bit_tables(name)?;
    let same = |found: &[f32], own: &[f32]| found.iter().zip(own).all(|(a, b)| (a - b).abs() <= TABLE_TOLERANCE);
    if same(&of_codes, codec::table(weight.scheme.codebook)) && of_scales.is_none_or(|it| same(&it, codec::scale_map()))
    {
        return Ok(());
    }
    let cause = format!("the checkpoint decodes `{name}` by other tables than those of {}", weight.scheme);
    Err(Diagnostic::new(cause, "write `quantize: Off` to decode it as it loads").in_field("model.source"))
}
