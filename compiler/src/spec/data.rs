//! The spec's `data` table, and the recipe that it stands for.

use std::collections::BTreeMap;
use std::fmt;

use ftc_ir::job::{DataRecipe, EvalRecords, Overlong, PromptFormat, Source, TextFiles, TrainOn};
use ftc_ir::{Diagnostic, Result};
use ron::extensions::Extensions;
use ron::ser::PrettyConfig;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Spec, table};
use crate::model::Config;

const DEFAULT_MAX_LEN: usize = 2048;
pub(super) const MAX_LEN: usize = 1 << 22;

table! {
    Data {
        source: Sources = Sources(Vec::new()),
        config: Option<String> = None,
        drop_system: bool = false,
        columns: BTreeMap<String, String> = BTreeMap::new(),
        format: BTreeMap<String, String> = BTreeMap::new(),
        ignore: Vec<String> = Vec::new(),
        min_len: usize = 0,
        deduplicate: bool = false,
        encoding: Option<String> = None,
        text_files: TextFiles = TextFiles::Whole,
        split: String = "train".to_owned(),
        eval_split: Option<String> = None,
        eval_source: Option<Sources> = None,
        eval_fraction: Option<f64> = None,
        max_len: Option<usize> = None,
        overlong: Overlong = Overlong::Split,
        packing: bool = false,
        shuffle: bool = true,
        train_on: TrainOn = TrainOn::Response,
        chat_template: Option<String> = None,
        template_arguments: BTreeMap<String, serde_json::Value> = BTreeMap::new(),
        prompt_format: PromptFormat = PromptFormat::Auto,
        candidates: Option<usize> = None,
    }
}

/// One source, or a list of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Sources(pub Vec<Source>);

impl Sources {
    /// As a spec has them.
    pub fn to_ron(&self) -> String {
        let options = ron::Options::default().with_default_extension(Extensions::IMPLICIT_SOME);
        let line = PrettyConfig::new().compact_structs(true).compact_arrays(true).compact_maps(true);
        let text = match &self.0[..] {
            [only] => options.to_string_pretty(only, line),
            all => options.to_string_pretty(all, line),
        };
        text.expect("texts and numbers have a form in RON")
    }
}

impl<'de> Deserialize<'de> for Sources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;

        impl<'de> Visitor<'de> for OneOrMany {
            type Value = Sources;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a path in quotes, `(path: \"…\")` with its settings, or a list of those")
            }

            fn visit_str<E>(self, path: &str) -> Result<Sources, E> {
                Ok(Sources(vec![path.into()]))
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Sources, A::Error> {
                Source::deserialize(MapAccessDeserializer::new(table)).map(|source| Sources(vec![source]))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Sources, A::Error> {
                std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Sources)
            }
        }

        deserializer.deserialize_any(OneOrMany)
    }
}

impl Spec {
    /// Works for a model of any family.
    pub fn data_recipe(&self, config: &Config) -> Result<DataRecipe> {
        let (data, arguments) = (&self.data, self.data.template_arguments.iter());
        let limit = config.position_limit()?.unwrap_or(MAX_LEN).clamp(2, MAX_LEN);
        let responses = self.responses();
        if data.max_len.is_none() && responses.sampled_tokens() > limit - 2 {
            let cause = format!("`max_tokens` leaves a prompt no room in the model's {limit} positions");
            return Err(Diagnostic::new(cause, "lower it").in_field("objective.max_tokens"));
        }
        let limit = limit.saturating_sub(responses.sampled_tokens());
        let keeps_whole = responses.sampled_tokens() > 0 && data.overlong == Overlong::Split;
        Ok(DataRecipe {
            sources: data.source.0.clone(),
            config: data.config.clone(),
            split: data.split.clone(),
            eval_split: data.eval_split.clone(),
            eval: match (&data.eval_source, data.eval_fraction) {
                (Some(sources), _) => EvalRecords::Sources(sources.0.clone()),
                (None, Some(share)) => EvalRecords::Fraction { share, seed: self.train.seed },
                (None, None) if data.eval_split.is_some() => {
                    EvalRecords::Sources(Source::for_evaluation(&data.source.0))
                }
                (None, None) => EvalRecords::None,
            },
            columns: data.columns.clone(),
            format: data.format.clone(),
            ignore: data.ignore.clone(),
            min_len: data.min_len,
            deduplicate: data.deduplicate,
            encoding: data.encoding.clone(),
            text_files: data.text_files,
            drop_system: data.drop_system,
            max_len: data.max_len.unwrap_or(DEFAULT_MAX_LEN.min(limit)),
            whole_up_to: data.max_len.is_none().then_some(limit),
            overlong: if keeps_whole { Overlong::Error } else { data.overlong },
            packing: data.packing,
            train_on: data.train_on,
            chat_template: data.chat_template.clone(),
            template_arguments: arguments.map(|(name, value)| (name.clone(), value.to_string())).collect(),
            prompt_format: data.prompt_format,
            responses,
        })
    }
}
