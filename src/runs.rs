//! Compares the results in two output folders.

use std::collections::BTreeSet;
use std::path::Path;

use ftc_compiler::spec::fields;
use ftc_ir::units::count;
use ftc_runtime::Losses;

use crate::{Error, Result};

/// A single step's loss is mostly its batch's, so the last ones are averaged.
const LAST_STEPS: usize = 10;
const ABSENT: &str = "-";

type Row = (String, [String; 2]);

/// A table of what the two runs reached, and of the settings in which their exports differ.
pub fn compare_runs(folders: [&Path; 2]) -> Result<String> {
    let [first, second] = folders.map(|folder| match Losses::read(folder)? {
        none if none.training.is_empty() => {
            let cause = format!("{} holds no run that has made a step", folder.display());
            Err(Error::new(cause, "name the `output.dir` of a run, which has its metrics.jsonl"))
        }
        losses => Ok(losses),
    });
    let mut rows = vec![(String::new(), folders.map(|folder| folder.display().to_string()))];
    rows.extend(results([&first?, &second?]));
    rows.extend(settings(folders));
    let width = |cell: fn(&Row) -> &String| rows.iter().map(|row| cell(row).chars().count()).max().unwrap_or(0);
    let (names, firsts) = (width(|row| &row.0), width(|row| &row.1[0]));
    Ok(rows.iter().map(|(name, [first, second])| format!("{name:<names$}  {first:<firsts$}  {second}\n")).collect())
}

fn results(runs: [&Losses; 2]) -> Vec<Row> {
    fn at_step(point: Option<&(usize, f64)>) -> Option<String> {
        point.map(|(step, loss)| format!("{loss:.4} at step {}", count(*step)))
    }
    let row = |name: &str, cell: fn(&Losses) -> Option<String>| {
        let cells = runs.map(cell);
        let is_known = cells.iter().any(Option::is_some);
        is_known.then(|| (name.to_owned(), cells.map(|cell| cell.unwrap_or(ABSENT.to_owned()))))
    };
    let rows = [
        row("steps", |run| run.training.last().map(|(step, _)| count(*step))),
        row(&format!("loss, last {LAST_STEPS} steps"), |run| {
            let last = run.training.rchunks(LAST_STEPS).next()?;
            Some(format!("{:.4}", last.iter().map(|(_, loss)| loss).sum::<f64>() / last.len() as f64))
        }),
        row("last evaluation loss", |run| at_step(run.evaluation.last())),
        row("best evaluation loss", |run| at_step(run.evaluation.iter().min_by(|a, b| a.1.total_cmp(&b.1)))),
    ];
    rows.into_iter().flatten().collect()
}

/// Only an export records its spec.
fn settings(folders: [&Path; 2]) -> Vec<Row> {
    let [Some(first), Some(second)] = folders.map(|folder| Some(fields(&ftc_runtime::recorded(folder)?.spec))) else {
        return Vec::new();
    };
    let names = BTreeSet::from_iter(first.keys().chain(second.keys()));
    let row = |name: &String| {
        (name.clone(), [&first, &second].map(|spec| spec.get(name).map_or("the default", String::as_str).to_owned()))
    };
    let differ = |a: &str, b: &str| a != b && a.parse::<f64>().ok().is_none_or(|number| b.parse() != Ok(number));
    names.into_iter().map(row).filter(|(name, [first, second])| differ(first, second) && name != "output.dir").collect()
}
