//! Parquet's two codes for integers in which a few bytes can stand for billions. The library's decoders are private.

use std::io::{self, ErrorKind};

use super::invalid;
use super::thrift::{integer, varint};

pub fn split_off<'a>(data: &mut &'a [u8], bytes: u64) -> io::Result<&'a [u8]> {
    data.split_off(..bytes as usize).ok_or_else(|| ErrorKind::UnexpectedEof.into())
}

/// Number `index` of those of `width` bits, up to 32, that lie end to end from the lowest bit.
fn unpack(packed: &[u8], width: u8, index: u64) -> u32 {
    let bit = index * u64::from(width);
    let bytes = packed.get((bit / 8) as usize..).unwrap_or_default().iter().take(5);
    let word = bytes.rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
    (word >> (bit % 8) & ((1 << width) - 1)) as u32
}

/// Levels or a dictionary's indices: runs of one number, and runs of packed ones.
pub struct Runs<'a> {
    rest: &'a [u8],
    width: u8,
    run: &'a [u8],
    is_packed: bool,
    /// The numbers of the run that are to come.
    left: std::ops::Range<u64>,
}

impl<'a> Runs<'a> {
    pub const fn new(data: &'a [u8], width: u8) -> Self {
        Self { rest: data, width, run: &[], is_packed: false, left: 0..0 }
    }

    /// One packed run with no header. With no bits, it is zeros.
    pub const fn packed(run: &'a [u8], width: u8) -> Self {
        Self { rest: &[], width, run, is_packed: true, left: 0..u64::MAX }
    }

    pub fn next(&mut self) -> io::Result<u32> {
        loop {
            if let Some(index) = self.left.next() {
                return Ok(unpack(self.run, self.width, if self.is_packed { index } else { 0 }));
            }
            let header = varint(&mut self.rest)?;
            if header > u32::MAX.into() || self.width > 32 {
                return Err(invalid("a page has a malformed run"));
            }
            let (count, width) = (header >> 1, u64::from(self.width));
            self.is_packed = header & 1 == 1;
            let (count, bytes) = if self.is_packed { (8 * count, count * width) } else { (count, width.div_ceil(8)) };
            // Some writers leave out the padding of the last run.
            let bytes = bytes.min(self.rest.len() as u64);
            self.run = split_off(&mut self.rest, bytes)?;
            self.left = 0..count.min((8 * bytes).checked_div(width).filter(|_| self.is_packed).unwrap_or(count));
        }
    }
}

/// The start of a list of lengths that is coded as differences. The library decodes all that it counts at once.
pub struct Lengths {
    block: u64,
    parts: u64,
    count: u64,
}

impl Lengths {
    pub fn begin(data: &mut &[u8], most: u32) -> io::Result<Self> {
        let lengths = Self { block: varint(data)?, parts: varint(data)?, count: varint(data)? };
        if lengths.count > most.into() {
            return Err(invalid("a page counts more lengths than it has values"));
        }
        Ok(lengths)
    }

    /// Reads through their end.
    pub fn longest(&self, data: &mut &[u8]) -> io::Result<u64> {
        let malformed = || invalid("a page has malformed lengths");
        let each = self.block.checked_div(self.parts).filter(|each| *each > 0).ok_or_else(malformed)?;
        let mut length = integer(data)? as i32;
        let (mut longest, mut left) = (length, self.count.saturating_sub(1));
        while left > 0 {
            let least = integer(data)? as i32;
            for &width in split_off(data, self.parts)? {
                if left == 0 {
                    break;
                }
                let bits = each.checked_mul(width.into()).filter(|_| width <= 32).ok_or_else(malformed)?;
                let packed = split_off(data, bits / 8)?;
                for index in 0..each.min(left) {
                    length = length.wrapping_add(least).wrapping_add_unsigned(unpack(packed, width, index));
                    longest = longest.max(length);
                }
                left = left.saturating_sub(each);
            }
        }
        longest.try_into().map_err(|_| malformed())
    }
}
