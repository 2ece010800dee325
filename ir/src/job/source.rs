//! One entry of `data.source` or `data.eval_source`.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::PromptFormat;

/// A file, a pattern, a folder or a hub data set. Each setting that it has takes the place of the recipe's.
///
/// One with no settings is written as its path alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Source {
    pub path: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// Names or patterns within a folder or a hub data set. They make up its one split, `train`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<BTreeMap<String, String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<BTreeMap<String, String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ignore: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_format: Option<PromptFormat>,
    /// An epoch holds this many times its records.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
}

impl Source {
    pub const MAX_WEIGHT: f64 = 1000.0;

    /// The training sources, as those of `data.eval_split`.
    pub fn for_evaluation(sources: &[Self]) -> Vec<Self> {
        let mut distinct = Vec::new();
        for source in sources.iter().map(|source| Self { split: None, weight: None, ..source.clone() }) {
            if !distinct.contains(&source) {
                distinct.push(source);
            }
        }
        distinct
    }
}

impl From<&str> for Source {
    fn from(path: &str) -> Self {
        Self { path: path.to_owned(), ..Self::default() }
    }
}

impl Serialize for Source {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self == Self::from(self.path.as_str()) {
            true => serializer.serialize_str(&self.path),
            false => Self::serialize(self, serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct PathOrTable;

        impl<'de> Visitor<'de> for PathOrTable {
            type Value = Source;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a path in quotes, or `(path: \"…\")` with its settings")
            }

            fn visit_str<E>(self, path: &str) -> Result<Source, E> {
                Ok(path.into())
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Source, A::Error> {
                Source::deserialize(MapAccessDeserializer::new(table))
            }
        }

        deserializer.deserialize_any(PathOrTable)
    }
}
