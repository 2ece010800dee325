//! AdamW's moments in 8 bits, as `MomentFormat::EightBit` lays them out.
//!
//! Roots spread the codes over the range that a block's values have. A value is rounded up or down with the odds that
//! keep its mean, since a variance moves by far less than one code in a step, and would otherwise never move.

use ftc_ir::op::MomentFormat;

pub const BLOCK: usize = MomentFormat::BLOCK;
pub type Block = [u8; MomentFormat::BLOCK_BYTES];

/// In the order of the optimizer's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    Mean,
    Variance,
}

impl Moment {
    pub const BOTH: [Self; 2] = [Self::Mean, Self::Variance];
}

/// What is added before rounding down. Any 64 steps give a place each value once, and neighbouring ones lie far apart.
#[inline(always)]
fn dither(step: u64, place: usize) -> f32 {
    ((step as u32).wrapping_mul(39).wrapping_add(23 * place as u32) % 64) as f32 / 64.0 + 1.0 / 128.0
}

/// Always inlined, as is [`encode`], so that it is compiled for the instructions of a SIMD caller.
#[inline(always)]
pub fn decode(moment: Moment, block: &Block, values: &mut [f32; BLOCK]) {
    let scale = f32::from_ne_bytes(std::array::from_fn(|byte| block[BLOCK + byte]));
    for (value, &code) in values.iter_mut().zip(block) {
        let root = scale * if moment == Moment::Mean { f32::from(code.cast_signed()) } else { f32::from(code) };
        *value = if moment == Moment::Mean { root * root.abs() } else { (root * root) * (root * root) };
    }
}

#[inline(always)]
pub fn encode(moment: Moment, values: &[f32; BLOCK], step: u64, block: &mut Block) {
    let mut roots = [0.0f32; BLOCK];
    for (root, value) in roots.iter_mut().zip(values) {
        *root = if moment == Moment::Mean { value.abs().sqrt().copysign(*value) } else { value.sqrt().sqrt() };
    }
    // The bits of floats with no sign sort as the floats do.
    let largest = f32::from_bits(roots.iter().fold(0, |largest, root| root.abs().to_bits().max(largest)));
    let top = if moment == Moment::Mean { 127.0 } else { 255.0 };
    let factor = if largest > 0.0 { top / largest } else { 0.0 };
    for (place, (code, root)) in block.iter_mut().zip(roots).enumerate() {
        let rounded = (root * factor + dither(step, place)).floor();
        // A variance of 0 beside a mean that is not would make a step of any size.
        let rounded = if moment == Moment::Variance && root > 0.0 && rounded < 1.0 { 1.0 } else { rounded };
        // With this added, a small whole number is the float's last bits.
        *code = (rounded + 12_582_912.0).to_bits() as u8;
    }
    block[BLOCK..].copy_from_slice(&(largest / top).to_ne_bytes());
}

/// Of whole blocks.
pub fn decoded(moment: Moment, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![[0.0; BLOCK]; bytes.len() / size_of::<Block>()];
    bytes.as_chunks().0.iter().zip(&mut values).for_each(|(block, values)| decode(moment, block, values));
    values.concat()
}

/// Of whole blocks.
pub fn encoded(moment: Moment, values: &[f32], step: u64) -> Vec<u8> {
    let mut blocks = vec![[0; _]; values.len() / BLOCK];
    values.as_chunks().0.iter().zip(&mut blocks).for_each(|(values, block)| encode(moment, values, step, block));
    blocks.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_comes_back_to_within_a_code_and_a_variance_never_as_zero() {
        let means = Vec::from_iter((0..BLOCK as i32).map(|place| (-0.8f32).powi(place)));
        let variances = Vec::from_iter(means.iter().map(|mean| mean * mean));
        let back = |moment, values| decoded(moment, &encoded(moment, values, 5));
        for (mean, found) in means.iter().zip(back(Moment::Mean, &means)) {
            assert!((mean.abs().sqrt() - found.abs().sqrt()).abs() < 1.0 / 127.0 && mean * found >= 0.0, "{mean}");
        }
        for (variance, found) in variances.iter().zip(back(Moment::Variance, &variances)) {
            assert!((variance.powf(0.25) - found.powf(0.25)).abs() < 1.0 / 255.0 && found > 0.0, "{variance}");
        }
        assert_eq!(encoded(Moment::Variance, &[0.0; BLOCK], 5), [0; size_of::<Block>()]);
    }

    #[test]
    fn a_variance_decays_by_less_than_a_code_a_step_beside_one_that_stays() {
        let mut values = vec![0.5; BLOCK];
        for step in 1..=1000 {
            values.iter_mut().for_each(|value| *value *= 0.999);
            values[0] = 1.0;
            values = decoded(Moment::Variance, &encoded(Moment::Variance, &values, step));
        }
        let wanted = 0.5 * 0.999f32.powi(1000);
        assert!(values[1..].iter().all(|value| (value / wanted - 1.0).abs() < 0.15), "{values:?}, not {wanted}");
    }
}
