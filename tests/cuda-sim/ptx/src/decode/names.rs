//! Gives registers, constants and variables their places.

use std::collections::HashMap;

use crate::Fault;
use crate::machine::{Action, DYNAMIC_SHARED_START, Guard, Instruction, Preset, Program, Register, Touches};
use crate::syntax::{Operand, Space, Type, Unit, Variable};

const MAX_STATIC_SHARED_BYTES: usize = 48 << 10;
/// Shared variables lie this far apart at least, so that an overrun of one does not land in the next.
const SHARED_GAP: usize = 128;

#[derive(Clone, Copy)]
pub enum Symbol {
    Register(Register),
    Variable(Space, u64),
}

#[derive(Default)]
pub struct Scope<'a> {
    symbols: HashMap<String, Symbol>,
    /// Registers declared as `name<count>`, which get their rows on first use.
    families: HashMap<&'a str, (u32, Type)>,
}

pub struct Names<'a> {
    unit: &'a Unit,
    pub program: Program,
    /// The line of the statement being read.
    pub line: u32,
    pub tables: HashMap<&'a str, Vec<&'a str>>,
    scopes: Vec<Scope<'a>>,
    /// The module's variables and the special registers, as far as the kernel has used them.
    outer: HashMap<&'a str, Symbol>,
    constants: HashMap<(u64, bool), Register>,
    /// The carry flag of extended-precision arithmetic.
    pub carry: Register,
    /// The opcode being read, and the rows of the registers that it has named.
    pub opcode: &'a str,
    named: Vec<u32>,
}

impl<'a> Names<'a> {
    pub fn new(unit: &'a Unit) -> Self {
        let dynamic = unit.variables.values().filter(|variable| variable.space == Space::Shared && variable.size == 0);
        let align = dynamic.map(|variable| variable.align).max().unwrap_or(1);
        let dynamic_shared_start = barely_aligned(DYNAMIC_SHARED_START, align);
        Self {
            unit,
            program: Program { rows: 1, dynamic_shared_start, ..Program::default() },
            line: 0,
            tables: HashMap::new(),
            scopes: Vec::new(),
            outer: HashMap::new(),
            constants: HashMap::new(),
            carry: Register { row: 0, wide: false },
            opcode: "",
            named: Vec::new(),
        }
    }

    pub fn emit(&mut self, guard: Option<Guard>, action: Action) {
        let named = std::mem::take(&mut self.named);
        let touches = match (self.opcode.split('.').next(), &named[..]) {
            (Some("wgmma"), _) => Touches::Product,
            (Some("mov"), &[to, from]) => Touches::Copy { to, from },
            _ => Touches::Rows(named.into()),
        };
        self.program.code.push(Instruction { guard, action, touches, line: self.line });
    }

    /// Hides the caller's names, and returns them for [`Self::leave_function`].
    pub fn enter_function(&mut self, params: impl Iterator<Item = (&'a str, Symbol)>) -> Vec<Scope<'a>> {
        let symbols = params.map(|(name, symbol)| (name.to_owned(), symbol)).collect();
        std::mem::replace(&mut self.scopes, vec![Scope { symbols, ..Scope::default() }])
    }

    pub fn leave_function(&mut self, caller: Vec<Scope<'a>>) {
        self.scopes = caller;
    }

    pub fn enter_scope(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub fn leave_scope(&mut self) {
        self.scopes.pop();
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("declarations are read inside a function")
    }

    pub fn declare_registers(&mut self, name: &'a str, count: Option<u32>, ty: Type) {
        if let Some(count) = count {
            self.innermost().families.insert(name, (count, ty));
        } else {
            let register = self.fresh(ty.is_wide());
            self.innermost().symbols.insert(name.to_owned(), Symbol::Register(register));
        }
    }

    pub fn declare_variable(&mut self, variable: &Variable) -> Result<(), Fault> {
        let symbol = self.place(variable)?;
        self.innermost().symbols.insert(variable.name.clone(), symbol);
        Ok(())
    }

    fn place(&mut self, &Variable { space, size, align, ref initial, .. }: &Variable) -> Result<Symbol, Fault> {
        let program = &mut self.program;
        let (space, address) = match space {
            Space::Shared if size == 0 => (space, program.dynamic_shared_start as u64),
            Space::Shared => {
                let start = barely_aligned(program.shared.last().map_or(0, |last| last.end) + SHARED_GAP, align);
                program.shared.push(start..start + size);
                program.static_shared_bytes = program.static_shared_bytes.next_multiple_of(align) + size;
                if program.static_shared_bytes > MAX_STATIC_SHARED_BYTES || start + size > DYNAMIC_SHARED_START {
                    return Err(Fault::syntax("static shared memory exceeds 48 KiB"));
                }
                (space, start as u64)
            }
            // The arguments of a call live in the thread's local memory.
            Space::Local | Space::Param => {
                let start = program.local_bytes.next_multiple_of(align);
                program.local_bytes = start + size;
                (Space::Local, start as u64)
            }
            // A module's global variables are modelled as read-only tables, beside its constants.
            Space::Const | Space::Global | Space::Generic => {
                let start = program.constants.len().next_multiple_of(align);
                program.constants.resize(start, 0);
                program.constants.extend(initial);
                program.constants.resize(start + size, 0);
                (space, Space::Const.window() - space.window() + start as u64)
            }
        };
        Ok(Symbol::Variable(space, address))
    }

    pub fn fresh(&mut self, wide: bool) -> Register {
        self.program.fresh(wide)
    }

    pub fn constant(&mut self, bits: u64, wide: bool) -> Register {
        *self.constants.entry((bits, wide)).or_insert_with(|| {
            let register = self.program.fresh(wide);
            self.program.presets.push((register, Preset::Constant(bits)));
            register
        })
    }

    pub fn lookup(&mut self, name: &'a str) -> Result<Symbol, Fault> {
        let symbol = self.find(name)?;
        if let Symbol::Register(register) = symbol {
            self.named.push(register.row);
        }
        Ok(symbol)
    }

    fn find(&mut self, name: &'a str) -> Result<Symbol, Fault> {
        let (family, number) = name.split_at(name.trim_end_matches(|last: char| last.is_ascii_digit()).len());
        for scope in self.scopes.iter_mut().rev() {
            if let Some(&symbol) = scope.symbols.get(name) {
                return Ok(symbol);
            }
            if let Some(&(count, ty)) = scope.families.get(family)
                && number.parse().is_ok_and(|number: u32| number < count)
            {
                let symbol = Symbol::Register(self.program.fresh(ty.is_wide()));
                scope.symbols.insert(name.to_owned(), symbol);
                return Ok(symbol);
            }
        }
        if let Some(&symbol) = self.outer.get(name) {
            return Ok(symbol);
        }
        let symbol = if let Some(variable) = self.unit.variables.get(name) {
            self.place(variable)?
        } else {
            let preset = Preset::special(name).ok_or_else(|| Fault::unsupported(format!("the name `{name}`")))?;
            let register = self.fresh(false);
            self.program.presets.push((register, preset));
            Symbol::Register(register)
        };
        self.outer.insert(name, symbol);
        Ok(symbol)
    }

    pub fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register, Fault> {
        match *operand {
            Operand::Literal(literal) => Ok(self.constant(literal.bits(ty)?, ty.is_wide())),
            Operand::Name(name, offset) => match self.lookup(name)? {
                Symbol::Variable(_, address) => Ok(self.constant(address.wrapping_add_signed(offset), ty.is_wide())),
                Symbol::Register(register) if offset == 0 && (register.wide || !ty.is_wide()) => Ok(register),
                Symbol::Register(_) => Err(Fault::syntax(format!("`{name}` does not fit its operand"))),
            },
            Operand::Not(ref predicate) if ty == Type::PRED => {
                let (negation, predicate) = (self.fresh(false), self.source(predicate, ty)?);
                self.emit(None, Action::Run(crate::isa::unary(negation, predicate, |value: bool| !value)));
                Ok(negation)
            }
            _ => Err(Fault::syntax("expected a register or a number as an operand")),
        }
    }

    /// The register may be wider than the type.
    pub fn destination(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register, Fault> {
        let name = operand.name()?;
        if name == "_" {
            return Ok(self.fresh(ty.is_wide()));
        }
        match self.lookup(name)? {
            Symbol::Register(register) if !self.outer.contains_key(name) && (register.wide || !ty.is_wide()) => {
                Ok(register)
            }
            _ => Err(Fault::syntax(format!("`{name}` cannot take the result"))),
        }
    }
}

/// The first address from `start` that has this alignment and no greater, so that nothing can rely on more.
fn barely_aligned(start: usize, align: usize) -> usize {
    start.next_multiple_of(2 * align) + align
}
