//! Turns texts, completions and chats into tokens, and says which of them are trained.

use std::collections::BTreeMap;
use std::ops::Range;

use ftc_ir::{Diagnostic, Result};

use super::{Chat, TextCodec};
use crate::headroom;
use crate::panics::tokenizing;

/// The label of a token that is not trained.
pub const IGNORE: u32 = u32::MAX;
/// The address space that the tokenizer may take for a byte of text: about 550 where each is a word, and a margin.
const SPACE_FACTOR: usize = 1024;

/// One record's tokens. `labels[i]` is what the model should predict after `ids[..i]`, so the first is [`IGNORE`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded {
    pub ids: Vec<u32>,
    pub labels: Vec<u32>,
}

impl Encoded {
    pub fn trained(&self) -> usize {
        self.labels.iter().filter(|&&label| label != IGNORE).count()
    }
}

impl TextCodec {
    /// A document, all of it trained.
    pub(crate) fn encode_text(&self, text: &str) -> Result<Encoded> {
        self.closed(self.opened(text)?, 0)
    }

    /// The prompt keeps the tokens that it has alone, which are those that the model is given when it generates.
    pub(crate) fn encode_completion(&self, prompt: &str, completion: &str) -> Result<Encoded> {
        let head = self.opened(prompt)?;
        let joint = self.opened(&format!("{prompt}{completion}"))?;
        let shared = head.iter().zip(&joint).take_while(|(left, right)| left == right).count();
        if shared < head.len() {
            let apart = [head.as_slice(), &self.ids(completion)?].concat();
            // Some tokenizers start every text with a space. Then the token that straddles the two is trained instead.
            if self.decode(&apart)? == self.decode(&joint)? {
                return self.closed(apart, head.len());
            }
        }
        self.closed(joint, shared)
    }

    /// Also gives the added tokens that the template wrote, as opposed to the messages.
    pub(crate) fn encode_chat(&self, chat: &Chat) -> Result<(Encoded, BTreeMap<u32, String>)> {
        let (text, spans) = self.template(chat.tools.is_some())?.render_with_replies(chat)?;
        headroom::check("tokenize", SPACE_FACTOR * text.len())?;
        let encoding = tokenizing(|| self.tokenizer.encode(text.as_str(), false)).map_err(untokenizable)?;
        let skipped = self.surplus_bos(encoding.get_ids());
        let ids = encoding.get_ids()[skipped..].to_vec();
        let label = |(&id, &(start, end)): (&u32, &(usize, usize))| {
            let overlaps = |span: &Range<usize>| {
                // A header's marker may swallow the white space that a reply starts with.
                let is_header = || {
                    self.marker(id).is_some() && text.get(span.start..end).is_some_and(|part| part.trim().is_empty())
                };
                start < span.end && end > span.start && !is_header()
            };
            if spans.iter().any(overlaps) { id } else { IGNORE }
        };
        let labels = ids.iter().zip(&encoding.get_offsets()[skipped..]).map(label).collect();

        let mut written: BTreeMap<_, _> =
            ids.iter().filter_map(|&id| Some((id, self.marker(id)?.to_owned()))).collect();
        let said =
            |token: &str| chat.messages.iter().filter_map(|m| m["content"].as_str()).any(|text| text.contains(token));
        written.retain(|_, token| !said(token));
        Ok((Encoded { ids, labels }, written))
    }

    pub(super) fn ids(&self, text: &str) -> Result<Vec<u32>> {
        headroom::check("tokenize", SPACE_FACTOR * text.len())?;
        Ok(tokenizing(|| self.tokenizer.encode_fast(text, false)).map_err(untokenizable)?.get_ids().to_vec())
    }

    /// The tokens of a text after those that the tokenizer starts every text with, which the text may repeat.
    pub(super) fn opened(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.ids(text)?;
        let mut ids = if ids.starts_with(&self.opening) { ids } else { [self.opening.as_slice(), &ids].concat() };
        ids.drain(..self.surplus_bos(&ids));
        Ok(ids)
    }

    pub(super) fn surplus_bos(&self, ids: &[u32]) -> usize {
        ids.iter().take_while(|&&id| Some(id) == self.bos).count().saturating_sub(1)
    }

    /// Ends `ids` with one EOS, and trains all but the first `untrained` of them.
    fn closed(&self, mut ids: Vec<u32>, untrained: usize) -> Result<Encoded> {
        let eos = self.eos.ok_or_else(|| {
            Diagnostic::new(
                "the model names no token to end a text with",
                "set `eos_token` in its tokenizer_config.json, or `eos_token_id` in its config.json",
            )
        })?;
        if ids[untrained..].last() != Some(&eos) {
            ids.push(eos);
        }
        let mut labels = ids.clone();
        labels[..untrained].fill(IGNORE);
        Ok(Encoded { ids, labels })
    }
}

pub(super) fn untokenizable(error: tokenizers::Error) -> Diagnostic {
    Diagnostic::new(
        format!("the tokenizer fails on this text: {error}"),
        "correct the text, or the model's tokenizer.json",
    )
}
