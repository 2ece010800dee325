//! The spec that `ftc init` writes.

use super::draft::quoted;

/// A spec for `model` and `data`, whose first record has `keys`. What most users change next is commented out.
pub fn starter(model: &str, data: &str, keys: &[String]) -> String {
    let has = |wanted: &str| keys.iter().any(|key| key.eq_ignore_ascii_case(wanted));
    let is_ranked = has("scores") && (has("responses") || has("response_ids"));
    let (objective, rate) = match (has("chosen") && has("rejected"), is_ranked) {
        (true, _) => ("    objective: Dpo(beta: 0.1),  // The records hold a chosen and a rejected answer.\n", "5e-6"),
        (_, true) => ("    objective: Rrhf(),  // The records hold scored responses.\n", "2e-5"),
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
