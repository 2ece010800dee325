//! Small plans, one for each way of placing the weights.

use std::sync::LazyLock;

use ftc_compiler::{Config, Job, Machine, Spec};
use ftc_ir::Plan;
use ftc_ir::job::ModelSource;

pub const QLORA: &str = "quantize: Nf4(), adapter: Lora(rank: 4, dropout: 0.1)";
/// Also gets a new row in the vocabulary.
pub const ADDED: &str = "adapter: Lora(rank: 2)";
const VOCABULARY: usize = 96;
pub const FULL: &str = "adapter: Full";

pub static SINGLE: LazyLock<Plan> = LazyLock::new(|| plan(3, QLORA, 1, "Replicate", "Never"));
pub static SHARDED: LazyLock<Plan> = LazyLock::new(|| plan(3, QLORA, 2, "Full", "Never"));
pub static OFFLOADED: LazyLock<Plan> = LazyLock::new(|| plan(3, QLORA, 2, "Full", "Params"));
pub static HYBRID: LazyLock<Plan> = LazyLock::new(|| plan(3, FULL, 4, "Hybrid(group: 2)", "Never"));
pub static GRAD_OP: LazyLock<Plan> = LazyLock::new(|| plan(3, FULL, 3, "GradOp", "Never"));
/// Its norms are precomputed.
pub static DORA: LazyLock<Plan> =
    LazyLock::new(|| plan(2, "adapter: Lora(rank: 4, dora: true)", 1, "Replicate", "Never"));
/// A Mixtral with 4-bit, adapted experts and the balancing loss.
pub static EXPERTS: LazyLock<Plan> = LazyLock::new(|| {
    let config = r#"{"model_type": "mixtral", "vocab_size": 96, "hidden_size": 32, "intermediate_size": 40,
        "num_hidden_layers": 2, "num_attention_heads": 8, "num_local_experts": 3, "output_router_logits": true}"#;
    let spec = r#"(model: (source: "models/tiny"), quantize: Nf4(), adapter: Lora(rank: 4, dropout: 0.1, experts: true),
        data: (source: "records.jsonl", max_len: 16), target: (device: Cpu))"#;
    compile(config, spec)
});

/// For a GPU, with its adapters folded into precomputed weights, and so with views.
pub static FOLDED: LazyLock<Plan> = LazyLock::new(|| {
    let config = r#"{"model_type": "llama", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 160,
        "num_hidden_layers": 2, "num_attention_heads": 4}"#;
    let spec = r#"(model: (source: "models/tiny"), quantize: Nf4(), adapter: Lora(rank: 8),
        data: (source: "records.jsonl", max_len: 16), train: (accumulate: 4), target: (device: Cuda("H100")))"#;
    compile(config, spec)
});

/// Its layers run in tiles, and their inputs wait on the host, as does its embedding.
pub static TILED: LazyLock<Plan> = LazyLock::new(|| {
    lean(
        "quantize: Nf4(), train: (recompute: Layers, tiles: Rows(32)), sharding: (offload: Activations), target: (device: Cpu)",
    )
});
pub static MUON: LazyLock<Plan> = LazyLock::new(|| {
    lean("train: (optimizer: Muon()), sharding: (strategy: Full, offload: Optimizer), target: (device: Cpu, ranks: 2)")
});

fn lean(settings: &str) -> Plan {
    let config = r#"{"model_type": "llama", "vocab_size": 96, "hidden_size": 32, "intermediate_size": 80,
        "num_hidden_layers": 3, "num_attention_heads": 4}"#;
    compile(
        config,
        &format!(r#"(model: (source: "models/tiny"), data: (source: "records.jsonl", max_len: 80), {settings})"#),
    )
}

pub fn all() -> [&'static Plan; 10] {
    [&TILED, &MUON, &FOLDED, &SINGLE, &SHARDED, &OFFLOADED, &HYBRID, &GRAD_OP, &DORA, &EXPERTS]
}

/// A Llama with a tied head, and a unit for each layer.
pub fn plan(layers: usize, method: &str, ranks: usize, strategy: &str, offload: &str) -> Plan {
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": {VOCABULARY}, "hidden_size": 64, "intermediate_size": 160,
            "num_hidden_layers": {layers}, "num_attention_heads": 4, "num_key_value_heads": 2,
            "tie_word_embeddings": true}}"#
    );
    // Precomputing pays only if several passes share it.
    let accumulate = if method.contains("dora") { 4 } else { 1 };
    let spec = format!(
        r#"(model: (source: "models/tiny"), {method},
            data: (source: "records.jsonl", max_len: 16),
            train: (micro_batch: 2, accumulate: {accumulate}, recompute: Never),
            sharding: (strategy: {strategy}, wrap: Classes(["LlamaDecoderLayer"]), offload: {offload}),
            target: (device: Cpu, ranks: {ranks}))"#
    );
    compile(&config, &spec)
}

fn compile(config: &str, spec: &str) -> Plan {
    let job = Job {
        spec_text: "",
        spec: &Spec::parse(spec, "spec.ron").unwrap(),
        source: ModelSource::Folder("models/tiny".into()),
        config: &Config::parse(config, "config.json").unwrap(),
        config_fingerprint: "f1ae4b21",
        unlearned: Some(Vec::new()),
        new_rows: VOCABULARY..VOCABULARY + usize::from(spec.contains(ADDED)),
        tokenizer_bytes: 0,
        data: None,
        machine: Machine { memory: Some(16 << 30), free_memory: None, cores: 4, gpus: Default::default() },
    };
    ftc_compiler::compile(&job).unwrap_or_else(|error| panic!("{error}")).into_plan()
}
