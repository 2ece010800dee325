//! Vectors as plain arrays: the portable ISA, and a model of the AVX-512 ISAs for machines without them.

use std::array;
use std::ops::{Add, Div, Mul, Sub};

use super::{Simd, Table, math};

#[derive(Clone, Copy)]
pub struct Array<const N: usize, const PAIRED: bool>([f32; N]);

/// One register of SSE2 or NEON.
pub type Portable = Array<4, false>;

/// Has the tile shapes, packing and arithmetic of `Avx512<BF16>`.
#[cfg(feature = "emulated")]
pub type Emulated<const BF16: bool> = Array<16, BF16>;

impl<const N: usize, const PAIRED: bool> Array<N, PAIRED> {
    const IS_MODEL: bool = N == 16;

    #[inline(always)]
    fn each(lane: impl Fn(usize) -> f32) -> Self {
        // The model is called, not inlined, or it would take longer to compile than all the real ISAs.
        #[inline(never)]
        fn outlined<const N: usize>(lane: impl Fn(usize) -> f32) -> [f32; N] {
            array::from_fn(lane)
        }
        Self(if Self::IS_MODEL { outlined(lane) } else { array::from_fn(lane) })
    }

    #[inline(always)]
    fn each_int(lane: impl Fn(usize) -> u32) -> Self {
        Self::each(|i| f32::from_bits(lane(i)))
    }

    #[inline(always)]
    fn int(&self, lane: usize) -> u32 {
        self.0[lane].to_bits()
    }

    /// The bf16 instructions read subnormal operands as zero, and flush subnormal results.
    #[inline(always)]
    fn flushed(self) -> Self {
        if PAIRED { Self::each(|i| flush(self.0[i])) } else { self }
    }
}

#[inline(always)]
fn flush(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x }
}

/// The product is exact in f64. Unlike `f32::mul_add`, this needs no library call on a target without FMA.
#[inline(always)]
fn fused(a: f32, b: f32, c: f32) -> f32 {
    (f64::from(a) * f64::from(b) + f64::from(c)) as f32
}

/// One lane of `vdpbf16ps`: the high halves first, with a rounding after each product.
#[inline(always)]
fn dot_pair(a: u32, b: u32, sum: f32) -> f32 {
    let half = |bits: u32| flush(f32::from_bits(bits & 0xffff_0000));
    let sum = flush(fused(half(a), half(b), flush(sum)));
    flush(fused(half(a << 16), half(b << 16), sum))
}

macro_rules! operators {
    ($($operator:ident $name:ident),*) => {$(
        impl<const N: usize, const PAIRED: bool> $operator for Array<N, PAIRED> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, other: Self) -> Self {
                Self::each(|i| self.0[i].$name(other.0[i]))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! lanewise {
    ($(fn $name:ident($($args:tt)*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($args)*) -> Self {
            $body
        }
    )*};
}

impl<const N: usize, const PAIRED: bool> Simd for Array<N, PAIRED> {
    const LANES: usize = N;
    const TILE_ROWS: usize = if Self::IS_MODEL || cfg!(target_arch = "aarch64") { 12 } else { 6 };
    const PAIRED: bool = PAIRED;

    #[inline(always)]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for `N` floats.
        Self(unsafe { from.cast::<[f32; N]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for `N` floats.
        unsafe { to.cast::<[f32; N]>().write_unaligned(self.0) }
    }

    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        // SAFETY: the caller vouches for `N` halves.
        let halves = unsafe { from.cast::<[u16; N]>().read_unaligned() };
        Self::each_int(|i| halves[i].into())
    }

    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u16) {
        // SAFETY: the caller vouches for `N` halves.
        unsafe { to.cast::<[u16; N]>().write_unaligned(self.0.map(|lane| lane.to_bits() as u16)) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        // SAFETY: both write `N` halves.
        unsafe { math::bf16_bits(self.flushed()).store_halves(to) }
    }

    #[inline(always)]
    unsafe fn load_quads(from: *const u8, stride: usize) -> Self {
        // SAFETY: the caller vouches for 16 bytes at each of `N / 4` places.
        Self::each(|i| unsafe { from.add(i / 4 * stride + i % 4 * 4).cast::<f32>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_nibbles(from: *const u8) -> Self {
        // SAFETY: the caller vouches for `N / 2` bytes.
        Self::each_int(|i| u32::from(unsafe { *from.add(i / 2) }) >> if i % 2 == 0 { 4 } else { 0 })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self::each(|i| {
            let (a, b, c) = (self.0[i], factor.0[i], addend.0[i]);
            if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
                a.mul_add(b, c)
            } else if Self::IS_MODEL {
                fused(a, b, c)
            } else {
                a * b + c
            }
        })
    }

    #[inline(always)]
    fn dot(self, other: Self, sum: Self) -> Self {
        if PAIRED { Self::each(|i| dot_pair(self.int(i), other.int(i), sum.0[i])) } else { self.mul_add(other, sum) }
    }

    lanewise! {
        fn bits(bits: u32) = Self([f32::from_bits(bits); N]);
        fn sqrt(self) = Self::each(|i| self.0[i].sqrt());
        fn max(self, other: Self) = Self::each(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] });
        fn and(self, other: Self) = Self::each_int(|i| self.int(i) & other.int(i));
        fn or(self, other: Self) = Self::each_int(|i| self.int(i) | other.int(i));
        fn xor(self, other: Self) = Self::each_int(|i| self.int(i) ^ other.int(i));
        fn wrapping_add(self, other: Self) = Self::each_int(|i| self.int(i).wrapping_add(other.int(i)));
        fn wrapping_mul(self, other: Self) = Self::each_int(|i| self.int(i).wrapping_mul(other.int(i)));
        fn shift_left(self, count: u32) = Self::each_int(|i| self.int(i) << count);
        fn shift_right(self, count: u32) = Self::each_int(|i| self.int(i) >> count);
        fn if_below(self, bound: Self, then: Self, otherwise: Self) =
            Self::each(|i| if self.int(i) < bound.int(i) { then.0[i] } else { otherwise.0[i] });
        fn if_nan(self, then: Self, otherwise: Self) =
            Self::each(|i| if self.0[i].is_nan() { then.0[i] } else { otherwise.0[i] });
        fn zip_low(self, other: Self) = Self::each(|i| [&self, &other][i % 2].0[i / 4 * 4 + i % 4 / 2]);
        fn zip_high(self, other: Self) = Self::each(|i| [&self, &other][i % 2].0[i / 4 * 4 + i % 4 / 2 + 2]);
        fn look_up(self, table: &Table<Self>) = Self::each(|i| {
            let entry = self.int(i) as usize % 16;
            table[entry / N].0[entry % N]
        });
        fn pair(self, high: Self) = math::bf16_bits(self.flushed()).or(math::bf16_bits(high.flushed()).shift_left(16));
    }
}
