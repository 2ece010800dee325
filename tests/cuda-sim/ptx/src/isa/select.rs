//! Moves, comparisons and selection.

use super::float::Flush;
use super::lanewise::{binary, by_integer, by_width, compute, sequence};
use super::rounding::widen;
use crate::Fault;
use crate::decode::Decoding;
use crate::machine::{Op, Register, Value, WARP, each_lane};
use crate::syntax::{Class, Operand, Type};

pub fn mov(i: &mut Decoding) -> Result<Op, Fault> {
    let ty = i.ty()?;
    let part = |count: usize| Type::new(Class::Bits, ty.bits / count as u32);
    match (i.peek(0), i.peek(1)) {
        (Some(Operand::Vector(parts)), _) if matches!(parts.len(), 2 | 4) && ty.bits >= 16 => {
            let part = part(parts.len());
            let (parts, whole) = (i.destinations(parts.len(), part)?, i.source(ty)?);
            Ok(compute!(|registers| {
                let whole = registers.read_bits(whole);
                for (index, &register) in (0..).zip(&parts) {
                    registers.write(register, each_lane(|lane| (whole[lane] >> (index * part.bits)) as u32));
                }
            }))
        }
        (_, Some(Operand::Vector(parts))) if matches!(parts.len(), 2 | 4) && ty.bits >= 16 => {
            let part = part(parts.len());
            let (d, parts) = (i.destination(ty)?, i.sources(parts.len(), part)?);
            Ok(compute!(|registers| {
                let mut whole = [0; WARP];
                for (index, &register) in (0..).zip(&parts) {
                    let row = registers.row(register);
                    whole = each_lane(|lane| whole[lane] | part.extend(row[lane].into()) << (index * part.bits));
                }
                registers.write_bits(d, whole);
            }))
        }
        _ => {
            let (d, a) = (i.destination(ty)?, i.source(ty)?);
            Ok(by_width!(ty, T => super::unary(d, a, |a: T| a)))
        }
    }
}

pub fn select(i: &mut Decoding) -> Result<Op, Fault> {
    match i.ty()? {
        Type::F32 => i.map3(|a: f32, b: f32, first: bool| if first { a } else { b }),
        ty => by_width!(ty, T => i.map3(|a: T, b: T, first: bool| if first { a } else { b })),
    }
}

/// The orderings for which a comparison is true.
#[derive(Clone, Copy)]
struct Comparison {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Comparison {
    fn parse(name: &str) -> Option<Self> {
        let (ordered, unordered) = match name {
            "nan" => ("", true),
            _ => name.strip_suffix('u').map_or((name, false), |ordered| (ordered, true)),
        };
        let (less, equal, greater) = match ordered {
            "" => (false, false, false),
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" | "lo" => (true, false, false),
            "le" | "ls" => (true, true, false),
            "gt" | "hi" => (false, false, true),
            "ge" | "hs" => (false, true, true),
            "num" => (true, true, true),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered })
    }

    /// Compares the operands as `value` reads them.
    fn op<T: Value, V: PartialOrd>(
        self,
        d: Register,
        sources: [Register; 2],
        value: impl Fn(T) -> V + Send + Sync + 'static,
    ) -> Op {
        binary(d, sources, move |a: T, b: T| {
            let (a, b) = (value(a), value(b));
            let (less, equal, greater) = (a < b, a == b, a > b);
            less & self.less | equal & self.equal | greater & self.greater | !(less | equal | greater) & self.unordered
        })
    }
}

pub fn compare(i: &mut Decoding) -> Result<Op, Fault> {
    let ty = i.ty()?;
    let comparison = i.modifier(Comparison::parse).ok_or_else(|| i.unsupported())?;
    let logic = i.one_of(&["and", "or", "xor"]);
    let (p, q) = i.destination_pair(Type::PRED)?;
    let sources = [i.source(ty)?, i.source(ty)?];
    let plain = logic.is_none() && q.is_none();
    let d = if plain { p } else { i.names.fresh(false) };
    let test = match ty {
        Type::F32 => {
            let flush = Flush::claim(i);
            comparison.op(d, sources, move |a| flush.apply(a))
        }
        Type::F64 => comparison.op(d, sources, |a: f64| a),
        Type::F16 | Type::BF16 => comparison.op(d, sources, move |a: u16| widen(ty, a.into())),
        _ if ty.is_float() => return Err(i.unsupported()),
        _ => by_integer!(i, ty, T => Ok(comparison.op(d, sources, |a: T| a)))?,
    };
    if plain {
        return Ok(test);
    }
    let c = if logic.is_some() { i.source(Type::PRED)? } else { i.names.constant(0, false) };
    let combine: fn(bool, bool) -> bool = match logic {
        Some("and") => |a, b| a & b,
        Some("xor") => |a, b| a ^ b,
        _ => |a, b| a | b,
    };
    let results = compute!(|registers| {
        let (test, c) = (registers.read::<bool>(d), registers.read(c));
        registers.write(p, each_lane(|lane| combine(test[lane], c[lane])));
        if let Some(q) = q {
            registers.write(q, each_lane(|lane| combine(!test[lane], c[lane])));
        }
    });
    Ok(sequence(vec![test, results]))
}
