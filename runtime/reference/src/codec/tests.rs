use super::*;

const BOTH: [Codebook; 2] = [Codebook::Nf4, Codebook::Fp4];

fn encode(codebook: Codebook, block: usize, values: &[f32]) -> (Vec<u8>, Vec<f32>) {
    let (mut codes, mut absmax) = (vec![0; values.len().div_ceil(2)], vec![0.0; values.len().div_ceil(block)]);
    quantize(Scheme { codebook, block, double: false }, values, &mut codes, &mut absmax);
    (codes, absmax)
}

fn compress(absmax: &[f32]) -> (Vec<u8>, Vec<f32>) {
    let (mut bytes, mut nested) = (vec![0; absmax.len()], vec![f32::NAN; absmax.len().div_ceil(256) + 1]);
    compress_scales(absmax, &mut bytes, &mut nested);
    (bytes, nested)
}

fn scattered(count: usize) -> Vec<f32> {
    (0..count).map(|i| (i as f32 * 12.9898).sin() * (1.0 + (i / 50) as f32)).collect()
}

fn assert_nearest(table: &[f32], code: u8, share: f32) {
    let best = table.iter().map(|value| (value - share).abs()).fold(f32::INFINITY, f32::min);
    assert!((table[usize::from(code)] - share).abs() <= best + f32::EPSILON, "{share} has code {code}");
}

#[test]
fn the_scale_map_has_the_bits_of_bitsandbytes() {
    let map = scale_map();
    assert_eq!([map[0], map[127], map[255]], [-0.992_968_74, 0.0, 1.0]);
    assert!(map.is_sorted_by(|a, b| a < b));
    // This digest of `create_dynamic_map()` changes with any one entry.
    let digest =
        map.iter().fold(0u64, |digest, value| digest.wrapping_mul(1_000_003).wrapping_add(value.to_bits().into()));
    assert_eq!(digest, 0xf379_9239_8890_d8cc);
}

#[test]
fn each_weight_takes_the_nearest_code_high_nibble_first() {
    let values = scattered(4096 + 77);
    for (codebook, block) in BOTH.into_iter().flat_map(|codebook| Scheme::BLOCKS.map(|block| (codebook, block))) {
        let (codes, absmax) = encode(codebook, block, &values);
        for (values, scale) in values.chunks(block).zip(&absmax) {
            assert_eq!(*scale, values.iter().map(|value| value.abs()).fold(0.0, f32::max));
        }
        for (i, value) in values.iter().enumerate() {
            let code = if i % 2 == 0 { codes[i / 2] >> 4 } else { codes[i / 2] & 15 };
            assert_nearest(table(codebook), code, value / absmax[i / block]);
        }
    }
}

#[test]
fn a_tie_takes_the_lower_value() {
    let tie = (NF4[9] + NF4[10]) / 2.0;
    for len in [4, 32] {
        let values = [tie, tie.next_up(), 1.0, -1.0].repeat(len / 4);
        assert_eq!(encode(Codebook::Nf4, 32, &values).0[..2], [0x9a, 0xf0]);
        let values = [0.0, -1e-9, 1e-9, 1.0].repeat(len / 4);
        assert_eq!(encode(Codebook::Fp4, 32, &values).0[..2], [0x00, 0x83]);
    }
}

#[test]
fn zeros_and_the_padding_take_the_code_of_zero() {
    assert_eq!(encode(Codebook::Nf4, 32, &[0.0; 35]), (vec![0x77; 18], vec![0.0, LEAST_SCALE]));
    assert_eq!(encode(Codebook::Nf4, 32, &[2.0]), (vec![0xf7], vec![2.0]));
    assert_eq!(encode(Codebook::Fp4, 32, &[-2.0]), (vec![0xb0], vec![2.0]));
}

#[test]
fn a_nan_reaches_the_scale() {
    let mut values = scattered(70);
    (values[3], values[69]) = (f32::NAN, f32::NAN);
    let absmax = encode(Codebook::Nf4, 32, &values).1;
    assert_eq!(absmax.iter().map(|scale| scale.is_nan()).collect::<Vec<_>>(), [true, false, true]);
}

#[test]
fn every_instruction_set_gives_the_same_codes() {
    let values = scattered(640);
    for codebook in BOTH {
        let (mut codes, mut absmax) = (vec![0; 320], vec![0.0; 10]);
        Ladder::new(codebook).code_blocks_portable(64, &values, &mut codes, &mut absmax);
        assert_eq!((codes, absmax), encode(codebook, 64, &values));
    }
}

#[test]
fn each_scale_takes_the_nearest_byte() {
    let absmax: Vec<f32> = scattered(600).into_iter().map(f32::abs).collect();
    let (bytes, nested) = compress(&absmax);
    let mean = nested[3];
    assert!((mean - absmax.iter().sum::<f32>() / 600.0).abs() < 1e-5);
    for (i, (scale, byte)) in absmax.iter().zip(bytes).enumerate() {
        assert_nearest(scale_map(), byte, (scale - mean) / nested[i / 256]);
    }
}

#[test]
fn equal_scales_are_their_mean() {
    assert_eq!(compress(&[0.3; 300]), (vec![127; 300], vec![0.0, 0.0, 0.3]));
}
