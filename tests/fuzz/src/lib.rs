//! Fuzz targets for the readers of ftc. See `docs/fuzzing.md`.
//!
//! An input is a line that names a [`Seed`], then the bytes that take the place of that seed's content.

mod folder;
mod targets;

use ftc_ir::{Diagnostic, Result};

use folder::Folder;
pub use targets::TARGETS;

/// A multiple of every machine's page.
pub const PAGE_BYTES: usize = 1 << 16;

pub struct Target {
    pub name: &'static str,
    /// What the format knows and the seeds lack, divided by white space, for the fuzzer's dictionary.
    pub words: &'static str,
    seeds: fn(&Folder) -> Vec<Seed>,
}

type Reader = Box<dyn Fn(&[u8]) -> Result<()>>;

/// Something valid, and the means to have ftc read other bytes in its place.
pub struct Seed {
    /// What is open to change, and then in which file or part.
    pub label: String,
    content: Vec<u8>,
    read: Reader,
}

impl Seed {
    fn new(
        label: impl Into<String>,
        content: impl Into<Vec<u8>>,
        read: impl Fn(&[u8]) -> Result<()> + 'static,
    ) -> Self {
        Self { label: label.into(), content: content.into(), read: Box::new(read) }
    }

    /// The same seed with only a part of it open to change. `frame` makes the whole, with its lengths and checksums.
    fn framed(self, part: impl Into<Vec<u8>>, frame: impl Fn(&[u8]) -> Vec<u8> + 'static) -> Self {
        Self::new(self.label, part, move |part| (self.read)(&frame(part)))
    }

    pub fn input(&self) -> Vec<u8> {
        [self.label.as_bytes(), b"\n", &self.content].concat()
    }
}

/// A target with its files in place.
pub struct Bench {
    pub seeds: Vec<Seed>,
    _folder: Folder,
}

impl Bench {
    /// # Panics
    ///
    /// Unless the hub is switched off, since a changed path can read as a hub id.
    pub fn new(target: &Target) -> Self {
        assert!(std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| value == "1"), "set HF_HUB_OFFLINE=1");
        let folder = Folder::new();
        Self { seeds: (target.seeds)(&folder), _folder: folder }
    }

    /// What ftc makes of an input, or `None` if that names no seed.
    ///
    /// # Panics
    ///
    /// Where ftc does, or blames itself.
    pub fn run(&self, input: &[u8]) -> Option<Result<()>> {
        let (label, content) = input.split_at(input.iter().position(|byte| *byte == b'\n')?);
        let outcome = (self.seeds.iter().find(|seed| seed.label.as_bytes() == label)?.read)(&content[1..]);
        if let Err(error) = &outcome {
            assert!(!error.cause.contains(&Diagnostic::bug("").cause) && !error.remedy.is_empty(), "{error}");
        }
        Some(outcome)
    }
}
