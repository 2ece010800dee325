//! Causal self-attention with grouped queries.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::Attention;

use super::Branch;
use crate::model::{Config, Rotary};
use crate::passes::lower::Builder;

#[derive(Clone, Debug)]
pub(crate) struct SelfAttention {
    pub name: &'static str,
    pub class: &'static str,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rotary: Option<Rotary>,
    /// How many tokens a token sees, itself included.
    pub window: Option<usize>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub dropout: f64,
}

impl SelfAttention {
    /// Llama's attention, with no positions, window or biases.
    pub fn read(config: &Config, class: &'static str) -> Result<Self> {
        let (width, heads) = (config.width("hidden_size")?, config.width("num_attention_heads")?);
        let kv_heads = config.size("num_key_value_heads", Config::MAX_WIDTH)?.unwrap_or(heads);
        config.require(
            heads.is_multiple_of(kv_heads),
            format!("{heads} heads cannot share {kv_heads} key heads equally"),
        )?;
        let head_size = config.size("head_dim", Config::MAX_WIDTH)?.unwrap_or(width / heads);
        if !(1..=Attention::MAX_HEAD_SIZE).contains(&head_size) {
            let remedy = format!("use a model whose heads have at most {} channels", Attention::MAX_HEAD_SIZE);
            return Err(config.fault(format!("ftc has no attention for heads of {head_size} channels"), remedy));
        }
        Ok(Self {
            name: "self_attn",
            class,
            heads,
            kv_heads,
            head_size,
            rotary: None,
            window: None,
            qkv_bias: false,
            output_bias: false,
            dropout: config.probability("attention_dropout")?.unwrap_or(0.0),
        })
    }

    /// Adds rotary positions over whole heads.
    pub fn rotated(self, config: &Config) -> Result<Self> {
        Ok(Self { rotary: Some(Rotary::read(config, self.head_size)?), ..self })
    }

    /// Sets the bias of all four projections.
    pub fn biased(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    pub fn windowed(&self, window: Option<usize>) -> Self {
        Self { window, ..self.clone() }
    }
}

impl Branch for SelfAttention {
    fn build(&self, b: &mut Builder, x: Value) -> Value {
        let within = |part: &str| format!("{}.{part}", self.name);
        b.container(self.name, self.class);
        let [mut q, mut k, v] = [("q_proj", self.heads), ("k_proj", self.kv_heads), ("v_proj", self.kv_heads)]
            .map(|(part, heads)| b.linear(&within(part), x, heads * self.head_size, self.qkv_bias));
        if let Some(rotary) = &self.rotary {
            (q, k) = (b.rope(&within("q"), q, rotary), b.rope(&within("k"), k, rotary));
        }
        let mixed = b.attention(self.name, [q, k, v], self.head_size, self.window, self.dropout);
        b.linear(&within("o_proj"), mixed, x.ty.cols, self.output_bias)
    }
}
