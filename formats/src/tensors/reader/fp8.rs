//! Matrices of FP8 codes (E4M3), each with a tensor of scales: one for each block, or one for all.

use ftc_ir::{Diagnostic, Result};

use super::{Tensor, TensorFiles};
use crate::tensors::{Dtype, TensorInfo};

/// The value of each code. There is no infinity, and one NaN of each sign.
const VALUES: [f32; 256] = {
    let (mut values, mut code) = ([f32::NAN; 256], 0);
    while code < 127 {
        let (exponent, fraction) = (code >> 3, code & 7);
        let units = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
        values[code] = units as f32 / 512.0;
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};

#[derive(Debug)]
pub(super) struct BlockScales {
    scales: Tensor,
    /// Rows and columns. The last blocks may be cut short.
    block: [usize; 2],
}

impl TensorFiles {
    /// Shows each FP8 matrix that has its scales as one tensor of floats. `block` is the config's.
    pub(crate) fn join_fp8(&mut self, block: impl Fn() -> Result<[usize; 2]>) -> Result<()> {
        let coded = self.tensors.iter().filter(|(_, tensor)| tensor.info.dtype == Dtype::F8_E4M3);
        let coded = Vec::from_iter(coded.map(|(name, tensor)| (name.clone(), tensor.info.shape.clone())));
        if coded.is_empty() {
            return Ok(());
        }
        let block = block()?;
        for (name, shape) in coded {
            let (Some(module), &[rows @ (1..), cols @ (1..)]) = (name.strip_suffix(".weight"), &shape[..]) else {
                continue;
            };
            let Some(scales) = self.tensors.remove(&format!("{name}_scale_inv")) else { continue };
            let (found, grid) = (&scales.info, [rows.div_ceil(block[0]), cols.div_ceil(block[1])]);
            if !found.is_readable() || (found.elements() != 1 && found.shape != grid) {
                let cause = format!(
                    "the scales of the FP8 tensor `{name}` are {} {:?}, not one float or {grid:?} floats",
                    found.dtype, found.shape
                );
                let remedy = "check `weight_block_size` in config.json, or use the unquantized model";
                return Err(Diagnostic::new(cause, remedy).at(self.files[scales.file].0.display()));
            }
            let block = if found.elements() == 1 { [rows, cols] } else { block };
            // Activations stay floats here.
            self.tensors.remove(&format!("{module}.activation_scale"));
            if let Some(codes) = self.tensors.get_mut(&name) {
                codes.info = TensorInfo { is_fp8: true, ..TensorInfo::new(shape, Dtype::F32) };
                self.fp8.insert((codes.file, codes.offset), BlockScales { scales, block });
            }
        }
        Ok(())
    }

    pub(super) fn decode_fp8(&self, tensor: &Tensor, first: usize, out: &mut [f32]) -> Result<()> {
        let found = self.fp8.get(&(tensor.file, tensor.offset));
        let BlockScales { scales, block: [height, width] } =
            found.ok_or_else(|| Diagnostic::bug("an FP8 matrix has no scales"))?;
        let cols = tensor.info.shape[1];
        let (across, top) = (cols.div_ceil(*width), first / cols / height);
        let bottom = (first + out.len()).div_ceil(cols).div_ceil(*height);
        let (mut codes, mut factors) = (vec![0u8; out.len()], vec![0.0; (bottom - top) * across]);
        self.read_stored(tensor, first, &mut codes)?;
        self.widened(scales, top * across, &mut factors)?;
        let mut done = 0;
        while done < out.len() {
            let (row, col) = ((first + done) / cols, (first + done) % cols);
            let end = out.len().min(done + (width - col % width).min(cols - col));
            let factor = factors[(row / height - top) * across + col / width];
            for (value, code) in out[done..end].iter_mut().zip(&codes[done..end]) {
                *value = VALUES[usize::from(*code)] * factor;
            }
            done = end;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use safetensors::tensor::TensorView;

    use super::*;

    #[test]
    fn codes_have_the_format_s_values() {
        let known = [0, 1, 7, 8, 0x38, 0x7e, 0xc4].map(|code| VALUES[code]);
        assert_eq!(known, [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -3.0]);
        assert!(VALUES[0x7f].is_nan() && VALUES[0xff].is_nan());
    }

    /// As in DeepSeek-V3, where 576 rows have five blocks of 128.
    #[test]
    fn the_last_blocks_may_be_short_and_a_read_may_start_anywhere() {
        let (folder, scales) = (tempfile::tempdir().unwrap(), [1f32, 2.0, 3.0, 4.0]);
        let codes = TensorView::new(Dtype::F8_E4M3, vec![3, 5], &[0x38; 15]).unwrap();
        let scales = TensorView::new(Dtype::F32, vec![2, 2], bytemuck::cast_slice(&scales)).unwrap();
        let path = folder.path().join("weights");
        let bytes = safetensors::serialize([("up.weight", codes), ("up.weight_scale_inv", scales)], None).unwrap();
        std::fs::write(&path, bytes).unwrap();
        let open = |block| {
            let mut files = TensorFiles::open([&path])?;
            files.join_fp8(|| Ok(block)).map(|()| files)
        };
        let (files, expected) = (open([2, 3]).unwrap(), [1u8, 1, 1, 2, 2, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4].map(f32::from));
        for (first, end) in (0..=15).flat_map(|first| (first..=15).map(move |end| (first, end))) {
            let mut values = vec![0.0; end - first];
            files.read_f32("up.weight", first, &mut values).unwrap();
            assert_eq!(values, expected[first..end]);
        }
        assert!(open([2, 2]).unwrap_err().cause.ends_with("not one float or [2, 3] floats"));
    }
}
