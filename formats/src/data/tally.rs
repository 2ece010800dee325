//! Counts and names the records that did not come through whole.

use ftc_ir::{Diagnostic, units};
use serde::{Deserialize, Serialize};

use super::container::Place;
use super::encoder::Outcome;

/// How many records a warning names.
const NAMED: usize = 3;

/// Over the training or the evaluation sources.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub kept: usize,
    /// Sequences in the store: one for each record kept, or for each of its responses.
    pub stored: usize,
    dropped: Cases,
    /// Dropped too, as one of their responses has no token to score.
    unranked: Cases,
    truncated: Cases,
    /// Records with no trained token, of which truncation may or may not be the cause.
    untrained_truncated: Cases,
    untrained_whole: Cases,
    spelled_tools: Cases,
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
        let Some(example) = &outcome.kept else {
            return if outcome.unranked { &mut self.unranked } else { &mut self.dropped }.add(place);
        };
        self.kept += 1;
        self.stored += example.len();
        if outcome.overlong {
            self.truncated.add(place);
        }
        if outcome.spelled_tools {
            self.spelled_tools.add(place);
        }
        if example.iter().all(|(encoded, _)| encoded.trained() == 0) {
            if outcome.overlong { &mut self.untrained_truncated } else { &mut self.untrained_whole }.add(place);
        }
    }

    pub const fn dropped(&self) -> usize {
        self.dropped.count + self.unranked.count
    }

    /// `noun` is what to call a record. The gravest warning comes first.
    pub fn warnings(&self, noun: &str, max_len: usize) -> impl Iterator<Item = Diagnostic> + use<> {
        let raise = "raise `data.max_len`";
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
            self.dropped.report(noun, &format!("dropped for having more than {max_len} tokens"), raise),
            self.truncated.report(noun, &format!("truncated to {max_len} tokens"), raise),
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
