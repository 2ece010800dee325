//! Where a step's time goes: totals by op, and a trace of the last step.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use ftc_formats::owned;
use ftc_ir::{Diagnostic, Result, units};
use serde::Serialize;
use serde_json::json;

use crate::device::Span;

const TOTALS_FILE: &str = "profile.json";
const TRACE_FILE: &str = "trace.json";
/// It lists the two as they were written.
const MARK: &str = ".ftc-profile";

/// Removes the profile in `folder`, unless it has been edited.
pub fn remove(folder: &Path) -> Result<()> {
    owned::remove_listed(folder, MARK)
}

#[derive(Clone, Copy, Default, Serialize)]
struct Total {
    launches: usize,
    seconds: f64,
    flops: f64,
    bytes: f64,
}

#[derive(Default, Serialize)]
pub struct Profile {
    steps: usize,
    /// Of those steps, by the wall clock.
    seconds: f64,
    ops: BTreeMap<String, Total>,
    #[serde(skip)]
    last: Vec<Span>,
    #[serde(skip)]
    seen: usize,
}

impl Profile {
    pub fn add_step(&mut self, spans: Vec<Span>, seconds: f64) {
        // The first pass meets cold pages, and so does the first update, which a CPU makes in the second step. Each of
        // those steps counts only if no other follows.
        if self.seen <= 2 {
            *self = Self { seen: self.seen, ..Self::default() };
        }
        for span in &spans {
            let total = self.ops.entry(span.name.clone()).or_default();
            total.launches += 1;
            total.seconds += span.seconds;
            total.flops += span.flops;
            total.bytes += span.bytes;
        }
        (self.seen, self.steps, self.seconds, self.last) =
            (self.seen + 1, self.steps + 1, self.seconds + seconds, spans);
    }

    /// Writes both files, and gives the table for a person to read.
    pub fn write(&self, folder: &Path, warn: impl Fn(Diagnostic)) -> Result<String> {
        if self.steps == 0 {
            return Err(Diagnostic::new(
                "no step was taken, so there is no new profile",
                "profile a run with steps left",
            ));
        }
        let events = self.last.iter().map(|Span { name, start, seconds, flops, bytes }| {
            let args = json!({"flops": flops, "bytes": bytes});
            json!({"name": name, "ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": seconds * 1e6, "args": args})
        });
        let trace = json!({"displayTimeUnit": "ms", "traceEvents": Vec::from_iter(events)});
        remove(folder)?;
        for (name, content) in [(TOTALS_FILE, json!(self)), (TRACE_FILE, trace)] {
            let file = folder.join(name);
            if file.symlink_metadata().is_ok() {
                warn(owned::set_aside(&file)?);
            }
            std::fs::write(&file, content.to_string()).map_err(|error| Diagnostic::io("write", &file, &error))?;
        }
        owned::write_listing(folder, MARK, &[TOTALS_FILE, TRACE_FILE])?;
        Ok(format!("{}open {} in Perfetto for the last step's trace", self.table(), folder.join(TRACE_FILE).display()))
    }

    fn table(&self) -> String {
        let mut rows = Vec::from_iter(self.ops.iter().map(|(name, total)| (name.as_str(), *total)));
        rows.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
        let sum = |part: fn(&Total) -> f64| self.ops.values().map(part).sum::<f64>();
        let (launches, flops, bytes) = (sum(|op| op.launches as f64) as usize, sum(|op| op.flops), sum(|op| op.bytes));
        let between = Total { seconds: (self.seconds - sum(|op| op.seconds)).max(0.0), ..Total::default() };
        rows.extend([("between ops", between), ("step", Total { launches, seconds: self.seconds, flops, bytes })]);

        let (steps, width) = (self.steps.max(1), rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0));
        let mut table = format!("the first rank's mean of {}:\n", units::plural(self.steps, "step"));
        _ = writeln!(table, "{:width$}  launches         ms   share    GFLOP/s     GB/s", "op");
        for (name, Total { launches, seconds, flops, bytes }) in rows {
            let rate =
                |amount: f64| if amount > 0.0 { format!("{:.1}", amount / seconds / 1e9) } else { String::new() };
            let (each, share) = (1e3 * seconds / steps as f64, 100.0 * seconds / self.seconds);
            let line = format!(
                "{name:width$}  {:8} {each:10.2} {share:6.1}% {:>10} {:>8}",
                launches / steps,
                rate(flops),
                rate(bytes)
            );
            _ = writeln!(table, "{}", line.trim_end());
        }
        table
    }
}
