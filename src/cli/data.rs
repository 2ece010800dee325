//! `ftc data`.

use std::io::IsTerminal;
use std::ops::ControlFlow;

use crate::internal::{Observer, Record};
use crate::{Event, Spec};
use console::style;
use ftc_ir::printable;
use ftc_ir::units::plural;

use super::{Result, terminal};

/// Records shown to a person.
const SHOWN: usize = 3;
/// PyTorch's label for a token that is not trained.
const IGNORED: i64 = -100;

pub fn show(spec: &Spec, json: bool, observer: Observer) -> Result {
    // Records on the terminal are their own sign of progress, and a bar would be drawn among them.
    let is_seen = !json || std::io::stdout().is_terminal();
    let observer: Observer = &|event| match event {
        Event::Progress { ref what, .. } if is_seen && what == "tokenizing" => {}
        other => observer(other),
    };
    if json {
        return spec.records(observer, |records| terminal::stream(&line(records)));
    }
    let mut number = 0;
    spec.records(observer, |records| {
        number += 1;
        let titled = |record: &Record| match records.len() {
            1 => marked(&format!("record {number}"), record),
            _ => marked(&format!("record {number}, score {}", record.score()), record),
        };
        let flow = terminal::stream(&records.iter().map(titled).collect::<Result<String>>()?)?;
        Ok(if number == SHOWN { ControlFlow::Break(()) } else { flow })
    })
}

/// The first sequence, and for a ranked record every response too.
fn line(records: &[Record]) -> String {
    let tokens = |record: &Record| {
        let labels: Vec<i64> = record.labels().map(|label| label.map_or(IGNORED, i64::from)).collect();
        format!("\"input_ids\": {:?}, \"labels\": {labels:?}", record.ids())
    };
    let scored = |record: &Record| format!("{{{}, \"score\": {:?}}}", tokens(record), record.score());
    match records {
        [record] => format!("{{{}}}\n", tokens(record)),
        _ => format!(
            "{{{}, \"responses\": [{}]}}\n",
            tokens(&records[0]),
            Vec::from_iter(records.iter().map(scored)).join(", ")
        ),
    }
}

fn marked(title: &str, record: &Record) -> Result<String> {
    let (tokens, trained) = (plural(record.ids().len(), "token"), record.labels().flatten().count());
    let span = |(text, trained): (String, bool)| {
        let text = printable(&text);
        if trained { style(format!("⟦{text}⟧")).green().to_string() } else { text }
    };
    let text: String = record.spans()?.into_iter().map(span).collect();
    Ok(format!("{}\n{}\n\n", style(format!("{title}: {tokens}, ⟦{trained} trained⟧")).bold(), text.trim_end()))
}
