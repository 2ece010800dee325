//! Scans a spec's text for its comments and its fields' places, of which `ron` keeps no trace.

use std::ops::Range;

/// The text cut into comments, quoted values, names and single other characters.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let length = match rest.chars().next()? {
            '/' if rest.starts_with("//") => rest.find('\n').unwrap_or(rest.len()),
            '/' if rest.starts_with("/*") => block_comment_length(rest),
            quote @ ('"' | '\'') => quoted_length(rest, quote),
            'r' if rest[1..].trim_start_matches('#').starts_with('"') => raw_string_length(rest),
            first if first.is_ascii_alphabetic() => {
                rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len())
            }
            first => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(length);
        Some(token)
    })
}

/// Such comments nest.
fn block_comment_length(text: &str) -> usize {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 && at < text.len() {
        (depth, at) = match text.as_bytes()[at..] {
            [b'/', b'*', ..] => (depth + 1, at + 2),
            [b'*', b'/', ..] => (depth - 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    at
}

fn quoted_length(text: &str, quote: char) -> usize {
    let mut escaped = true;
    let closes = |c: char| {
        let closing = c == quote && !escaped;
        escaped = c == '\\' && !escaped;
        closing
    };
    text.find(closes).map_or(text.len(), |at| at + 1)
}

fn raw_string_length(text: &str) -> usize {
    let quote = text.find('"').unwrap_or(0);
    let closing = format!("\"{}", &text[1..quote]);
    text[quote + 1..].find(&closing).map_or(text.len(), |at| quote + 1 + at + closing.len())
}

fn is_comment(token: &str) -> bool {
    token.starts_with("//") || token.starts_with("/*")
}

fn is_space(token: &str) -> bool {
    token.trim().is_empty()
}

/// Comments hold notes and keys that are not meant for a plan or a model card. Lines that held nothing else go too.
pub fn without_comments(text: &str) -> String {
    let (mut kept, mut had_comment) = (String::new(), false);
    for token in tokens(text.trim_start_matches('\u{feff}')) {
        if is_comment(token) {
            kept.truncate(kept.trim_end_matches([' ', '\t']).len());
            had_comment = true;
        } else if !(token == "\n" && std::mem::take(&mut had_comment) && (kept.is_empty() || kept.ends_with('\n'))) {
            kept += token;
        }
    }
    kept
}

/// A value without its comments, white space and trailing commas.
pub(super) fn compact(value: &str) -> String {
    let mut kept = String::new();
    for token in tokens(value).filter(|token| !is_comment(token) && !is_space(token)) {
        if matches!(token, ")" | "]" | "}") && kept.ends_with(',') {
            kept.pop();
        }
        kept += token;
    }
    kept
}

/// The line, from 1, and the bytes that name a field such as `train.optimizer.lr`, or else the nearest table around it.
pub fn locate(text: &str, field: &str) -> Option<(usize, Range<usize>)> {
    let wanted: Vec<&str> = field.split('.').collect();
    let (mut path, mut best) = (Vec::new(), (0, None));
    let (mut at, mut name) = (0, ("", 0));
    for token in tokens(text) {
        match (token, path.last_mut()) {
            ("(", _) => path.push(""),
            (")", _) => _ = path.pop(),
            (":", Some(key)) if name.0.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                *key = name.0;
                if wanted.starts_with(&path) && path.len() > best.0 {
                    best = (path.len(), Some(name.1..name.1 + name.0.len()));
                }
            }
            _ if !is_comment(token) && !is_space(token) => name = (token, at),
            _ => {}
        }
        at += token.len();
    }
    best.1.map(|span| (1 + text[..span.start].matches('\n').count(), span))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_go_and_strings_that_look_like_them_stay() {
        let text = "// key\nSpec( // key\n  /* key /* key */ key */\n  a: \"http://x/*\", b: r#\"\" // y\"#, /* key */ c: 1)\n";
        assert_eq!(without_comments(text), "Spec(\n  a: \"http://x/*\", b: r#\"\" // y\"#, c: 1)\n");
        assert_eq!(compact("[ \"a b\", // key\n ]"), "[\"a b\"]");
    }

    #[test]
    fn fields_are_found_past_strings_and_comments() {
        let text = "Spec(\n// train: (\nmodel: (source: \"a\\\") train: (\"),\ntrain: (\noptimizer: AdamW(\nlr: 0)))";
        let find = |field| locate(text, field).map(|(line, span)| (line, &text[span]));
        let places = ["train.optimizer.lr", "train.clip", "model.source", "data.source"].map(find);
        assert_eq!(places, [Some((6, "lr")), Some((4, "train")), Some((3, "source")), None]);
    }
}
