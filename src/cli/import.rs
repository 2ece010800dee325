//! `ftc import`.

use std::io::Write;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::internal::{Import, is_yaml};
use clap::Args;

use super::{Result, terminal};

#[derive(Args)]
pub struct Arguments {
    /// An Axolotl config, or a recipe of the alignment handbook
    config: PathBuf,
    /// Where to write the spec, or - to print it [default: the config's name with .ron]
    #[arg(short, long, value_name = "SPEC")]
    output: Option<PathBuf>,
    /// The config that `accelerate launch` was given, with the ranks and the FSDP or DeepSpeed settings
    #[arg(long, value_name = "FILE")]
    accelerate: Option<PathBuf>,
    /// Replace the spec if it exists
    #[arg(long)]
    overwrite: bool,
}

pub fn import(arguments: Arguments) -> Result {
    let Arguments { config, output, accelerate, overwrite } = arguments;
    let output = output.unwrap_or_else(|| config.with_extension("ron"));
    let import = Import::read(&config, accelerate.as_deref(), folder_for(&output)?)?;
    if output == Path::new("-") {
        terminal::result(import.spec())?;
    } else {
        save(import.spec(), &output, overwrite)?;
        terminal::result(&format!("{import}{:<12}{}\n", "spec", output.display()))?;
    }
    if import.refusal().is_some() {
        let remedy = "read the list at its top before you train";
        terminal::warn(&Error::new("the spec does without the refused keys, so it is not quite the same job", remedy));
    }
    Ok(())
}

/// The folder that is to hold a new spec.
pub fn folder_for(spec: &Path) -> Result<&Path> {
    let folder = spec.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    if is_yaml(spec) {
        Err(Error::new("a spec is RON, not YAML", "give `-o` a name that ends in `.ron`").at(spec.display()))
    } else if !folder.is_dir() {
        Err(Error::new(format!("there is no folder {}", folder.display()), "make it, or give `-o` another path"))
    } else {
        Ok(folder)
    }
}

/// Writes a spec whole or not at all.
pub fn save(text: &str, spec: &Path, overwrite: bool) -> Result {
    if !overwrite && spec.symlink_metadata().is_ok() {
        let remedy = "give `-o` another name, or replace the file with `--overwrite`";
        return Err(Error::new(format!("{} exists", spec.display()), remedy));
    }
    let folder = folder_for(spec)?;
    let write = || {
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let mut file = tempfile::Builder::new().permissions(readable).tempfile_in(folder)?;
        file.write_all(text.as_bytes())?;
        if overwrite { file.persist(spec) } else { file.persist_noclobber(spec) }.map_err(|error| error.error)
    };
    write().map(drop).map_err(|error| Error::io("write", spec, &error))
}
