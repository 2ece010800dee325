//! Thrift's compact protocol, in which Parquet writes its footer and the headers of its pages.

use std::io::{self, ErrorKind, Read};

use super::invalid;

/// The format's own structs have fewer than ten levels.
const MOST_DEPTH: usize = 16;
const STRUCT: u8 = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Item {
    Integer(i64),
    /// With its length.
    Bytes(u64),
    /// It comes after its fields.
    Struct,
    Other,
}

type Visitor<'a> = dyn FnMut(&[i16], Item) -> io::Result<()> + 'a;

/// Reads a struct, and shows `visit` each item in it with the field numbers that lead there.
pub fn walk(input: &mut impl Read, visit: &mut Visitor) -> io::Result<()> {
    Walk { input, visit, path: Vec::new() }.item(STRUCT, 0)
}

struct Walk<'a, R> {
    input: &'a mut R,
    visit: &'a mut Visitor<'a>,
    path: Vec<i16>,
}

impl<R: Read> Walk<'_, R> {
    fn item(&mut self, kind: u8, depth: usize) -> io::Result<()> {
        let item = match kind {
            // A field's kind holds its truth value.
            1 | 2 => Item::Other,
            3 => self.skip(1).map(|()| Item::Other)?,
            4..=6 => Item::Integer(integer(self.input)?),
            7 => self.skip(8).map(|()| Item::Other)?,
            8 => varint(self.input).and_then(|bytes| self.skip(bytes).map(|()| Item::Bytes(bytes)))?,
            9 | 10 if depth < MOST_DEPTH => self.list(depth + 1).map(|()| Item::Other)?,
            STRUCT if depth < MOST_DEPTH => self.fields(depth + 1).map(|()| Item::Struct)?,
            _ => return Err(invalid("a header has a field of no known kind")),
        };
        (self.visit)(&self.path, item)
    }

    fn fields(&mut self, depth: usize) -> io::Result<()> {
        let mut field = 0i16;
        while let tag @ 1.. = byte(self.input)? {
            field = if tag >> 4 == 0 { integer(self.input)? as i16 } else { field.wrapping_add((tag >> 4).into()) };
            self.path.push(field);
            self.item(tag & 0xf, depth)?;
            self.path.pop();
        }
        Ok(())
    }

    fn list(&mut self, depth: usize) -> io::Result<()> {
        let tag = byte(self.input)?;
        let count = if tag >> 4 == 0xf { varint(self.input)? } else { (tag >> 4).into() };
        match tag & 0xf {
            1 | 2 => self.skip(count),
            kind => (0..count).try_for_each(|_| self.item(kind, depth)),
        }
    }

    fn skip(&mut self, bytes: u64) -> io::Result<()> {
        let skipped = io::copy(&mut self.input.take(bytes), &mut io::sink())?;
        if skipped == bytes { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

pub fn byte(input: &mut impl Read) -> io::Result<u8> {
    let mut byte = [0];
    input.read_exact(&mut byte).map(|()| byte[0])
}

pub fn varint(input: &mut impl Read) -> io::Result<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = byte(input)?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(invalid("a number has no end"))
}

pub fn integer(input: &mut impl Read) -> io::Result<i64> {
    varint(input).map(|zigzag| (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
}
