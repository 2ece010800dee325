//! A model of one of many families, at awkward sizes. Its weights follow its plan's table, so no tensor is named here.

use std::fs;

use ftc_ir::Plan;
use ftc_ir::plan::Parameter;
use serde_json::{Value, json};

use super::Bench;
use crate::support::{Random, Tensors, repository, write_tensors};

/// The `model_type`s that between them have every kind of block, with classes that all their models have.
const FAMILIES: [(&str, &[&str]); 17] = [
    ("llama", &["LlamaDecoderLayer", "LlamaAttention", "LlamaMLP", "LlamaRMSNorm", "LlamaModel"]),
    ("mistral", &["MistralDecoderLayer", "MistralAttention", "MistralMLP", "MistralRMSNorm"]),
    ("mixtral", &["MixtralDecoderLayer", "MixtralSparseMoeBlock", "MixtralExperts", "MixtralTopKRouter"]),
    ("qwen2", &["Qwen2DecoderLayer", "Qwen2Attention", "Qwen2MLP", "Qwen2ForCausalLM"]),
    ("qwen3", &["Qwen3DecoderLayer", "Qwen3Attention", "Qwen3MLP", "Qwen3RMSNorm"]),
    ("qwen3_moe", &["Qwen3MoeDecoderLayer", "Qwen3MoeAttention", "Qwen3MoeRMSNorm"]),
    ("jamba", &["JambaMambaDecoderLayer", "JambaMambaMixer", "JambaRMSNorm", "JambaModel"]),
    ("gpt2", &["GPT2Block", "GPT2Attention", "GPT2MLP", "Conv1D", "LayerNorm"]),
    ("gptj", &["GPTJBlock", "GPTJAttention", "GPTJMLP", "LayerNorm"]),
    ("gpt_neo", &["GPTNeoBlock", "GPTNeoAttention", "GPTNeoSelfAttention", "GPTNeoMLP", "LayerNorm"]),
    ("gpt_neox", &["GPTNeoXLayer", "GPTNeoXAttention", "GPTNeoXMLP", "LayerNorm"]),
    ("opt", &["OPTDecoderLayer", "OPTAttention", "OPTDecoder", "OPTLearnedPositionalEmbedding", "LayerNorm"]),
    ("gemma2", &["Gemma2DecoderLayer", "Gemma2Attention", "Gemma2MLP", "Gemma2RMSNorm"]),
    ("gemma4_text", &["Gemma4TextDecoderLayer", "Gemma4TextAttention", "Gemma4TextMLP", "Gemma4RMSNorm"]),
    ("lfm2_moe", &["Lfm2MoeDecoderLayer", "Lfm2MoeShortConv", "Lfm2MoeSparseMoeBlock", "Lfm2MoeRMSNorm"]),
    ("qwen2_moe", &["Qwen2MoeDecoderLayer", "Qwen2MoeSparseMoeBlock", "Qwen2MoeMLP", "Qwen2MoeExperts"]),
    ("qwen3_next", &["Qwen3NextDecoderLayer", "Qwen3NextGatedDeltaNet", "Qwen3NextRMSNormGated"]),
];
/// The other families have the sizes of these fixtures.
const FIXTURES: [&str; 21] = [
    "cohere2-full",
    "deepseek-v2-full",
    "deepseek-v3-full",
    "falcon-h1-lora",
    "gemma3-published",
    "gemma4-unified-published",
    "glm4-moe-full",
    "glm4-moe-lite-full",
    "gpt-oss-full",
    "granite-full",
    "granite-hybrid-full",
    "lfm2-full",
    "ministral-published",
    "mistral3-vision-lora",
    "nemotron-h-full",
    "olmo2-full",
    "olmo3-published",
    "phi3-short",
    "qwen3-5-moe-full",
    "qwen3-5-vision-lora",
    "smollm3-window",
];
/// Every so many jobs, one has arenas that outweigh the plan's fixed reserves. It shares no factor with the families.
const LARGE_EVERY: u32 = 125;
pub const POSITIONS: usize = 160;

pub struct Model {
    pub vocabulary: usize,
    pub is_large: bool,
    pub classes: Vec<&'static str>,
    /// The checkpoint's; none if the config is refused.
    pub parameters: Vec<Parameter>,
}

impl Model {
    /// Draws job `number`'s model, and writes it to `model/`.
    pub fn write(bench: &Bench, number: u32, random: &mut Random) -> Self {
        let at = number as usize % (FAMILIES.len() + FIXTURES.len());
        let is_large = (number + 1).is_multiple_of(LARGE_EVERY);
        let vocabulary = random.pick(&[5, 16, 31, 50, 65, 129]);
        let (config, classes) = match FAMILIES.get(at) {
            Some((family, classes)) => (config(family, vocabulary, is_large, bench.on_gpu, random), *classes),
            None => (of_fixture(FIXTURES[at - FAMILIES.len()], vocabulary), &[][..]),
        };
        bench.folder.write("model/config.json", config.to_string());

        let settings = ["adapter: Full", "data.max_len: 2"].map(str::to_owned);
        let mut parameters = match bench.compile("table", &settings, &["--no-data"]) {
            Ok(_) => Plan::from_bytes(&fs::read(bench.folder.path("table.plan")).unwrap()).unwrap().parameters,
            Err(_) => Vec::new(),
        };
        parameters.retain(|parameter| parameter.origin.is_stored());
        if !parameters.is_empty() {
            let tensors = parameters.iter().flat_map(Parameter::unstacked).map(|tensor| weights(&tensor, random));
            write_tensors(&bench.folder.path("model/model.safetensors"), &tensors.collect::<Tensors>());
        }
        Self { vocabulary, is_large, classes: [classes, &["Linear", "Embedding"]].concat(), parameters }
    }

    pub fn has_experts(&self) -> bool {
        self.parameters.iter().any(|parameter| parameter.experts().is_some())
    }
}

/// At sizes that keep the activations near 1, as a trained model's do.
fn weights(tensor: &Parameter, random: &mut Random) -> (String, (Vec<usize>, Vec<f32>)) {
    let (mean, spread) = match tensor.shape[..] {
        [_] if tensor.name.ends_with("bias") => (0.0, 0.2),
        [_] => (1.0, 0.3),
        _ => (0.0, (*tensor.shape.iter().max().unwrap() as f32 / 3.0).sqrt().recip()),
    };
    let values = (0..tensor.elements()).map(|_| mean + spread * random.signed()).collect();
    (tensor.name.clone(), (tensor.shape.clone(), values))
}

/// The config of its language model.
fn of_fixture(name: &str, vocabulary: usize) -> Value {
    let path = repository().join("tests/fixtures").join(name).join("model/config.json");
    let whole: Value = fs::read_to_string(path).unwrap().parse().unwrap();
    let mut config = whole.get("text_config").unwrap_or(&whole).clone();
    for (key, value) in [("vocab_size", vocabulary), ("max_position_embeddings", POSITIONS), ("eos_token_id", 0)] {
        config[key] = value.into();
    }
    config
}

fn config(family: &str, vocabulary: usize, is_large: bool, on_gpu: bool, random: &mut Random) -> Value {
    let (kv_heads, sharers) = random.pick(&[(1, 1), (1, 2), (2, 1), (1, 3), (3, 1), (2, 2)]);
    let is_gpt = family.starts_with("gpt") || family == "opt";
    let has_rope = !["gpt2", "gpt_neo", "opt", "jamba"].contains(&family);
    let head_size = random.pick(if has_rope { &[4, 4, 6, 8, 10, 16, 18] } else { &[4, 5, 7, 8, 9, 16, 17] });
    let heads = kv_heads * sharers;
    let width = if is_gpt || random.one_in(2) { heads * head_size } else { random.pick(&[5, 13, 24, 33]) };
    let inner = if is_large { 4099 } else { random.pick(&[1, 3, 16, 19, 33, 65]) };
    // Offloading a layer's input saves memory only where more wait than the two that are in use.
    let layers = random.pick(if on_gpu { &[2, 4, 5, 6] } else { &[1, 2, 2, 3] });
    let mut config = json!({
        "model_type": family, "vocab_size": vocabulary, "hidden_size": width, "num_attention_heads": heads,
        "num_hidden_layers": layers, "intermediate_size": inner, "max_position_embeddings": POSITIONS,
        "tie_word_embeddings": family != "gptj" && random.one_in(2), "eos_token_id": 0,
        "pad_token_id": random.pick(&[None, Some(1)]),
    });
    let grouped = json!({"num_key_value_heads": kv_heads, "head_dim": head_size});
    for keys in
        [own_keys(family, [head_size, inner, layers, vocabulary], random), if is_gpt { json!({}) } else { grouped }]
    {
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    }
    config
}

fn own_keys(family: &str, [head_size, inner, layers, vocabulary]: [usize; 4], random: &mut Random) -> Value {
    let [a, b, c] = [(); 3].map(|()| random.one_in(2));
    let [attention, residual, embedding] = [(); 3].map(|()| random.pick(&[0.0, 0.0, 0.2]));
    let (window, activation) = (random.pick(&[1, 3, 8, 33]), random.pick(&["gelu", "gelu_new", "relu", "silu"]));
    let (experts, chosen) = random.pick(&[(2, 1), (2, 2), (3, 2), (5, 1), (7, 3)]);
    match family {
        "llama" => json!({
            "attention_dropout": attention, "attention_bias": a, "mlp_bias": b,
            "rope_scaling": c.then(|| json!({"rope_type": random.pick(&["linear", "yarn"]), "factor": 2.0})),
        }),
        "mistral" => json!({"attention_dropout": attention, "sliding_window": a.then_some(window)}),
        "qwen2" | "qwen3" => json!({
            "attention_dropout": attention, "attention_bias": a, "use_sliding_window": b, "sliding_window": window,
            "max_window_layers": random.below(layers),
        }),
        "mixtral" => json!({
            "attention_dropout": attention, "sliding_window": a.then_some(window), "num_local_experts": experts,
            "num_experts_per_tok": chosen,
        }),
        "qwen3_moe" => json!({
            "attention_dropout": attention, "attention_bias": a, "norm_topk_prob": b, "num_experts": experts,
            "num_experts_per_tok": chosen, "moe_intermediate_size": random.pick(&[1, 7, 16, 33]),
            "decoder_sparse_step": 1 + usize::from(c),
        }),
        "qwen3_next" => json!({
            "attention_dropout": attention, "attention_bias": a, "num_experts": experts, "num_experts_per_tok": chosen,
            "moe_intermediate_size": 7, "shared_expert_intermediate_size": 5, "decoder_sparse_step": 1 + usize::from(b),
            "full_attention_interval": 2, "partial_rotary_factor": 1.0, "linear_conv_kernel_dim": 1 + random.below(4),
            "linear_num_key_heads": 1 + usize::from(c), "linear_num_value_heads": random.pick(&[2, 4]),
            "linear_key_head_dim": random.pick(&[4, 9, 33]), "linear_value_head_dim": random.pick(&[4, 7, 33]),
        }),
        "jamba" => json!({
            "attention_dropout": attention, "num_experts": if a { experts } else { 1 }, "num_experts_per_tok": chosen,
            "expert_layer_period": 2, "expert_layer_offset": random.below(2), "attn_layer_period": 3,
            "attn_layer_offset": 1 + random.below(2), "mamba_conv_bias": b, "mamba_proj_bias": c,
            "mamba_d_state": random.pick(&[2, 5, 16]), "mamba_d_conv": 1 + random.below(4),
            "mamba_expand": 1 + random.below(2), "mamba_dt_rank": random.pick(&[2, 3, 8]),
        }),
        "gpt2" => json!({
            "attn_pdrop": attention, "resid_pdrop": residual, "embd_pdrop": embedding, "n_inner": inner,
            "activation_function": activation, "scale_attn_weights": a, "scale_attn_by_inverse_layer_idx": b,
        }),
        "gptj" => json!({
            "attn_pdrop": attention, "resid_pdrop": residual, "embd_pdrop": embedding, "n_inner": inner,
            "activation_function": activation, "rotary_dim": 2 + 2 * random.below(head_size / 2),
        }),
        "gpt_neo" => json!({
            "attention_dropout": attention, "resid_dropout": residual, "embed_dropout": embedding,
            "activation_function": activation, "window_size": window,
            "attention_layers": Vec::from_iter((0..layers).map(|_| random.pick(&["global", "local"]))),
        }),
        "gpt_neox" => json!({
            "attention_dropout": attention, "hidden_dropout": residual, "hidden_act": activation, "attention_bias": a,
            "use_parallel_residual": b, "rotary_pct": random.pick(&[0.5, 1.0, 1.0]),
        }),
        "opt" => json!({
            "attention_dropout": attention, "dropout": residual, "ffn_dim": inner, "activation_function": activation,
            "do_layer_norm_before": a, "enable_bias": b, "word_embed_proj_dim": c.then(|| random.pick(&[3, 12, 17])),
        }),
        "gemma2" => json!({
            "attention_dropout": attention, "attention_bias": a, "sliding_window": window, "rms_norm_eps": 0.1,
            "attn_logit_softcapping": b.then_some(2.0), "final_logit_softcapping": c.then_some(3.0),
        }),
        "gemma4_text" => json!({
            "attention_dropout": attention, "sliding_window": window, "global_head_dim": head_size + 2,
            "layer_types": &["full_attention", "sliding_attention", "full_attention"][..layers], "rms_norm_eps": 1.0,
            "num_kv_shared_layers": usize::from(a && layers > 1), "attention_k_eq_v": b, "enable_moe_block": c,
            "num_experts": experts, "top_k_experts": chosen, "moe_intermediate_size": 7, "final_logit_softcapping": 3.0,
            "hidden_size_per_layer_input": random.pick(&[0, 3, 8]), "vocab_size_per_layer_input": vocabulary,
        }),
        "lfm2_moe" => json!({
            "layer_types": &["conv", "full_attention", "conv"][..layers], "num_dense_layers": random.below(layers),
            "conv_L_cache": 1 + random.below(4), "conv_bias": a, "use_expert_bias": b, "norm_topk_prob": c,
            "num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": random.pick(&[1, 7, 16]),
        }),
        "qwen2_moe" => json!({
            "attention_dropout": attention, "qkv_bias": a, "norm_topk_prob": b, "use_sliding_window": c,
            "sliding_window": window, "num_experts": experts, "num_experts_per_tok": chosen,
            "moe_intermediate_size": random.pick(&[1, 7, 16]), "shared_expert_intermediate_size": inner,
        }),
        other => unreachable!("{other} has no keys"),
    }
}
