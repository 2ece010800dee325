//! Names like `train-00000-of-00003.parquet`.

use std::collections::{BTreeMap, BTreeSet};

/// A shard's path up to its number, that number, and the count of shards.
fn parse(name: &str) -> Option<(&str, usize, usize)> {
    let number = |digits: &str| {
        digits.parse().ok().filter(|_| digits.len() == 5 && digits.bytes().all(|digit| digit.is_ascii_digit()))
    };
    let (start, end) = name.rsplit_once("-of-").filter(|(_, end)| !end.contains('/'))?;
    let (series, index) = start.rsplit_once('-')?;
    Some((series, number(index)?, number(end.get(..5)?)?))
}

/// A shard's folder, and its own name up to the number if that can be a split's.
pub fn split_of(name: &str) -> Option<(&str, &str)> {
    let (series, ..) = parse(name)?;
    let (folder, split) = series.rsplit_once('/').unwrap_or(("", series));
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    split.split('.').all(is_word).then_some((folder, split))
}

/// Describes the first series of `used` shards of which `all` has fewer than the names say.
pub fn shortfall(used: &[String], all: &[String]) -> Option<String> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for (series, index, count) in all.iter().filter_map(|name| parse(name)) {
        found.entry((series, count)).or_default().insert(index);
    }
    used.iter().filter_map(|name| parse(name)).find_map(|(series, _, count)| {
        let found = found.get(&(series, count)).map_or(0, BTreeSet::len);
        (found < count).then(|| format!("only {found} of the {count} shards `{series}-*`"))
    })
}
