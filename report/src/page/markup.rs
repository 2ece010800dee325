//! HTML that is safe by construction: only the literal templates of [`html!`] are markup, and all else is escaped.

use std::fmt::{self, Write};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Html(String);

/// Like `format!`, with every argument rendered. `concat!` keeps a template from capturing variables by itself.
macro_rules! html {
    ($template:expr $(, $argument:expr)* $(,)?) => {
        $crate::page::markup::Html::from_template(format_args!(
            concat!($template) $(, $crate::page::markup::Rendered(&$argument))*
        ))
    };
}
pub(super) use html;

impl Html {
    /// For [`html!`] alone.
    pub fn from_template(filled: fmt::Arguments) -> Self {
        Self(filled.to_string())
    }

    pub const STYLE: Markup = Markup(include_str!("style.css"));

    pub fn into_string(self) -> String {
        self.0
    }
}

impl FromIterator<Self> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

/// Markup that is part of the program.
pub(super) struct Markup(&'static str);

pub(super) trait Render {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

pub(super) struct Rendered<'a>(pub &'a dyn Render);

impl fmt::Display for Rendered<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.render(f)
    }
}

impl Render for Html {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Render for Markup {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// Fit for an element's text, and for an attribute in either kind of quotes.
impl Render for str {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.chars().try_for_each(|c| match c {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            c if c.is_control() && !matches!(c, '\n' | '\t') => write!(f, "{}", c.escape_debug()),
            c => f.write_char(c),
        })
    }
}

impl Render for String {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().render(f)
    }
}

impl Render for usize {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

/// A coordinate, to a tenth of a pixel.
impl Render for f64 {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", (self * 10.0).round() / 10.0)
    }
}

impl<T: Render + ?Sized> Render for &T {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).render(f)
    }
}

impl<T: Render> Render for Option<T> {
    fn render(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ref().map_or(Ok(()), |part| part.render(f))
    }
}
