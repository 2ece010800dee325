//! Turns a kernel's body into a [`Program`]: resolves labels, and inlines calls.

mod instruction;
mod names;

use std::collections::HashMap;

pub use instruction::{Address, Decoding};
use names::{Names, Symbol};

use crate::machine::{Action, Guard, Instruction, Program, Touches};
use crate::syntax::{Function, Lexer, Operand, Space, Type, Unit, Variable, parse_type};
use crate::{Fault, Param, isa};

/// Calls nested deeper than this are taken for recursion.
const MAX_CALL_DEPTH: usize = 32;
/// The label at the end of an inlined body. No label in PTX can have this name.
const RETURN: &str = "(return)";

pub fn program(unit: &Unit, entry: &Function, params: &[Param]) -> Result<Program, Fault> {
    let mut decoder = Decoder { unit, names: Names::new(unit), depth: 0 };
    let params = params.iter().map(|param| Symbol::Variable(Space::Param, param.offset as u64));
    decoder.function(entry, params.collect())?;
    let mut program = decoder.names.program;
    let line = program.code.last().map_or(1, |last| last.line);
    program.code.push(Instruction { guard: None, action: Action::Exit, touches: Touches::Rows([].into()), line });
    Ok(program)
}

/// Branches whose label is not yet known: the index of each, and the label.
type Jumps<'a> = Vec<(usize, &'a str)>;

struct Decoder<'a> {
    unit: &'a Unit,
    names: Names<'a>,
    /// How many calls deep the body being read is.
    depth: usize,
}

impl<'a> Decoder<'a> {
    /// `arguments` stand for the function's results, then its parameters.
    fn function(&mut self, function: &'a Function, arguments: Vec<Symbol>) -> Result<(), Fault> {
        if arguments.len() != function.results.len() + function.params.len() {
            return Err(Fault::syntax("the call's arguments do not match the function's parameters"));
        }
        let formals = function.results.iter().chain(&function.params).map(|variable| variable.name.as_str());
        let caller = self.names.enter_function(formals.zip(arguments));
        let jumps = self.scope(&mut Lexer::new(&self.unit.text, function.body))?;
        self.names.leave_function(caller);
        match self.resolve(jumps, &HashMap::from([(RETURN, self.names.program.code.len())])).first() {
            Some(&(at, label)) => {
                Err(Fault::syntax(format!("there is no label `{label}`")).at_line(self.names.program.code[at].line))
            }
            None => Ok(()),
        }
    }

    /// Reads from `{` to `}`, and returns the branches that leave it.
    fn scope(&mut self, lexer: &mut Lexer<'a>) -> Result<Jumps<'a>, Fault> {
        lexer.expect("{")?;
        self.names.enter_scope();
        let (mut labels, mut jumps) = (HashMap::new(), Jumps::new());
        while !lexer.eat("}") {
            let line = lexer.line();
            self.statement(lexer, &mut labels, &mut jumps).map_err(|fault| fault.at_line(line))?;
        }
        self.names.leave_scope();
        Ok(self.resolve(jumps, &labels))
    }

    fn resolve(&mut self, mut jumps: Jumps<'a>, labels: &HashMap<&str, usize>) -> Jumps<'a> {
        jumps.retain(|&(at, label)| {
            let Some(&target) = labels.get(label) else { return true };
            self.names.program.code[at].action = Action::Branch(target);
            false
        });
        jumps
    }

    fn statement(
        &mut self,
        lexer: &mut Lexer<'a>,
        labels: &mut HashMap<&'a str, usize>,
        jumps: &mut Jumps<'a>,
    ) -> Result<(), Fault> {
        self.names.line = lexer.line();
        match lexer.peek() {
            "{" => jumps.extend(self.scope(lexer)?),
            ";" => _ = lexer.next(),
            ".loc" | ".pragma" => lexer.skip_line(),
            ".reg" => {
                lexer.next();
                let ty = parse_type(lexer)?;
                for (name, count) in lexer.list(";", register_name)? {
                    self.names.declare_registers(name, count, ty);
                }
            }
            directive if directive.starts_with('.') => {
                let variable = Variable::parse(lexer)?;
                lexer.expect(";")?;
                self.names.declare_variable(&variable)?;
            }
            _ => {
                let guard = self.guard(lexer)?;
                let word = lexer.name()?;
                if guard.is_none() && lexer.eat(":") {
                    if lexer.eat(".branchtargets") {
                        self.names.tables.insert(word, lexer.list(";", Lexer::name)?);
                    } else {
                        labels.insert(word, self.names.program.code.len());
                    }
                } else {
                    self.instruction(guard, word, &lexer.list(";", Operand::parse)?, jumps)?;
                }
            }
        }
        Ok(())
    }

    fn guard(&mut self, lexer: &mut Lexer<'a>) -> Result<Option<Guard>, Fault> {
        if !lexer.eat("@") {
            return Ok(None);
        }
        let negated = lexer.eat("!");
        Ok(Some(Guard { predicate: self.names.source(&Operand::Name(lexer.name()?, 0), Type::PRED)?, negated }))
    }

    fn instruction(
        &mut self,
        guard: Option<Guard>,
        opcode: &'a str,
        operands: &[Operand<'a>],
        jumps: &mut Jumps<'a>,
    ) -> Result<(), Fault> {
        self.names.opcode = opcode;
        match (opcode.strip_suffix(".uni").unwrap_or(opcode), operands) {
            ("bra", [label]) => self.jump(guard, label.name()?, jumps),
            ("ret", []) if self.depth > 0 => self.jump(guard, RETURN, jumps),
            ("ret" | "exit", []) => self.names.emit(guard, Action::Exit),
            ("brx.idx", [index, table]) if guard.is_none() => {
                let index = self.names.source(index, Type::U32)?;
                let table = self.names.tables.get(table.name()?).cloned();
                for (case, label) in (0..).zip(table.ok_or_else(|| Fault::syntax("there is no such branch table"))?) {
                    let predicate = self.names.fresh(false);
                    self.names.emit(None, Action::Run(isa::unary(predicate, index, move |index: u32| index == case)));
                    self.jump(Some(Guard { predicate, negated: false }), label, jumps);
                }
                self.names.emit(None, isa::trap("the index is outside the branch table"));
            }
            ("call", _) => self.call(guard, operands)?,
            _ => {
                let mut decoding = Decoding::new(&mut self.names, opcode, operands, self.depth > 0);
                let action = isa::decode(&mut decoding)?;
                decoding.finish()?;
                self.names.emit(guard, action);
            }
        }
        Ok(())
    }

    fn jump(&mut self, guard: Option<Guard>, label: &'a str, jumps: &mut Jumps<'a>) {
        jumps.push((self.names.program.code.len(), label));
        self.names.emit(guard, Action::Branch(usize::MAX));
    }

    fn call(&mut self, guard: Option<Guard>, operands: &[Operand<'a>]) -> Result<(), Fault> {
        if guard.is_some() || self.depth == MAX_CALL_DEPTH {
            return Err(Fault::unsupported("a predicated or recursive call"));
        }
        let (mut callee, mut arguments) = ("", Vec::new());
        for operand in operands {
            match operand {
                Operand::Arguments(names) => {
                    for name in names {
                        arguments.push(self.names.lookup(name.name()?)?);
                    }
                }
                name => callee = name.name()?,
            }
        }
        let function = self.unit.functions.get(callee);
        let function =
            function.ok_or_else(|| Fault::unsupported(format!("a call of `{callee}`, which has no body,")))?;
        self.depth += 1;
        self.function(function, arguments)?;
        self.depth -= 1;
        Ok(())
    }
}

/// `name`, or `name<count>` for the registers `name0` and on.
fn register_name<'a>(lexer: &mut Lexer<'a>) -> Result<(&'a str, Option<u32>), Fault> {
    let name = lexer.name()?;
    if !lexer.eat("<") {
        return Ok((name, None));
    }
    let count = lexer.count()?;
    lexer.expect(">")?;
    Ok((name, Some(count)))
}
