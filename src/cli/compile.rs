//! `ftc compile`.

use std::path::PathBuf;

use crate::internal::Observer;
use crate::{CompileOptions, Error};
use clap::Args;

use super::input::{Input, Job, check_plan_file, is_earlier_plan};
use super::{Result, terminal};

#[derive(Args)]
pub struct Compile {
    #[command(flatten)]
    input: Input,
    /// Where to write the plan [default: the spec's name with .plan]
    #[arg(short, long, value_name = "PLAN")]
    output: Option<PathBuf>,
    /// Print the summary as one JSON object
    #[arg(long)]
    json: bool,
    /// Also show the lengths, the decisions, the groups and the memory by kind
    #[arg(short, long, conflicts_with = "json")]
    verbose: bool,
    /// Write no plan, and print the longest sequence and the largest micro-batch that fit the target
    #[arg(long, conflicts_with_all = ["output", "verbose"])]
    what_fits: bool,
    /// Leave the data unread, and size the plan for data.max_len
    #[arg(long)]
    no_data: bool,
    /// Override the target: cpu, gpu, a card such as A100-80GB, or a card's size
    #[arg(long)]
    device: Option<String>,
    /// Override the number of ranks
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// Override one rank's budget, such as 20GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
}

pub fn compile(arguments: Compile, observer: Observer) -> Result {
    let Compile { input, output, json, verbose, what_fits, no_data, device, ranks, memory } = arguments;
    let is_plain = input.settings.is_empty() && !no_data && device.is_none() && ranks.is_none() && memory.is_none();
    let mut options = CompileOptions::default();
    (options.no_data, options.device, options.ranks, options.memory) = (no_data, device, ranks, memory);
    if what_fits {
        let limits = input.spec("`--what-fits`")?.limits(&options, observer)?;
        return terminal::result(&if json {
            format!("{}\n", serde_json::json!(limits))
        } else {
            ftc_report::limits(&limits)
        });
    }
    let (job, named_after) = if is_plain && is_earlier_plan(&input.file) {
        (input.read()?, Some(input.file))
    } else {
        let spec = input.spec("`ftc compile`")?;
        let file = spec.file().map(|file| file.with_extension("plan"));
        (Job::Spec(Box::new(spec)), file)
    };
    let output = output
        .or(named_after)
        .ok_or_else(|| Error::new("a spec from a pipe has no name to give its plan", "name the plan with `-o`"))?;
    check_plan_file(&output)?;
    let plan = match job {
        Job::Plan(migrated) => *migrated,
        Job::Spec(spec) => spec.compile(&options, observer)?,
    };
    plan.save(&output)?;
    let (summary, place) = (plan.summary(), format!("{:<12}{}", "plan", output.display()));
    terminal::result(&match (json, verbose) {
        (true, _) => summary.to_json() + "\n",
        (false, true) => format!("{summary:#}{place}\n"),
        (false, false) => format!("{summary}{place}\n"),
    })
}
