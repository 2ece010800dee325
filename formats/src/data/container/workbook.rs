//! Excel's workbooks: the one sheet that holds records, a row at a time.

use std::fs::File;
use std::io::BufReader;
use std::rc::Rc;

use calamine::{Cell, Data, DataRef, Reader, SheetType, SheetVisible, Xlsx, XlsxCellReader};
use ftc_ir::{Diagnostic, Result};
use self_cell::{MutBorrow, self_cell};

use super::header::{Header, MOST_TITLE_LINES};
use super::{Content, Gauge, MOST_RECORD_BYTES, Place, Reading, Records, Source, memory, too_large};
use crate::data::keys::MOST_COLUMNS;

/// The library holds all of a workbook's texts, and the XML of one cell besides.
const COPIES: u64 = 4;

type Workbook = Xlsx<BufReader<File>>;
type CellReader<'a> = XlsxCellReader<'a, BufReader<File>>;

self_cell!(
    struct Cells {
        owner: MutBorrow<Workbook>,
        #[not_covariant]
        dependent: CellReader,
    }
);

/// A sheet's rows as text.
struct Rows<'a> {
    source: &'a Source,
    /// The first cell of the next row, with its row and column.
    ahead: Option<((u32, u32), String)>,
    has_ended: bool,
}

struct Sheet<'a> {
    cells: Cells,
    rows: Rows<'a>,
    header: Header,
}

pub fn open<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    let (source, damaged) = (reading.source, |error| reading.source.damaged(error));
    let bytes = unpacked_bytes(source.file()?).map_err(|error| source.damaged(error))?;
    memory::check(source, "the workbook", bytes)
        .map_err(|error| error.with_remedy("save the sheet as CSV UTF-8, which is read a row at a time"))?;
    gauge.buffered.set((COPIES * bytes) as usize);
    gauge.read.set(source.bytes);
    let mut workbook = Workbook::new(BufReader::new(source.file()?)).map_err(damaged)?;
    let (name, titles) = find_header(&mut workbook, reading)?;
    let cells = Cells::try_new(MutBorrow::new(workbook), |it| it.borrow_mut().worksheet_cells_reader(&name));
    let mut sheet = Sheet { cells: cells.map_err(damaged)?, rows: Rows::new(source), header: Header::new([], reading) };
    let mut widest_title = 0;
    for _ in 0..titles {
        let filled = sheet.row()?.map_or(0, |(_, cells)| cells.iter().filter(|cell| !cell.is_empty()).count());
        widest_title = widest_title.max(filled);
    }
    if let Some((place, cells)) = sheet.row()? {
        sheet.header = Header::new(cells.iter().map(String::as_str), reading);
        sheet.header.check(widest_title).map_err(|error| error.at(place))?;
    }
    Ok(Box::new(sheet))
}

/// As the archive states them. The library unpacks no member past its stated size.
fn unpacked_bytes(file: File) -> Result<u64, rawzip::Error> {
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = rawzip::ZipArchive::from_file(file, &mut buffer)?;
    let (mut entries, mut bytes) = (archive.entries(&mut buffer), 0u64);
    while let Some(entry) = entries.next_entry()? {
        bytes = bytes.saturating_add(entry.uncompressed_size_hint());
    }
    Ok(bytes)
}

/// The visible sheet that has a record's keys, and the filled rows above them. Without one, the first sheet with a row
/// will do to say which keys the file has.
fn find_header(workbook: &mut Workbook, reading: Reading) -> Result<(String, usize)> {
    let (source, mut found, mut first) = (reading.source, Vec::new(), None);
    for sheet in workbook.sheets_metadata().to_vec() {
        if sheet.typ != SheetType::WorkSheet || sheet.visible != SheetVisible::Visible {
            continue;
        }
        let mut cells = workbook.worksheet_cells_reader(&sheet.name).map_err(|error| source.damaged(error))?;
        let mut rows = Rows::new(source);
        for titles in 0..=MOST_TITLE_LINES {
            let Some((_, row)) = rows.next(&mut cells)? else { break };
            first.get_or_insert_with(|| (sheet.name.clone(), 0));
            if Header::new(row.iter().map(String::as_str), reading).makes_records() {
                found.push((sheet.name, titles));
                break;
            }
        }
    }
    if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|(name, _)| format!("`{name}`")).collect();
        let cause = format!("the workbook has several sheets of records: {}", names.join(", "));
        return Err(
            Diagnostic::new(cause, "save each sheet as a file of its own, or hide all but one").at(&source.name)
        );
    }
    let empty = || Diagnostic::new(format!("`{}` has no records", source.name), "check its visible sheets");
    found.pop().or(first).ok_or_else(empty)
}

impl<'a> Rows<'a> {
    fn new(source: &'a Source) -> Self {
        Self { source, ahead: None, has_ended: false }
    }

    /// The next cell that has more than white space.
    fn cell(&mut self, cells: &mut CellReader) -> Result<Option<((u32, u32), String)>> {
        while self.ahead.is_none() && !self.has_ended {
            let cell = cells.next_cell().map_err(|error| self.source.damaged(error))?;
            self.has_ended = cell.is_none();
            self.ahead =
                cell.map(|cell| (cell.get_position(), text(&cell))).filter(|(_, text)| !text.trim().is_empty());
        }
        Ok(self.ahead.take())
    }

    /// The next row that has such a cell.
    fn next(&mut self, cells: &mut CellReader) -> Result<Option<(Place<'a>, Vec<String>)>> {
        let (mut number, mut row, mut bytes) = (None, Vec::new(), 0);
        let place = |source: &'a Source, number: u32| source.place(number as usize + 1);
        while let Some(((own, column), text)) = self.cell(cells)? {
            if *number.get_or_insert(own) != own {
                self.ahead = Some(((own, column), text));
                break;
            }
            let column = column as usize;
            bytes += text.len();
            if bytes > MOST_RECORD_BYTES || column >= MOST_COLUMNS {
                return Err(too_large().at(place(self.source, own)));
            }
            row.resize(row.len().max(column + 1), String::new());
            row[column] = text;
        }
        Ok(number.map(|number| (place(self.source, number), row)))
    }
}

/// A cell's value, without the format that Excel shows it in.
fn text(cell: &Cell<DataRef>) -> String {
    match cell.get_value() {
        // Such as `#N/A`, which pandas too reads as a missing value.
        DataRef::Error(_) => String::new(),
        DataRef::Bool(value) => value.to_string().to_uppercase(),
        // Excel keeps 15 digits, so that 0.1 + 0.2 is 0.3.
        DataRef::Float(number) => format!("{number:.14e}").parse().unwrap_or(*number).to_string(),
        DataRef::DateTime(time) => {
            let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
            let seconds = (time.as_f64() * 86_400.0).round() as i64;
            if time.is_duration() || seconds < 86_400 {
                format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
            } else if seconds % 86_400 == 0 {
                format!("{year}-{month:02}-{day:02}")
            } else {
                format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
            }
        }
        other => Data::from(other.clone()).to_string().replace("\r\n", "\n"),
    }
}

impl<'a> Sheet<'a> {
    fn row(&mut self) -> Result<Option<(Place<'a>, Vec<String>)>> {
        let source = self.rows.source;
        source.guarded(|| self.cells.with_dependent_mut(|_, cells| self.rows.next(cells)))
    }
}

impl<'a> Records<'a> for Sheet<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        while let Some((place, mut cells)) = self.row()? {
            // A sheet's cells cannot slip into the next column, so those past the header are only notes.
            cells.resize(self.header.width(), String::new());
            if cells.iter().any(|cell| !cell.is_empty())
                && let Some(record) = self.header.record(cells, place)?
            {
                return Ok(Some((place, Content::Parsed(record))));
            }
        }
        Ok(None)
    }
}
