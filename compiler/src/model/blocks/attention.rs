//! Causal self-attention with grouped queries.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::Attention;
use ftc_ir::plan::Port;

use super::{Branch, Decoder, Norm};
use crate::model::{Builder, Config, Linear, Rotary};

/// The layers that give the queries, keys and values.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Qkv {
    Separate,
    /// One layer gives all the queries, then the keys, then the values.
    Thirds(&'static str),
    /// One layer gives a query, a key and a value for each head in turn.
    ByHead(&'static str),
}

#[derive(Clone, Debug)]
pub(crate) struct SelfAttention {
    pub name: &'static str,
    pub class: &'static str,
    pub linear: Linear,
    pub qkv: Qkv,
    pub output: &'static str,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Of each head's query and key.
    pub head_norm: Option<Norm>,
    pub rotary: Option<Rotary>,
    /// The factor on the scores.
    pub scale: f64,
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
        Self::new(config, class, [heads, kv_heads, head_size], "attention_dropout")
    }

    /// The same for heads that share out the model's width and no keys. `dropout` is a key of the config.
    pub fn ungrouped(config: &Config, class: &'static str, dropout: &str) -> Result<Self> {
        let (width, heads) = (config.width("hidden_size")?, config.width("num_attention_heads")?);
        config.require(width.is_multiple_of(heads), format!("{heads} heads cannot share {width} channels equally"))?;
        Self::new(config, class, [heads, heads, width / heads], dropout)
    }

    fn new(
        config: &Config,
        class: &'static str,
        [heads, kv_heads, head_size]: [usize; 3],
        dropout: &str,
    ) -> Result<Self> {
        if !(1..=Attention::MAX_HEAD_SIZE).contains(&head_size) {
            let remedy = format!("use a model whose heads have at most {} channels", Attention::MAX_HEAD_SIZE);
            return Err(config.fault(format!("ftc has no attention for heads of {head_size} channels"), remedy));
        }
        Ok(Self {
            name: "self_attn",
            class,
            linear: Linear::Plain,
            qkv: Qkv::Separate,
            output: "o_proj",
            heads,
            kv_heads,
            head_size,
            head_norm: None,
            rotary: None,
            scale: 1.0 / (head_size as f64).sqrt(),
            window: None,
            qkv_bias: false,
            output_bias: false,
            dropout: config.rate(dropout)?,
        })
    }

    /// Adds rotary positions over whole heads.
    pub fn rotated(self, config: &Config) -> Result<Self> {
        Ok(Self { rotary: Some(Rotary::read(config, self.head_size)?), ..self })
    }

    /// Sets the bias of all the projections.
    pub fn biased(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    pub fn with_head_norms(self, decoder: &Decoder) -> Self {
        Self { head_norm: Some(decoder.norm), ..self }
    }

    pub fn windowed(&self, window: Option<usize>) -> Self {
        Self { window, ..self.clone() }
    }

    /// The causal masks that older versions of `transformers` saved among some families' weights.
    pub fn saved_masks(&self) -> Vec<String> {
        ["bias", "masked_bias"].map(|mask| format!("{}.{mask}", self.name)).into()
    }

    fn mix(&self, b: &mut dyn Builder, [q, k, v]: [Value; 3]) -> Value {
        let Self { heads, kv_heads, head_size, .. } = *self;
        let (dropout, keys) = b.dropout(self.dropout).unzip();
        let (scale, window) = ((self.scale as f32).into(), self.window.filter(|window| *window < b.max_len()));
        let operands = [&[q, k, v, b.port(Port::Positions)], keys.as_slice()].concat();
        b.emit(self.name, Attention { heads, kv_heads, head_size, scale, window, dropout }, &operands)
    }
}

impl Branch for SelfAttention {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        let within = |part: &str| format!("{}.{part}", self.name);
        b.module(self.name, self.class);
        let widths = [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_size);
        let project = |b: &mut dyn Builder, part, width| b.project(self.linear, &within(part), x, width, self.qkv_bias);
        let mut fused = |part, runs| {
            let all = project(b, part, widths.iter().sum());
            b.split(["query", "key", "value"].map(within), all, runs)
        };
        let [mut q, mut k, v] = match self.qkv {
            Qkv::Thirds(part) => fused(part, widths),
            Qkv::ByHead(part) => fused(part, [self.head_size; 3]),
            Qkv::Separate => std::array::from_fn(|at| project(b, ["q_proj", "k_proj", "v_proj"][at], widths[at])),
        };
        if let Some(norm) = self.head_norm {
            [q, k] = [("q_norm", q), ("k_norm", k)].map(|(part, x)| norm.in_runs(b, &within(part), x, self.head_size));
        }
        if let Some(rotary) = &self.rotary {
            (q, k) = (rotary.build(b, &within("q"), q), rotary.build(b, &within("k"), k));
        }
        let mixed = self.mix(b, [q, k, v]);
        b.project(self.linear, &within(self.output), mixed, x.ty.cols, self.output_bias)
    }
}
