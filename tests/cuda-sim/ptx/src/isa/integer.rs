//! Integer arithmetic.

use super::lanewise::{by_integer, by_width, scalar, sequence, unary};
use crate::Fault;
use crate::decode::Decoding;
use crate::machine::Op;
use crate::syntax::Type;

pub fn decode(i: &mut Decoding, ty: Type) -> Result<Op, Fault> {
    let half = if matches!(i.name, "mul" | "mad" | "madc") { i.one_of(&["lo", "hi", "wide"]) } else { None };
    let carry_out = i.flag("cc");
    if carry_out || matches!(i.name, "addc" | "subc" | "madc") {
        return with_carry(i, ty, half, carry_out);
    }
    let double = Type::new(ty.class, ty.bits * 2);
    match (i.name, half) {
        ("add", _) => by_width!(ty, T => i.map2(T::wrapping_add)),
        ("sub", _) => by_width!(ty, T => i.map2(T::wrapping_sub)),
        ("neg", _) => by_width!(ty, T => i.map1(T::wrapping_neg)),
        ("abs", _) => i.map_scalar(ty, &[ty], move |[a, ..]| ty.integer(a).unsigned_abs() as u64),
        ("min", _) => by_integer!(i, ty, T => i.map2(T::min)),
        ("max", _) => by_integer!(i, ty, T => i.map2(T::max)),
        // Division by zero gives an unspecified value and no fault, and compilers do hoist it above its test.
        ("div", _) => by_integer!(i, ty, T => i.map2(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) })),
        ("rem", _) => by_integer!(i, ty, T => i.map2(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) })),
        ("mul", Some("lo")) => by_width!(ty, T => i.map2(T::wrapping_mul)),
        ("mad", Some("lo")) => by_width!(ty, T => i.map3(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c))),
        ("mul", Some("hi")) if ty == Type::U32 => i.map2(|a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        ("mul", Some("hi")) => i.map_scalar(ty, &[ty; 2], move |[a, b, ..]| high_product(ty, a, b)),
        ("mad", Some("hi")) => i.map_scalar(ty, &[ty; 3], move |[a, b, c, _]| high_product(ty, a, b).wrapping_add(c)),
        ("mul", Some("wide")) if ty == Type::U32 => i.map2(|a: u32, b: u32| u64::from(a) * u64::from(b)),
        ("mul", Some("wide")) if ty == Type::S32 => i.map2(|a: i32, b: i32| i64::from(a) * i64::from(b)),
        ("mul", Some("wide")) if ty.bits == 16 => {
            i.map2(move |a: u32, b: u32| ty.extend(a.into()).wrapping_mul(ty.extend(b.into())) as u32)
        }
        ("mad", Some("wide")) if !ty.is_wide() => by_width!(double, T => i.map3(move |a: u32, b: u32, c: T| {
            (ty.extend(a.into()).wrapping_mul(ty.extend(b.into())) as T).wrapping_add(c)
        })),
        _ => Err(i.unsupported()),
    }
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits) as u64
}

/// `add`, `sub` and `mad` that take or set the carry flag.
fn with_carry(i: &mut Decoding, ty: Type, half: Option<&str>, carry_out: bool) -> Result<Op, Fault> {
    let unsigned = move |value: u64| i128::from(value & u64::MAX >> (64 - ty.bits));
    let (subtracts, high) = (i.name.starts_with("sub"), half == Some("hi"));
    let multiplies = match (i.name.trim_end_matches('c'), half) {
        ("add" | "sub", None) => false,
        ("mad", Some("lo" | "hi")) => true,
        _ => return Err(i.unsupported()),
    };
    let d = i.destination(ty)?;
    let carry_in = if i.name.ends_with('c') { i.names.carry } else { i.names.constant(0, false) };
    let mut sources = vec![carry_in, i.source(ty)?, i.source(ty)?];
    if multiplies {
        sources.push(i.source(ty)?);
    }
    let exact = move |[carry, a, b, c]: [u64; 4]| match (multiplies, subtracts) {
        (true, _) => {
            unsigned(if high { high_product(ty, a, b) } else { a.wrapping_mul(b) }) + unsigned(c) + unsigned(carry)
        }
        (_, true) => unsigned(a) - unsigned(b) - unsigned(carry),
        _ => unsigned(a) + unsigned(b) + unsigned(carry),
    };
    let sum = scalar(d, sources.clone(), Box::new(move |operands| exact(operands) as u64));
    if !carry_out {
        return Ok(sum);
    }
    // The sum may overwrite a source, and needs the old flag.
    let new_carry = i.names.fresh(false);
    let carry = scalar(new_carry, sources, Box::new(move |operands| u64::from(exact(operands) >> ty.bits != 0)));
    Ok(sequence(vec![carry, sum, unary(i.names.carry, new_carry, |flag: bool| flag)]))
}
