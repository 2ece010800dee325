//! The leading tokens that records have in common.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

pub(super) fn alike(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// How many leading tokens two records can share. Each keeps one of its own, and a few would not repay their gap.
pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    const FEWEST: usize = 4;
    let count = alike(a, b).min(a.len().min(b.len()).saturating_sub(1));
    if count < FEWEST { 0 } else { count }
}

/// An estimate of what passes can share: each sequence's longest prefix in common with one of the few before it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Repeats {
    tokens: usize,
    repeated: usize,
    #[serde(skip)]
    recent: VecDeque<Vec<u32>>,
}

impl Repeats {
    const RECENT: usize = 16;
    /// Of each of those, which bounds their memory.
    const MOST_TOKENS: usize = 1 << 13;

    pub fn add(&mut self, ids: &[u32]) {
        self.tokens += ids.len();
        self.repeated += self.recent.iter().map(|earlier| common_prefix(earlier, ids)).max().unwrap_or(0);
        self.recent.truncate(Self::RECENT - 1);
        self.recent.push_front(ids[..ids.len().min(Self::MOST_TOKENS)].to_vec());
    }

    pub fn percent(&self) -> usize {
        100 * self.repeated / self.tokens.max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_that_take_turns_count_as_much_as_sorted_ones() {
        let percent = |prompt: fn(u32) -> u32| {
            let mut repeats = Repeats::default();
            (0..100).for_each(|record| repeats.add(&[[prompt(record); 5], [1000 + record; 5]].concat()));
            repeats.percent()
        };
        assert_eq!(
            [percent(|record| record % 10), percent(|record| record / 10), percent(|record| record)],
            [45, 45, 0]
        );
    }
}
