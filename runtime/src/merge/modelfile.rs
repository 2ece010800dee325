//! Puts a Modelfile beside a GGUF file, without replacing one that the user has written or edited.

use std::path::{Path, PathBuf};

use ftc_formats::read_text;
use ftc_ir::{Diagnostic, Result};

/// With a first line by which a later merge can tell that the rest is unchanged.
fn signed(text: &str) -> String {
    format!("# Written by ftc ({}).\n{text}", &blake3::hash(text.as_bytes()).to_hex()[..8])
}

/// Gives the path: `Modelfile`, or if that is taken `NAME.Modelfile`.
pub fn write(gguf: &Path, text: &str) -> Result<PathBuf> {
    let is_own = |old: String| {
        old.split_once('\n').is_some_and(|(_, rest)| old == signed(rest) && rest.lines().next() == text.lines().next())
    };
    let is_free = |path: &PathBuf| !path.is_symlink() && (!path.exists() || read_text(path).is_ok_and(is_own));
    let names = [gguf.with_file_name("Modelfile"), gguf.with_extension("Modelfile")];
    let path = names.iter().find(|path| is_free(path)).ok_or_else(|| {
        let cause = format!("{} and {} are both taken", names[0].display(), names[1].display());
        Diagnostic::new(cause, "use yours, or remove one and merge again")
    })?;
    std::fs::write(path, signed(text)).map_err(|error| Diagnostic::io("write", path, &error))?;
    Ok(path.clone())
}
