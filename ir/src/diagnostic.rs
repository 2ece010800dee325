//! The one error type: what is wrong, where, and what to do about it.

use std::fmt;
use std::path::Path;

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
    /// The line of the spec that `place` names.
    #[doc(hidden)]
    #[serde(skip)]
    pub line: Option<Box<str>>,
}

impl Diagnostic {
    #[doc(hidden)]
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into(), place: None, field: None, line: None }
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

    /// Shows line `number`, from 1, of `text` below the place.
    #[doc(hidden)]
    #[must_use]
    pub fn showing(mut self, text: &str, number: usize) -> Self {
        const WIDTH: usize = 160;
        let line = text.lines().nth(number.saturating_sub(1)).map(str::trim).filter(|line| !line.is_empty());
        self.line = line.map(|line| match line.char_indices().nth(WIDTH) {
            Some((end, _)) => format!("{}…", &line[..end]).into(),
            None => line.into(),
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
        if let Some(line) = &self.line {
            write!(f, "\n   |  {}", printable(line))?;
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
