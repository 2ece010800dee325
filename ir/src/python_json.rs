//! The JSON of Python's `json` module, which has the bare words `NaN`, `Infinity` and `-Infinity` for numbers.

use std::borrow::Cow;

const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Standard JSON, in which each such number is a string like `"float('NaN')"`. Lines keep their numbers.
pub fn to_standard(text: &str) -> Cow<'_, str> {
    replace_words(text, stand_in)
}

/// Undoes [`to_standard`] in JSON that has a space before each value, as pretty-printed JSON does.
pub fn from_standard(text: String) -> String {
    WORDS.iter().fold(text, |text, word| text.replace(&format!(" {}", stand_in(word)), &format!(" {word}")))
}

/// Puts `replacement(word)` in the place of each of the words, but not within strings.
pub fn replace_words(text: &str, replacement: impl Fn(&str) -> String) -> Cow<'_, str> {
    if !WORDS.iter().any(|word| text.contains(word)) {
        return text.into();
    }
    let (mut standard, mut copied, mut at, mut is_quoted) = (String::new(), 0, 0, false);
    while let Some(rest @ [byte, ..]) = text.as_bytes().get(at..) {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => at += 1,
            _ if is_quoted => {}
            _ => {
                if let Some(word) = WORDS.iter().find(|word| rest.starts_with(word.as_bytes())) {
                    standard.extend([&text[copied..at], &replacement(word)]);
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
        }
        at += 1;
    }
    (standard + &text[copied..]).into()
}

fn stand_in(word: &str) -> String {
    format!("\"float('{word}')\"")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn bare_words_come_back_and_strings_stay() {
        let text = "{\n  \"é \\\" NaN\\\\\": [\n    NaN,\n    -Infinity\n  ],\n  \"Infinity\": Infinity\n}";
        let value: Value = serde_json::from_str(&to_standard(text)).unwrap();
        assert_eq!(value["é \" NaN\\"], json!(["float('NaN')", "float('-Infinity')"]));
        assert_eq!(from_standard(format!("{value:#}")), text);
    }
}
