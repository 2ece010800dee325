//! Exact rounding to each float type, in each mode.

use half::{bf16, f16};

use crate::syntax::Type;

pub const NAN_16: u16 = 0x7fff;
pub const NAN_32: f32 = f32::from_bits(0x7fff_ffff);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "rn" => Self::Nearest,
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Whether a directed mode moves a value of this sign away from zero.
    #[inline(always)]
    fn is_outward(self, negative: bool) -> bool {
        self == if negative { Self::Down } else { Self::Up }
    }
}

/// A real number, as the nearest `f64` and the sign of what that leaves over.
#[derive(Clone, Copy)]
pub struct Real {
    pub nearest: f64,
    pub excess: f64,
}

impl From<f64> for Real {
    #[inline(always)]
    fn from(nearest: f64) -> Self {
        Self { nearest, excess: 0.0 }
    }
}

impl Real {
    /// The mode decides only the sign of an exact zero.
    #[inline(always)]
    pub fn sum(a: f64, b: f64, mode: Rounding) -> Self {
        let nearest = if mode == Rounding::Down { -(-a - b) } else { a + b };
        let b_part = nearest - a;
        Self::of(nearest, (a - (nearest - b_part)) + (b - b_part), a.is_finite() && b.is_finite())
    }

    pub fn product(a: f64, b: f64) -> Self {
        Self::of(a * b, a.mul_add(b, -(a * b)), a.is_finite() && b.is_finite())
    }

    pub fn quotient(a: f64, b: f64) -> Self {
        Self::of(a / b, (a / b).mul_add(-b, a) * b.signum(), a.is_finite() && b.is_finite() && b != 0.0)
    }

    pub fn root(a: f64) -> Self {
        Self::of(a.sqrt(), a.sqrt().mul_add(-a.sqrt(), a), a.is_finite() && a >= 0.0)
    }

    pub fn integer(value: i128) -> Self {
        let nearest = value as f64;
        Self { nearest, excess: (value - nearest as i128) as f64 }
    }

    #[inline(always)]
    fn of(nearest: f64, excess: f64, finite: bool) -> Self {
        let overflowed = finite && nearest.is_infinite();
        Self {
            nearest,
            excess: if overflowed {
                -nearest
            } else if finite {
                excess
            } else {
                0.0
            },
        }
    }

    /// The neighbours in `f64` toward zero and away from it, which are equal if it is exact.
    #[inline(always)]
    fn neighbours(self) -> (u64, u64) {
        let (bits, inexact) = (self.nearest.to_bits(), self.excess != 0.0);
        let inner = bits.wrapping_sub(u64::from(inexact && (self.excess < 0.0) != self.nearest.is_sign_negative()));
        (inner, inner.wrapping_add(u64::from(inexact)))
    }

    /// The value of the type that the mode chooses.
    #[inline(always)]
    pub fn round(self, ty: Type, mode: Rounding) -> f64 {
        let (inner, outer) = self.neighbours();
        let outward = mode.is_outward(self.nearest.is_sign_negative());
        let (fraction_bits, max) = match ty {
            Type::F16 => (10, f16::MAX.to_f64_const()),
            Type::BF16 => (7, bf16::MAX.to_f64_const()),
            Type::F32 => (23, f64::from(f32::MAX)),
            _ if mode == Rounding::Nearest => return self.nearest,
            _ => return f64::from_bits(if outward { outer } else { inner }),
        };
        // Rounding to odd first keeps a second rounding, to fewer bits, exact.
        let value = f64::from_bits(inner | u64::from(inner != outer));
        let binade = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits()).clamp(smallest_normal(ty), max * 2.0);
        let spacing = binade / f64::from(1 << fraction_bits);
        let rounded = mode.to_integer(value / spacing) * spacing;
        match rounded.abs() > max && value.is_finite() {
            false => rounded,
            true if outward || mode == Rounding::Nearest => f64::INFINITY.copysign(value),
            true => max.copysign(value),
        }
    }
}

#[inline(always)]
pub fn smallest_normal(ty: Type) -> f64 {
    match ty {
        Type::F16 => f16::MIN_POSITIVE.to_f64_const(),
        Type::F64 => f64::MIN_POSITIVE,
        _ => f64::from(f32::MIN_POSITIVE),
    }
}

/// The value of a float's bits.
pub fn widen(ty: Type, bits: u64) -> f64 {
    match ty {
        Type::F16 => widen_f16(bits as u16).into(),
        Type::BF16 => widen_bf16(bits as u16).into(),
        Type::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// The bits of a value that the type holds exactly.
pub fn encode(ty: Type, value: f64) -> u64 {
    match ty {
        Type::F16 => narrow_f16(value as f32).into(),
        Type::BF16 => narrow_bf16(value as f32).into(),
        Type::F32 => canonical(value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// A GPU's arithmetic gives one NaN only.
#[inline(always)]
pub fn canonical(value: f32) -> f32 {
    if value.is_nan() { NAN_32 } else { value }
}

#[inline(always)]
pub fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Unlike `half`'s, this has no branch, and is vectorized.
#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let bits = u32::from(bits);
    let magnitude = (f32::from_bits((bits & 0x7fff) << 13) * REBIAS).to_bits();
    let non_finite = if bits & 0x7c00 == 0x7c00 { f32::INFINITY.to_bits() } else { 0 };
    f32::from_bits((bits & 0x8000) << 16 | non_finite | magnitude)
}

#[inline(always)]
pub fn narrow_bf16(value: f32) -> u16 {
    if value.is_nan() { NAN_16 } else { bf16::from_f32_const(value).to_bits() }
}

#[inline(always)]
pub fn narrow_f16(value: f32) -> u16 {
    if value.is_nan() { NAN_16 } else { f16::from_f32_const(value).to_bits() }
}
