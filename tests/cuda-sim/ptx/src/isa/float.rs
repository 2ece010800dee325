//! Float arithmetic: the common `f32` forms vectorized, and every form by way of exact arithmetic.

use super::rounding::{Real, Rounding, canonical, encode, smallest_normal, widen};
use crate::Fault;
use crate::decode::Decoding;
use crate::machine::Op;
use crate::syntax::Type;

/// `.ftz` on an `f32`: magnitudes below this become zero.
#[derive(Clone, Copy)]
pub struct Flush(f32);

impl Flush {
    pub fn claim(i: &mut Decoding) -> Self {
        Self::new(i.flag("ftz"))
    }

    fn new(flushes: bool) -> Self {
        Self(if flushes { f32::MIN_POSITIVE } else { 0.0 })
    }

    #[inline(always)]
    pub fn apply(self, value: f32) -> f32 {
        if value.abs() < self.0 { 0f32.copysign(value) } else { value }
    }

    #[inline(always)]
    fn result(self, value: f32) -> f32 {
        canonical(self.apply(value))
    }
}

/// The modifiers that shape a float instruction's operands and result.
#[derive(Clone, Copy)]
pub struct Shaping {
    pub flushes: bool,
    pub saturates: bool,
    pub relu: bool,
}

impl Shaping {
    pub fn claim(i: &mut Decoding) -> Self {
        Self { flushes: i.flag("ftz"), saturates: i.flag("sat"), relu: i.flag("relu") }
    }

    pub fn operand(self, ty: Type, bits: u64) -> f64 {
        self.flush(ty, widen(ty, bits))
    }

    pub fn result(self, ty: Type, value: f64) -> u64 {
        let value = self.flush(ty, value);
        let clipped = (self.saturates && value.is_nan()) || ((self.saturates || self.relu) && value <= 0.0);
        encode(
            ty,
            if clipped {
                0.0
            } else if self.saturates {
                value.min(1.0)
            } else {
                value
            },
        )
    }

    fn flush(self, ty: Type, value: f64) -> f64 {
        if self.flushes && value.abs() < smallest_normal(ty) { 0f64.copysign(value) } else { value }
    }
}

pub fn decode(i: &mut Decoding, ty: Type) -> Result<Op, Fault> {
    if i.name == "testp" {
        return classify(i, ty);
    }
    let mode = i.modifier(Rounding::parse).unwrap_or(Rounding::Nearest);
    let shaping = Shaping::claim(i);
    let accuracy = match i.name {
        "div" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => i.one_of(&["approx", "full"]),
        _ => None,
    };
    if ty == Type::F32
        && !(shaping.saturates || shaping.relu)
        && let Some(op) = single(i, mode, Flush::new(shaping.flushes), accuracy == Some("approx"))
    {
        return op;
    }
    general(i, ty, mode, shaping)
}

fn single(i: &mut Decoding, mode: Rounding, ftz: Flush, approximate: bool) -> Option<Result<Op, Fault>> {
    macro_rules! lift {
        ($map:ident, |$($operand:ident),*| $result:expr) => {
            i.$map(move |$($operand: f32),*| {
                $(let $operand = ftz.apply($operand);)*
                ftz.result($result)
            })
        };
    }
    Some(match i.name {
        // `expf` uses this, with `.rm`.
        "fma" | "mad" if mode != Rounding::Nearest => lift!(map3, |a, b, c| {
            Real::sum(f64::from(a) * f64::from(b), c.into(), mode).round(Type::F32, mode) as f32
        }),
        _ if mode != Rounding::Nearest => return None,
        // Products of `f32` matrices spend their time here.
        "fma" if ftz.0 == 0.0 => i.map3(|a: f32, b, c| canonical(a.mul_add(b, c))),
        "add" => lift!(map2, |a, b| a + b),
        "sub" => lift!(map2, |a, b| a - b),
        "mul" => lift!(map2, |a, b| a * b),
        "fma" | "mad" => lift!(map3, |a, b, c| a.mul_add(b, c)),
        // The reciprocal of a divisor above 2^126 is flushed.
        "div" if approximate => {
            lift!(map2, |a, b| if Flush::new(true).apply(1.0 / b) == 0.0 { a * 0f32.copysign(b) } else { a / b })
        }
        "div" => lift!(map2, |a, b| a / b),
        "rcp" => lift!(map1, |a| 1.0 / a),
        "sqrt" => lift!(map1, |a| a.sqrt()),
        "ex2" => lift!(map1, |a| a.exp2()),
        "neg" => lift!(map1, |a| -a),
        "abs" => lift!(map1, |a| a.abs()),
        "min" | "max" => {
            let (largest, keeps_nan) = (i.name == "max", i.flag("NaN"));
            lift!(map2, |a, b| extreme(a.into(), b.into(), largest, keeps_nan) as f32)
        }
        _ => return None,
    })
}

/// Orders -0 below +0, and prefers a number to a NaN unless told to keep it.
#[inline(always)]
fn extreme(a: f64, b: f64, largest: bool, keeps_nan: bool) -> f64 {
    let a_is_larger = (a > b) | (a == b) & b.is_sign_negative();
    let ordered = if a_is_larger == largest { a } else { b };
    let unordered = if a.is_nan() == keeps_nan { a } else { b };
    if a.is_nan() | b.is_nan() { unordered } else { ordered }
}

/// The unrounded result for up to three operands.
type Exact = fn([f64; 3], Rounding) -> Real;

fn general(i: &mut Decoding, ty: Type, mode: Rounding, shaping: Shaping) -> Result<Op, Fault> {
    let keeps_nan = matches!(i.name, "min" | "max") && i.flag("NaN");
    let (arity, exact): (usize, Exact) = match i.name {
        "add" => (2, |[a, b, _], mode| Real::sum(a, b, mode)),
        "sub" => (2, |[a, b, _], mode| Real::sum(a, -b, mode)),
        "mul" => (2, |[a, b, _], _| Real::product(a, b)),
        // The product of two narrower floats is exact.
        "fma" | "mad" if !ty.is_wide() => (3, |[a, b, c], mode| Real::sum(a * b, c, mode)),
        "fma" | "mad" if mode == Rounding::Nearest => (3, |[a, b, c], _| a.mul_add(b, c).into()),
        "div" => (2, |[a, b, _], _| Real::quotient(a, b)),
        "rcp" => (1, |[a, ..], _| Real::quotient(1.0, a)),
        "sqrt" => (1, |[a, ..], _| Real::root(a)),
        "rsqrt" => (1, |[a, ..], _| a.sqrt().recip().into()),
        "ex2" => (1, |[a, ..], _| a.exp2().into()),
        "lg2" => (1, |[a, ..], _| a.log2().into()),
        "sin" => (1, |[a, ..], _| a.sin().into()),
        "cos" => (1, |[a, ..], _| a.cos().into()),
        "tanh" => (1, |[a, ..], _| a.tanh().into()),
        "neg" => (1, |[a, ..], _| (-a).into()),
        "abs" => (1, |[a, ..], _| a.abs().into()),
        "copysign" => (2, |[a, b, _], _| b.copysign(a).into()),
        "min" if keeps_nan => (2, |[a, b, _], _| extreme(a, b, false, true).into()),
        "max" if keeps_nan => (2, |[a, b, _], _| extreme(a, b, true, true).into()),
        "min" => (2, |[a, b, _], _| extreme(a, b, false, false).into()),
        "max" => (2, |[a, b, _], _| extreme(a, b, true, false).into()),
        _ => return Err(i.unsupported()),
    };
    let element = ty.element();
    i.map_scalar(ty, &[ty; 3][..arity], move |[a, b, c, _]| {
        let part = |shift: u32| {
            let operands = [a, b, c].map(|bits| shaping.operand(element, bits >> shift));
            shaping.result(element, exact(operands, mode).round(element, mode)) << shift
        };
        if ty.packed { part(0) | part(16) } else { part(0) }
    })
}

fn classify(i: &mut Decoding, ty: Type) -> Result<Op, Fault> {
    let test: fn(f64) -> bool = match i.one_of(&["finite", "infinite", "number", "notanumber"]) {
        Some("finite") => f64::is_finite,
        Some("infinite") => f64::is_infinite,
        Some("number") => |value| !value.is_nan(),
        Some(_) => f64::is_nan,
        None => return Err(i.unsupported()),
    };
    i.map_scalar(Type::PRED, &[ty], move |[a, ..]| test(widen(ty, a)).into())
}
