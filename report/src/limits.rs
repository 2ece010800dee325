//! The longest sequence and the largest micro-batch that fit, as text.

use ftc_compiler::{Limit, Limits};
use ftc_ir::units::{bytes, count, duration, plural};

pub fn limits(&Limits { longest_sequence, largest_micro_batch, model_positions }: &Limits) -> String {
    let section = |title: &str, limit: Option<Limit>, least: &str, size: &dyn Fn(Limit) -> String| {
        let Some(limit @ Limit { footprint, is_cap, .. }) = limit else {
            return format!("{title:<21}none: not even {least} fits, and `ftc compile` says what would\n");
        };
        let cap = if is_cap { ", which is the most that is allowed" } else { "" };
        let host = footprint.host_bytes_per_node.map(|size| format!(", {} on the host of each node", bytes(size)));
        let (peak, step) = (bytes(footprint.peak_bytes_per_rank), duration(footprint.estimated_step_seconds));
        let host = host.unwrap_or_default();
        format!("{title:<21}{}{cap}\n{:<21}peak {peak} for each rank{host}, about {step} a step\n", size(limit), "")
    };
    let length = |Limit { max_len, micro_batch, .. }| {
        let beyond = model_positions.filter(|positions| *positions < max_len);
        let beyond = beyond.map(|positions| format!(" (the model was made for {})", count(positions)));
        format!(
            "{}{}, with a micro-batch of {}",
            plural(max_len, "token"),
            beyond.unwrap_or_default(),
            count(micro_batch)
        )
    };
    let batch = |Limit { max_len, micro_batch, .. }| {
        format!("{} of {}", plural(micro_batch, "sequence"), plural(max_len, "token"))
    };
    section("longest sequence", longest_sequence, "a short one", &length)
        + &section("largest micro-batch", largest_micro_batch, "one sequence", &batch)
}
