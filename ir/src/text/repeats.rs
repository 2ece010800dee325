//! Finds runs of entries that differ only in layer numbers.

/// The longest sequence of entries that is looked for as the body of a run.
const LONGEST_PERIOD: usize = 256;

/// A name, whose numbers may count up or down along a run, and a detail that must stay the same.
#[derive(Debug)]
pub(super) struct Entry {
    /// The name around its numbers: one piece more than there are numbers.
    pieces: Vec<String>,
    numbers: Vec<i64>,
    detail: String,
}

impl Entry {
    /// Digits that continue a word, as in `nf4`, are no number.
    pub fn new(name: &str, detail: String) -> Self {
        let (mut pieces, mut numbers, mut piece) = (Vec::new(), Vec::new(), String::new());
        for chunk in name.split_inclusive(|c: char| !c.is_alphanumeric()) {
            let word = chunk.trim_end_matches(|c: char| !c.is_alphanumeric());
            match word.parse::<u32>() {
                Ok(number) if number.to_string() == word => {
                    numbers.push(number.into());
                    pieces.push(std::mem::replace(&mut piece, chunk[word.len()..].to_owned()));
                }
                _ => piece += chunk,
            }
        }
        pieces.push(piece);
        Self { pieces, numbers, detail }
    }

    fn resembles(&self, other: &Self) -> bool {
        self.pieces == other.pieces && self.detail == other.detail
    }

    fn strides<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = i64> + 'a {
        self.numbers.iter().zip(&next.numbers).map(|(from, to)| to - from)
    }

    /// The name, with the range that each number takes from this entry, through `next`, to `last`.
    fn ranged(&self, next: &Self, last: &Self) -> String {
        let ranges = self.numbers.iter().zip(&next.numbers).zip(&last.numbers).map(|((first, second), last)| {
            match (second - first).abs() {
                0 => first.to_string(),
                1 => format!("{{{first}..{last}}}"),
                _ if second == last => format!("{{{first}, {last}}}"),
                _ => format!("{{{first}, {second}..{last}}}"),
            }
        });
        self.pieces.iter().zip(ranges.chain([String::new()])).map(|(piece, range)| piece.clone() + &range).collect()
    }
}

/// Names and details that stand for `times` rounds of entries.
#[derive(Debug)]
pub(super) struct Run<'a> {
    pub times: usize,
    pub entries: Vec<(String, &'a str)>,
}

/// How often the first `period` entries come round, with each number moving by its own steady stride.
fn rounds(entries: &[Entry], period: usize) -> usize {
    let follows = |index: &usize| {
        let (earlier, entry, first) = (&entries[index - period], &entries[*index], index % period);
        earlier.resembles(entry) && earlier.strides(entry).eq(entries[first].strides(&entries[first + period]))
    };
    1 + (period..entries.len()).take_while(follows).count() / period
}

/// Covers the entries from the start, each time with the run that reaches furthest. With `full`, each stands alone.
pub(super) fn collapse(mut entries: &[Entry], full: bool) -> Vec<Run<'_>> {
    let mut runs = Vec::new();
    while !entries.is_empty() {
        let longest = if full { 0 } else { LONGEST_PERIOD.min(entries.len() / 2) };
        let repeats = (1..=longest).rev().map(|period| (period, rounds(entries, period)));
        // The last round is left out of the score, or a multiple of the true period could win by one stray round.
        let best = repeats.filter(|(_, times)| *times > 1).max_by_key(|(period, times)| period * (times - 1));
        let (period, times) = best.unwrap_or((1, 1));
        let round = |round: usize, index: usize| &entries[round.min(times - 1) * period + index];
        let entry =
            |index: usize| (entries[index].ranged(round(1, index), round(times, index)), &*entries[index].detail);
        runs.push(Run { times, entries: (0..period).map(entry).collect() });
        entries = &entries[period * times..];
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collapsed(names: impl IntoIterator<Item = String>) -> Vec<String> {
        let entries: Vec<_> = names.into_iter().map(|name| Entry::new(&name, String::new())).collect();
        let names = |run: &Run| run.entries.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join("; ");
        collapse(&entries, false).iter().map(|run| format!("{} × {}", run.times, names(run))).collect()
    }

    #[test]
    fn runs_count_up_and_down_at_any_stride() {
        let prefetched = (0..79).flat_map(|layer| [format!("start l.{}.nf4", layer + 1), format!("call l.{layer}")]);
        assert_eq!(collapsed(prefetched), ["79 × start l.{1..79}.nf4; call l.{0..78}"]);
        assert_eq!(collapsed([6, 4, 2, 1].map(|n| format!("l.{n}.7"))), ["3 × l.{6, 4..2}.7", "1 × l.1.7"]);
    }

    #[test]
    fn other_differences_end_a_run() {
        assert_eq!(collapsed(["fc1", "fc2", "l.01", "l.02"].map(String::from)).len(), 4);
        let entries = [Entry::new("l.0", "1 KiB".into()), Entry::new("l.1", "2 KiB".into())];
        assert_eq!(collapse(&entries, false).len(), 2);
    }
}
