//! The vector type that every microkernel is written over.
//!
//! A vector is a row of 32-bit lanes, which each method reads as floats or as integers. Code that is generic over it
//! must be `#[inline(always)]` all the way up to [`Simd::enter`], or it is compiled without the ISA's instructions.

mod array;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;

use std::ops::{Add, Div, Mul, Sub};
use std::ptr;

#[cfg(feature = "emulated")]
pub use array::Emulated;
pub use array::Portable;
#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
use ftc_ir::DType;
use half::{bf16, f16};

pub const MAX_LANES: usize = 16;

/// Sixteen values, in the first `16 / LANES` vectors.
pub type Table<S> = [S; 4];

/// Methods that take a pointer need it valid for the bytes that they name, and need no alignment. All of them need
/// the ISA's instructions, so a type is named only by its table of kernels, which `Isa` hands out after detection.
pub trait Simd: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;
    /// The rows of a tile of sums, two vectors wide, that fits the registers.
    const TILE_ROWS: usize;
    /// Whether [`Simd::dot`] reads a lane as two bf16 values instead of one f32.
    const PAIRED: bool = false;

    /// Runs `kernel` in a function that may use the ISA's instructions.
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R;

    fn bits(bits: u32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Widens `LANES` 16-bit integers.
    unsafe fn load_halves(from: *const u16) -> Self;
    /// Narrows lanes that are below 2¹⁶.
    unsafe fn store_halves(self, to: *mut u16);
    /// Each four lanes come from 16 bytes, `stride` bytes after those of the last four.
    unsafe fn load_quads(from: *const u8, stride: usize) -> Self;
    /// Puts `LANES` nibbles, the high one of each byte first, in the lanes' low bits. The other bits are arbitrary.
    unsafe fn load_nibbles(from: *const u8) -> Self;

    /// `self · factor + addend`, fused where the machine can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    /// `other` if either is NaN.
    fn max(self, other: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn wrapping_add(self, other: Self) -> Self;
    fn wrapping_mul(self, other: Self) -> Self;
    fn shift_left(self, count: u32) -> Self;
    fn shift_right(self, count: u32) -> Self;

    /// Compares as unsigned integers.
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self;
    fn if_nan(self, then: Self, otherwise: Self) -> Self;
    /// `[a0, b0, a1, b1]` in each four lanes.
    fn zip_low(self, other: Self) -> Self;
    /// `[a2, b2, a3, b3]` in each four lanes.
    fn zip_high(self, other: Self) -> Self;
    /// The entries that the lanes' low four bits name.
    fn look_up(self, table: &Table<Self>) -> Self;

    /// One step of a matrix product.
    #[inline(always)]
    fn dot(self, other: Self, sum: Self) -> Self {
        self.mul_add(other, sum)
    }

    /// Rounds to bf16, with `self` in the low half of each lane and `high` in the other. Only for use where `PAIRED`.
    #[inline(always)]
    fn pair(self, high: Self) -> Self {
        math::bf16_bits(self).or(math::bf16_bits(high).shift_left(16))
    }

    /// Widens `LANES` bf16 values.
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: both read `LANES` halves.
        unsafe { Self::load_halves(from).shift_left(16) }
    }

    /// Rounds to nearest even. Where `PAIRED`, this and [`Simd::pair`] flush subnormals to zero.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        // SAFETY: both write `LANES` halves.
        unsafe { math::bf16_bits(self).store_halves(to) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::bits(value.to_bits())
    }

    #[inline(always)]
    fn lane_numbers() -> Self {
        let numbers: [u32; MAX_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        // SAFETY: no vector is longer than the array.
        unsafe { Self::load(numbers.as_ptr().cast()) }
    }

    #[inline(always)]
    fn first(self) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector is longer than the array.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes[0]
    }

    /// Reads `count` elements, at most `LANES`. The other lanes are zero.
    #[inline(always)]
    unsafe fn read<E: Element>(from: *const E, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` elements, and a whole vector of any element fits `padded`.
        unsafe {
            if count == Self::LANES {
                return E::load(from);
            }
            let mut padded = [0u32; MAX_LANES];
            ptr::copy_nonoverlapping(from, padded.as_mut_ptr().cast(), count);
            E::load(padded.as_ptr().cast())
        }
    }

    /// Writes the first `count` lanes.
    #[inline(always)]
    unsafe fn write<E: Element>(self, to: *mut E, count: usize) {
        // SAFETY: the caller vouches for `count` elements, and a whole vector of any element fits `padded`.
        unsafe {
            if count == Self::LANES {
                return E::store(self, to);
            }
            let mut padded = [0u32; MAX_LANES];
            E::store(self, padded.as_mut_ptr().cast());
            ptr::copy_nonoverlapping(padded.as_ptr().cast(), to, count);
        }
    }
}

/// A type that floats are stored in. Both methods touch `S::LANES` elements.
pub trait Element: Copy {
    const DTYPE: DType;

    unsafe fn load<S: Simd>(from: *const Self) -> S;
    unsafe fn store<S: Simd>(value: S, to: *mut Self);
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const Self) -> S {
        // SAFETY: the caller vouches for a vector of elements.
        unsafe { S::load(from) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(value: S, to: *mut Self) {
        // SAFETY: the caller vouches for a vector of elements.
        unsafe { value.store(to) }
    }
}

impl Element for bf16 {
    const DTYPE: DType = DType::Bf16;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const Self) -> S {
        // SAFETY: the caller vouches for a vector of elements.
        unsafe { S::load_bf16(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(value: S, to: *mut Self) {
        // SAFETY: the caller vouches for a vector of elements.
        unsafe { value.store_bf16(to.cast()) }
    }
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const Self) -> S {
        // SAFETY: the caller vouches for a vector of elements.
        math::from_f16_bits(unsafe { S::load_halves(from.cast()) })
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(value: S, to: *mut Self) {
        // SAFETY: the caller vouches for a vector of elements.
        unsafe { math::f16_bits(value).store_halves(to.cast()) }
    }
}

/// Runs the body for each vector of `len` elements, with its offset and its count. The count is a constant in all but
/// a last, short vector, so the checks in [`Simd::read`] and [`Simd::write`] fold away.
macro_rules! for_vectors {
    ($simd:ty, $len:expr, |$at:ident, $count:ident| $body:expr) => {{
        let (len, mut $at): (usize, usize) = ($len, 0);
        while len - $at >= <$simd>::LANES {
            let $count = <$simd>::LANES;
            $body;
            $at += $count;
        }
        if $at < len {
            let $count = len - $at;
            $body;
        }
    }};
}
pub(crate) use for_vectors;

/// Defines each method as one expression of intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($args:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($args)*) $(-> $result)? {
            // SAFETY: the machine has the ISA's instructions, as `Simd` explains.
            unsafe { $body }
        }
    )*};
    ($(unsafe fn $name:ident($($args:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($($args)*) $(-> $result)? {
            // SAFETY: the machine has the ISA's instructions, and the caller vouches for the memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;

/// The shift that brings each nibble of a little-endian word to the bottom, the high one of each byte first.
#[cfg(target_arch = "x86_64")]
const NIBBLE_SHIFTS: [u32; MAX_LANES] = [4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24];

#[cfg(test)]
mod tests;
