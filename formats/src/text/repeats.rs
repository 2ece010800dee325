//! Tells a text that another repeats from one that occurs in it by chance, as `10` does in `100`.

/// Whether `text` has too many words to occur by chance.
pub fn is_distinctive(text: &str) -> bool {
    text.split_whitespace().nth(2).is_some()
}

/// Whether `whole` has `part` as whole lines, or as a distinctive run of whole words. Any text has an empty one.
pub fn repeats(whole: &str, part: &str) -> bool {
    let part = part.trim();
    let is_edge = |letter: char| if is_distinctive(part) { !letter.is_alphanumeric() } else { letter == '\n' };
    let stands_alone = |at: usize| {
        let neighbours = [whole[..at].chars().next_back(), whole[at + part.len()..].chars().next()];
        neighbours.into_iter().flatten().all(is_edge)
    };
    part.is_empty() || whole.trim() == part || whole.match_indices(part).any(|(at, _)| stands_alone(at))
}
