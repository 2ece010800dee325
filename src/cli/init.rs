//! `ftc init`.

use std::path::PathBuf;

use clap::Args;

use super::import::{folder_for, save};
use super::{Result, terminal};

#[derive(Args)]
pub struct Arguments {
    /// A model's folder or hub id
    model: String,
    /// A data file, a folder or a hub data set
    data: String,
    /// Where to write the spec
    #[arg(short, long, value_name = "SPEC", default_value = "job.ron")]
    output: PathBuf,
    /// Replace the spec if it exists
    #[arg(long)]
    overwrite: bool,
}

pub fn init(arguments: Arguments) -> Result {
    let Arguments { model, data, output, overwrite } = arguments;
    save(&crate::internal::starter_spec(&model, &data, folder_for(&output)?)?, &output, overwrite)?;
    let spec = output.display();
    terminal::note(&format!("`ftc data {spec}` shows what will train, and `ftc run {spec}` trains it"));
    terminal::result(&format!("{:<12}{spec}\n", "spec"))
}
