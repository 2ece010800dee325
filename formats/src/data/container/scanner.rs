//! Reads a text file as UTF-8 bytes, counting its lines and bounding what it gathers.

use std::io::{BufRead, BufReader, Read};
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use ftc_ir::{Diagnostic, Result};

use super::{BUFFER_BYTES, Gauge, MOST_RECORD_BYTES, Place, Reading, too_large};

pub struct Scanner<'a> {
    reading: Reading<'a>,
    text: BufReader<Box<dyn Read>>,
    line: usize,
}

pub fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl<'a> Scanner<'a> {
    pub(super) fn open(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Self> {
        // A byte-order mark overrules the setting. UTF-8 passes through, so that a bad byte is reported and not replaced.
        let text = DecodeReaderBytesBuilder::new()
            .encoding(reading.encoding)
            .bom_override(true)
            .utf8_passthru(reading.encoding.is_none())
            .strip_bom(true)
            .build(reading.source.open(gauge)?);
        Ok(Self { reading, text: BufReader::with_capacity(BUFFER_BYTES, Box::new(text)), line: 1 })
    }

    pub fn place(&self) -> Place<'a> {
        self.reading.source.place(self.line)
    }

    fn buffer(&mut self) -> Result<&[u8]> {
        let (Reading { source, encoding, .. }, is_new) = (self.reading, self.text.buffer().is_empty());
        let buffer = self.text.fill_buf().map_err(|error| source.unreadable(&error))?;
        // The decoder puts this character in the place of a bad byte.
        if let Some(encoding) = encoding.filter(|_| is_new && String::from_utf8_lossy(buffer).contains('\u{fffd}')) {
            let cause = format!("`{}` has bytes that are not {} text", source.name, encoding.name());
            return Err(
                Diagnostic::new(cause, "name the file's own encoding, or save it as UTF-8").in_field("data.encoding")
            );
        }
        Ok(buffer)
    }

    pub fn peek(&mut self) -> Result<Option<u8>> {
        Ok(self.buffer()?.first().copied())
    }

    /// The next byte. LF, CRLF and CR each come as one LF.
    pub fn take(&mut self) -> Result<Option<u8>> {
        let Some(byte) = self.peek()? else { return Ok(None) };
        self.text.consume(1);
        if !is_line_end(byte) {
            return Ok(Some(byte));
        }
        if byte == b'\r' && self.peek()? == Some(b'\n') {
            self.text.consume(1);
        }
        self.line += 1;
        Ok(Some(b'\n'))
    }

    /// Takes the next byte if it is `wanted`.
    pub fn eat(&mut self, wanted: u8) -> Result<bool> {
        Ok(self.peek()? == Some(wanted) && self.take()?.is_some())
    }

    /// Gives the first byte that is not white space, and leaves it unread.
    pub fn skip_space(&mut self) -> Result<Option<u8>> {
        while self.peek()?.is_some_and(|byte| byte.is_ascii_whitespace()) {
            self.take()?;
        }
        self.peek()
    }

    /// Moves bytes to `gathered` up to the first that `stops` or ends the line, which it gives and leaves unread.
    /// `start` is where the record began.
    pub fn gather(&mut self, gathered: &mut Vec<u8>, start: Place, stops: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        loop {
            let buffer = self.buffer()?;
            let stop = buffer.iter().position(|&byte| is_line_end(byte) || stops(byte));
            let (count, next) = (stop.unwrap_or(buffer.len()), stop.map(|at| buffer[at]));
            if gathered.len() + count > MOST_RECORD_BYTES {
                return Err(too_large().at(start));
            }
            gathered.extend_from_slice(&buffer[..count]);
            self.text.consume(count);
            if next.is_some() || count == 0 {
                return Ok(next);
            }
        }
    }

    /// Moves bytes to `gathered`, line ends too, until it has `most`. Returns whether the file goes on.
    pub fn fill(&mut self, gathered: &mut Vec<u8>, most: usize) -> Result<bool> {
        while gathered.len() < most && self.peek()?.is_some() {
            let buffer = self.buffer()?;
            let count = buffer.iter().take(most - gathered.len()).take_while(|&&byte| !is_line_end(byte)).count();
            gathered.extend_from_slice(&buffer[..count]);
            self.text.consume(count);
            if count == 0 {
                gathered.extend(self.take()?);
            }
        }
        Ok(self.peek()?.is_some())
    }

    /// The next line that is not blank, without its end.
    pub fn filled_line(&mut self) -> Result<Option<(Place<'a>, Vec<u8>)>> {
        while self.peek()?.is_some() {
            let (place, mut line) = (self.place(), Vec::new());
            self.gather(&mut line, place, |_| false)?;
            self.take()?;
            if !line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii().is_empty() {
                return Ok(Some((place, line)));
            }
        }
        Ok(None)
    }
}
