//! Reads a module's variables and the headers of its functions. Bodies are read when they are decoded.

mod lexer;
mod operand;
mod types;

use std::collections::HashMap;

pub use lexer::{Lexer, Position};
pub use operand::{Literal, Operand};
pub use types::{Class, Space, Type};

use crate::{Fault, cubin};

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub space: Space,
    /// Zero for the array of unstated length that names dynamic shared memory.
    pub size: usize,
    pub align: usize,
    pub initial: Vec<u8>,
}

impl Variable {
    pub fn parse(lexer: &mut Lexer) -> Result<Self, Fault> {
        let space = lexer.peek().strip_prefix('.').and_then(Space::parse);
        let space = space.ok_or_else(|| Fault::unsupported(format!("`{}`", lexer.peek())).at_line(lexer.line()))?;
        lexer.next();
        let align = if lexer.eat(".align") { Some(lexer.count()?.max(1) as usize) } else { None };
        let ty = parse_type(lexer)?;
        // These describe what a pointer points to, and promise nothing that is not checked at the access.
        if lexer.eat(".ptr") {
            lexer.eat(".global");
            if lexer.eat(".align") {
                lexer.count()?;
            }
        }
        let name = lexer.name()?.to_owned();
        let mut size = ty.bytes();
        while lexer.eat("[") {
            size *= if lexer.peek() == "]" { 0 } else { lexer.count()? as usize };
            lexer.expect("]")?;
        }
        let mut initial = Vec::new();
        if lexer.eat("=") {
            for element in Operand::parse(lexer)?.elements() {
                let Operand::Literal(literal) = element else {
                    return Err(Fault::unsupported("an initializer that is not a number").at_line(lexer.line()));
                };
                initial.extend(&literal.bits(ty)?.to_le_bytes()[..ty.bytes()]);
            }
        }
        Ok(Self { name, space, size: size.max(initial.len()), align: align.unwrap_or(ty.bytes()), initial })
    }
}

pub fn parse_type(lexer: &mut Lexer) -> Result<Type, Fault> {
    let token = lexer.next();
    let ty = token.strip_prefix('.').and_then(Type::parse);
    ty.ok_or_else(|| Fault::unsupported(format!("the type `{token}`")).at_line(lexer.line()))
}

pub struct Function {
    pub is_entry: bool,
    pub results: Vec<Variable>,
    pub params: Vec<Variable>,
    pub max_block: Option<[u32; 3]>,
    pub required_block: Option<[u32; 3]>,
    pub body: Position,
}

#[derive(Default)]
pub struct Unit {
    pub text: String,
    pub cubin: Option<Vec<u8>>,
    pub variables: HashMap<String, Variable>,
    pub functions: HashMap<String, Function>,
    /// The source files that `.loc` refers to, by number.
    pub files: HashMap<String, String>,
}

impl Unit {
    pub fn parse(text: String) -> Result<Self, Fault> {
        let mut unit = Self::default();
        let outcome = unit.read(&mut Lexer::new(&text, Position::START));
        unit.text = text;
        outcome.map_err(|fault| unit.describe(fault))?;
        Ok(unit)
    }

    /// Adds the text and the source of the fault's line.
    pub fn describe(&self, mut fault: Fault) -> Fault {
        if let Some((line, text)) = &mut fault.place.ptx {
            let lines: Vec<_> = self.text.lines().take(*line as usize).collect();
            *text = lines.last().map_or(String::new(), |last| last.split_whitespace().collect::<Vec<_>>().join(" "));
            fault.place.source = match &self.cubin {
                Some(cubin) => cubin::source_line(cubin, *line),
                None => lines.iter().rev().find_map(|line| self.location(line)),
            };
        }
        fault
    }

    fn location(&self, line: &str) -> Option<String> {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == ".loc")?;
        Some(format!("{}:{}", self.files.get(words.next()?)?, words.next()?))
    }

    fn read(&mut self, lexer: &mut Lexer) -> Result<(), Fault> {
        if lexer.peek() != ".version" {
            return Err(lexer.unexpected("`.version`"));
        }
        loop {
            match lexer.peek() {
                "" => return Ok(()),
                ".version" | ".target" => lexer.skip_line(),
                ".address_size" => {
                    lexer.next();
                    lexer.expect("64")?;
                }
                ".file" => {
                    let mut words = lexer.clone();
                    words.next();
                    self.files.insert(words.next().to_owned(), words.next().trim_matches('"').to_owned());
                    lexer.skip_line();
                }
                ".section" => {
                    while !matches!(lexer.peek(), "{" | "") {
                        lexer.next();
                    }
                    lexer.skip_braces()?;
                }
                ".visible" | ".weak" | ".extern" => _ = lexer.next(),
                ".entry" | ".func" => self.read_function(lexer)?,
                _ => {
                    let variable = Variable::parse(lexer)?;
                    lexer.expect(";")?;
                    self.variables.insert(variable.name.clone(), variable);
                }
            }
        }
    }

    fn read_function(&mut self, lexer: &mut Lexer) -> Result<(), Fault> {
        let params = |lexer: &mut Lexer| if lexer.eat("(") { lexer.list(")", Variable::parse) } else { Ok(Vec::new()) };
        let is_entry = lexer.next() == ".entry";
        let results = params(lexer)?;
        let name = lexer.name()?;
        let params = params(lexer)?;
        let (mut max_block, mut required_block) = (None, None);
        while lexer.peek() != "{" {
            match lexer.next() {
                ";" => return Ok(()),
                ".maxntid" => max_block = Some(extents(lexer)?),
                ".reqntid" => required_block = Some(extents(lexer)?),
                // These only guide the assembler's use of registers.
                ".minnctapersm" | ".maxnreg" => _ = lexer.count()?,
                ".noreturn" => {}
                other => return Err(Fault::unsupported(format!("`{other}`")).at_line(lexer.line())),
            }
        }
        let function = Function { is_entry, results, params, max_block, required_block, body: lexer.position() };
        self.functions.insert(name.to_owned(), function);
        lexer.skip_braces()
    }
}

fn extents(lexer: &mut Lexer) -> Result<[u32; 3], Fault> {
    let mut extents = [lexer.count()?, 1, 1];
    for extent in &mut extents[1..] {
        if lexer.eat(",") {
            *extent = lexer.count()?;
        }
    }
    Ok(extents)
}
