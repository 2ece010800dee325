//! Writes a model's weights as one safetensors file, or as shards with their index.

use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};
use serde_json::json;

use super::WEIGHTS_FILE;
use crate::Progress;
use crate::files::{self, Object};
use crate::tensors::{Dtype, Element, TensorWriter};

/// Well within what the hub and file systems take.
pub const SHARD_BYTES: usize = 5_000_000_000;

type Table = Vec<(String, Vec<usize>, Dtype)>;

/// As a [`TensorWriter`], over as many files as it takes.
#[derive(Debug)]
pub struct ShardWriter {
    open: (PathBuf, TensorWriter),
    coming: std::vec::IntoIter<(PathBuf, Table)>,
    written: Shards,
}

/// Whole files, each with the hash of what was written to it.
#[derive(Debug, Default)]
pub struct Shards(Vec<(PathBuf, blake3::Hash)>);

impl ShardWriter {
    /// A file holds at most `limit` bytes of tensors, or a single one that is larger.
    pub fn create(
        folder: &Path,
        tensors: &[(impl AsRef<str>, impl AsRef<[usize]>, impl Element)],
        limit: usize,
    ) -> Result<Self> {
        let (mut tables, mut filled, mut total) = (Vec::<Table>::new(), 0, 0);
        for (name, shape, dtype) in tensors {
            let bytes = dtype.bytes(shape.as_ref());
            let entry = (name.as_ref().to_owned(), shape.as_ref().to_vec(), dtype.stored());
            match tables.last_mut() {
                Some(table) if filled + bytes <= limit => table.push(entry),
                _ => {
                    tables.push(vec![entry]);
                    filled = 0;
                }
            }
            (filled, total) = (filled + bytes, total + bytes);
        }
        let count = tables.len();
        let name = |number: usize| match count {
            1 => WEIGHTS_FILE.to_owned(),
            _ => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        if count > 1 {
            let places = tables.iter().zip(1..).flat_map(|(table, number)| {
                table.iter().map(move |(tensor, ..)| (tensor.clone(), name(number).into()))
            });
            let index = json!({"metadata": {"total_size": total}, "weight_map": Object::from_iter(places)});
            files::write_json(&folder.join(format!("{WEIGHTS_FILE}.index.json")), &index)?;
        }
        let mut coming = Vec::from_iter((1..).map(|number| folder.join(name(number))).zip(tables)).into_iter();
        Ok(Self { open: Self::open_next(&mut coming)?, coming, written: Shards::default() })
    }

    fn open_next(coming: &mut impl Iterator<Item = (PathBuf, Table)>) -> Result<(PathBuf, TensorWriter)> {
        let (path, table) = coming.next().ok_or_else(|| Diagnostic::bug("a model has more bytes than tensors"))?;
        TensorWriter::create(&path, &table).map(|writer| (path, writer))
    }

    /// Appends the next bytes, which lie within one tensor.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.open.1.lacks() == 0 && !bytes.is_empty() {
            let (path, full) = std::mem::replace(&mut self.open, Self::open_next(&mut self.coming)?);
            self.written.0.push((path, full.finish()?));
        }
        self.open.1.write(bytes)
    }

    /// Checks that every declared byte came, and waits for the disk to hold them.
    pub fn finish(mut self) -> Result<Shards> {
        if let Some((path, _)) = self.coming.next() {
            return Err(Diagnostic::bug(format!("{} got none of its bytes", path.display())));
        }
        self.written.0.push((self.open.0, self.open.1.finish()?));
        Ok(self.written)
    }
}

impl Shards {
    pub fn paths(self) -> Vec<PathBuf> {
        self.0.into_iter().map(|(path, _)| path).collect()
    }

    /// Checks that each file holds what was written to it.
    pub fn read_back(&self, progress: &dyn Fn(Progress)) -> Result<()> {
        let size = |path: &PathBuf| path.metadata().map_or(0, |file| file.len());
        let (what, mut done, total) = ("reading the weights back", 0, self.0.iter().map(|(path, _)| size(path)).sum());
        for (path, hash) in &self.0 {
            progress(Progress { what, done, total });
            if files::hash_file(path)? != *hash {
                let cause = format!("{} does not read back as it was written", path.display());
                return Err(Diagnostic::new(cause, "check the disk, then try again"));
            }
            done += size(path);
        }
        progress(Progress { what, done, total });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_are_filled_in_order_and_a_changed_byte_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let sizes = [("large", 9), ("a", 2), ("b", 3), ("c", 1)];
        let mut writer = ShardWriter::create(folder.path(), &sizes.map(|(name, n)| (name, [n], Dtype::U8)), 5).unwrap();
        sizes.iter().for_each(|(_, size)| writer.write(&vec![7; *size]).unwrap());
        let shards = writer.finish().unwrap();
        let file = |number: usize| format!("model-0000{number}-of-00003.safetensors");
        let places = json!({"large": file(1), "a": file(2), "b": file(2), "c": file(3)});
        let index = files::read_object(&folder.path().join("model.safetensors.index.json")).unwrap();
        assert_eq!((&index["weight_map"], &index["metadata"]["total_size"]), (&places, &json!(15)));
        shards.read_back(&|_| ()).unwrap();

        let mut bytes = std::fs::read(folder.path().join(file(2))).unwrap();
        *bytes.last_mut().unwrap() = 8;
        std::fs::write(folder.path().join(file(2)), bytes).unwrap();
        assert!(shards.read_back(&|_| ()).unwrap_err().cause.contains(&file(2)));
    }
}
