//! Small plans, one for each way of placing the weights.

use std::sync::LazyLock;

use ftc_compiler::{Config, Job, Machine, Spec};
use ftc_ir::Plan;
use ftc_ir::job::ModelSource;

pub const QLORA: &str = "quantize: Nf4(), adapter: Lora(rank: 4, dropout: 0.1)";
pub const FULL: &str = "adapter: Full";

pub static SINGLE: LazyLock<Plan> = LazyLock::new(|| plan(3, QLORA, 1, "Replicate", "Never"));
pub static SHARDED: LazyLock<Plan> = LazyLock::new(|| plan(3, QLORA, 2, "Full", "Never"));
pub static OFFLOADED: LazyLock<Plan> = LazyLock::new(|| plan(3, QLORA, 2, "Full", "Params"));
pub static HYBRID: LazyLock<Plan> = LazyLock::new(|| plan(3, FULL, 4, "Hybrid(group: 2)", "Never"));
pub static GRAD_OP: LazyLock<Plan> = LazyLock::new(|| plan(3, FULL, 3, "GradOp", "Never"));

pub fn all() -> [&'static Plan; 5] {
    [&SINGLE, &SHARDED, &OFFLOADED, &HYBRID, &GRAD_OP]
}

/// A Llama with a tied head, and a unit for each layer.
pub fn plan(layers: usize, method: &str, ranks: usize, strategy: &str, offload: &str) -> Plan {
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 160,
            "num_hidden_layers": {layers}, "num_attention_heads": 4, "num_key_value_heads": 2,
            "tie_word_embeddings": true}}"#
    );
    let spec = format!(
        r#"(model: (source: "models/tiny"), {method},
            data: (source: "records.jsonl", max_len: 16),
            train: (micro_batch: 2, recompute: Never),
            sharding: (strategy: {strategy}, wrap: Classes(["LlamaDecoderLayer"]), offload: {offload}),
            target: (device: Cpu, ranks: {ranks}))"#
    );
    let job = Job {
        spec: &Spec::parse(&spec, "spec.ron").unwrap(),
        source: ModelSource::Folder("models/tiny".into()),
        config: &Config::parse(&config, "config.json").unwrap(),
        config_fingerprint: "f1ae4b21",
        tokenizer_bytes: 0,
        data: None,
        machine: Machine { memory: 16 << 30, cores: 4, gpus: Default::default() },
    };
    ftc_compiler::compile(&job).unwrap_or_else(|error| panic!("{error}")).into_plan()
}
