//! How a job's files become tokens, and what reading them found.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overlong {
    /// A text goes on in the next sequence. Another record is truncated if the spec sets `max_len`, and else refused.
    Split,
    Truncate,
    Drop,
    Error,
}

/// What a record of a `.txt` file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TextFiles {
    /// The file, with its line ends.
    Whole,
    /// Each line that is not blank.
    Lines,
}

/// How a prompt and an answer that are both text reach the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PromptFormat {
    /// As one exchange of a chat, if there is a template and the prompt does not hold its markers.
    Auto,
    /// One after the other, as they are.
    Plain,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TrainOn {
    #[default]
    Response,
    /// Of a chat, each message's text and its end of turn, but no header. Of another record, all.
    Messages,
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EvalRecords {
    None,
    Sources(Vec<Source>),
    /// This share of the training sources' records, drawn by `seed` and not trained on.
    Fraction {
        share: f64,
        seed: u64,
    },
}

/// What the objective wants of a record. A record's responses go through a pass together, as one sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Responses {
    #[default]
    One,
    /// A chosen and a rejected one.
    Pair,
    /// From two to `most`, with scores.
    Ranked { most: usize },
    /// One, with a score of 1 if it is desirable and else 0.
    Labelled,
    /// None: the record is a prompt, to which the model writes a `group` of replies.
    Sampled { group: usize, max_tokens: usize, needs_answer: bool },
}

impl Responses {
    pub const fn most(self) -> usize {
        match self {
            Self::One | Self::Labelled => 1,
            Self::Pair => 2,
            Self::Ranked { most } | Self::Sampled { group: most, .. } => most,
        }
    }

    /// The tokens that the model may add to a record.
    pub const fn sampled_tokens(self) -> usize {
        if let Self::Sampled { max_tokens, .. } = self { max_tokens } else { 0 }
    }
}

/// How files become sequences of tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataRecipe {
    pub sources: Vec<Source>,
    /// The configuration of those sources that have several.
    pub config: Option<String>,
    /// Such as `train`, `train[:10%]` or `a+b`.
    pub split: String,
    pub eval: EvalRecords,
    /// The split of the evaluation sources, if the spec names one.
    pub eval_split: Option<String>,
    /// Renames, from a key in the file to the key that it stands for.
    pub columns: BTreeMap<String, String>,
    /// Keys to write, each with a Jinja template of the record's others.
    pub format: BTreeMap<String, String>,
    /// Keys that are then left unread.
    pub ignore: Vec<String>,
    /// Records of fewer tokens are left out.
    pub min_len: usize,
    /// Whether a record that repeats an earlier one is left out.
    pub deduplicate: bool,
    /// The label of the text files' encoding, where that is not Unicode.
    pub encoding: Option<String>,
    pub text_files: TextFiles,
    pub drop_system: bool,
    /// The tokens in a pack or in a part of a split text, and in any sequence of a plan compiled without its data.
    pub max_len: usize,
    /// Where the spec sets no `max_len`, the model's limit, up to which records stay whole.
    pub whole_up_to: Option<usize>,
    pub overlong: Overlong,
    pub packing: bool,
    pub train_on: TrainOn,
    /// Jinja text, the path of a `.jinja` file, the name of a common format, or `none`.
    pub chat_template: Option<String>,
    /// Variables of the template, each as JSON text.
    pub template_arguments: BTreeMap<String, String>,
    pub prompt_format: PromptFormat,
    pub responses: Responses,
}

impl DataRecipe {
    /// The most tokens in a record that is not split.
    pub fn record_limit(&self) -> usize {
        self.whole_up_to.unwrap_or(self.max_len)
    }

    /// The positions that a plan provides for: `max_len`, or those of a longer record that stays whole; and a reply's.
    pub fn positions(&self, facts: Option<&DataFacts>) -> usize {
        let splits = facts.into_iter().flat_map(|facts| std::iter::once(&facts.train).chain(&facts.eval));
        splits
            .map(|split| split.lengths.longest)
            .fold(self.max_len, usize::max)
            .saturating_add(self.responses.sampled_tokens())
    }

    /// The most tokens that one sequence of `split` brings to a pass, or one of any data. `max_len` bounds each response
    /// with its prompt.
    pub fn sequence_tokens(&self, split: Option<&SplitFacts>, shares_prompts: bool) -> usize {
        let longest = split.map_or(self.max_len, |split| split.longest);
        match (self.responses, split) {
            // The prompt's last token predicts, so each reply has its own copy.
            (Responses::Sampled { group, max_tokens, .. }, _) if shares_prompts => {
                longest.saturating_add(group.saturating_mul(max_tokens.saturating_add(1)))
            }
            (Responses::Sampled { group, max_tokens, .. }, _) => {
                group.saturating_mul(longest.saturating_add(max_tokens))
            }
            // KTO also scores each prompt with another record's response.
            (Responses::Labelled, _) => longest.saturating_mul(2).min(longest.max(self.max_len)),
            (responses, None) => self.max_len.saturating_mul(responses.most()),
            (_, Some(split)) => split.longest_shared.filter(|_| shares_prompts).unwrap_or(longest),
        }
    }

    /// The same for the training and for the evaluation records.
    pub fn sequence_tokens_of(&self, facts: Option<&DataFacts>, shares_prompts: bool) -> [usize; 2] {
        let tokens = |split: Option<&SplitFacts>| self.sequence_tokens(split, shares_prompts);
        let of_eval = |facts: &DataFacts| facts.eval.as_ref().map_or(0, |eval| tokens(Some(eval)));
        [tokens(facts.map(|facts| &facts.train)), facts.map_or(tokens(None), of_eval)]
    }
}

/// The tokens in one record, after truncation. Each response of a ranked record counts on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lengths {
    pub shortest: usize,
    pub median: usize,
    pub percentile_95: usize,
    pub longest: usize,
}

/// Counts over the training or the evaluation records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SplitFacts {
    /// Records kept.
    pub records: usize,
    /// Packs; or with no packing, records and the parts of those that were split.
    pub sequences: usize,
    /// Tokens in the longest sequence.
    pub longest: usize,
    /// The same where responses share their prompt, if that is less.
    #[serde(default)]
    pub longest_shared: Option<usize>,
    pub lengths: Lengths,
    pub tokens: usize,
    /// The share of its sources' tokens that lie in a prefix which a record has in common with one just before it.
    #[serde(default)]
    pub repeated_percent: usize,
    /// Tokens that are predicted and count in the loss.
    pub trained_tokens: usize,
    pub truncated: usize,
    /// Tokens that truncation cut off, and those of the records that were dropped for their length.
    #[serde(default)]
    pub lost_tokens: usize,
    pub dropped: usize,
    /// Records kept that have no trained token.
    pub untrained: usize,
}

/// What reading the data found. A migration reads it from earlier plans, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataFacts {
    /// Of the tokens, the labels and their order, so it is the same wherever the files lie.
    pub fingerprint: String,
    pub train: SplitFacts,
    pub eval: Option<SplitFacts>,
    /// A bound on the host memory that tokenizing and streaming this data take.
    pub reader_bytes: usize,
    /// For each source on the hub, `id@commit` of what was read.
    pub pinned: BTreeMap<String, String>,
    /// Whether any record went through the chat template, or holds its markers.
    #[serde(default)]
    pub chats: bool,
    /// Keys that records have and that were not read.
    #[serde(default)]
    pub unread_keys: Vec<String>,
}

impl DataFacts {
    /// With the longest sequences as the recipe's `max_len` would leave them.
    pub fn cut_to(&self, recipe: &DataRecipe) -> Self {
        let mut cut = self.clone();
        for split in std::iter::once(&mut cut.train).chain(&mut cut.eval) {
            split.longest = split.longest.min(recipe.max_len.saturating_mul(recipe.responses.most()));
            split.longest_shared = split.longest_shared.filter(|shared| *shared < split.longest);
            split.lengths.longest = split.lengths.longest.min(recipe.max_len);
        }
        cut
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Data {
    pub recipe: DataRecipe,
    /// `None` in a plan compiled without its data, which is sized for `max_len`.
    pub facts: Option<DataFacts>,
}

impl Data {
    /// The recipe, with each source on the hub at the commit that the plan was compiled from, and with no record
    /// longer than the plan has room for.
    pub fn pinned_recipe(&self) -> DataRecipe {
        let mut recipe = self.recipe.clone();
        if self.facts.is_none() {
            recipe.whole_up_to = recipe.whole_up_to.and(Some(recipe.max_len));
        }
        let eval = match &mut recipe.eval {
            EvalRecords::Sources(sources) => sources.as_mut_slice(),
            EvalRecords::None | EvalRecords::Fraction { .. } => &mut [],
        };
        for source in recipe.sources.iter_mut().chain(eval) {
            if let Some(pinned) = self.facts.as_ref().and_then(|facts| facts.pinned.get(&source.path)) {
                source.path.clone_from(pinned);
            }
        }
        recipe
    }
}
