//! Sixteen lanes of AVX-512, with or without its bf16 extension.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use super::{NIBBLE_SHIFTS, Simd, Table, intrinsics, math};

#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool>(__m512);

/// Interleaves the two halves of a vector of 16-bit values.
#[rustfmt::skip]
const INTERLEAVE: [u16; 32] = [
    0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23,
    8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31,
];

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn with_avx512_bf16<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

impl<const BF16: bool> Avx512<BF16> {
    pub fn is_detected() -> bool {
        is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"))
    }

    intrinsics! {
        fn int(self) -> __m512i = _mm512_castps_si512(self.0);
        fn from_int(lanes: __m512i) -> Self = Self(_mm512_castsi512_ps(lanes));
        fn pairs(self) -> __m512bh = transmute::<__m512, __m512bh>(self.0);
        fn narrowed(self) -> __m256i = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0));
        // The intrinsic's second operand fills the lower half.
        fn narrowed_before(self, upper: Self) -> __m512i =
            transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(upper.0, self.0));
    }
}

macro_rules! operators {
    ($($operator:ident $name:ident $intrinsic:ident),*) => {$(
        impl<const BF16: bool> $operator for Avx512<BF16> {
            type Output = Self;
            intrinsics! { fn $name(self, other: Self) -> Self = Self($intrinsic(self.0, other.0)); }
        }
    )*};
}
operators!(Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl<const BF16: bool> Simd for Avx512<BF16> {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;
    const PAIRED: bool = BF16;

    intrinsics! {
        unsafe fn load(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        unsafe fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self.0);
        unsafe fn load_halves(from: *const u16) -> Self =
            Self::from_int(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())));
        unsafe fn store_halves(self, to: *mut u16) = _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(self.int()));
        unsafe fn store_bf16(self, to: *mut u16) =
            if BF16 { _mm256_storeu_si256(to.cast(), self.narrowed()) } else { math::bf16_bits(self).store_halves(to) };
        unsafe fn load_quads(from: *const u8, stride: usize) -> Self = Self(_mm512_insertf32x8::<1>(
            _mm512_castps256_ps512(_mm256_loadu2_m128(from.add(stride).cast(), from.cast())),
            _mm256_loadu2_m128(from.add(3 * stride).cast(), from.add(2 * stride).cast()),
        ));
        unsafe fn load_nibbles(from: *const u8) -> Self = Self::from_int(_mm512_srlv_epi32(
            _mm512_mask_set1_epi32(
                _mm512_set1_epi32(from.cast::<i32>().read_unaligned()),
                0xff00,
                from.add(4).cast::<i32>().read_unaligned(),
            ),
            _mm512_loadu_si512(NIBBLE_SHIFTS.as_ptr().cast()),
        ));
    }

    intrinsics! {
        fn bits(bits: u32) -> Self = Self::from_int(_mm512_set1_epi32(bits.cast_signed()));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, addend.0));
        fn sqrt(self) -> Self = Self(_mm512_sqrt_ps(self.0));
        fn max(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn and(self, other: Self) -> Self = Self(_mm512_and_ps(self.0, other.0));
        fn or(self, other: Self) -> Self = Self(_mm512_or_ps(self.0, other.0));
        fn xor(self, other: Self) -> Self = Self(_mm512_xor_ps(self.0, other.0));
        fn wrapping_add(self, other: Self) -> Self = Self::from_int(_mm512_add_epi32(self.int(), other.int()));
        fn wrapping_mul(self, other: Self) -> Self = Self::from_int(_mm512_mullo_epi32(self.int(), other.int()));
        fn shift_left(self, count: u32) -> Self =
            Self::from_int(_mm512_sllv_epi32(self.int(), Self::bits(count).int()));
        fn shift_right(self, count: u32) -> Self =
            Self::from_int(_mm512_srlv_epi32(self.int(), Self::bits(count).int()));
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm512_mask_blend_ps(_mm512_cmplt_epu32_mask(self.int(), bound.int()), otherwise.0, then.0));
        fn if_nan(self, then: Self, otherwise: Self) -> Self =
            Self(_mm512_mask_blend_ps(_mm512_cmpunord_ps_mask(self.0, self.0), otherwise.0, then.0));
        fn zip_low(self, other: Self) -> Self = Self(_mm512_unpacklo_ps(self.0, other.0));
        fn zip_high(self, other: Self) -> Self = Self(_mm512_unpackhi_ps(self.0, other.0));
        fn look_up(self, table: &Table<Self>) -> Self = Self(_mm512_permutexvar_ps(self.int(), table[0].0));
        fn dot(self, other: Self, sum: Self) -> Self =
            if BF16 { Self(_mm512_dpbf16_ps(sum.0, self.pairs(), other.pairs())) } else { self.mul_add(other, sum) };
        fn pair(self, high: Self) -> Self = Self::from_int(_mm512_permutexvar_epi16(
            _mm512_loadu_si512(INTERLEAVE.as_ptr().cast()),
            self.narrowed_before(high),
        ));
    }

    #[inline(always)]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        // SAFETY: the caller vouches for the features that `is_detected` checks, which are those enabled.
        unsafe { if BF16 { with_avx512_bf16(kernel) } else { with_avx512(kernel) } }
    }
}
