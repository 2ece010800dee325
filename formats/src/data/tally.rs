//! Counts the records as they are read, and names those that did not come through whole.

use std::collections::BTreeSet;

use ftc_ir::{Diagnostic, units};
use serde::{Deserialize, Serialize};

use super::container::Place;
use super::encoder::Outcome;
use super::prefixes::Repeats;

/// How many records a warning names.
const NAMED: usize = 3;
/// Of the unread keys that are kept, and of the characters in each.
const MOST_KEYS: usize = 24;
const KEY_WIDTH: usize = 40;

/// Over the training or the evaluation sources.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub kept: usize,
    /// Sequences in the store: one or more for each record kept, or one for each of its responses.
    pub stored: usize,
    dropped: Cases,
    /// Dropped too, as one of their responses has no token to score.
    unranked: Cases,
    /// Dropped as the spec asks.
    short: Cases,
    copies: Cases,
    truncated: Cases,
    /// Records with no trained token, of which truncation may or may not be the cause.
    untrained_truncated: Cases,
    untrained_whole: Cases,
    spelled_tools: Cases,
    /// By truncation, and with the records that were dropped for their length.
    cut_tokens: usize,
    dropped_tokens: usize,
    pub repeats: Repeats,
    /// The first few keys that were not read.
    pub unread_keys: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cases {
    pub count: usize,
    first: Vec<String>,
}

impl Cases {
    fn add(&mut self, place: Place) {
        self.count += 1;
        if self.first.len() < NAMED {
            self.first.push(place.to_string());
        }
    }

    fn report(&self, noun: &str, fault: &str, remedy: &str) -> Option<Diagnostic> {
        let more = match self.count - self.first.len() {
            0 => String::new(),
            rest => format!(" and {} more", units::count(rest)),
        };
        let cause = format!("{} {fault}", units::plural(self.count, noun));
        (self.count > 0).then(|| Diagnostic::new(cause, remedy).at(self.first.join(", ") + &more))
    }
}

impl Tally {
    pub fn add(&mut self, place: Place, outcome: &Outcome) {
        for key in &outcome.unread_keys {
            if self.unread_keys.len() < MOST_KEYS && !self.unread_keys.contains(key) {
                self.unread_keys.insert(key.chars().take(KEY_WIDTH).collect());
            }
        }
        let (sequences, overlong) = (|| outcome.kept.iter().flatten(), outcome.lost_tokens > 0);
        if outcome.is_short || outcome.is_copy {
            return if outcome.is_short { &mut self.short } else { &mut self.copies }.add(place);
        }
        if outcome.kept.is_empty() {
            self.dropped_tokens += if outcome.unranked { 0 } else { outcome.lost_tokens };
            return if outcome.unranked { &mut self.unranked } else { &mut self.dropped }.add(place);
        }
        self.kept += 1;
        self.stored += sequences().count();
        sequences().for_each(|(sequence, _)| self.repeats.add(&sequence.ids));
        self.cut_tokens += outcome.lost_tokens;
        if overlong {
            self.truncated.add(place);
        }
        if outcome.spelled_tools {
            self.spelled_tools.add(place);
        }
        if outcome.fields.is_empty() && sequences().all(|(encoded, _)| encoded.trained() == 0) {
            if overlong { &mut self.untrained_truncated } else { &mut self.untrained_whole }.add(place);
        }
    }

    pub const fn dropped(&self) -> usize {
        self.dropped.count + self.unranked.count + self.short.count + self.copies.count
    }

    pub const fn lost_tokens(&self) -> usize {
        self.cut_tokens + self.dropped_tokens
    }

    /// `noun` is what to call a record. The gravest warning comes first.
    pub fn warnings(&self, noun: &str, max_len: usize) -> impl Iterator<Item = Diagnostic> + use<> {
        let raise = "raise `data.max_len`";
        let [cut, dropped] = [self.cut_tokens, self.dropped_tokens].map(|lost| units::plural(lost, "token"));
        [
            self.unranked.report(
                noun,
                &format!("dropped for a response that is empty, or that the prompt leaves no room in {max_len} tokens"),
                "raise `data.max_len`, shorten the prompt, or remove the response",
            ),
            self.untrained_truncated.report(
                noun,
                &format!("left with no trained token by the cut at {max_len} tokens"),
                raise,
            ),
            self.untrained_whole.report(
                noun,
                "with no trained token",
                "a chat needs an assistant's reply, and `labels` an entry after the first that is not -100; \
                 `data.train_on: All` trains on every token",
            ),
            self.dropped.report(
                noun,
                &format!("dropped for having more than {max_len} tokens, which loses {dropped}"),
                raise,
            ),
            self.truncated.report(noun, &format!("truncated to {max_len} tokens, which loses {cut}"), raise),
            self.short.report(noun, "dropped for being shorter than `data.min_len`", "lower it to keep them"),
            self.copies.report(noun, "dropped for repeating an earlier one", "remove `data.deduplicate` to keep them"),
            self.spelled_tools.report(
                noun,
                "with tools that the chat template has no form for, which are written into the messages instead",
                "`ftc data` shows how; write them so in generation too, or set `data.chat_template` to one with tools",
            ),
        ]
        .into_iter()
        .flatten()
    }

    /// The error for sources in which no token counts.
    pub fn nothing_trained(&self, noun: &str, purpose: &str, max_len: usize) -> Option<Diagnostic> {
        if self.kept > self.untrained_truncated.count + self.untrained_whole.count {
            return None;
        }
        let reason = self.warnings(noun, max_len).next()?;
        Some(reason.within(format!("there is nothing to {purpose}")))
    }
}
