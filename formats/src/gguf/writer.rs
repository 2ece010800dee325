//! The container, version 3.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};
use half::f16;

const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT: usize = 32;
const ARRAY: u32 = 9;

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32 = 0,
    F16 = 1,
    /// Blocks of an f16 scale and 32 signed bytes.
    Q8 = 8,
    Bf16 = 30,
}

impl Encoding {
    pub const BLOCK: usize = 32;

    pub const fn bytes(self, elements: usize) -> usize {
        match self {
            Self::F32 => 4 * elements,
            Self::F16 | Self::Bf16 => 2 * elements,
            Self::Q8 => elements / Self::BLOCK * (2 + Self::BLOCK),
        }
    }

    /// `general.file_type`, of a file whose matrices are mostly so.
    pub const fn file_type(self) -> usize {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q8 => 7,
            Self::Bf16 => 32,
        }
    }
}

/// Appends whole blocks of `values` as [`Encoding::Q8`].
pub fn quantize(values: &[f32], bytes: &mut Vec<u8>) {
    for block in values.as_chunks::<{ Encoding::BLOCK }>().0 {
        let scale = f16::from_f32(block.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0);
        let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
        bytes.extend(scale.to_le_bytes());
        bytes.extend(block.map(|value| (value * inverse + 0.5f32.copysign(value)).clamp(-127.0, 127.0) as i8 as u8));
    }
}

/// A type that the header's values can have.
pub trait Scalar {
    const TYPE: u32;
    fn put(&self, bytes: &mut Vec<u8>);
}

macro_rules! scalars {
    ($($ty:ty = $code:literal, |$value:ident| $bytes:expr;)*) => {$(
        impl Scalar for $ty {
            const TYPE: u32 = $code;

            fn put(&self, bytes: &mut Vec<u8>) {
                let $value = *self;
                bytes.extend($bytes);
            }
        }
    )*};
}

scalars! {
    usize = 4, |count| u32::try_from(count).unwrap_or(u32::MAX).to_le_bytes();
    i32 = 5, |number| number.to_le_bytes();
    f32 = 6, |number| number.to_le_bytes();
    bool = 7, |flag| [u8::from(flag)];
    &str = 8, |text| (text.len() as u64).to_le_bytes().into_iter().chain(text.bytes());
}

/// The header's keys and values, encoded.
#[derive(Default)]
pub struct Metadata {
    count: u64,
    bytes: Vec<u8>,
}

impl Metadata {
    pub fn set<T: Scalar>(&mut self, key: &str, value: T) {
        self.start(key, T::TYPE);
        value.put(&mut self.bytes);
    }

    pub fn set_all<T: Scalar>(&mut self, key: &str, values: impl ExactSizeIterator<Item = T>) {
        self.start(key, ARRAY);
        self.bytes.extend(T::TYPE.to_le_bytes().into_iter().chain((values.len() as u64).to_le_bytes()));
        values.for_each(|value| value.put(&mut self.bytes));
    }

    fn start(&mut self, key: &str, ty: u32) {
        self.count += 1;
        key.put(&mut self.bytes);
        self.bytes.extend(ty.to_le_bytes());
    }
}

pub fn is_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MAGIC
}

/// Writes a file whose tensors are declared first and then streamed.
pub struct GgufWriter {
    path: PathBuf,
    file: BufWriter<File>,
    hasher: blake3::Hasher,
    /// Where each tensor that is still to come ends in the file, the next one last.
    ends: Vec<u64>,
}

impl GgufWriter {
    /// Shapes are as in PyTorch.
    pub fn create(path: &Path, metadata: &Metadata, tensors: &[(&str, &[usize], Encoding)]) -> Result<Self> {
        let counts = [tensors.len() as u64, metadata.count].map(u64::to_le_bytes);
        let mut header = [MAGIC, &3u32.to_le_bytes()[..], counts.as_flattened(), &metadata.bytes].concat();
        let mut ends = Vec::<usize>::new();
        for (name, shape, encoding) in tensors {
            let start = ends.last().map_or(0, |end| end.next_multiple_of(ALIGNMENT));
            name.put(&mut header);
            shape.len().put(&mut header);
            header.extend(shape.iter().rev().flat_map(|size| (*size as u64).to_le_bytes()));
            header.extend((*encoding as u32).to_le_bytes().into_iter().chain((start as u64).to_le_bytes()));
            ends.push(start + encoding.bytes(shape.iter().product()));
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        let file = BufWriter::new(File::create(path).map_err(|error| Diagnostic::io("write", path, &error))?);
        let ends = ends.into_iter().rev().map(|end| (header.len() + end) as u64).collect();
        let mut writer = Self { path: path.to_owned(), file, hasher: blake3::Hasher::new(), ends };
        writer.write(&header).map(|()| writer)
    }

    /// Appends the next bytes of the current tensor.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(|error| Diagnostic::io("write", &self.path, &error))
    }

    pub fn end_tensor(&mut self) -> Result<()> {
        let written = self.hasher.count();
        if self.ends.pop() != Some(written) {
            return Err(Diagnostic::bug(format!("a tensor of {} has the wrong length", self.path.display())));
        }
        self.write(&[0; ALIGNMENT][..(written.next_multiple_of(ALIGNMENT as u64) - written) as usize])
    }

    /// Waits for the disk to hold the file, and reads it back.
    pub fn finish(mut self) -> Result<()> {
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        synced.map_err(|error| Diagnostic::io("write", &self.path, &error))?;
        if self.ends.is_empty() && crate::files::hash_file(&self.path)? == self.hasher.finalize() {
            return Ok(());
        }
        let cause = format!("{} does not read back as it was written", self.path.display());
        Err(Diagnostic::new(cause, "check the disk, then merge again"))
    }
}
