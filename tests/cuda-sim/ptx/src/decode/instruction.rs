//! One instruction's modifiers and operands, each of which has to be claimed by the code that models it.

use super::names::{Names, Symbol};
use crate::Fault;
use crate::machine::{Register, Registers, WARP};
use crate::syntax::{Literal, Operand, Space, Type};

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    /// None if all lanes use the same address.
    pub base: Option<Register>,
    pub offset: u64,
}

impl Address {
    #[inline(always)]
    pub fn lanes(self, registers: &Registers) -> [u64; WARP] {
        let mut addresses = if let Some(base) = self.base { registers.read_bits(base) } else { [0; WARP] };
        let narrow = self.space == Space::Shared || self.base.is_some_and(|base| !base.wide);
        let width = if narrow { u64::from(u32::MAX) } else { u64::MAX };
        for address in &mut addresses {
            *address = address.wrapping_add(self.offset) & width;
        }
        addresses
    }
}

pub struct Decoding<'d, 'a> {
    pub names: &'d mut Names<'a>,
    /// The opcode without its modifiers.
    pub name: &'a str,
    opcode: &'a str,
    modifiers: Vec<&'a str>,
    operands: &'d [Operand<'a>],
    in_call: bool,
}

impl<'d, 'a> Decoding<'d, 'a> {
    pub(super) fn new(names: &'d mut Names<'a>, opcode: &'a str, operands: &'d [Operand<'a>], in_call: bool) -> Self {
        let mut parts = opcode.split('.');
        Self { names, name: parts.next().unwrap_or(opcode), opcode, modifiers: parts.collect(), operands, in_call }
    }

    pub(super) fn finish(self) -> Result<(), Fault> {
        match (self.modifiers.first(), self.operands) {
            (Some(modifier), _) => Err(Fault::unsupported(format!("`.{modifier}` in `{}`", self.opcode))),
            (None, [_, ..]) => Err(Fault::unsupported(format!("the last operand of `{}`", self.opcode))),
            (None, []) => Ok(()),
        }
    }

    pub fn unsupported(&self) -> Fault {
        Fault::unsupported(format!("`{}`", self.opcode))
    }

    pub fn require(&self, modelled: bool) -> Result<(), Fault> {
        if modelled { Ok(()) } else { Err(self.unsupported()) }
    }

    /// Claims the first modifier that `parse` accepts.
    pub fn modifier<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let at = self.modifiers.iter().position(|modifier| parse(modifier).is_some())?;
        parse(self.modifiers.remove(at))
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|modifier| names.contains(&modifier).then_some(modifier))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub fn require_flags(&mut self, names: &[&str]) -> Result<(), Fault> {
        let found = names.iter().all(|name| self.flag(name));
        self.require(found)
    }

    pub fn ty(&mut self) -> Result<Type, Fault> {
        self.modifier(Type::parse).ok_or_else(|| self.unsupported())
    }

    pub fn space(&mut self) -> Space {
        self.modifier(Space::parse).unwrap_or(Space::Generic)
    }

    pub fn peek(&self, index: usize) -> Option<&'d Operand<'a>> {
        self.operands.get(index)
    }

    /// Claims the next operand, as do all the methods below.
    pub fn operand(&mut self) -> Result<&'d Operand<'a>, Fault> {
        self.operands.split_off_first().ok_or_else(|| Fault::syntax(format!("`{}` lacks an operand", self.opcode)))
    }

    pub fn source(&mut self, ty: Type) -> Result<Register, Fault> {
        let operand = self.operand()?;
        self.names.source(operand, ty)
    }

    pub fn destination(&mut self, ty: Type) -> Result<Register, Fault> {
        let operand = self.operand()?;
        let register = self.names.destination(operand, ty)?;
        self.require(register.wide == ty.is_wide())?;
        Ok(register)
    }

    /// `d` or `d|p`.
    pub fn destination_pair(&mut self, ty: Type) -> Result<(Register, Option<Register>), Fault> {
        let Some(Operand::Pair(value, predicate)) = self.peek(0) else { return Ok((self.destination(ty)?, None)) };
        self.operand()?;
        Ok((self.names.destination(value, ty)?, Some(self.names.destination(predicate, Type::PRED)?)))
    }

    pub fn sources(&mut self, count: usize, ty: Type) -> Result<Vec<Register>, Fault> {
        self.vector(count)?.iter().map(|element| self.names.source(element, ty)).collect()
    }

    pub fn destinations(&mut self, count: usize, ty: Type) -> Result<Vec<Register>, Fault> {
        self.vector(count)?.iter().map(|element| self.names.destination(element, ty)).collect()
    }

    fn vector(&mut self, count: usize) -> Result<&'d [Operand<'a>], Fault> {
        let elements = Some(self.operand()?.elements()).filter(|elements| elements.len() == count);
        elements.ok_or_else(|| Fault::syntax(format!("`{}` takes a vector of {count}", self.opcode)))
    }

    pub fn immediate(&mut self) -> Result<u64, Fault> {
        match *self.operand()? {
            Operand::Literal(Literal::Integer(value)) => Ok(value),
            _ => Err(Fault::unsupported(format!("a variable operand of `{}`", self.opcode))),
        }
    }

    pub fn address(&mut self, space: Space) -> Result<Address, Fault> {
        let Operand::Address(address) = self.operand()? else { return Err(Fault::syntax("expected an address")) };
        let (name, offset) = match **address {
            Operand::Name(name, offset) => (name, offset as u64),
            Operand::Literal(Literal::Integer(offset)) => return Ok(Address { space, base: None, offset }),
            _ => return Err(Fault::syntax("expected an address")),
        };
        match self.names.lookup(name)? {
            Symbol::Register(base) => {
                let space = if space == Space::Param && self.in_call { Space::Local } else { space };
                Ok(Address { space, base: Some(base), offset })
            }
            Symbol::Variable(home, start) => {
                self.require(
                    space == home || space == Space::Generic || (space, home) == (Space::Param, Space::Local),
                )?;
                Ok(Address { space: home, base: None, offset: start.wrapping_add(offset) })
            }
        }
    }
}
