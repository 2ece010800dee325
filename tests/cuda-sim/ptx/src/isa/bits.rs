//! Logic, shifts and bit fields.

use super::lanewise::{by_integer, by_width};
use crate::Fault;
use crate::decode::Decoding;
use crate::machine::Op;
use crate::syntax::Type;

pub fn decode(i: &mut Decoding) -> Result<Op, Fault> {
    let ty = i.ty()?;
    match i.name {
        "and" if ty == Type::PRED => i.map2(|a: bool, b: bool| a & b),
        "or" if ty == Type::PRED => i.map2(|a: bool, b: bool| a | b),
        "xor" if ty == Type::PRED => i.map2(|a: bool, b: bool| a ^ b),
        "not" if ty == Type::PRED => i.map1(|a: bool| !a),
        "and" => by_width!(ty, T => i.map2(|a: T, b: T| a & b)),
        "or" => by_width!(ty, T => i.map2(|a: T, b: T| a | b)),
        "xor" => by_width!(ty, T => i.map2(|a: T, b: T| a ^ b)),
        "not" => by_width!(ty, T => i.map1(|a: T| !a)),
        "shl" => by_width!(ty, T => i.map2(T::unbounded_shl)),
        "shr" => by_integer!(i, ty, T => i.map2(T::unbounded_shr)),
        "shf" if ty == Type::B32 => funnel_shift(i),
        "lop3" if ty == Type::B32 => look_up(i),
        "prmt" if ty == Type::B32 => i.map3(permute),
        "bfe" if ty == Type::U32 => {
            i.map3(|a: u32, start: u32, len: u32| a.unbounded_shr(start & 255) & !u32::MAX.unbounded_shl(len & 255))
        }
        "bfe" => i.map_scalar(ty, &[ty, Type::U32, Type::U32], move |[a, start, len, _]| {
            let field = (ty.integer(a) >> (start & 255).min(64)) as u64;
            if len & 255 == 0 { 0 } else { Type::new(ty.class, (len as u32 & 255).min(64)).extend(field) }
        }),
        "bfi" => i.map_scalar(ty, &[ty, ty, Type::U32, Type::U32], |[field, base, start, len]| {
            let (start, len) = (start as u32 & 255, len as u32 & 255);
            let mask = (!u64::MAX.unbounded_shl(len)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        "popc" => by_width!(ty, T => i.map1(T::count_ones)),
        "clz" => by_width!(ty, T => i.map1(T::leading_zeros)),
        "brev" => by_width!(ty, T => i.map1(T::reverse_bits)),
        "bfind" => {
            let as_shift = i.flag("shiftamt");
            i.map_scalar(Type::U32, &[ty], move |[a, ..]| {
                let a = ty.integer(a);
                let highest = (if a < 0 { !a } else { a }).checked_ilog2();
                highest.map_or(u32::MAX, |bit| if as_shift { ty.bits - 1 - bit } else { bit }).into()
            })
        }
        _ => Err(i.unsupported()),
    }
}

fn funnel_shift(i: &mut Decoding) -> Result<Op, Fault> {
    let (Some(direction), Some(mode)) = (i.one_of(&["l", "r"]), i.one_of(&["clamp", "wrap"])) else {
        return Err(i.unsupported());
    };
    let (left, mask) = (direction == "l", if mode == "wrap" { 31 } else { u32::MAX });
    i.map3(move |low: u32, high: u32, amount: u32| {
        let amount = (amount & mask).min(32);
        let right = if left { 32 - amount } else { amount };
        low.unbounded_shr(right) | high.unbounded_shl(32 - right)
    })
}

fn look_up(i: &mut Decoding) -> Result<Op, Fault> {
    let Some(&crate::syntax::Operand::Literal(table)) = i.peek(4) else { return Err(i.unsupported()) };
    let table = table.bits(Type::B32)? as u32;
    let op = i.map3(move |a: u32, b: u32, c: u32| {
        let entry = |index: u32| (table >> index & 1).wrapping_neg();
        let choose = |by: u32, set: u32, clear: u32| by & set | !by & clear;
        let by_c = |index| choose(c, entry(index + 1), entry(index));
        choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)))
    })?;
    i.operand()?;
    Ok(op)
}

/// Each nibble of the selector picks one of the eight bytes, or with its top bit set, that byte's sign.
#[inline(always)]
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let pick = |index: u32| {
        let nibble = selector >> (4 * index);
        let byte = (if nibble & 4 == 0 { low } else { high }) >> (8 * (nibble & 3)) & 255;
        (if nibble & 8 == 0 { byte } else { (byte >> 7) * 255 }) << (8 * index)
    };
    pick(0) | pick(1) | pick(2) | pick(3)
}
