//! Finds the tensors in a file of `torch.save`. Both of its formats hold a pickle that describes the tensors, and each
//! storage as plain bytes, so the tensors are then read by position like any others.

mod fault;
mod objects;
mod pickle;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use fault::{Fault, Outcome, damaged};
use ftc_ir::{Diagnostic, Result};
use objects::{Objects, View};
use rawzip::{CompressionMethod, ErrorKind, ZipArchive};

use super::{AGAIN, Dtype, Entry, TensorInfo};

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The first two pickles of the legacy format.
const LEGACY_MAGIC: [i128; 2] = [0x1950_a86a_20f9_469c_fc6c, 1001];
const PICKLE_PROTOCOL: u8 = 0x80;
const BIG_ENDIAN: &str = "big-endian numbers";

/// Where each storage's bytes lie in the file, by its key.
type Places = BTreeMap<String, Range<u64>>;

pub(super) fn entries(file: &File, path: &Path) -> Result<Vec<Entry>> {
    read(BufReader::new(file)).map_err(|fault| match fault {
        Fault::CutShort => Diagnostic::new(format!("{} is cut short", path.display()), AGAIN),
        Fault::Damaged(what) => Diagnostic::new(format!("{} is damaged: {what}", path.display()), AGAIN),
        Fault::Unsupported(what) => Diagnostic::new(
            format!("{} is not a plain dictionary of tensors: it has {what}", path.display()),
            "if you trust the file, load it in transformers or PEFT, whose `save_pretrained` writes safetensors",
        ),
        Fault::Unreadable(error) => Diagnostic::io("read", path, &error),
    })
}

fn read(mut file: BufReader<&File>) -> Outcome<Vec<Entry>> {
    let length = file.get_ref().metadata()?.len();
    let (pickle, places) = match file.fill_buf()? {
        start if start.starts_with(ZIP_MAGIC) => read_zip(file)?,
        [PICKLE_PROTOCOL, ..] => read_legacy(file)?,
        start if ZIP_MAGIC.starts_with(start) => return Err(Fault::CutShort),
        _ => return Err(damaged("it does not start as a file of PyTorch does")),
    };
    if places.values().any(|place| place.end > length) {
        return Err(Fault::CutShort);
    }
    let entry = |(name, key, view): (&str, &str, &View)| {
        let place = places.get(key).ok_or_else(|| damaged("a storage is missing"))?;
        Ok((name.to_owned(), TensorInfo::new(view.shape.clone(), view.storage.dtype), locate(name, view, place)?))
    };
    pickle.tensors()?.into_iter().map(entry).collect()
}

fn bytes(elements: usize, dtype: Dtype) -> u64 {
    (elements as u64).saturating_mul(dtype.bitsize() as u64 / 8)
}

/// The bytes of a tensor within those of its storage.
fn locate(name: &str, view: &View, storage: &Range<u64>) -> Outcome<Range<u64>> {
    let name = name.escape_debug();
    let mut elements = 1usize;
    for (size, stride) in view.shape.iter().zip(&view.strides).rev() {
        if *size > 1 && *stride != elements && !view.shape.contains(&0) {
            return Err(Fault::Unsupported(format!("the tensor `{name}` with strides {:?}", view.strides)));
        }
        elements = elements.saturating_mul(*size);
    }
    let start = storage.start.saturating_add(bytes(view.first, view.storage.dtype));
    let end = start.saturating_add(bytes(elements, view.storage.dtype));
    let countable = view.shape.iter().try_fold(1usize, |product, size| product.checked_mul(*size)).is_some();
    if end > storage.end || view.shape.len() != view.strides.len() || !countable {
        return Err(Fault::Damaged(format!("the tensor `{name}` does not fit its storage")));
    }
    Ok(start..end)
}

impl From<rawzip::Error> for Fault {
    fn from(error: rawzip::Error) -> Self {
        let what = error.to_string();
        match error.into_kind() {
            ErrorKind::IO(error) => error.into(),
            // An archive ends with its directory.
            ErrorKind::MissingEndOfCentralDirectory | ErrorKind::Eof => Self::CutShort,
            _ => Self::Damaged(what),
        }
    }
}

/// A zip archive of one folder, which holds `data.pkl` and `data/KEY` for each storage, all uncompressed.
fn read_zip(mut file: BufReader<&File>) -> Outcome<(Objects, Places)> {
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(file.get_ref().try_clone()?, &mut buffer)?;
    let (mut members, mut entries) = (Places::new(), archive.entries(&mut buffer));
    while let Some(entry) = entries.next_entry()? {
        if entry.compression_method() != CompressionMethod::STORE {
            return Err(Fault::Unsupported("compressed contents".to_owned()));
        }
        let path = String::from_utf8_lossy(entry.file_path().as_ref()).into_owned();
        let (start, end) = archive.get_entry(entry.wayfinder())?.compressed_data_range();
        members.insert(path.split_once('/').unwrap_or_default().1.to_owned(), start..end);
    }

    if let Some(order) = members.get("byteorder") {
        file.seek(SeekFrom::Start(order.start))?;
        if !file.fill_buf()?.starts_with(b"little") {
            return Err(Fault::Unsupported(BIG_ENDIAN.to_owned()));
        }
    }
    let place = members.get("data.pkl").ok_or_else(|| damaged("it has no data.pkl"))?;
    file.seek(SeekFrom::Start(place.start))?;
    let pickle = pickle::read(&mut file.take(place.end - place.start))?;
    let storages = members.into_iter().filter_map(|(name, place)| Some((name.strip_prefix("data/")?.into(), place)));
    Ok((pickle, storages.collect()))
}

/// Five pickles: two numbers, facts about the machine, the tensors, and the storages' keys. Then each storage in that
/// order, after a count of its elements.
fn read_legacy(mut file: BufReader<&File>) -> Outcome<(Objects, Places)> {
    for number in LEGACY_MAGIC {
        if !pickle::read(&mut file)?.is_integer(number) {
            return Err(damaged("it is a pickle, but not one of `torch.save`"));
        }
    }
    if !pickle::read(&mut file)?.is_true("little_endian")? {
        return Err(Fault::Unsupported(BIG_ENDIAN.to_owned()));
    }
    let (pickle, keys) = (pickle::read(&mut file)?, pickle::read(&mut file)?);
    let (storages, mut places) = (pickle.storages().collect::<Outcome<BTreeMap<_, _>>>()?, Places::new());
    for key in keys.texts()? {
        let storage = storages.get(key).ok_or_else(|| damaged("it lists a storage that no tensor uses"))?;
        let mut count = [0; 8];
        file.read_exact(&mut count)?;
        if u64::from_le_bytes(count) != storage.elements as u64 {
            return Err(damaged("a storage has another length than its tensors say"));
        }
        let (start, length) = (file.stream_position()?, bytes(storage.elements, storage.dtype));
        file.seek_relative(length.try_into().map_err(|_| Fault::CutShort)?)?;
        places.insert(key.to_owned(), start..start + length);
    }
    Ok((pickle, places))
}
