//! From RON text to a [`Spec`], and from a field's name back to its place in the text.

use ftc_ir::{Diagnostic, Result, nearest, units};
use ron::error::{Error, Position, SpannedError};
use ron::extensions::Extensions;

use super::Spec;

const SHAPE: &str = r#"a spec looks like `Spec(model: (source: "org/model"), data: (source: "train.jsonl"))`"#;
/// The variants whose settings all have defaults, so that users leave off the parentheses.
pub const TAKE_SETTINGS: &[&str] =
    &["Nf4", "Fp4", "Lora", "AdamW", "Muon", "Sgd", "Rrhf", "Dpo", "Orpo", "Simpo", "Kto", "Grpo", "Answer"];

impl Spec {
    /// Room for a list of a hundred thousand tokens to add.
    pub const MAX_BYTES: usize = 4 << 20;

    /// `file` names the text in errors. The values are checked later, when the spec is used.
    pub fn parse(text: &str, file: &str) -> Result<Self> {
        check_size(text).map_err(|error| error.at(file))?;
        let text = text.trim_start_matches('\u{feff}');
        read(text).map_err(|error| {
            let [start, end] = [error.span.start, error.span.end].map(|position| offset(text, position));
            let before = text[..end].rsplit('\n').next().unwrap_or_default().trim_end();
            explain(&error, before).at(format!("{file}:{}", error.span.end.line)).showing(text, start..end)
        })
    }
}

/// `ron` counts lines and characters from 1.
fn offset(text: &str, Position { line, col }: Position) -> usize {
    let start: usize = text.split_inclusive('\n').take(line - 1).map(str::len).sum();
    text[start..].char_indices().nth(col - 1).map_or(text.len(), |(at, _)| start + at)
}

pub(super) fn check_size(text: &str) -> Result<()> {
    if text.len() <= Spec::MAX_BYTES {
        return Ok(());
    }
    let cause = format!("the spec is larger than the limit of {}", units::bytes(Spec::MAX_BYTES));
    Err(Diagnostic::new(cause, "shorten its lists: a folder or a glob can stand for many files"))
}

pub(super) fn read(text: &str) -> Result<Spec, SpannedError> {
    let extensions = Extensions::IMPLICIT_SOME | Extensions::UNWRAP_VARIANT_NEWTYPES;
    ron::Options::default().with_default_extension(extensions).from_str(text)
}

pub(super) fn explain(error: &SpannedError, before: &str) -> Diagnostic {
    let unknown = |what: &str, found: &str, expected: &[&str]| {
        let all = expected.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        let remedy = match nearest(found, expected.iter().copied()) {
            Some(name) => format!("did you mean `{name}`? The {what}s here are {all}"),
            None => format!("the {what}s here are {all}"),
        };
        Diagnostic::new(format!("unknown {what} `{found}`"), remedy)
    };
    match (&error.code, TAKE_SETTINGS.iter().find(|name| before.ends_with(**name))) {
        (Error::NoSuchStructField { expected, found, .. }, _) => unknown("field", found, expected),
        (Error::NoSuchEnumVariant { expected, found, .. }, _) => unknown("choice", found, expected),
        (Error::MissingStructField { field, .. }, _) => {
            Diagnostic::new(format!("the field `{field}` is missing"), format!("add it; {SHAPE}"))
        }
        (Error::DuplicateStructField { field, .. }, _) => {
            Diagnostic::new(format!("the field `{field}` is given twice"), "keep one of the two")
        }
        (_, Some(name)) => Diagnostic::new(format!("`{name}` needs parentheses"), format!("write `{name}()`")),
        (Error::Eof, _) => Diagnostic::new("the spec ends too early", format!("close every parenthesis; {SHAPE}")),
        (Error::ExpectedIdentifier, _) => Diagnostic::new(
            "expected the name of a field or a choice",
            "write names without quotes, as in `precision: Bf16`; comments start with `//`",
        ),
        (code, _) => Diagnostic::new(format!("cannot read the spec: {code}"), SHAPE),
    }
}

/// Bytes in a size such as `20GiB` or `512 MB`.
pub fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
    let unit = unit.trim().to_ascii_lowercase();
    let power = ["b", "k", "m", "g", "t"].iter().position(|prefix| unit.starts_with(prefix))?;
    let base: u64 = match &unit[1..] {
        "" if power == 0 => 1,
        "ib" if power > 0 => 1024,
        "b" if power > 0 => 1000,
        _ => return None,
    };
    let bytes = number.trim().parse::<f64>().ok()? * base.pow(power as u32) as f64;
    (1.0..1e18).contains(&bytes).then_some(bytes as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_an_unambiguous_unit() {
        let sizes = ["20GiB", "1.5 kb", "16KiB", "7B", "20", "20G", "-1GiB", "GiB"].map(parse_size);
        assert_eq!(sizes, [Some(20 << 30), Some(1500), Some(16384), Some(7), None, None, None, None]);
    }
}
