//! Which of a pass's records start with the same tokens, such as a system prompt, and can share one copy of them.

use std::cmp::Reverse;
use std::ops::Range;

use ftc_formats::data::{Split, common_prefix};
use ftc_ir::Result;

/// A record's place in a pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub record: u32,
    /// How many tokens its group has in common.
    pub shared: usize,
    /// Whether it starts a group, and so holds the one copy.
    pub is_first: bool,
}

struct Entry {
    record: u32,
    /// Where its ids lie.
    ids: Range<usize>,
    /// The tokens that it has in common with the entry before.
    common: usize,
    /// The most tokens that grouping saves from this entry on, and the length and prefix of the first such group.
    saved: usize,
    group: (usize, usize),
}

/// Its lists of tokens are allocated once, for the longest pass.
pub struct Prefixes {
    ids: Vec<u32>,
    labels: Vec<u32>,
    entries: Vec<Entry>,
}

impl Prefixes {
    /// A larger group would save under 2% more of the prefixes, and the search takes time in proportion.
    const MAX_GROUP: usize = 64;

    pub fn new(tokens: usize) -> Self {
        Self { ids: Vec::with_capacity(tokens), labels: Vec::with_capacity(tokens), entries: Vec::new() }
    }

    /// The records in groups, each with one prefix, that are chosen to leave the fewest tokens to compute.
    pub fn place(
        &mut self,
        split: &Split,
        records: impl Iterator<Item = u32>,
    ) -> Result<impl Iterator<Item = Placement>> {
        self.ids.clear();
        self.entries.clear();
        for record in records {
            let ids = self.ids.len()..self.ids.len() + split.len(record);
            self.ids.resize(ids.end, 0);
            self.labels.resize(ids.len(), 0);
            split.read(record, &mut self.ids[ids.clone()], &mut self.labels)?;
            self.entries.push(Entry { record, ids, common: 0, saved: 0, group: (1, 0) });
        }
        self.form_groups();
        let (mut left, mut shared) = (0, 0);
        Ok(self.entries.iter().map(move |entry| {
            let is_first = left == 0;
            if is_first {
                (left, shared) = entry.group;
            }
            left -= 1;
            Placement { record: entry.record, shared, is_first }
        }))
    }

    /// In sorted order a group is a run, and its prefix is the least that two neighbours in it have in common.
    fn form_groups(&mut self) {
        let (ids, entries) = (|entry: &Entry| &self.ids[entry.ids.clone()], &mut self.entries);
        entries.sort_unstable_by_key(|entry| (ids(entry), entry.record));
        for first in (0..entries.len()).rev() {
            entries[first].common =
                first.checked_sub(1).map_or(0, |it| common_prefix(ids(&entries[it]), ids(&entries[first])));
            let mut prefix = entries[first].ids.len();
            let choices = (first..entries.len()).take(Self::MAX_GROUP).map(|last| {
                prefix = if last == first { prefix } else { prefix.min(entries[last].common) };
                let saved = (last - first) * prefix + entries.get(last + 1).map_or(0, |next| next.saved);
                (saved, (last + 1 - first, prefix))
            });
            let best = choices.min_by_key(|(saved, _)| Reverse(*saved)).expect("an entry can be a group of one");
            (entries[first].saved, entries[first].group) = best;
        }
    }
}

#[cfg(test)]
mod tests {
    use ftc_formats::data::Encoded;

    use super::*;

    /// Each record is runs of ten tokens, and then one of its own. Gives each group's records and prefix.
    fn groups(records: &[&[u32]]) -> Vec<(Vec<u32>, usize)> {
        let example = |(runs, own): (&&[u32], u32)| {
            let ids = Vec::from_iter(runs.iter().flat_map(|id| [*id; 10]).chain([own]));
            vec![(Encoded { labels: ids.clone(), ids }, 0.0)]
        };
        let split = Split::held(&Vec::from_iter(records.iter().zip(100..).map(example)), 0, None);
        let mut prefixes = Prefixes::new(0);
        let placed = Vec::from_iter(prefixes.place(&split, 0..records.len() as u32).unwrap());
        let groups = placed.chunk_by(|_, next| !next.is_first);
        groups.map(|group| (group.iter().map(|it| it.record).collect(), group[0].shared)).collect()
    }

    #[test]
    fn records_of_one_prefix_come_together_wherever_they_stand() {
        let expected = [(vec![1, 3], 10), (vec![0, 4], 20), (vec![2], 11)];
        assert_eq!(groups(&[&[2, 2], &[1], &[3], &[1], &[2, 2]]), expected);
        assert_eq!(groups(&[]), []);
    }

    #[test]
    fn a_longer_prefix_gets_a_group_of_its_own_only_where_that_saves_tokens() {
        assert_eq!(groups(&[&[1, 1, 2], &[1, 1, 2], &[1, 1], &[1, 1]]), [(vec![0, 1, 2, 3], 20)]);
        assert_eq!(groups(&[&[1, 2, 2], &[1, 2, 2], &[1], &[1]]), [(vec![0, 1], 30), (vec![2, 3], 10)]);
    }
}
