//! Typed access to `config.json`. A key that is null counts as absent, as in `transformers`.

use ftc_ir::{Diagnostic, Result, python_json};
use serde_json::{Map, Value};

use super::wrapper::{TEXT_CONFIG, Wrapper};

const RESTORE: &str = "correct it, or restore the model's original config.json";

#[derive(Clone, Debug)]
pub struct Config {
    keys: Map<String, Value>,
    file: String,
    synonyms: &'static [(&'static str, &'static str)],
    /// The multimodal model whose `text_config` this is.
    pub(super) wrapper: Option<&'static Wrapper>,
}

impl Config {
    /// Far above any real model's width, and low enough that no product of sizes overflows.
    pub(super) const MAX_WIDTH: usize = 1 << 20;
    pub(super) const MAX_LAYERS: usize = 2048;
    const MAX_VOCABULARY: usize = 1 << 22;

    /// `file` names the text in errors.
    pub fn parse(text: &str, file: &str) -> Result<Self> {
        let text = python_json::to_standard(text.trim_start_matches('\u{feff}'));
        let keys = serde_json::from_str(&text).map_err(|error| {
            // `serde_json` has no other way to tell.
            let cause = match error.to_string().starts_with("recursion limit") {
                true => "the model's config is nested more than 127 levels deep".to_owned(),
                false => format!("the model's config is not a whole JSON object: {error}"),
            };
            Diagnostic::new(cause, RESTORE).at(format!("{file}:{}", error.line().max(1)))
        })?;
        Ok(Self { keys, file: file.to_owned(), synonyms: &[], wrapper: None })
    }

    /// Fills in the keys that are missing from `defaults`, a JSON object. A key that is null stays so.
    pub(super) fn with_defaults(&self, defaults: &str) -> Self {
        let mut keys: Map<_, _> = serde_json::from_str(defaults).expect("a family's defaults are a JSON object");
        keys.extend(self.keys.clone());
        Self { keys, file: self.file.clone(), ..*self }
    }

    /// With one key replaced. A null stands for none.
    pub(super) fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut config = self.clone();
        config.keys.insert(key.to_owned(), value.into());
        config
    }

    /// With a default, in JSON, that takes the place of a null too.
    pub(super) fn or(&self, key: &str, default: &str) -> Self {
        let default = || serde_json::from_str::<Value>(default).expect("a family's default is JSON");
        if self.has(key) { self.clone() } else { self.with(key, default()) }
    }

    /// With all the keys of `other` in place of its own.
    pub(super) fn overlaid(&self, other: &Self) -> Self {
        let mut config = self.clone();
        config.keys.extend(other.keys.clone());
        config
    }

    /// Pairs each usual key with the family's own, which is read where the usual one is absent.
    pub(super) fn with_synonyms(self, synonyms: &'static [(&'static str, &'static str)]) -> Self {
        Self { synonyms, ..self }
    }

    fn spelling<'a>(&self, key: &'a str) -> &'a str {
        self.synonyms.iter().find(|(usual, _)| *usual == key && !self.has(key)).map_or(key, |(_, own)| own)
    }

    pub fn vocabulary(&self) -> Result<Option<usize>> {
        self.table(TEXT_CONFIG)?.as_ref().unwrap_or(self).size("vocab_size", Self::MAX_VOCABULARY)
    }

    /// The longest sequence that the model was made for.
    pub fn position_limit(&self) -> Result<Option<usize>> {
        if let Some(text) = self.table(TEXT_CONFIG)? {
            return text.position_limit();
        }
        let key =
            ["max_position_embeddings", "n_positions", "max_sequence_length"].into_iter().find(|key| self.has(key));
        key.map_or(Ok(None), |key| self.size(key, usize::MAX))
    }

    pub(super) fn fault(&self, cause: impl Into<String>, remedy: impl Into<String>) -> Diagnostic {
        Diagnostic::new(cause, remedy).at(&self.file)
    }

    /// Refuses sizes that do not fit together.
    pub(super) fn require(&self, holds: bool, otherwise: impl Into<String>) -> Result<()> {
        if holds { Ok(()) } else { Err(self.fault(otherwise, RESTORE)) }
    }

    /// Refuses a variant of a family, which `what` names.
    pub(super) fn refuse(&self, asked: bool, what: &str) -> Result<()> {
        if asked { Err(self.fault(format!("ftc cannot train {what}"), "use another model")) } else { Ok(()) }
    }

    /// Reads a key that must have a value.
    pub(super) fn needed<T>(&self, key: &str, read: impl Fn(&str) -> Result<Option<T>>) -> Result<T> {
        read(key)?.ok_or_else(|| self.fault(format!("`{}` has no value", self.spelling(key)), RESTORE))
    }

    pub(super) fn width(&self, key: &str) -> Result<usize> {
        self.needed(key, |key| self.size(key, Self::MAX_WIDTH))
    }

    /// A size that a model may well have above `most`, though ftc cannot.
    pub(super) fn limited(&self, key: &str, most: usize) -> Result<usize> {
        let size = self.width(key)?;
        self.refuse(size > most, &format!("a model whose `{key}` is {size}, which is above {most}"))?;
        Ok(size)
    }

    pub(super) fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    /// A list that gives each layer one of two kinds. Returns whether each has the second.
    pub(super) fn layer_kinds(&self, key: &str, depth: usize, [first, second]: [&str; 2]) -> Result<Option<Vec<bool>>> {
        self.read(key, &format!("\"{first}\" or \"{second}\" for each of {depth} layers"), |value| {
            let kinds = value.as_array().filter(|kinds| kinds.len() == depth)?;
            kinds.iter().map(|kind| (kind == first || kind == second).then(|| kind == second)).collect()
        })
    }

    /// A list that says whether each layer has attention or a recurrence, in today's words or the older ones.
    pub(super) fn mixer_kinds(&self, key: &str, depth: usize) -> Result<Option<Vec<bool>>> {
        let older = || self.layer_kinds(key, depth, ["mamba", "attention"]).ok().flatten();
        self.layer_kinds(key, depth, ["linear_attention", "full_attention"])
            .or_else(|fault| older().map(Some).ok_or(fault))
    }

    /// Each layer's window. `slides` says which layers have one, unless `layer_types` does.
    pub(super) fn windows(&self, depth: usize, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let listed = self.layer_kinds("layer_types", depth, ["full_attention", "sliding_attention"])?;
        let window = || self.needed("sliding_window", |key| self.size(key, usize::MAX));
        let sliding = listed.unwrap_or_else(|| (0..depth).map(slides).collect());
        sliding.into_iter().map(|sliding| sliding.then(window).transpose()).collect()
    }

    /// A number of things, which may be none.
    pub(super) fn count(&self, key: &str, most: usize) -> Result<usize> {
        let wanted = format!("a whole number from 0 to {most}");
        let count = self.read(key, &wanted, |value| usize::try_from(value.as_u64()?).ok().filter(|it| *it <= most))?;
        Ok(count.unwrap_or(0))
    }

    /// The layers that a list names by number.
    pub(super) fn layer_numbers(&self, key: &str) -> Result<Option<Vec<i64>>> {
        self.read(key, "a list of layers' numbers", |value| value.as_array()?.iter().map(Value::as_i64).collect())
    }

    pub(super) fn factor(&self, key: &str) -> Result<f64> {
        self.needed(key, |key| self.positive(key))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.keys.keys().map(String::as_str)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.keys.get(key).is_some_and(|value| !value.is_null())
    }

    pub(super) fn read<'a, T>(
        &'a self,
        key: &str,
        wanted: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let key = self.spelling(key);
        let Some(value) = self.keys.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
        convert(value).map(Some).ok_or_else(|| self.fault(format!("`{key}` is {value}, not {wanted}"), RESTORE))
    }

    pub(super) fn size(&self, key: &str, most: usize) -> Result<Option<usize>> {
        let wanted = format!("a whole number from 1 to {most}");
        self.read(key, &wanted, |value| usize::try_from(value.as_u64()?).ok().filter(|size| (1..=most).contains(size)))
    }

    pub(super) fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|number| (1e-37..1e37).contains(number)))
    }

    /// A dropout rate, which is 0 if absent.
    pub(super) fn rate(&self, key: &str) -> Result<f64> {
        let wanted = "a number of at least 0 and below 1";
        let rate =
            self.read(key, wanted, |value| value.as_f64().filter(|rate| (0.0..1.0).contains(&(*rate as f32))))?;
        Ok(rate.unwrap_or(0.0))
    }

    pub(super) fn number(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number", Value::as_f64)
    }

    pub(super) fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.read(key, "a string", Value::as_str)
    }

    pub(super) fn table(&self, key: &str) -> Result<Option<Self>> {
        let keys = self.read(key, "an object", Value::as_object)?.filter(|keys| !keys.is_empty());
        Ok(keys.map(|keys| Self { keys: keys.clone(), file: self.file.clone(), ..*self }))
    }
}

impl From<Config> for Value {
    fn from(config: Config) -> Self {
        config.keys.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_infinity_is_an_error_only_where_it_is_read() {
        let config =
            Config::parse(r#"{"limit": [0.0, Infinity], "eps": NaN, "vocab_size": 7}"#, "config.json").unwrap();
        assert_eq!(config.vocabulary(), Ok(Some(7)));
        assert!(config.positive("eps").unwrap_err().cause.contains("NaN"));
    }
}
