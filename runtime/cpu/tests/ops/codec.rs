//! The codec and the reference's decoding, against what bitsandbytes itself gives. `tests/reference` makes the fixture.

use ftc_ir::op::{Codebook, Dequantize, Quantized, Scheme};
use ftc_ir::{DType, Scalars};
use ftc_reference::codec;
use ftc_reference::{self as reference, Array};
use safetensors::SafeTensors;

const FIXTURE: &[u8] = include_bytes!("../../../../tests/fixtures/codec.safetensors");

/// `(name, codebook, block, length, double)`. Each codes the first `length` of the fixture's values.
const SAMPLES: [(&str, Codebook, usize, usize, bool); 4] = [
    ("nf4-32-8463-double", Codebook::Nf4, 32, 8463, true),
    ("nf4-64-1024", Codebook::Nf4, 64, 1024, false),
    ("fp4-64-1161", Codebook::Fp4, 64, 1161, false),
    ("fp4-128-1000-double", Codebook::Fp4, 128, 1000, true),
];

fn samples() -> [(&'static str, Quantized); 4] {
    SAMPLES.map(|(name, codebook, block, cols, double)| {
        (name, Quantized::matrix(Scheme { codebook, block, double }, 1, cols))
    })
}

fn bytes(name: &str) -> &'static [u8] {
    SafeTensors::deserialize(FIXTURE).unwrap().tensor(name).unwrap().data()
}

fn floats(name: &str) -> Vec<f32> {
    bytes(name).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

#[test]
fn the_tables_are_the_same() {
    assert_eq!(floats("nf4"), codec::table(Codebook::Nf4));
    assert_eq!(floats("fp4"), codec::table(Codebook::Fp4));
    assert_eq!(floats("scale_map"), codec::scale_map());
}

#[test]
fn codes_and_scales_are_the_same() {
    for (name, weight) in samples() {
        let (mut codes, mut absmax) = (vec![0; weight.elements().div_ceil(2)], vec![0.0; weight.blocks()]);
        codec::quantize(weight.scheme, &floats("values")[..weight.cols], &mut codes, &mut absmax);
        assert_eq!(codes, bytes(&format!("{name}.codes")), "{name}");
        assert_eq!(absmax, floats(&format!("{name}.absmax")), "{name}");
    }
}

/// bitsandbytes sums the mean in f32, and snaps to a grid before it looks for the nearest byte.
#[test]
fn compressed_scales_are_the_same_but_for_rounding() {
    for (name, weight) in samples() {
        let Some(nested) = weight.nested() else { continue };
        let (mut coded, mut nested) = (vec![0; weight.blocks()], vec![0.0; nested.cols]);
        codec::compress_scales(&floats(&format!("{name}.absmax")), &mut coded, &mut nested);
        let steps_off: u32 =
            coded.iter().zip(bytes(&format!("{name}.bytes"))).map(|(a, b)| u32::from(a.abs_diff(*b))).sum();
        assert!(steps_off <= 1, "{name}: the bytes are {steps_off} steps off in all");
        for (found, wanted) in nested.into_iter().zip(floats(&format!("{name}.nested"))) {
            assert!((found - wanted).abs() <= 4.0 * f32::EPSILON * wanted, "{name}: {found} is not {wanted}");
        }
    }
}

#[test]
fn decoding_is_the_same() {
    for (name, weight) in samples() {
        let names: &[_] = if weight.scheme.double { &["codes", "bytes", "nested"] } else { &["codes", "absmax"] };
        let types: Vec<_> = weight.parts().map(|(_, ty)| ty).collect();
        let parts = names.iter().zip(&types);
        let parts: Vec<_> =
            parts.map(|(part, ty)| Array::from_bytes(ty.dtype, 1, ty.cols, bytes(&format!("{name}.{part}")))).collect();
        let op = Dequantize { weight, dtype: DType::F32 }.into();
        let decoded = reference::evaluate(&op, &types, &parts.iter().collect::<Vec<_>>(), Scalars::default());
        assert_eq!(decoded[0].to_f32(), floats(&format!("{name}.decoded")), "{name}");
    }
}
