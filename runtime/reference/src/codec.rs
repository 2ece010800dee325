//! The 4-bit formats: their tables, and coding on the host. Kernels decode for themselves.

use std::sync::LazyLock;

use ftc_ir::op::{Codebook, Scheme};

#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// Not E2M1. Code 8 is +0, like code 0.
#[rustfmt::skip]
const FP4: [f32; 16] = [
    0.0, 0.0625 / 12.0, 8.0 / 12.0, 1.0, 4.0 / 12.0, 6.0 / 12.0, 2.0 / 12.0, 3.0 / 12.0,
    0.0, -0.0625 / 12.0, -8.0 / 12.0, -1.0, -4.0 / 12.0, -6.0 / 12.0, -2.0 / 12.0, -3.0 / 12.0,
];

/// The least scale that anything is divided by, so that a block of zeros has finite codes.
const LEAST_SCALE: f32 = 1e-38;

/// Weights coded at a time: the smallest block, so that every whole block is a number of them.
const RUN: usize = Scheme::BLOCKS[0];

/// What each code stands for, as a share of its block's scale.
pub const fn table(codebook: Codebook) -> &'static [f32; 16] {
    match codebook {
        Codebook::Nf4 => &NF4,
        Codebook::Fp4 => &FP4,
        Codebook::Mxfp4 => &Scheme::E2M1,
    }
}

/// What each byte of a doubly quantized scale stands for, ascending, as a share of its nested scale.
pub fn scale_map() -> &'static [f32; 256] {
    static MAP: LazyLock<[f32; 256]> = LazyLock::new(|| {
        let mut map = [0.0; 256];
        map[255] = 1.0;
        // Each decade has twice the entries of the one below: the middles of equal parts of [0.1, 1].
        for (level, decade) in [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0f32].into_iter().enumerate() {
            let parts = 1usize << level;
            let step = (1.0 - 0.1) / parts as f32;
            // `torch.linspace` counts from the nearer end, with a fused multiply and add.
            let edge = |j: usize| {
                if j < parts.div_ceil(2) {
                    step.mul_add(j as f32, 0.1)
                } else {
                    step.mul_add(-((parts - j) as f32), 1.0)
                }
            };
            for part in 0..parts {
                let value = decade * ((edge(part) + edge(part + 1)) / 2.0);
                map[127 + parts + part] = value;
                map[127 - parts - part] = -value;
            }
        }
        map
    });
    &MAP
}

/// Codes a run of a tensor's blocks, which are whole but for the tensor's last.
///
/// A weight that is not finite makes its block's scale so.
///
/// # Panics
///
/// Unless the block size is one of [`Scheme::BLOCKS`], and there is a byte for every two values and a scale for each block.
pub fn quantize(scheme: Scheme, values: &[f32], codes: &mut [u8], absmax: &mut [f32]) {
    assert!(Scheme::BLOCKS.contains(&scheme.block), "unknown block size");
    assert_eq!(codes.len(), values.len().div_ceil(2), "a byte holds two codes");
    assert_eq!(absmax.len(), values.len().div_ceil(scheme.block), "each block has one scale");
    let ladder = Ladder::new(scheme.codebook);
    let blocks = values.len() / scheme.block;
    let (values, rest) = values.split_at(blocks * scheme.block);
    let (codes, rest_codes) = codes.split_at_mut(values.len() / 2);
    ladder.code_blocks(scheme.block, values, codes, absmax);
    if !rest.is_empty() {
        absmax[blocks] = ladder.code_short_block(rest, rest_codes);
    }
}

/// Codes all the scales of a tensor as bytes. `nested` gets a scale for every 256 of them, then their mean.
///
/// # Panics
///
/// Unless `bytes` and `nested` have those lengths.
pub fn compress_scales(absmax: &[f32], bytes: &mut [u8], nested: &mut [f32]) {
    const GROUP: usize = Scheme::NESTED_BLOCK;
    assert_eq!(bytes.len(), absmax.len(), "each scale has one byte");
    assert_eq!(nested.len(), absmax.len().div_ceil(GROUP) + 1, "each group has one nested scale, and the mean is last");
    let total: f64 = absmax.iter().map(|&scale| f64::from(scale)).sum();
    let mean = (total / absmax.len().max(1) as f64) as f32;
    nested[nested.len() - 1] = mean;
    let map = scale_map().map(f64::from);
    let midpoints: [f64; 255] = std::array::from_fn(|i| map[i].midpoint(map[i + 1]));
    for ((scales, bytes), nested) in absmax.chunks(GROUP).zip(bytes.chunks_mut(GROUP)).zip(nested) {
        *nested = largest_magnitude(scales.iter().map(|scale| scale - mean));
        let inverse = 1.0 / nested.max(LEAST_SCALE);
        for (scale, byte) in scales.iter().zip(bytes) {
            let share = f64::from((scale - mean) * inverse);
            *byte = midpoints.partition_point(|&midpoint| midpoint < share) as u8;
        }
    }
}

/// The scales that the results of [`compress_scales`] stand for.
///
/// # Panics
///
/// If `nested` is shorter than that function makes it.
pub fn expand_scales(bytes: &[u8], nested: &[f32]) -> Vec<f32> {
    let (map, mean) = (scale_map(), nested[nested.len() - 1]);
    let scale = |(block, byte): (usize, &u8)| map[usize::from(*byte)] * nested[block / Scheme::NESTED_BLOCK] + mean;
    bytes.iter().enumerate().map(scale).collect()
}

/// Fills `values` with every `stride`th element of a tensor, from `first` on.
///
/// # Panics
///
/// If the codes or the scales end before the last of them.
pub fn decode(scheme: Scheme, (codes, absmax): (&[u8], &[f32]), first: usize, stride: usize, values: &mut [f32]) {
    let (table, block_bits) = (table(scheme.codebook), scheme.block.ilog2());
    for (value, at) in values.iter_mut().zip((first..).step_by(stride)) {
        let code = codes[at / 2] >> (if at % 2 == 0 { 4 } else { 0 }) & 0xf;
        *value = table[usize::from(code)] * absmax[at >> block_bits];
    }
}

/// Magnitudes order as their bits do. Integer maxima vectorize, and keep a NaN.
#[inline(always)]
fn largest_magnitude(values: impl Iterator<Item = f32>) -> f32 {
    f32::from_bits(values.fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32)
}

/// Finds the nearest code with no branch or lookup: from the lowest value's code, each midpoint that a value exceeds
/// flips the bits in which the codes on either side of it differ. So a tie takes the lower value.
struct Ladder {
    lowest: u32,
    midpoints: [f32; 15],
    flips: [u32; 15],
}

impl Ladder {
    fn new(codebook: Codebook) -> Self {
        let table = table(codebook);
        let mut order: [usize; 16] = std::array::from_fn(|code| code);
        // The sort is stable, which puts FP4's code 0 below its code 8.
        order.sort_by(|&a, &b| table[a].total_cmp(&table[b]));
        Self {
            lowest: order[0] as u32,
            midpoints: std::array::from_fn(|i| (table[order[i]] + table[order[i + 1]]) / 2.0),
            flips: std::array::from_fn(|i| (order[i] ^ order[i + 1]) as u32),
        }
    }

    #[inline(always)]
    fn code(&self, share: f32) -> u32 {
        (0..15).fold(self.lowest, |code, i| code ^ if share > self.midpoints[i] { self.flips[i] } else { 0 })
    }

    fn code_blocks(&self, block: usize, values: &[f32], codes: &mut [u8], absmax: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2, which is all that the function asks.
            return unsafe { self.code_blocks_avx2(block, values, codes, absmax) };
        }
        self.code_blocks_portable(block, values, codes, absmax);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn code_blocks_avx2(&self, block: usize, values: &[f32], codes: &mut [u8], absmax: &mut [f32]) {
        self.code_blocks_portable(block, values, codes, absmax);
    }

    #[inline(always)]
    fn code_blocks_portable(&self, block: usize, values: &[f32], codes: &mut [u8], absmax: &mut [f32]) {
        for ((values, codes), absmax) in values.chunks_exact(block).zip(codes.chunks_exact_mut(block / 2)).zip(absmax) {
            *absmax = largest_magnitude(values.iter().copied());
            let inverse = 1.0 / absmax.max(LEAST_SCALE);
            for (values, bytes) in values.as_chunks::<RUN>().0.iter().zip(codes.as_chunks_mut::<{ RUN / 2 }>().0) {
                let mut nibbles = [0; RUN];
                for (nibble, value) in nibbles.iter_mut().zip(values) {
                    *nibble = self.code(value * inverse);
                }
                for (byte, [high, low]) in bytes.iter_mut().zip(nibbles.as_chunks().0) {
                    *byte = (high << 4 | low) as u8;
                }
            }
        }
    }

    /// Returns the scale. Here alone bitsandbytes divides, and stores the scale after raising it to the least.
    fn code_short_block(&self, values: &[f32], codes: &mut [u8]) -> f32 {
        let scale = largest_magnitude(values.iter().copied().chain([LEAST_SCALE]));
        for (pair, byte) in values.chunks(2).zip(codes) {
            *byte = (self.code(pair[0] / scale) << 4 | self.code(pair.get(1).unwrap_or(&0.0) / scale)) as u8;
        }
        scale
    }
}

#[cfg(test)]
mod tests;
