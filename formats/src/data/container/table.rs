//! CSV and TSV: finds the delimiter and the header, and checks each row's width.

use std::rc::Rc;

use ftc_ir::{Diagnostic, Result, units};

use super::delimited::{Delimited, Dialect};
use super::header::{Header, MOST_TITLE_LINES};
use super::scanner::Scanner;
use super::{Content, Gauge, Place, Reading, Records, refuse_fence};
use crate::data::keys;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The rows that show whether a text file is a table.
const SAMPLE_ROWS: usize = 20;
const SAMPLE_BYTES: usize = 1 << 20;

struct Table<'a> {
    rows: Delimited<'a>,
    header: Header,
}

/// A line that may be the header, as one delimiter splits it.
struct Candidate {
    header: Header,
    cells: usize,
    /// The lines above it that are not blank.
    titles: usize,
    dialect: Dialect,
}

/// The first line whose cells, by any delimiter, name a record's keys. Without such a line, the first will do to say
/// which keys the file has.
fn find_header(reading: Reading, usual: u8) -> Result<Option<Candidate>> {
    let mut start = Vec::new();
    reading.trial()?.fill(&mut start, SAMPLE_BYTES)?;
    let start = String::from_utf8_lossy(&start);
    let lines = start.lines().filter(|line| !line.trim_start_matches('\u{feff}').trim_ascii().is_empty());
    let rank = |it: &Candidate| (it.header.makes_records(), it.cells);
    let mut best: Option<Candidate> = None;
    for (line, titles) in lines.zip(0..=MOST_TITLE_LINES) {
        for delimiter in std::iter::once(usual).chain(DELIMITERS) {
            let cells: Vec<_> = line.split(char::from(delimiter)).take(keys::MOST_COLUMNS).collect();
            let header = Header::new(cells.iter().map(|cell| cell.trim().trim_matches('"')), reading);
            let is_spaced = cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' '));
            let found = Candidate { header, cells: cells.len(), titles, dialect: Dialect { delimiter, is_spaced } };
            if (found.header.makes_records() || titles == 0) && best.as_ref().is_none_or(|it| rank(&found) > rank(it)) {
                best = Some(found);
            }
        }
        if best.as_ref().is_some_and(|best| best.header.makes_records()) {
            break;
        }
    }
    Ok(best)
}

pub fn open<'a>(reading: Reading<'a>, usual: u8, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    let found = find_header(reading, usual)?.map(|found| (found.titles, found.dialect));
    let (titles, dialect) = found.unwrap_or((0, Dialect { delimiter: usual, is_spaced: false }));
    let mut text = Scanner::open(reading, gauge)?;
    let mut widest_title = 0;
    for _ in 0..titles {
        let (place, title) =
            text.filled_line()?.ok_or_else(|| reading.source.damaged("it changed while it was read"))?;
        refuse_fence(&title).map_err(|error| error.at(place))?;
        let cells = title.split(|&byte| byte == dialect.delimiter).filter(|cell| !cell.trim_ascii().is_empty());
        widest_title = widest_title.max(cells.count());
    }
    let mut rows = Delimited::new(text, dialect);
    let (place, cells) = rows.row()?.unwrap_or((rows.text.place(), Vec::new()));
    let header = Header::new(cells.iter().map(String::as_str), reading);
    header.check(widest_title).map_err(|error| error.at(place))?;
    Ok(Box::new(Table { rows, header }))
}

/// The table in a file that is named as plain text, as Excel names its tab-separated ones. `None` for prose.
pub fn open_in_text<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Option<Box<dyn Records<'a> + 'a>>> {
    if let Some(found) = find_header(reading, b'\t')?.filter(|it| it.header.makes_records() && it.cells > 1) {
        // A sentence can have the word "text" between commas, so one sign of a header is too little.
        let signs = [found.titles == 0, !found.dialect.is_spaced, found.header.read_columns() > 1];
        if signs.into_iter().filter(|sign| *sign).count() > 1 {
            return open(reading, b'\t', gauge).map(Some);
        }
    }
    for delimiter in DELIMITERS {
        if let Some(place) = start_of_rows(reading, delimiter)? {
            let cause = "the file is named as plain text, but is a table, and no header names a record's keys";
            let remedy = "give it a header, and name its columns with `data.columns`, as in {\"question\": \"prompt\"}; \
                          or, to train on each line as it is, set `data.text_files: Lines`";
            return Err(Diagnostic::new(cause, remedy).at(place));
        }
    }
    Ok(None)
}

/// Where the text starts, if its first lines all have the same number of cells.
fn start_of_rows(reading: Reading<'_>, delimiter: u8) -> Result<Option<Place<'_>>> {
    let mut table = Delimited::new(reading.trial()?, Dialect { delimiter, is_spaced: false });
    let Ok(Some((place, first))) = table.row() else { return Ok(None) };
    // Prose has commas too, but does not start with a line of single words between them.
    let is_name = |cell: &String| !cell.is_empty() && !cell.contains(char::is_whitespace);
    let filled = first.iter().filter(|cell| !cell.trim().is_empty()).count();
    if filled < 2 || (delimiter != b'\t' && !first.iter().all(is_name)) {
        return Ok(None);
    }
    let rows = std::iter::from_fn(|| table.row().transpose()).take(SAMPLE_ROWS);
    let mut alike = rows.map(|row| row.is_ok_and(|(_, cells)| cells.len() == first.len()));
    Ok((alike.next() == Some(true) && alike.all(|is_alike| is_alike)).then_some(place))
}

impl<'a> Records<'a> for Table<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        while let Some((place, cells)) = self.rows.row()? {
            let named = self.header.width();
            if cells.len() < named || cells[named..].iter().any(|cell| !cell.trim().is_empty()) {
                let cause = format!("the row has {}, and the header has {named}", units::plural(cells.len(), "cell"));
                let remedy = format!(
                    "give each row a cell for each column, and quote a cell that has {:?} or a line break in it",
                    char::from(self.rows.dialect.delimiter)
                );
                return Err(Diagnostic::new(cause, remedy).at(place));
            }
            if let Some(record) = self.header.record(cells, place)? {
                return Ok(Some((place, Content::Parsed(record))));
            }
        }
        Ok(None)
    }
}
