//! A config on disk, and what became of its keys.

use std::fmt;
use std::path::Path;

use crate::{Fate, Translation, translate};
use ftc_ir::units::plural;

use crate::disk::Disk;
use ftc_ir::{Diagnostic, Result};

/// An Axolotl or alignment-handbook config, translated. It displays as a summary of what became of its keys.
#[derive(Clone, Debug)]
pub struct Import(pub Translation);

impl Import {
    /// Translates `config`, with the accelerate config that launches it, for a spec in `folder`. Needs no network.
    ///
    /// The config's paths start in the current folder, as they do for those tools, or failing that beside the config.
    pub fn read(config: &Path, accelerate: Option<&Path>, folder: &Path) -> Result<Self> {
        Self::with(&Disk { beside: folder_of(config), spec: folder, is_online: false }, config, accelerate)
    }

    fn with(disk: &Disk, config: &Path, accelerate: Option<&Path>) -> Result<Self> {
        let (config, accelerate) = (config.to_string_lossy(), accelerate.map(Path::to_string_lossy));
        translate(&config, accelerate.as_deref(), disk).map(Self)
    }

    /// The spec, with an account of every key in its comments. It does without the refused ones.
    pub fn spec(&self) -> &str {
        &self.0.text
    }

    /// Names the keys that ftc cannot honour, if there are any.
    pub fn refusal(&self) -> Option<Diagnostic> {
        let remedy = "remove such keys; or `ftc import` the config, and use the spec, which does without them";
        self.about(Fate::Refused, "ftc refuses", remedy)
    }

    pub fn replacements(&self) -> Option<Diagnostic> {
        self.about(Fate::Replaced, "ftc replaces", "`ftc import` writes the spec that this config stands for")
    }

    fn count(&self, fate: Fate) -> usize {
        self.0.account.iter().filter(|entry| entry.fate == fate).count()
    }

    fn about(&self, fate: Fate, verb: &str, remedy: &str) -> Option<Diagnostic> {
        let cause =
            || format!("{verb} {}:\n    {}", plural(self.count(fate), "key"), self.0.notes(fate).join("\n    "));
        (self.count(fate) > 0).then(|| Diagnostic::new(cause(), remedy))
    }

    /// The translation of `file`, if it is a YAML config that ftc can honour whole.
    pub fn of_yaml(file: &Path) -> Result<Option<Self>> {
        if !is_yaml(file) {
            return Ok(None);
        }
        // Compiling fetches the model's config anyway, and the job must not depend on whether the cache had it.
        let import = Self::with(&Disk { beside: folder_of(file), spec: folder_of(file), is_online: true }, file, None)?;
        import.refusal().map_or(Ok(Some(import)), Err)
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(Path::new(""))
}

/// Whether `file` is named as a YAML config.
pub fn is_yaml(file: &Path) -> bool {
    file.extension().is_some_and(|ending| ["yml", "yaml"].iter().any(|yaml| ending.eq_ignore_ascii_case(yaml)))
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fates = [
            ("translated", Fate::Translated),
            ("not needed", Fate::NotNeeded),
            ("replaced", Fate::Replaced),
            ("refused", Fate::Refused),
        ];
        for (name, fate) in fates {
            writeln!(f, "{name:<12}{}", plural(self.count(fate), "key"))?;
            if matches!(fate, Fate::Replaced | Fate::Refused) {
                self.0.notes(fate).iter().try_for_each(|note| writeln!(f, "    {note}"))?;
            }
        }
        Ok(())
    }
}
