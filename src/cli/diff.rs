//! `ftc diff`.

use std::path::PathBuf;

use crate::Error;
use crate::internal::{Observer, compare_runs};
use clap::Args;

use super::input::Input;
use super::{Result, terminal};

#[derive(Args)]
#[command(mut_arg("file", |file| file.help("The plan, spec or output folder to compare it with")))]
#[command(mut_arg("settings", |set| set.help("Change a field of the second spec")))]
pub struct Diff {
    /// A plan, a spec to compile first, or a run's output folder
    first: PathBuf,
    #[command(flatten)]
    second: Input,
}

impl Diff {
    pub fn run(&self, observer: Observer) -> Result {
        let (first, second) = (Input { file: self.first.clone(), settings: Vec::new() }, &self.second);
        if let Some(missing) =
            [&first.file, &second.file].into_iter().find(|file| !file.exists() && file.as_os_str() != "-")
        {
            return Err(Error::new(format!("{} does not exist", missing.display()), "check the path"));
        }
        terminal::result(&match (first.file.is_dir(), second.file.is_dir()) {
            (false, false) => first.open(None, observer)?.diff(&second.open(None, observer)?).to_string(),
            (true, true) if second.settings.is_empty() => compare_runs([&first.file, &second.file])?,
            _ => {
                let remedy = "give two output folders, with no `--set`; or two plans or specs";
                return Err(Error::new("an output folder can only be compared with another", remedy));
            }
        })
    }
}
