//! Jinja as transformers sets it up for chat templates, and the same for `data.format`.

use std::collections::BTreeMap;

use ftc_ir::{Diagnostic, Result};
use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value};

use super::bounds::{self, invalid};
use super::json::to_json;
use crate::files::Object;

/// For one rendering. An instruction or 64 bytes take one, so it bounds time and memory, and is ample for thousands
/// of turns.
const FUEL: u64 = 5_000_000;
/// What a template may write beyond a few copies of what it is given. Tokenizing takes far more memory than the text.
const MOST_OWN_BYTES: usize = 1 << 20;
const MOST_COPIES: usize = 8;
/// Of macros and blocks within each other, so that they fit any thread's stack.
const MOST_RECURSION: usize = 200;
/// Compiling recurses once for each operator of a tag, and for each `elif`.
const MOST_ELIFS: usize = 200;
const MOST_TOKENS_IN_A_TAG: usize = 1000;
/// What templates are told the date is. The real one would change the tokens overnight, and make every plan stale.
const TODAY: jiff::civil::DateTime = jiff::civil::datetime(2024, 7, 26, 0, 0, 0, 0);
const NAME: &str = "chat template";

pub struct Jinja {
    /// It holds no template, so that none can be included without its bounds.
    environment: Environment<'static>,
    program: Program,
}

self_cell::self_cell! {
    /// A template's source, and the instructions that borrow from it.
    struct Program {
        owner: String,
        #[covariant]
        dependent: Instructions,
    }
}

impl Jinja {
    pub fn compile(source: &str, globals: &[(String, String)]) -> Result<Self> {
        Self::new(source, globals, true).map_err(|error| {
            Diagnostic::new(
                format!("the chat template is not valid Jinja: {error}"),
                "correct it, or set `data.chat_template` to another",
            )
        })
    }

    /// `trims` drops the white space before a line's first `{% %}` tag, and the line end after one.
    fn new(source: &str, globals: &[(String, String)], trims: bool) -> Result<Self, Error> {
        let mut environment = Environment::new();
        bounds::add_filters(&mut environment);
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(MOST_RECURSION);
        environment.set_debug(false);
        environment.set_unknown_method_callback(bounds::python_method);
        environment.add_filter("tojson", to_json);
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |text: String| Err::<Value, _>(invalid(text)));
        environment
            .add_function("strftime_now", |format: &str| jiff::fmt::strtime::format(format, TODAY).map_err(invalid));
        for (name, value) in globals {
            environment.add_global(name.clone(), value.as_str());
        }
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        Program::try_new(source, |source| instructions(source, trims)).map(|program| Self { environment, program })
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.program.borrow_owner().contains(name)
    }

    /// `given` is about the bytes of text in `context`.
    pub fn render(&self, context: Value, given: usize) -> Result<String> {
        self.evaluate(context, given).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => Diagnostic::new(
                "the chat template runs out of fuel on these messages: it takes too many steps, or writes too much",
                "correct the loop in the template, or set `data.chat_template` to another",
            ),
            _ => Diagnostic::new(
                format!("the chat template fails on these messages: {error}"),
                "correct the messages or set `data.chat_template`; `data.drop_system` leaves out system messages",
            ),
        })
    }

    fn evaluate(&self, context: Value, given: usize) -> Result<String, Error> {
        let (mut text, program, blocks) = (String::new(), self.program.borrow_dependent(), BTreeMap::new());
        let mut output = machinery::make_string_output(&mut text);
        machinery::eval(&self.environment, program, context, &blocks, &mut output, AutoEscape::None)?;
        drop(output);
        if text.len() > MOST_OWN_BYTES + MOST_COPIES * given { Err(ErrorKind::OutOfFuel.into()) } else { Ok(text) }
    }
}

/// A template that writes one text from a record's keys. A key that it writes out must have a value.
pub struct TextTemplate(Jinja);

impl TextTemplate {
    pub fn compile(source: &str) -> Result<Self, String> {
        // Jinja drops one last line end, and a prompt often ends with one.
        let mut jinja = Jinja::new(&format!("{source}\n"), &[], false).map_err(|error| without_place(&error))?;
        jinja.environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        Ok(Self(jinja))
    }

    /// The names that it looks up, its own variables among them.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let program = self.0.program.borrow_dependent();
        (0..)
            .map_while(|at| program.get(at))
            .filter_map(|it| if let Instruction::Lookup(name) = it { Some(*name) } else { None })
    }

    /// `given` is about the bytes of text in `record`.
    pub fn render(&self, record: &Object, given: usize) -> Result<String, String> {
        self.0.evaluate(minijinja::value::Serde(record).into(), given).map_err(|error| without_place(&error))
    }
}

fn without_place(error: &Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), |detail| format!("{}: {detail}", error.kind()))
}

fn instructions(source: &str, trims: bool) -> Result<Instructions<'_>, Error> {
    let syntax = SyntaxConfig::builder().trim_blocks(trims).lstrip_blocks(trims).build()?;
    let (mut in_tag, mut elifs) = (0, 0);
    for token in machinery::tokenize(source, false, syntax.clone()) {
        let (token, _) = token?;
        in_tag = if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { in_tag + 1 };
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        if elifs > MOST_ELIFS {
            return Err(invalid(format!("it has more than {MOST_ELIFS} `elif` tags")));
        }
        if in_tag > MOST_TOKENS_IN_A_TAG {
            return Err(invalid(format!("a tag has more than {MOST_TOKENS_IN_A_TAG} tokens")));
        }
    }
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&machinery::parse(source, NAME, syntax)?);
    let (mut program, _blocks) = generator.finish();
    bounds::instrument(&mut program);
    Ok(program)
}

/// Turns `{% generation %}` blocks into ones that always render, keeping their whitespace control.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim()) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
