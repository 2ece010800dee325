//! Eight lanes of AVX2 with FMA.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::{NIBBLE_SHIFTS, Simd, Table, intrinsics};

/// One shuffle of bytes that puts each bf16 in a lane's high half. Extending and shifting takes three operations on Zen.
const HIGH_HALVES: [u32; 8] =
    [0x0100_8080, 0x0302_8080, 0x0504_8080, 0x0706_8080, 0x0908_8080, 0x0b0a_8080, 0x0d0c_8080, 0x0f0e_8080];

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

impl Avx2 {
    pub fn is_detected() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    intrinsics! {
        fn int(self) -> __m256i = _mm256_castps_si256(self.0);
        fn from_int(lanes: __m256i) -> Self = Self(_mm256_castsi256_ps(lanes));
        fn at_least(self, bound: Self) -> Self =
            Self::from_int(_mm256_cmpeq_epi32(_mm256_max_epu32(self.int(), bound.int()), self.int()));
        fn if_negative(self, then: Self, otherwise: Self) -> Self = Self(_mm256_blendv_ps(otherwise.0, then.0, self.0));
        fn pick(self, from: Self) -> Self = Self(_mm256_permutevar8x32_ps(from.0, self.int()));
    }
}

macro_rules! operators {
    ($($operator:ident $name:ident $intrinsic:ident),*) => {$(
        impl $operator for Avx2 {
            type Output = Self;
            intrinsics! { fn $name(self, other: Self) -> Self = Self($intrinsic(self.0, other.0)); }
        }
    )*};
}
operators!(Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;

    #[target_feature(enable = "avx2,fma")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        unsafe fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self.0);
        unsafe fn load_halves(from: *const u16) -> Self =
            Self::from_int(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())));
        unsafe fn load_bf16(from: *const u16) -> Self = Self::from_int(_mm256_shuffle_epi8(
            _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())),
            _mm256_loadu_si256(HIGH_HALVES.as_ptr().cast()),
        ));
        unsafe fn store_halves(self, to: *mut u16) = _mm_storeu_si128(
            to.cast(),
            _mm_packus_epi32(_mm256_castsi256_si128(self.int()), _mm256_extracti128_si256::<1>(self.int())),
        );
        unsafe fn load_quads(from: *const u8, stride: usize) -> Self =
            Self(_mm256_loadu2_m128(from.add(stride).cast(), from.cast()));
        unsafe fn load_nibbles(from: *const u8) -> Self = Self::from_int(_mm256_srlv_epi32(
            _mm256_set1_epi32(from.cast::<i32>().read_unaligned()),
            _mm256_loadu_si256(NIBBLE_SHIFTS.as_ptr().cast()),
        ));
    }

    intrinsics! {
        fn bits(bits: u32) -> Self = Self::from_int(_mm256_set1_epi32(bits.cast_signed()));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, addend.0));
        fn sqrt(self) -> Self = Self(_mm256_sqrt_ps(self.0));
        fn max(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn and(self, other: Self) -> Self = Self(_mm256_and_ps(self.0, other.0));
        fn or(self, other: Self) -> Self = Self(_mm256_or_ps(self.0, other.0));
        fn xor(self, other: Self) -> Self = Self(_mm256_xor_ps(self.0, other.0));
        fn wrapping_add(self, other: Self) -> Self = Self::from_int(_mm256_add_epi32(self.int(), other.int()));
        fn wrapping_mul(self, other: Self) -> Self = Self::from_int(_mm256_mullo_epi32(self.int(), other.int()));
        fn shift_left(self, count: u32) -> Self =
            Self::from_int(_mm256_sllv_epi32(self.int(), Self::bits(count).int()));
        fn shift_right(self, count: u32) -> Self =
            Self::from_int(_mm256_srlv_epi32(self.int(), Self::bits(count).int()));
        fn zip_low(self, other: Self) -> Self = Self(_mm256_unpacklo_ps(self.0, other.0));
        fn zip_high(self, other: Self) -> Self = Self(_mm256_unpackhi_ps(self.0, other.0));
        fn if_nan(self, then: Self, otherwise: Self) -> Self =
            Self(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0)).if_negative(then, otherwise);
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        self.at_least(bound).if_negative(otherwise, then)
    }

    #[inline(always)]
    fn look_up(self, table: &Table<Self>) -> Self {
        self.shift_left(28).if_negative(self.pick(table[1]), self.pick(table[0]))
    }
}
