//! Llama: pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU MLP.

use std::rc::Rc;

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::Attention;

use super::{Architecture, BlockDefinition, Config, Rotary};
use crate::passes::lower::Builder;

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";
const NORM: &str = "LlamaRMSNorm";

struct Llama {
    vocabulary: usize,
    width: usize,
    inner: usize,
    heads: usize,
    kv_heads: usize,
    rotary: Rotary,
    eps: f64,
    attention_bias: bool,
    attention_dropout: f64,
    mlp_bias: bool,
}

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let llama = Rc::new(Llama::read(config)?);
    let block = |kind, module: String, build: fn(&Llama, &mut Builder) -> Value| {
        let llama = Rc::clone(&llama);
        BlockDefinition { kind, module, build: Rc::new(move |b| build(&llama, b)) }
    };
    let layers = 0..config.size("num_hidden_layers", Config::MAX_LAYERS)?.unwrap_or(32);
    let mut blocks = vec![block("embedding", String::new(), Llama::embedding)];
    blocks.extend(layers.map(|layer| block("layer", format!("model.layers.{layer}"), Llama::layer)));
    blocks.push(block("head", String::new(), Llama::head));
    Ok(Architecture {
        family: "llama",
        vocabulary: llama.vocabulary,
        blocks,
        containers: vec![("", "LlamaForCausalLM"), ("model", "LlamaModel")],
        ties: if config.flag("tie_word_embeddings")? == Some(true) { vec![(HEAD, EMBEDDING)] } else { Vec::new() },
    })
}

impl Llama {
    fn read(config: &Config) -> Result<Self> {
        let size = |key| config.size(key, Config::MAX_WIDTH);
        let (width, heads) = (size("hidden_size")?.unwrap_or(4096), size("num_attention_heads")?.unwrap_or(32));
        let kv_heads = size("num_key_value_heads")?.unwrap_or(heads);
        config.require(
            heads.is_multiple_of(kv_heads),
            format!("{heads} heads cannot share {kv_heads} key heads equally"),
        )?;
        let head_size = size("head_dim")?.unwrap_or(width / heads);
        if !(1..=Attention::MAX_HEAD_SIZE).contains(&head_size) {
            let remedy = format!("use a model whose heads have at most {} channels", Attention::MAX_HEAD_SIZE);
            return Err(config.fault(format!("ftc has no attention for heads of {head_size} channels"), remedy));
        }
        if let Some(activation) = config.text("hidden_act")?.filter(|name| !["silu", "swish"].contains(name)) {
            let cause = format!("ftc has no Llama with the activation `{activation}`");
            return Err(config.fault(cause, "use a model whose `hidden_act` is `silu`"));
        }
        Ok(Self {
            vocabulary: config.vocabulary()?.unwrap_or(32_000),
            width,
            inner: size("intermediate_size")?.unwrap_or(11_008),
            heads,
            kv_heads,
            rotary: Rotary::read(config, head_size)?,
            eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
            attention_bias: config.flag("attention_bias")?.unwrap_or(false),
            attention_dropout: config.probability("attention_dropout")?.unwrap_or(0.0),
            mlp_bias: config.flag("mlp_bias")?.unwrap_or(false),
        })
    }

    fn embedding(&self, b: &mut Builder) -> Value {
        b.embed(EMBEDDING, self.vocabulary, self.width)
    }

    fn layer(&self, b: &mut Builder) -> Value {
        b.container("", "LlamaDecoderLayer");
        let x = b.hidden(self.width);

        let normed = b.rms_norm("input_layernorm", NORM, x, self.eps);
        b.container("self_attn", "LlamaAttention");
        let (bias, head_size) = (self.attention_bias, self.rotary.head_size);
        let q = b.linear("self_attn.q_proj", normed, self.heads * head_size, bias);
        let k = b.linear("self_attn.k_proj", normed, self.kv_heads * head_size, bias);
        let v = b.linear("self_attn.v_proj", normed, self.kv_heads * head_size, bias);
        let (q, k) = (b.rope("self_attn.q", q, &self.rotary), b.rope("self_attn.k", k, &self.rotary));
        let mixed = b.attention("self_attn", [q, k, v], head_size, self.attention_dropout);
        let attended = b.linear("self_attn.o_proj", mixed, self.width, bias);
        let x = b.add("attended", x, attended);

        let normed = b.rms_norm("post_attention_layernorm", NORM, x, self.eps);
        b.container("mlp", "LlamaMLP");
        let gate = b.linear("mlp.gate_proj", normed, self.inner, self.mlp_bias);
        let up = b.linear("mlp.up_proj", normed, self.inner, self.mlp_bias);
        let gated = b.silu_gate("mlp.gated", gate, up);
        let down = b.linear("mlp.down_proj", gated, self.width, self.mlp_bias);
        b.add("output", x, down)
    }

    fn head(&self, b: &mut Builder) -> Value {
        let x = b.scored_hidden(self.width);
        let normed = b.rms_norm("model.norm", NORM, x, self.eps);
        b.head(HEAD, normed, self.vocabulary)
    }
}
