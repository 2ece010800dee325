//! TensorBoard's event files: `Event` protocol buffers, each framed as a TFRecord.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crc::{CRC_32_ISCSI, Crc};
use ftc_ir::{Diagnostic, Result};

use crate::files;

const PREFIX: &str = "events.out.tfevents.";
/// Where other writers put their host's name.
const SUFFIX: &str = ".ftc";
static CASTAGNOLI: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// Field numbers, from TensorFlow's `event.proto` and `summary.proto`.
mod field {
    pub const WALL_TIME: u8 = 1;
    pub const STEP: u8 = 2;
    pub const FILE_VERSION: u8 = 3;
    pub const SUMMARY: u8 = 5;
    pub const SESSION_LOG: u8 = 7;
    pub const SESSION_STATUS: u8 = 1;
    pub const SUMMARY_VALUE: u8 = 1;
    pub const VALUE_TAG: u8 = 1;
    pub const VALUE_SIMPLE: u8 = 2;
}
const SESSION_START: u64 = 1;

/// An encoded message. Each field starts with its number and, in the low three bits, how it is encoded.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn integer(self, field: u8, value: u64) -> Self {
        self.raw(&[field << 3]).varint(value)
    }

    fn double(self, field: u8, value: f64) -> Self {
        self.raw(&[field << 3 | 1]).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u8, bytes: &[u8]) -> Self {
        self.raw(&[field << 3 | 2]).varint(bytes.len() as u64).raw(bytes)
    }

    fn float(self, field: u8, value: f32) -> Self {
        self.raw(&[field << 3 | 5]).raw(&value.to_le_bytes())
    }

    fn event(time: f64) -> Self {
        Self::default().double(field::WALL_TIME, time)
    }

    fn record(&self) -> Vec<u8> {
        let length = (self.0.len() as u64).to_le_bytes();
        [&length[..], &masked(&length), &self.0, &masked(&self.0)].concat()
    }
}

fn masked(bytes: &[u8]) -> [u8; 4] {
    CASTAGNOLI.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// Whether `path` has the name of one of ftc's event files, and holds only records, of which a kill may have cut the
/// last short.
fn is_own(path: &Path) -> io::Result<bool> {
    /// Many times the longest event of ours.
    const MOST_BYTES: u64 = 1 << 12;
    let time = path.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX));
    if time.is_none_or(|time| time.parse::<f64>().is_err()) || !path.symlink_metadata()?.is_file() {
        return Ok(false);
    }
    let mut reader = BufReader::new(File::open(path)?);
    loop {
        let mut record = Vec::new();
        reader.by_ref().take(8).read_to_end(&mut record)?;
        let Some(length) = record.first_chunk().copied().map(u64::from_le_bytes) else {
            return Ok(record.iter().skip(2).all(|byte| *byte == 0));
        };
        if length > MOST_BYTES {
            return Ok(false);
        }
        let is_whole = reader.by_ref().take(length + 8).read_to_end(&mut record)? as u64 == length + 8;
        if is_whole && Message(record[12..][..length as usize].to_vec()).record() != record {
            return Ok(false);
        }
    }
}

/// A watching reader whose file vanishes never moves on to the next. So a file is first emptied, and removed only at
/// the start after that. One with a second name, as in a backup of hard links, is never emptied.
fn retire(path: &Path) -> io::Result<()> {
    let stat = path.metadata()?;
    if stat.len() == 0 || stat.nlink() > 1 { fs::remove_file(path) } else { File::create(path).map(drop) }
}

/// Times are in seconds since 1970.
#[derive(Debug)]
pub struct EventFile {
    path: PathBuf,
    file: File,
}

impl EventFile {
    /// Starts a file in `folder`, in place of those that ftc wrote there before. All others stay, as do edited ones.
    pub fn replace(folder: &Path, time: f64) -> Result<Self> {
        files::create_folder(folder)?;
        let path = folder.join(format!("{PREFIX}{time:.6}{SUFFIX}"));
        let create = || -> io::Result<File> {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                if is_own(&entry.path())? {
                    retire(&entry.path())?;
                }
            }
            File::create(&path)
        };
        let mut events = Self { file: create().map_err(|error| Diagnostic::io("create", &path, &error))?, path };
        events.write(&Message::event(time).bytes(field::FILE_VERSION, b"brain.Event:2"))?;
        // It tells a reader that is already watching to forget what the old file said.
        let start = Message::default().integer(field::SESSION_STATUS, SESSION_START);
        events.write(&Message::event(time).bytes(field::SESSION_LOG, &start.0))?;
        Ok(events)
    }

    /// Adds a step's scalars, each with its tag.
    pub fn append(&mut self, time: f64, step: usize, scalars: impl Iterator<Item = (String, f32)>) -> Result<()> {
        let summary = scalars.fold(Message::default(), |summary, (tag, value)| {
            let value = Message::default().bytes(field::VALUE_TAG, tag.as_bytes()).float(field::VALUE_SIMPLE, value);
            summary.bytes(field::SUMMARY_VALUE, &value.0)
        });
        self.write(&Message::event(time).integer(field::STEP, step as u64).bytes(field::SUMMARY, &summary.0))
    }

    fn write(&mut self, event: &Message) -> Result<()> {
        self.file.write_all(&event.record()).map_err(|error| Diagnostic::io("write", &self.path, &error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Written by TensorBoard's own classes; see `tests/reference/make_events.py`.
    const REFERENCE: &[u8] = include_bytes!("../../tests/fixtures/events.tfrecord");

    #[test]
    fn a_file_has_tensorboard_s_own_bytes_and_replaces_only_its_like() {
        let folder = tempfile::tempdir().unwrap();
        let other = folder.path().join("events.out.tfevents.7.laptop");
        fs::write(&other, "kept").unwrap();
        let [older, old] = [1.0, 2.0].map(|time| EventFile::replace(folder.path(), time).unwrap().path);
        let mut events = EventFile::replace(folder.path(), 1000.5).unwrap();
        let scalars = [("train/loss".to_owned(), 1.25), ("eval/loss".to_owned(), -3.0)];
        events.append(1001.25, 300, scalars.into_iter()).unwrap();
        assert_eq!(fs::read(&events.path).unwrap(), REFERENCE);
        assert!(fs::read(other).unwrap() == b"kept" && fs::read(old).unwrap().is_empty() && !older.exists());

        let edited = [REFERENCE, b"my notes"].concat();
        fs::write(&events.path, &edited).unwrap();
        let cut_short = EventFile::replace(folder.path(), 2000.0).unwrap().path;
        fs::write(&cut_short, &REFERENCE[..REFERENCE.len() - 9]).unwrap();
        EventFile::replace(folder.path(), 3000.0).unwrap();
        assert!(fs::read(&events.path).unwrap() == edited && fs::read(cut_short).unwrap().is_empty());
    }
}
