//! Writes a safetensors file, a piece at a time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use ftc_ir::{DType, Diagnostic, Result};
use safetensors::tensor::{Metadata, TensorInfo};

use super::Dtype;

/// Writes a safetensors file whose tensors are declared first and then streamed.
#[derive(Debug)]
pub struct TensorWriter {
    path: PathBuf,
    file: BufWriter<File>,
    declared: usize,
    written: usize,
    /// Of the whole file so far.
    hasher: blake3::Hasher,
}

impl TensorWriter {
    /// `tensors` gives each one's name, shape and type, in the order in which their bytes will come.
    pub fn create(path: &Path, tensors: &[(impl AsRef<str>, impl AsRef<[usize]>, impl Element)]) -> Result<Self> {
        let mut declared = 0;
        let mut table = Vec::with_capacity(tensors.len());
        for (name, shape, dtype) in tensors {
            let start = declared;
            declared += dtype.bytes(shape.as_ref());
            let info =
                TensorInfo { dtype: dtype.stored(), shape: shape.as_ref().to_vec(), data_offsets: (start, declared) };
            table.push((name.as_ref().to_owned(), info));
        }
        let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let metadata = Metadata::new(Some(format), table).map_err(Diagnostic::bug)?;
        if metadata.tensors().len() != tensors.len() {
            return Err(Diagnostic::bug(format!("two tensors of {} have the same name", path.display())));
        }
        let mut header = serde_json::to_vec(&metadata).map_err(Diagnostic::bug)?;
        // Readers that map the file need aligned data.
        header.resize(header.len().next_multiple_of(8), b' ');
        let header = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();

        let unwritable = |error| Diagnostic::io("write", path, &error);
        let mut file = BufWriter::new(File::create(path).map_err(unwritable)?);
        file.write_all(&header).map_err(unwritable)?;
        let hasher = blake3::Hasher::new().update(&header).clone();
        Ok(Self { path: path.to_owned(), file, declared, written: 0, hasher })
    }

    /// The declared bytes that are still to come.
    pub const fn lacks(&self) -> usize {
        self.declared.saturating_sub(self.written)
    }

    /// Appends the next bytes, which may end anywhere within a tensor.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len();
        if self.written > self.declared {
            return Err(self.wrong_length());
        }
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(|error| Diagnostic::io("write", &self.path, &error))
    }

    /// Checks that every declared byte came, and waits for the disk to hold them. Gives the file's hash.
    pub fn finish(mut self) -> Result<blake3::Hash> {
        if self.written != self.declared {
            return Err(self.wrong_length());
        }
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        synced.map(|()| self.hasher.finalize()).map_err(|error| Diagnostic::io("write", &self.path, &error))
    }

    fn wrong_length(&self) -> Diagnostic {
        Diagnostic::bug(format!("{} got {} bytes for tensors of {}", self.path.display(), self.written, self.declared))
    }
}

/// A type that a tensor can be written in: one of ftc's, or any that a file has held.
pub trait Element: Copy {
    fn stored(self) -> Dtype;

    fn bytes(self, shape: &[usize]) -> usize {
        shape.iter().product::<usize>() * self.stored().bitsize() / 8
    }
}

impl Element for Dtype {
    fn stored(self) -> Dtype {
        self
    }
}

impl Element for DType {
    fn stored(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::Bf16 => Dtype::BF16,
            Self::F16 => Dtype::F16,
            Self::Index | Self::Route => Dtype::U32,
            Self::U8 => Dtype::U8,
        }
    }
}
