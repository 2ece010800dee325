//! What a tokenizer costs in memory.
//!
//! The cost follows the number of strings and lists in `tokenizer.json`, not its size, which is mostly white space in
//! some files and not in others. The rates are the highest measured with BPE and unigram tokenizers, with a margin.

use std::fs::File;
use std::io::{self, Write};

use super::convert::Conversion;
use crate::file_names::TOKENIZER_FILE;
use crate::model::ModelFiles;

/// For the code, the regular expressions and the template.
const FIXED_BYTES: usize = 12 << 20;
const STRING_BYTES: usize = 330;
/// A merge written as a list of two strings.
const MERGE_BYTES: usize = 450;
/// A unigram piece, written as a list of a string and a score, with its path through a trie.
const PIECE_BYTES: usize = 1450;

/// A bound on the resident memory that loading and using the model's tokenizer adds; 0 if it has none.
pub fn memory_bound(model: &ModelFiles) -> usize {
    let mut census = Census::default();
    let counted = match model.file(TOKENIZER_FILE).ok().flatten() {
        Some(path) => File::open(path).and_then(|mut file| io::copy(&mut file, &mut census)).is_ok(),
        None => Conversion::of(model).ok().flatten().is_some_and(|it| census.write_all(it.pipeline.as_bytes()).is_ok()),
    };
    // A tokenizer that cannot be read cannot be loaded either.
    if !counted {
        return 0;
    }
    let strings = census.quotes / 2;
    let list_bytes = if strings < 2 * census.lists { PIECE_BYTES } else { MERGE_BYTES };
    FIXED_BYTES + STRING_BYTES * strings + list_bytes * census.lists
}

#[derive(Default)]
struct Census {
    quotes: usize,
    lists: usize,
}

impl Write for Census {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            self.quotes += usize::from(byte == b'"');
            self.lists += usize::from(byte == b'[');
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
