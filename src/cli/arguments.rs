//! The commands and their flags. The doc comments here are the help text.

use clap::{Parser, Subcommand};

use super::input::Input;

/// A fine-tuning compiler and runtime: if it compiles, it trains.
#[derive(Parser)]
#[command(name = "ftc", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compile a spec to a plan and summarize it; loads no weights
    Compile(super::compile::Compile),
    /// Train, from a plan or a spec
    Run(super::run::Run),
    /// Show a plan's types, groups, memory and schedule, with the rule behind each
    Explain(super::explain::Explain),
    /// Say what differs between two plans, or between the results in two output folders
    Diff(super::diff::Diff),
    /// Show the first records as the model will see them, with the trained spans marked
    Data {
        #[command(flatten)]
        input: Input,
        /// Print every record's ids and labels, one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Write the trained model as a plain model folder or a GGUF file, with its adapter merged in
    Merge(super::merge::Merge),
    /// Write a checkpoint as an adapter or a model
    Export(super::export::Export),
    /// Print the loss, perplexity and token accuracy on the evaluation records, as JSON
    Eval(super::eval::Eval),
    /// Print the trained model's reply to a prompt, or to each record of a file
    Generate(super::generate::Generate),
    /// Talk with the trained model
    Chat(super::generate::Replies),
    /// Download the model and the data, so that the job can run where there is no network
    Fetch(Input),
    /// Write the spec for an Axolotl or alignment-handbook config, and account for every key
    Import(super::import::Arguments),
    /// Write a first spec for a model and a data file
    Init(super::init::Arguments),
    /// Show the devices and libraries found and what is missing, and check every GPU kernel
    Doctor,
    /// Try one of a GPU's fast variants on the plan on standard input, for the `ftc` that started this
    #[command(hide = true)]
    Probe { card: usize, variant: String, cache: std::path::PathBuf },
    /// Print a shell's script for completing ftc's commands and flags
    Completions(super::completions::Completions),
}
