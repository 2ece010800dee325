//! Decoding with caches gives the log-probabilities of one pass over the whole text.

use std::path::Path;

use ftc::Spec;
use ftc_ir::Verified;
use ftc_runtime::probe::{TOKENS, decoding_error};

use crate::batches::without_data;
use crate::support::repository;

/// A plan for the model in `root`.
fn plan(root: &Path, settings: &str) -> Verified {
    let spec = format!(r#"(model: (source: "model"), data: (max_len: {TOKENS}), precision: F32, {settings})"#);
    let compiled = Spec::parse(&spec, root).unwrap().compile(&without_data(), |_| ()).unwrap();
    Verified::new(ftc_ir::Plan::from_bytes(&compiled.to_bytes()).unwrap()).unwrap()
}

fn agrees_with_the_whole_text(fixture: &str) {
    let root = &repository().join("tests/fixtures").join(fixture);
    let sharded = "quantize: Nf4(), adapter: Lora(rank: 2), sharding: (strategy: Full, offload: Params)";
    for (method, ranks) in [("adapter: Full", 1), (sharded, 2)] {
        let settings = format!(r#"{method}, target: (device: Cpu, ranks: {ranks}, threads: 1, memory: "1GiB")"#);
        let error = decoding_error(&plan(root, &settings), root).unwrap();
        assert!(error < 5e-5, "{settings}: off by {error}");
    }
}

#[test]
fn grouped_queries_agree_with_the_whole_text() {
    agrees_with_the_whole_text("lora-gqa-sgd");
}

#[test]
fn latent_attention_agrees_with_the_whole_text() {
    ["deepseek-v3-full", "glm4-moe-lite-full"].into_iter().for_each(agrees_with_the_whole_text);
}

#[test]
fn a_window_agrees_with_the_whole_text() {
    agrees_with_the_whole_text("mistral-window");
}

#[test]
fn learned_positions_agree_with_the_whole_text() {
    agrees_with_the_whole_text("gpt2-full");
}

#[test]
fn experts_agree_with_the_whole_text() {
    agrees_with_the_whole_text("qwen3-moe-fused-window");
}

#[test]
fn mamba_agrees_with_the_whole_text() {
    agrees_with_the_whole_text("jamba-full");
}

#[test]
fn sinks_agree_with_the_whole_text() {
    agrees_with_the_whole_text("gpt-oss-full");
}

#[test]
fn caps_agree_with_the_whole_text() {
    agrees_with_the_whole_text("gemma2-full");
}

#[test]
fn shared_keys_and_an_input_for_each_layer_agree_with_the_whole_text() {
    agrees_with_the_whole_text("gemma4-small-lora");
}

#[test]
fn growing_queries_agree_with_the_whole_text() {
    agrees_with_the_whole_text("mistral3-vision-lora");
}

#[test]
fn a_gated_convolution_agrees_with_the_whole_text() {
    agrees_with_the_whole_text("lfm2-moe-full");
}
