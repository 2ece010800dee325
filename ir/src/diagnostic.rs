//! The one error type: what is wrong, where, and what to do about it.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::{Deserialize, Serialize};

pub type Result<T, E = Diagnostic> = std::result::Result<T, E>;

/// A problem with the spec, model, data, plan or machine, and its remedy.
///
/// Its words are for a person, and may change between versions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Diagnostic {
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    pub remedy: String,
    /// A file, with its line or record where there is one.
    pub place: Option<String>,
    /// The spec field at fault, such as `adapter.targets`.
    pub field: Option<String>,
    /// The line of the spec that `place` names, as it is shown.
    #[doc(hidden)]
    #[serde(skip)]
    pub excerpt: Option<Box<str>>,
}

impl Diagnostic {
    #[doc(hidden)]
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into(), place: None, field: None, excerpt: None }
    }

    /// A failed file operation; `action` completes "cannot …".
    #[doc(hidden)]
    pub fn io(action: &str, path: &Path, error: &std::io::Error) -> Self {
        use std::io::ErrorKind::{NotFound, PermissionDenied, QuotaExceeded, StorageFull, UnexpectedEof};
        let remedy = match error.kind() {
            NotFound => "check the path; paths in a spec are relative to the spec's folder",
            PermissionDenied => "give this user access to it, or choose another path",
            StorageFull | QuotaExceeded => "free some disk space, or choose a folder on another disk",
            UnexpectedEof => "the file is cut short; copy or download it again",
            _ => "check the path and the disk that holds it",
        };
        Self::new(format!("cannot {action} {}: {error}", path.display()), remedy)
    }

    /// A fault of ftc's own.
    #[doc(hidden)]
    pub fn bug(cause: impl fmt::Display) -> Self {
        Self::new(format!("internal error: {cause}"), "this is a bug in ftc; please report it with your spec")
    }

    #[doc(hidden)]
    #[must_use]
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.place = Some(place.to_string());
        self
    }

    /// Shows the line of `text` on which `span` ends, with the span underlined.
    #[doc(hidden)]
    #[must_use]
    pub fn showing(mut self, text: &str, span: Range<usize>) -> Self {
        const MOST_MARKED: usize = 60;
        const MOST_SHOWN: usize = 500;
        let start = text[..span.end].rfind('\n').map_or(0, |newline| newline + 1);
        let (before, marked) = text[start..span.end].split_at(span.start.saturating_sub(start));
        // The renderer shortens a line by its width, and not always within the span.
        let before = &before[before.floor_char_boundary(before.len().saturating_sub(MOST_SHOWN))..];
        let marked = &marked[..marked.floor_char_boundary(MOST_MARKED)];
        let after = text[span.start.max(start) + marked.len()..].lines().next().unwrap_or_default();
        // Escapes are longer than what they stand for, so they come before the span is measured.
        let [before, marked, after] = [before, marked, &after[..after.floor_char_boundary(MOST_SHOWN)]].map(printable);
        let annotation = AnnotationKind::Primary.span(before.len()..before.len() + marked.len());
        let line = before + &marked + &after;
        self.excerpt = (!line.trim().is_empty()).then(|| {
            let number = 1 + text[..start].matches('\n').count();
            let snippet = Snippet::source(line).line_start(number).annotation(annotation);
            Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]).into()
        });
        self
    }

    /// Puts `context` and a colon before the cause.
    #[doc(hidden)]
    #[must_use]
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        self.cause = format!("{context}: {}", self.cause);
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_remedy(mut self, remedy: &str) -> Self {
        remedy.clone_into(&mut self.remedy);
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn in_field(mut self, field: &str) -> Self {
        self.field = Some(field.to_owned());
        self
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", printable(&self.cause))?;
        if let Some(place) = self.place.as_ref().or(self.field.as_ref()) {
            write!(f, "\n  --> {}", printable(place))?;
        }
        for line in self.excerpt.iter().flat_map(|excerpt| excerpt.lines()) {
            write!(f, "\n  {line}")?;
        }
        write!(f, "\n  help: {}", printable(&self.remedy).replace('\n', "\n        "))
    }
}

impl std::error::Error for Diagnostic {}

/// `text` with the characters that could drive a terminal spelled out, as JSON spells them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.replace("\r\n", "\n").chars() {
        let reorders = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match reorders || letter.is_control() && !matches!(letter, '\n' | '\t') {
            true => shown += &format!("\\u{:04x}", u32::from(letter)),
            false => shown.push(letter),
        }
    }
    shown
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        // Comparing takes memory for each pair of letters, and such a word could not be alike enough.
        .filter(|candidate| word.chars().count() <= 2 * candidate.chars().count())
        .map(|candidate| (strsim::normalized_damerau_levenshtein(&word, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness >= 0.5)
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt(text: &str, word: &str) -> String {
        let start = text.find(word).unwrap();
        Diagnostic::new("", "").showing(text, start..start + word.len()).excerpt.unwrap().into()
    }

    #[test]
    fn the_underline_stays_in_place_past_escapes_and_wide_letters() {
        let shown = excerpt("a\r\n\"\u{1b}[2J\u{9b}\u{202e}魚\", lr: 0\r\nb", "lr");
        assert_eq!(shown, format!("  |\n2 | \"\\u001b[2J\\u009b\\u202e魚\", lr: 0\n  | {}^^", " ".repeat(27)));
    }

    #[test]
    fn a_long_line_is_cut_around_the_span() {
        for padding in ["a", "é魚 ", "\u{200b}", "\u{1b}", "\t", " "].map(|letters| letters.repeat(10_000)) {
            let text = format!("{padding}lr{padding}");
            for shown in [excerpt(&text, "lr"), excerpt(&text, &format!("lr{padding}"))] {
                assert!(shown.contains("lr") && shown.contains("^^") && shown.len() < 2000, "{shown}");
            }
        }
    }
}
