//! `cvt`.

use super::float::Shaping;
use super::lanewise::by_width;
use super::rounding::{Real, Rounding, narrow_bf16, narrow_f16, widen_bf16, widen_f16};
use crate::Fault;
use crate::decode::Decoding;
use crate::machine::{Op, Value};
use crate::syntax::Type;

pub fn decode(i: &mut Decoding) -> Result<Op, Fault> {
    let (to, from) = (i.ty()?, i.ty()?);
    let mode = i.modifier(Rounding::parse).unwrap_or(Rounding::Nearest);
    let integral = i.modifier(|name| Rounding::parse(name.strip_suffix('i')?));
    let shaping = Shaping::claim(i);
    i.require(!from.packed && (to.is_float() || !shaping.relu))?;
    let plain = mode == Rounding::Nearest && integral.is_none() && !(shaping.flushes || shaping.relu);
    if plain && let Some(op) = common(i, to, from, shaping.saturates) {
        return op;
    }

    // `.ftz` concerns only the side that is `f32`.
    let shaping_of = move |ty: Type| Shaping { flushes: shaping.flushes && ty == Type::F32, ..shaping };
    let number = move |bits: u64| {
        let value = shaping_of(from).operand(from, bits);
        integral.map_or(value, |mode| mode.to_integer(value))
    };
    let float = move |real: Real| shaping_of(to).result(to.element(), real.round(to.element(), mode));
    match (to.is_float(), from.is_float()) {
        (true, true) if to.packed => {
            i.map_scalar(to, &[from; 2], move |[a, b, ..]| float(number(a).into()) << 16 | float(number(b).into()))
        }
        (true, true) => i.map_scalar(to, &[from], move |[a, ..]| float(number(a).into())),
        (true, false) if !to.packed => i.map_scalar(to, &[from], move |[a, ..]| float(Real::integer(from.integer(a)))),
        (false, true) if integral.is_some() => i.map_scalar(to, &[from], move |[a, ..]| match number(a) {
            value if value.is_nan() && (from.is_wide() || to.is_wide()) => to.extend(1 << (to.bits - 1)),
            value => to.saturate(value as i128),
        }),
        (false, false) if plain => i.map_scalar(to, &[from], move |[a, ..]| to.saturate(from.integer(a))),
        _ => Err(i.unsupported()),
    }
}

/// The forms that are worth vectorizing.
fn common(i: &mut Decoding, to: Type, from: Type, saturates: bool) -> Option<Result<Op, Fault>> {
    let pack = |high: u16, low: u16| u32::from(high) << 16 | u32::from(low);
    Some(match (to, from) {
        (Type::F32, Type::F32) if saturates => i.map1(|a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 }),
        _ if saturates => return None,
        _ if !to.is_float() && !from.is_float() => by_width!(to, D => by_width!(from, A => {
            i.map1(move |a: A| D::decode(to.extend(from.extend(a.encode()))))
        })),
        (Type::F32, Type::S32) => i.map1(|a: i32| a as f32),
        (Type::F32, Type::U32) => i.map1(|a: u32| a as f32),
        (Type::F32, Type::F16) => i.map1(widen_f16),
        (Type::F32, Type::BF16) => i.map1(widen_bf16),
        (Type::F16, Type::F32) => i.map1(narrow_f16),
        (Type::BF16, Type::F32) => i.map1(narrow_bf16),
        (_, Type::F32) if to.element() == Type::F16 => i.map2(move |a, b| pack(narrow_f16(a), narrow_f16(b))),
        (_, Type::F32) if to.element() == Type::BF16 => i.map2(move |a, b| pack(narrow_bf16(a), narrow_bf16(b))),
        _ => return None,
    })
}
