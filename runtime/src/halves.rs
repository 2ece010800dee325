//! The two 16-bit floats, as bits, for the host's loading and exporting.

use bytemuck::{cast_slice, cast_slice_mut};
use ftc_ir::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub fn narrow(dtype: DType, values: &[f32], bits: &mut [u16]) {
    match dtype {
        DType::F16 => cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(values),
        _ => cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(values),
    }
}

/// The bytes of `values` as `dtype`. `bits` is room for them, of the same length.
pub fn encode<'a>(dtype: DType, values: &'a [f32], bits: &'a mut [u16]) -> &'a [u8] {
    if dtype == DType::F32 {
        return cast_slice(values);
    }
    narrow(dtype, values, bits);
    cast_slice(bits)
}

pub fn widen(dtype: DType, bits: &[u16], values: &mut [f32]) {
    match dtype {
        DType::F16 => cast_slice::<_, f16>(bits).convert_to_f32_slice(values),
        _ => cast_slice::<_, bf16>(bits).convert_to_f32_slice(values),
    }
}

/// The values of `dtype` on either side of `value`: the one towards zero, which may be `value` itself, then the other.
pub fn neighbours(dtype: DType, value: f32) -> [f32; 2] {
    let is_f16 = dtype == DType::F16;
    let widened = |bits| if is_f16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() };
    let nearest = if is_f16 { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() };
    let inner = nearest - u16::from(widened(nearest).abs() > value.abs());
    [inner, inner.wrapping_add(1)].map(widened)
}
