//! `ftc export`.

use std::path::PathBuf;

use crate::ExportOptions;
use clap::Args;

use super::input::Input;
use super::progress::Progress;
use super::trial::{Choice, for_the_host};
use super::{Result, signals, terminal};

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    input: Input,
    /// The folder to write, which must be new or empty
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    choice: Choice,
    /// Replace the earlier export that is in the folder
    #[arg(long)]
    overwrite: bool,
}

pub fn export(Export { input, output, choice, overwrite }: &Export, progress: &Progress) -> Result {
    let observer = &|event| progress.show(event);
    signals::survive_file_limit();
    let plan = for_the_host(input, choice.checkpoint, observer)?;
    let mut options = ExportOptions::default();
    (options.checkpoint, options.overwrite) = (choice.checkpoint, *overwrite);
    signals::stop_on_signals(
        &options.stop,
        "if you interrupt the export, remove the `.ftc-exporting` folder that it leaves",
    );
    let step = plan.export(output, &options, observer)?;
    terminal::note(&format!("the checkpoint of step {step} is in {}", output.display()));
    plan.serving().iter().for_each(|advice| terminal::note(advice));
    Ok(())
}
