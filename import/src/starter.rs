//! The spec that `ftc init` writes.

use std::path::Path;

use ftc_ir::{Diagnostic, Result};
use serde_json::{Map, Value};

use crate::Files;
use crate::disk::{Disk, is_hub_id, start_of};
use crate::draft::quoted;

/// A first spec, to be saved in `folder`, for a model and data: each a path or a hub id. Needs no network.
pub fn starter_spec(model: &str, data: &str, folder: &Path) -> Result<String> {
    for name in [model, data] {
        if let (false, Err(error)) = (is_hub_id(name) || name.contains(['*', '?']), Path::new(name).metadata()) {
            return Err(
                Diagnostic::io("find", name.as_ref(), &error).with_remedy("give a path, or a hub id like `org/name`")
            );
        }
    }
    let disk = Disk { beside: "".as_ref(), spec: folder, is_online: false };
    Ok(starter(&disk.input(model), &disk.input(data), &first_record(data.as_ref()).unwrap_or_default()))
}

/// The first record of a JSON file, or the names in the first line of a table with no values.
fn first_record(file: &Path) -> Option<Map<String, Value>> {
    let bytes = start_of(file).ok()?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || "\u{feff}[".contains(c));
    match serde_json::Deserializer::from_str(text).into_iter::<Map<_, _>>().next()? {
        Ok(record) => Some(record),
        Err(_) => Some(
            text.lines()
                .next()?
                .split([',', ';', '\t'])
                .map(|name| (name.trim_matches('"').into(), Value::Null))
                .collect(),
        ),
    }
}

/// A spec for `model` and `data`, which starts with `record`. What most users change next is commented out.
fn starter(model: &str, data: &str, record: &Map<String, Value>) -> String {
    let has = |wanted: &str| record.keys().any(|key| key.eq_ignore_ascii_case(wanted));
    let is_ranked = has("scores") && (has("responses") || has("response_ids"));
    let (objective, rate) = match (has("chosen") && has("rejected"), is_ranked) {
        (true, _) => ("    objective: Dpo(beta: 0.1),  // The records hold a chosen and a rejected answer.\n", "5e-6"),
        (_, true) => ("    objective: Rrhf(),  // The records hold scored responses.\n", "2e-5"),
        _ if record.get("label").is_some_and(Value::is_boolean) => {
            ("    objective: Kto(beta: 0.1),  // Each record says whether its answer is a good one.\n", "5e-6")
        }
        _ => ("", "2e-4"),
    };
    let packing =
        if objective.is_empty() { "        // packing: true,  // Fills each sequence with records.\n" } else { "" };
    let (model, data) = (quoted(model), quoted(data));
    format!(
        r#"// Paths are relative to this file. Remove a setting's `//` to use it.
Spec(
    model: (source: {model}),
    // quantize: Nf4(),  // QLoRA: the frozen weights take a quarter of the memory.
    adapter: Lora(rank: 16, alpha: 32.0),  // `Full` trains every weight.
{objective}    data: (
        source: {data},
        // eval_fraction: 0.05,  // Holds records out, and evaluates on them at the end.
        // max_len: 1024,  // Longer texts are split, and other records are cut.
        // chat_template: "chatml",  // For a model that has none.
{packing}    ),
    train: (
        epochs: 1,
        micro_batch: 1,
        accumulate: 8,  // A step takes ranks × micro_batch × accumulate sequences.
        optimizer: AdamW(lr: {rate}),
        warmup: Ratio(0.03),
    ),
    // target: (device: Cuda("A100-80GB"), ranks: 8),  // Compiles for cards that need not be here.
    output: (dir: "out", saves_per_epoch: 1),
)
"#
    )
}
