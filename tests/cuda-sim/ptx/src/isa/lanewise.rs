//! Lifts a function of one lane's operands to a whole warp.

use crate::Fault;
use crate::decode::Decoding;
use crate::machine::{Op, Register, Value, WARP, each_lane, lanes, op};
use crate::syntax::Type;

/// An op that cannot fault, given as a block that uses the registers.
macro_rules! compute {
    (|$registers:ident| $body:expr) => {
        $crate::machine::op(
            #[inline(always)]
            move |context| {
                let $registers = &mut context.registers;
                $body;
                Ok(())
            },
        )
    };
}

/// Evaluates the body with `$T` as the Rust type of an integer type, by width and sign.
macro_rules! by_integer {
    ($i:expr, $ty:expr, $T:ident => $body:expr) => {
        match ($ty.bits, $ty.is_signed()) {
            (16, false) => {
                type $T = u16;
                $body
            }
            (16, true) => {
                type $T = i16;
                $body
            }
            (32, false) => {
                type $T = u32;
                $body
            }
            (32, true) => {
                type $T = i32;
                $body
            }
            (64, false) => {
                type $T = u64;
                $body
            }
            (64, true) => {
                type $T = i64;
                $body
            }
            _ => Err($i.unsupported()),
        }
    };
}

/// The same by register width alone, for results whose low bits do not depend on the operands' high bits.
macro_rules! by_width {
    ($ty:expr, $T:ident => $body:expr) => {
        if $ty.is_wide() {
            type $T = u64;
            $body
        } else {
            type $T = u32;
            $body
        }
    };
}

pub(super) use {by_integer, by_width, compute};

pub fn unary<A: Value, D: Value>(d: Register, a: Register, f: impl Fn(A) -> D + Send + Sync + 'static) -> Op {
    compute!(|registers| {
        let a = registers.read(a);
        registers.write(d, each_lane(|lane| f(a[lane])));
    })
}

pub fn binary<A: Value, B: Value, D: Value>(
    d: Register,
    [a, b]: [Register; 2],
    f: impl Fn(A, B) -> D + Send + Sync + 'static,
) -> Op {
    compute!(|registers| {
        let (a, b) = (registers.read(a), registers.read(b));
        registers.write(d, each_lane(|lane| f(a[lane], b[lane])));
    })
}

pub fn sequence(ops: Vec<Op>) -> Op {
    op(move |context| ops.iter().try_for_each(|op| op(context)))
}

/// One lane at a time, on the bits of up to four operands: slow to run but cheap to compile, for rare instructions.
pub fn scalar(d: Register, sources: Vec<Register>, f: Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>) -> Op {
    compute!(|registers| {
        let (mut operands, mut results) = ([[0; WARP]; 4], [0; WARP]);
        for (operand, &source) in operands.iter_mut().zip(&sources) {
            *operand = registers.read_bits(source);
        }
        for lane in lanes(registers.active) {
            results[lane] = f([operands[0][lane], operands[1][lane], operands[2][lane], operands[3][lane]]);
        }
        registers.write_bits(d, results);
    })
}

/// These claim a destination and the sources. Their functions see inactive lanes too, and must not panic on any value.
impl Decoding<'_, '_> {
    pub(super) fn map1<A: Value, D: Value>(&mut self, f: impl Fn(A) -> D + Send + Sync + 'static) -> Result<Op, Fault> {
        Ok(unary(self.destination(D::TYPE)?, self.source(A::TYPE)?, f))
    }

    pub(super) fn map2<A: Value, B: Value, D: Value>(
        &mut self,
        f: impl Fn(A, B) -> D + Send + Sync + 'static,
    ) -> Result<Op, Fault> {
        Ok(binary(self.destination(D::TYPE)?, [self.source(A::TYPE)?, self.source(B::TYPE)?], f))
    }

    pub(super) fn map3<A: Value, B: Value, C: Value, D: Value>(
        &mut self,
        f: impl Fn(A, B, C) -> D + Send + Sync + 'static,
    ) -> Result<Op, Fault> {
        let d = self.destination(D::TYPE)?;
        let (a, b, c) = (self.source(A::TYPE)?, self.source(B::TYPE)?, self.source(C::TYPE)?);
        Ok(compute!(|registers| {
            let (a, b, c) = (registers.read(a), registers.read(b), registers.read(c));
            registers.write(d, each_lane(|lane| f(a[lane], b[lane], c[lane])));
        }))
    }

    pub(super) fn map_scalar(
        &mut self,
        result: Type,
        sources: &[Type],
        f: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op, Fault> {
        let d = self.destination(result)?;
        Ok(scalar(d, sources.iter().map(|&ty| self.source(ty)).collect::<Result<_, _>>()?, Box::new(f)))
    }
}
