//! The records of a spec's data, as the model will see them.

use std::ops::ControlFlow;

use ftc_formats::data::{self, Encoded, IGNORE};
use ftc_formats::text::{self, TextCodec};
use ftc_ir::Result;

use crate::internal::Observer;
use crate::spec::BaseModel;
use crate::{Error, Event, Spec};

/// One tokenized record, or one response of a ranked record behind its prompt.
pub struct Record<'a> {
    encoded: Encoded,
    score: f32,
    codec: &'a dyn Fn() -> Option<&'a TextCodec>,
}

impl Record<'_> {
    /// The tokens.
    pub fn ids(&self) -> &[u32] {
        &self.encoded.ids
    }

    /// For each token, what is trained at its place, if anything.
    pub fn labels(&self) -> impl Iterator<Item = Option<u32>> {
        self.encoded.labels.iter().map(|label| Some(*label).filter(|label| *label != IGNORE))
    }

    /// A response's score. A chosen answer has 1, and all else that has none 0.
    pub const fn score(&self) -> f32 {
        self.score
    }

    /// The record cut into stretches, each with whether it is trained. With no tokenizer, the text is the ids.
    pub fn spans(&self) -> Result<Vec<(String, bool)>> {
        let (mut spans, mut end, mut shown) = (Vec::new(), 0, String::new());
        for run in self.encoded.labels.chunk_by(|a, b| (*a == IGNORE) == (*b == IGNORE)) {
            end += run.len();
            // A tokenizer may spell a token differently at the start of a text, so each stretch is decoded in context.
            let through = match (self.codec)() {
                Some(codec) => codec.decode_verbatim(&self.ids()[..end])?,
                None => self.ids()[..end].iter().map(|id| format!("{id} ")).collect(),
            };
            let common =
                shown.chars().zip(through.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
            spans.push((through[common..].to_owned(), run[0] != IGNORE));
            shown = through;
        }
        Ok(spans)
    }
}

impl Spec {
    /// Shows `each` the records of `data.source` in file order, before packing, until it breaks. It gets one
    /// [`Record`] at a time, or for a ranking objective all the responses to one prompt.
    ///
    /// This needs only the model's config and tokenizer, of any family. `observer` gets the progress and, if all
    /// records were read, the warnings about them.
    #[doc(hidden)]
    pub fn records(
        &self,
        observer: Observer,
        mut each: impl FnMut(&[Record]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut stopped = false;
        let result = self.model().and_then(|BaseModel { files: model, config, .. }| {
            let recipe = self.settings.data_recipe(&config)?;
            let loaded = std::cell::OnceCell::new();
            let load = || TextCodec::of(&model, &self.root, &recipe).ok();
            let codec = || loaded.get_or_init(load).as_ref();
            let grown = |stored| text::new_rows(&model, stored).map(|new| new.ids.end.max(stored));
            let vocabulary = config.vocabulary()?.map(grown).transpose()?;
            let progress = |progress: ftc_formats::Progress| observer(progress.into());
            data::encode(&self.root, &recipe, &model, vocabulary, &progress, &mut |example| {
                let records = example.into_iter().map(|(encoded, score)| Record { encoded, score, codec: &codec });
                stopped = each(&records.collect::<Vec<_>>())?.is_break();
                if stopped { Err(Error::bug("the caller stopped reading")) } else { Ok(()) }
            })
        });
        let warn = |warnings: Vec<Error>| warnings.into_iter().map(Event::Warning).for_each(observer);
        if stopped { Ok(()) } else { result.map(warn).map_err(|error| self.place(error)) }
    }
}
