//! `ftc explain`.

use std::path::{Path, PathBuf};

use crate::Error;
use crate::internal::Observer;
use clap::Args;
use ftc_compiler::GraphPass;

use super::input::Input;
use super::{Result, terminal};

#[derive(Args)]
pub struct Explain {
    #[command(flatten)]
    input: Input,
    /// Spell out every layer, binding and address
    #[arg(long)]
    full: bool,
    /// Instead, count each GPU kernel's launches, FLOPs and bytes in a step, with the roofline bound
    #[arg(long, conflicts_with = "full")]
    kernels: bool,
    /// Instead, write a self-contained web page with charts of the memory, the streams and each layer
    #[arg(long, value_name = "FILE", conflicts_with_all = ["full", "kernels"])]
    html: Option<PathBuf>,
    /// Instead, print each kind of block's graph after this pass of the compiler
    #[arg(long, value_name = "PASS", value_parser = GraphPass::ALL.map(|(name, _)| name))]
    #[arg(conflicts_with_all = ["full", "kernels", "html"])]
    after: Option<String>,
}

impl Explain {
    pub fn run(&self, observer: Observer) -> Result {
        self.html.as_deref().map_or(Ok(()), check_replaceable)?;
        let plan = self.input.open(None, observer)?;
        let after = GraphPass::ALL.into_iter().find(|(name, _)| self.after.as_deref() == Some(name));
        match &self.html {
            Some(file) => write_page(file, &plan.explain_html()),
            None if let Some((_, pass)) = after => terminal::result(&plan.explain_after(pass)?),
            None if self.kernels => terminal::result(&plan.explain_kernels()?),
            None => terminal::result(&plan.explain(self.full)),
        }
    }
}

/// A slip of the arguments must not cost a plan, a spec or the data.
fn check_replaceable(file: &Path) -> Result {
    let is_page = file.extension().is_some_and(|end| ["html", "htm"].iter().any(|page| end.eq_ignore_ascii_case(page)));
    if !is_page && file.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
        let cause = format!("{} exists and is not named as a web page", file.display());
        return Err(Error::new(cause, "give `--html` the name of a new file, or of an `.html` file to replace"));
    }
    Ok(())
}

fn write_page(file: &Path, page: &str) -> Result {
    let folder = file.parent().map_or(Ok(()), std::fs::create_dir_all);
    folder.and_then(|()| std::fs::write(file, page)).map_err(|error| Error::io("write the page", file, &error))
}
