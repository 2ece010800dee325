//! Operands and literals.

use super::{Lexer, Type};
use crate::Fault;

#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Integer(u64),
    /// The bits of a `0f` literal.
    Single(u32),
    Double(f64),
}

impl Literal {
    pub fn parse(lexer: &mut Lexer) -> Result<Self, Fault> {
        let negative = lexer.eat("-");
        let literal = Self::unsigned(lexer.peek()).ok_or_else(|| lexer.unexpected("a number"))?;
        lexer.next();
        Ok(match literal {
            _ if !negative => literal,
            Self::Integer(value) => Self::Integer(value.wrapping_neg()),
            Self::Single(bits) => Self::Single(bits ^ 1 << 31),
            Self::Double(value) => Self::Double(-value),
        })
    }

    fn unsigned(token: &str) -> Option<Self> {
        let integer = |digits: &str, radix| u64::from_str_radix(digits.trim_end_matches('U'), radix).ok();
        Some(match token.as_bytes() {
            [b'0', b'f' | b'F', ..] => Self::Single(u32::from_str_radix(&token[2..], 16).ok()?),
            [b'0', b'd' | b'D', ..] => Self::Double(f64::from_bits(integer(&token[2..], 16)?)),
            [b'0', b'x' | b'X', ..] => Self::Integer(integer(&token[2..], 16)?),
            [b'0', b'b' | b'B', ..] => Self::Integer(integer(&token[2..], 2)?),
            _ if token.contains('.') => Self::Double(token.parse().ok()?),
            [b'0', ..] => Self::Integer(integer(token, 8)?),
            _ => Self::Integer(integer(token, 10)?),
        })
    }

    pub fn bits(self, ty: Type) -> Result<u64, Fault> {
        Ok(match self {
            Self::Integer(value) if ty == Type::PRED => u64::from(value != 0),
            Self::Integer(value) if !ty.is_float() || value == 0 => value,
            Self::Single(bits) if ty.bits == 32 => u64::from(bits),
            Self::Single(bits) if ty == Type::F64 => f64::from(f32::from_bits(bits)).to_bits(),
            Self::Double(value) if ty.is_wide() => value.to_bits(),
            Self::Double(value) if ty == Type::F32 => u64::from((value as f32).to_bits()),
            _ => return Err(Fault::unsupported("a literal of another type than its operand")),
        })
    }
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A register, variable or label, and an offset from it.
    Name(&'a str, i64),
    Literal(Literal),
    /// `!p`
    Not(Box<Self>),
    /// `d|p`
    Pair(Box<Self>, Box<Self>),
    /// `[a]`
    Address(Box<Self>),
    /// `{a, b}`
    Vector(Vec<Self>),
    /// `(a, b)`
    Arguments(Vec<Self>),
}

impl<'a> Operand<'a> {
    pub fn parse(lexer: &mut Lexer<'a>) -> Result<Self, Fault> {
        if lexer.eat("{") {
            return lexer.list("}", Self::parse).map(Self::Vector);
        }
        if lexer.eat("(") {
            return lexer.list(")", Self::parse).map(Self::Arguments);
        }
        if lexer.eat("!") {
            return Ok(Self::Not(Box::new(Self::parse(lexer)?)));
        }
        if lexer.eat("[") {
            let address = Self::parse(lexer)?;
            lexer.expect("]")?;
            return Ok(Self::Address(Box::new(address)));
        }
        if lexer.peek().starts_with(|first: char| first.is_ascii_digit() || first == '-') {
            return Literal::parse(lexer).map(Self::Literal);
        }
        let name = lexer.name()?;
        if lexer.eat("|") {
            return Ok(Self::Pair(Box::new(Self::Name(name, 0)), Box::new(Self::parse(lexer)?)));
        }
        let has_offset = lexer.eat("+") || lexer.peek() == "-";
        Ok(Self::Name(name, if has_offset { Literal::parse(lexer)?.bits(Type::B64)? as i64 } else { 0 }))
    }

    pub fn name(&self) -> Result<&'a str, Fault> {
        match *self {
            Self::Name(name, 0) => Ok(name),
            _ => Err(Fault::syntax("expected a name as an operand")),
        }
    }

    /// The elements of a vector, or the operand alone.
    pub fn elements(&self) -> &[Self] {
        match self {
            Self::Vector(elements) => elements,
            _ => std::slice::from_ref(self),
        }
    }
}
