//! Sections, columns and comments.

/// Lines are folded at this many characters, before they are indented.
const WIDTH: usize = 116;

/// A heading with its lines indented below it, or nothing if there are no lines.
pub(super) fn section(heading: &str, lines: impl IntoIterator<Item = String>) -> String {
    let body: String = lines.into_iter().map(|line| indent(&line) + "\n").collect();
    if body.is_empty() { body } else { format!("{heading}\n{body}") }
}

pub(super) fn indent(text: &str) -> String {
    format!("  {}", text.replace('\n', "\n  "))
}

/// Joins phrases by spaces, and folds between them where a line would grow too long.
pub(super) fn fold(phrases: impl IntoIterator<Item = impl AsRef<str>>, hanging: usize) -> String {
    let (mut text, mut used) = (String::new(), 0);
    for phrase in phrases {
        let width = phrase.as_ref().chars().count();
        if used > 0 {
            let fits = used + 1 + width <= WIDTH;
            text += &if fits { " ".to_owned() } else { format!("\n{:hanging$}", "") };
            used = if fits { used + 1 } else { hanging };
        }
        text += phrase.as_ref();
        used += width;
    }
    text
}

/// Folds a line after its commas.
pub(super) fn fold_list(line: &str, hanging: usize) -> String {
    fold(line.split_inclusive(", ").map(|item| item.strip_suffix(' ').unwrap_or(item)), hanging)
}

/// Lines up the cells of each column.
pub(super) fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().collect();
    let width = |cell: &String| cell.chars().count();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).filter(|(_, widest)| *widest > 0);
        let line: String = cells.map(|(cell, widest)| cell.clone() + &" ".repeat(widest - width(cell) + 2)).collect();
        line.trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// The rules behind something, as a comment.
pub(super) fn comment(rules: &[String]) -> String {
    if rules.is_empty() { String::new() } else { format!("# {}", rules.join(", ")) }
}

/// `text`, then the rules behind it: on its last line if they fit, else below.
pub(super) fn commented(text: &str, rules: &[String]) -> String {
    let (comment, used) = (comment(rules), text.lines().last().map_or(0, |line| line.chars().count()));
    match comment.len() {
        0 => text.to_owned(),
        width if used + 2 + width <= WIDTH => format!("{text}  {comment}"),
        _ => format!("{text}\n    {comment}"),
    }
}

/// The name of what an id stands for. A broken plan's id may stand for nothing.
pub(super) fn named<T>(items: &[T], id: usize, name: impl Fn(&T) -> &String) -> String {
    items.get(id).map_or_else(|| format!("?{id}"), |item| name(item).clone())
}
