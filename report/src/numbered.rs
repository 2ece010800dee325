//! Names that differ only in a layer's number, written as one.

/// The text around a name's first number. Digits that continue a word, as in `fc1`, are no number.
fn split(name: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    name.split(['.', '/', ' ']).find_map(|word| {
        let (before, after) = (&name[..start], &name[start + word.len()..]);
        start += word.len() + 1;
        Some((before, word.parse().ok().filter(|number: &usize| number.to_string() == word)?, after))
    })
}

/// `{0..3, 7}`, or the number alone.
fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    });
    let runs = runs.collect::<Vec<_>>().join(", ");
    if numbers.len() > 1 { format!("{{{runs}}}") } else { runs }
}

/// A name such as `model.layers.{1..79}.mlp`, and what all that it stands for have in common.
pub(crate) struct Alike<T> {
    pub name: String,
    pub count: usize,
    pub detail: T,
}

/// Gathers the items whose details are equal and whose names differ only in their first number, in order of appearance.
pub(crate) fn gather<'a, T: PartialEq>(items: impl IntoIterator<Item = (&'a str, T)>) -> Vec<Alike<T>> {
    let mut sets = Vec::<(_, T, Vec<usize>)>::new();
    for (name, detail) in items {
        let (around, number) = match split(name) {
            Some((before, number, after)) => ((before, Some(after)), number),
            None => ((name, None), 0),
        };
        match sets.iter_mut().find(|(known, shared, _)| *known == around && *shared == detail) {
            Some((.., numbers)) => numbers.push(number),
            None => sets.push((around, detail, vec![number])),
        }
    }
    let alike = |((before, after), detail, numbers): ((&str, Option<&str>), T, Vec<usize>)| Alike {
        name: after.map_or_else(|| before.to_owned(), |after| format!("{before}{}{after}", ranges(&numbers))),
        count: numbers.len(),
        detail,
    };
    sets.into_iter().map(alike).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equal_details_share_a_name() {
        let items = [("l.0.w", 1), ("l.1.w", 1), ("l.2.w", 2), ("fc1", 1), ("fc2", 1), ("l.3.w", 1), ("l.03.w", 1)];
        let names: Vec<_> = gather(items).into_iter().map(|alike| (alike.name, alike.count)).collect();
        let expected = [("l.{0..1, 3}.w", 3), ("l.2.w", 1), ("fc1", 1), ("fc2", 1), ("l.03.w", 1)];
        assert_eq!(names, expected.map(|(name, count)| (name.to_owned(), count)));
    }
}
