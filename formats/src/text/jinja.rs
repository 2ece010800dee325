//! Jinja as transformers sets it up for chat templates.

use ftc_ir::{Diagnostic, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

/// Instructions for one rendering: ample for thousands of turns, and an end to a template that never stops.
const FUEL: u64 = 5_000_000;
/// What templates are told the date is. The real one would change the tokens overnight, and make every plan stale.
const TODAY: jiff::civil::DateTime = jiff::civil::datetime(2024, 7, 26, 0, 0, 0, 0);
const NAME: &str = "chat template";

pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str, globals: &[(String, String)]) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(Diagnostic::bug)?);
        environment.set_fuel(Some(FUEL));
        environment.set_debug(false);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |text: String| Err::<Value, _>(invalid(text)));
        environment
            .add_function("strftime_now", |format: &str| jiff::fmt::strtime::format(format, TODAY).map_err(invalid));
        for (name, value) in globals {
            environment.add_global(name.clone(), value.as_str());
        }
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source).map_err(|error| {
            Diagnostic::new(
                format!("the chat template is not valid Jinja: {error}"),
                "correct it, or set `data.chat_template` to another",
            )
        })?;
        Ok(Self(environment))
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.0.get_template(NAME).is_ok_and(|template| template.source().contains(name))
    }

    pub fn render(&self, context: Value) -> Result<String> {
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            Diagnostic::new(
                format!("the chat template fails on these messages: {error}"),
                "correct the messages or set `data.chat_template`; `data.drop_system` leaves out system messages",
            )
        })
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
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

/// Python's `json.dumps`.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("`separators` must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let text = JsonStyle { indent, comma, colon }.write(&json, 0);
    let escape = |unit: u16| if unit < 128 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    Ok(if ascii { text.encode_utf16().map(escape).collect() } else { text })
}

struct JsonStyle {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl JsonStyle {
    fn write(&self, value: &Json, depth: usize) -> String {
        let entry = |(key, value): (&String, _)| {
            format!("{}{}{}", Json::from(&**key), self.colon, self.write(value, depth + 1))
        };
        let (open, items, close): (_, Vec<_>, _) = match value {
            Json::Array(items) if !items.is_empty() => {
                ('[', items.iter().map(|item| self.write(item, depth + 1)).collect(), ']')
            }
            Json::Object(entries) if !entries.is_empty() => ('{', entries.iter().map(entry).collect(), '}'),
            _ => return value.to_string(),
        };
        let line =
            |depth: usize| self.indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default();
        let inner = line(depth + 1);
        format!("{open}{inner}{}{}{close}", items.join(&format!("{}{inner}", self.comma)), line(depth))
    }
}
