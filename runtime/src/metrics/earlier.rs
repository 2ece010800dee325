//! What becomes of an earlier run's lines in the log. Nothing that a user has written there is dropped.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ftc_formats::owned;
use ftc_ir::{Diagnostic, Result};

use super::{FILE, Line, next_piece};

/// The last step whose lines a resumed run keeps.
#[derive(Clone, Copy)]
pub struct Resumed {
    pub step: usize,
    /// Whether that step's evaluation is to be made again.
    pub evaluates: bool,
}

impl Resumed {
    const fn keeps(self, line: Line) -> bool {
        match line {
            Line::Step { step, .. } => step <= self.step,
            Line::Evaluation { step, .. } => step < self.step || step == self.step && !self.evaluates,
        }
    }
}

/// Whether `text` is just what ftc writes for `line`, or the start of a line that a kill has cut short.
fn is_own(text: &[u8], line: Option<Line>) -> bool {
    const START: &[u8] = br#"{"step":"#;
    let is_cut_short = !text.ends_with(b"\n") && (text.starts_with(START) || START.starts_with(text));
    line.map_or(is_cut_short, |line| serde_json::from_slice(text).ok() == Some(serde_json::json!(line)))
}

/// The length of the whole lines that stay, and whether all that follows them is ftc's own.
fn scan(file: &File, resumed: Option<Resumed>) -> io::Result<(u64, bool)> {
    let (mut reader, mut text, mut read, mut length) = (BufReader::new(file), Vec::new(), 0, 0);
    let (mut keeping, mut last_foreign) = (resumed, 0);
    while next_piece(&mut reader, &mut text)? {
        let line = serde_json::from_slice(&text).ok();
        keeping = keeping.filter(|resumed| line.is_none_or(|line| resumed.keeps(line)));
        read += text.len() as u64;
        if keeping.is_some() && text.ends_with(b"\n") {
            length = read;
        } else if !is_own(&text, line) {
            last_foreign = read;
        }
    }
    Ok((length, last_foreign <= length))
}

/// Drops the lines of the steps that will run again, and moves the file to `whole` if that is given. A file with anything
/// else among them, or with a second name, is set aside instead, which gives a warning.
pub(super) fn cut(path: &Path, resumed: Option<Resumed>, whole: Option<&Path>) -> Result<Option<Diagnostic>> {
    let failed = |error| Diagnostic::io("open", path, &error);
    if !path.is_file() {
        return Ok(None);
    }
    let file = File::open(path).map_err(failed)?;
    let ((length, is_own), stat) = (scan(&file, resumed).map_err(failed)?, file.metadata().map_err(failed)?);
    if length == stat.len() {
        return Ok(None);
    }
    if !is_own || path.is_symlink() || stat.nlink() > 1 {
        let mut kept = File::open(path).map_err(failed)?.take(length);
        let warning = owned::set_aside(path)?;
        return File::create(path)
            .and_then(|mut new| io::copy(&mut kept, &mut new))
            .map(|_| Some(warning))
            .map_err(failed);
    }
    match whole {
        Some(whole) => owned::rename(path, whole)?,
        None => File::options().write(true).open(path).and_then(|file| file.set_len(length)).map_err(failed)?,
    }
    Ok(None)
}

/// Moves the log in `folder` to `place`, for as long as the run that wrote it can still be resumed. If there is a log
/// already, this one is of a run that never saved.
pub fn put_away(folder: &Path, place: &Path) -> Result<Option<Diagnostic>> {
    if place.exists() {
        return Ok(None);
    }
    let warning = cut(&folder.join(FILE), None, Some(place))?;
    // Even an empty one says that the next lines are another run's.
    File::options().append(true).create(true).open(place).map_err(|error| Diagnostic::io("create", place, &error))?;
    Ok(warning)
}

/// Undoes [`put_away`], if that was done.
pub fn bring_back(folder: &Path, place: &Path) -> Result<Option<Diagnostic>> {
    if !place.exists() {
        return Ok(None);
    }
    let (path, warning) = (folder.join(FILE), cut(&folder.join(FILE), None, None)?);
    fs::rename(place, &path).map(|()| warning).map_err(|error| Diagnostic::io("create", &path, &error))
}
