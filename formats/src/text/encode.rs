//! Turns texts, completions and chats into tokens, and says which of them are trained.

use std::ops::Range;

use ftc_ir::job::TrainOn;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::turns::{Exchange, Rendered};
use super::{Chat, ReplyPart, TextCodec};

/// The label of a token that is not trained.
pub const IGNORE: u32 = u32::MAX;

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

    /// Trains all but the first `untrained` of `ids`.
    fn after(ids: Vec<u32>, untrained: usize) -> Self {
        let mut labels = ids.clone();
        labels[..untrained].fill(IGNORE);
        Self { ids, labels }
    }

    /// Stops training the tokens of one reply that `other` lacks.
    fn mask_difference(&mut self, other: &Self) {
        let start = shared(&self.ids, &other.ids);
        let ends = self.ids[start..].iter().rev().zip(other.ids[start..].iter().rev());
        let end = self.ids.len() - ends.take_while(|(left, right)| left == right).count();
        // Parts that were masked already may lie within the reply, and `other` has its whole extent.
        let is_in_reply = other.labels.get(start).is_some_and(|label| *label != IGNORE);
        let part = self.labels[start..end].iter_mut().skip_while(|label| is_in_reply && **label == IGNORE);
        part.take_while(|label| **label != IGNORE).for_each(|label| *label = IGNORE);
    }
}

pub struct EncodedChat {
    pub sequences: Vec<Encoded>,
    /// Whether tools or calls were written into the messages, as the template has no form for them.
    pub spelled_tools: bool,
}

/// How many tokens both start with.
fn shared(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

impl TextCodec {
    /// A document, all of it trained.
    pub(crate) fn encode_text(&self, text: &str) -> Result<Encoded> {
        self.closed(self.opened(text)?, 0)
    }

    pub(crate) fn encode_completion(&self, prompt: &str, completion: &str) -> Result<Encoded> {
        let (ids, asked) = self.joined(prompt, completion, |text| self.opened(text))?;
        self.closed(ids, asked)
    }

    /// The tokens of both texts, and how many are the prompt's. The prompt keeps the tokens that it has alone, which
    /// are those that the model is given when it generates.
    fn joined(&self, prompt: &str, rest: &str, ids: impl Fn(&str) -> Result<Vec<u32>>) -> Result<(Vec<u32>, usize)> {
        let (head, joint) = (ids(prompt)?, ids(&format!("{prompt}{rest}"))?);
        let asked = shared(&head, &joint);
        if asked < head.len() {
            let apart = [head.as_slice(), &self.ids(rest)?].concat();
            // Some tokenizers start every text with a space. Then the token that straddles the two is trained instead.
            if self.decode(&apart)? == self.decode(&joint)? {
                return Ok((apart, head.len()));
            }
        }
        Ok((joint, asked))
    }

    /// The chat's sequences: one, unless the template rewrites earlier turns so that text of them would be lost.
    /// No token of the chat is trained twice.
    pub(crate) fn encode_chat(&self, chat: &Chat, train_on: TrainOn) -> Result<EncodedChat> {
        let mut encoded = self.encode_unmasked(chat.clone(), train_on)?;
        // A part's tokens are those by which the chat differs from one without it.
        for &(reply, part) in chat.masked.iter().filter(|_| train_on == TrainOn::Response) {
            let mut without = chat.clone();
            match (part, &mut without.messages[reply]) {
                (ReplyPart::Call(index), Value::Object(turn)) => match &mut turn["tool_calls"] {
                    Value::Array(calls) if calls.len() > 1 => drop(calls.remove(index)),
                    _ => drop(turn.shift_remove("tool_calls")),
                },
                (_, turn) => turn["content"] = "".into(),
            }
            let others = self.encode_unmasked(without, train_on)?.sequences;
            encoded.sequences.iter_mut().zip(&others).for_each(|(sequence, other)| sequence.mask_difference(other));
        }
        Ok(encoded)
    }

    fn encode_unmasked(&self, mut chat: Chat, train_on: TrainOn) -> Result<EncodedChat> {
        let (template, spelled_tools) = (self.template(chat.tools.is_some())?, self.fit_tools(&mut chat)?);
        let mut sequences = match template.render_losslessly(chat, train_on)? {
            Rendered::Whole(text, spans) => vec![self.encode_spans(&text, &spans)?],
            Rendered::Exchanges(exchanges) => self.encode_exchanges(&exchanges)?,
        };
        for index in (0..sequences.len()).filter(|_| train_on == TrainOn::All) {
            let seen = index.checked_sub(1).map_or(0, |last| shared(&sequences[last].ids, &sequences[index].ids));
            let Encoded { ids, labels } = &mut sequences[index];
            labels[seen..].copy_from_slice(&ids[seen..]);
        }
        Ok(EncodedChat { sequences, spelled_tools })
    }

    fn encode_spans(&self, text: &str, spans: &[Range<usize>]) -> Result<Encoded> {
        let (mut ids, mut labels) = (Vec::new(), Vec::new());
        self.each_token(text, |id, Range { start, end }| {
            let overlaps = |span: &Range<usize>| {
                // A header's marker may swallow the white space that a reply starts with.
                let is_header = || {
                    self.marker(id).is_some() && text.get(span.start..end).is_some_and(|part| part.trim().is_empty())
                };
                start < span.end && end > span.start && !is_header()
            };
            ids.push(id);
            labels.push(if spans.iter().any(overlaps) { id } else { IGNORE });
        })?;
        let surplus = self.surplus_bos(&ids);
        Ok(Encoded { ids: ids.split_off(surplus), labels: labels.split_off(surplus) })
    }

    /// An exchange goes on in the sequence before it if its prompt starts with all of that.
    fn encode_exchanges(&self, exchanges: &[Exchange]) -> Result<Vec<Encoded>> {
        let mut sequences = Vec::<Encoded>::new();
        for Exchange { prompt, spans, reply } in exchanges {
            let (ids, asked) = self.joined(prompt, reply, |text| self.templated(text))?;
            let mut next = Encoded::after(ids, asked);
            if !spans.is_empty() {
                let request = self.encode_spans(prompt, spans)?;
                let count = shared(&request.ids, &next.ids[..asked]);
                next.labels[..count].copy_from_slice(&request.labels[..count]);
            }
            if let Some(earlier) = sequences.pop_if(|earlier| next.ids[..asked].starts_with(&earlier.ids)) {
                next.labels[..earlier.labels.len()].copy_from_slice(&earlier.labels);
            }
            sequences.push(next);
        }
        Ok(sequences)
    }

    /// The tokens of a text that a template wrote.
    pub(super) fn templated(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.ids(text)?;
        Ok(ids.split_off(self.surplus_bos(&ids)))
    }

    /// Cuts a document into sequences of at most `max_len` tokens, in which each of its tokens is trained once.
    pub(crate) fn split_text(&self, Encoded { ids, .. }: Encoded, max_len: usize) -> Vec<Encoded> {
        let opening = Some(&self.opening[..]).filter(|it| (1..max_len).contains(&it.len()) && ids.starts_with(it));
        let given = opening.map_or(1, <[u32]>::len);
        // A sequence's first token is only an input: the model's BOS, or else the token that ended the one before.
        let part = |start: usize| {
            let before = opening.unwrap_or(&ids[start - 1..start]);
            Encoded::after([before, &ids[start..ids.len().min(start + max_len - given)]].concat(), given)
        };
        (given..ids.len()).step_by(max_len - given).map(part).collect()
    }

    /// The added tokens among `ids`. Of a plain text, only the special ones that the text itself holds.
    pub(crate) fn added_among(&self, ids: &[u32], is_chat: bool) -> impl Iterator<Item = (u32, &str)> {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let is_written =
            |id: u32| added.get(&id).is_some_and(|it| it.special) && ![self.bos, self.eos].contains(&Some(id));
        ids.iter().filter_map(move |&id| Some((id, self.marker(id).filter(|_| is_chat || is_written(id))?)))
    }

    /// The tokens of a text after those that the tokenizer starts every text with, which the text may repeat.
    pub(crate) fn opened(&self, text: &str) -> Result<Vec<u32>> {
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
        Ok(Encoded::after(ids, untrained))
    }
}

pub(super) fn untokenizable(error: tokenizers::Error) -> Diagnostic {
    Diagnostic::new(
        format!("the tokenizer fails on this text: {error}"),
        "correct the text, or the model's tokenizer.json",
    )
}
