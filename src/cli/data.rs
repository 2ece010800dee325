//! `ftc data`.

use std::ops::ControlFlow;

use console::style;
use ftc::{Record, Spec};
use ftc_ir::units::plural;

use super::{Result, terminal};

/// Records shown to a person.
const SHOWN: usize = 3;
/// PyTorch's label for a token that is not trained.
const IGNORED: i64 = -100;

pub fn show(spec: &Spec, json: bool) -> Result {
    if json {
        return spec.records(|record| {
            let labels: Vec<i64> = record.labels().map(|label| label.map_or(IGNORED, i64::from)).collect();
            terminal::stream(&format!("{{\"input_ids\": {:?}, \"labels\": {labels:?}}}\n", record.ids()))
        });
    }
    let mut number = 0;
    spec.records(|record| {
        number += 1;
        let flow = terminal::stream(&marked(number, &record)?)?;
        Ok(if number == SHOWN { ControlFlow::Break(()) } else { flow })
    })
}

fn marked(number: usize, record: &Record) -> Result<String> {
    let (tokens, trained) = (plural(record.ids().len(), "token"), record.labels().flatten().count());
    let span = |(text, trained): (String, bool)| {
        // A record's text must not drive the terminal.
        let text: String =
            text.chars().map(|c| if c.is_control() && !"\n\t".contains(c) { '\u{fffd}' } else { c }).collect();
        if trained { style(format!("⟦{text}⟧")).green().to_string() } else { text }
    };
    let text: String = record.spans()?.into_iter().map(span).collect();
    Ok(format!("{}\n{}\n\n", style(format!("record {number}: {tokens}, ⟦{trained} trained⟧")).bold(), text.trim_end()))
}
