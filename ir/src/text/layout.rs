//! Sections, columns and comments.

/// A heading with its lines indented below it, or nothing if there are no lines.
pub(super) fn section(heading: &str, lines: impl IntoIterator<Item = String>) -> String {
    let body: String = lines.into_iter().map(|line| indent(&line) + "\n").collect();
    if body.is_empty() { body } else { format!("{heading}\n{body}") }
}

pub(super) fn indent(text: &str) -> String {
    format!("  {}", text.replace('\n', "\n  "))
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

/// `line`, then the rules behind it.
pub(super) fn commented(line: &str, rules: &[String]) -> String {
    if rules.is_empty() { line.to_owned() } else { format!("{line}  {}", comment(rules)) }
}

/// The name of what an id stands for. A broken plan's id may stand for nothing.
pub(super) fn named<T>(items: &[T], id: usize, name: impl Fn(&T) -> &String) -> String {
    items.get(id).map_or_else(|| format!("?{id}"), |item| name(item).clone())
}
