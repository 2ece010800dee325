//! Causal self-attention with grouped queries.

use ftc_ir::Result;
use ftc_ir::formula::Formula;
use ftc_ir::graph::{Name, Value};
use ftc_ir::op::Attention;
use ftc_ir::plan::Port;
use ftc_ir::shape::AttentionShape;

use super::{Branch, Decoder, Norm};
use crate::model::{Builder, Config, Linear, Rotary};

/// The layers that give the queries, keys and values.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Qkv {
    Separate,
    /// The layer of the queries gives, after each head's, the logits of a gate on its result.
    GatedQueries,
    /// The layer of the keys gives the values too.
    KeysAsValues,
    /// An earlier layer gave out the keys and values, ready for use, under these names.
    Shared([Name; 2]),
    /// One layer gives all the queries, then the keys, then the values.
    Thirds(&'static str),
    /// One layer gives a query, a key and a value for each head in turn.
    ByHead(&'static str),
}

/// The norms of the queries and of the keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QkNorm {
    pub norm: Norm,
    pub names: [&'static str; 2],
    /// Whether each head is normalized by itself.
    pub by_head: bool,
}

impl QkNorm {
    pub const fn by_head(norm: Norm) -> Self {
        Self { norm, names: ["q_norm", "k_norm"], by_head: true }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct SelfAttention {
    pub name: &'static str,
    pub class: &'static str,
    pub linear: Linear,
    pub qkv: Qkv,
    /// The names under which it gives out its keys and values to later layers.
    pub shares: Option<[Name; 2]>,
    pub output: &'static str,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub qk_norm: Option<QkNorm>,
    /// On each head's value, with no weight.
    pub value_norm: Option<Norm>,
    pub rotary: Option<Rotary>,
    /// The factor on the scores.
    pub scale: f64,
    /// Makes a scaled score `s` into `cap · tanh(s / cap)`.
    pub cap: Option<f64>,
    /// How many tokens a token sees, itself included.
    pub window: Option<usize>,
    /// Whether each head has a score of its own in its softmax, in the parameter `sinks`.
    pub sinks: bool,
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
            shares: None,
            output: "o_proj",
            heads,
            kv_heads,
            head_size,
            qk_norm: None,
            value_norm: None,
            rotary: None,
            scale: 1.0 / (head_size as f64).sqrt(),
            cap: None,
            window: None,
            sinks: false,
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
        Self { qk_norm: Some(QkNorm::by_head(decoder.norm())), ..self }
    }

    pub fn windowed(&self, window: Option<usize>) -> Self {
        Self { window, ..self.clone() }
    }

    /// The causal masks that older versions of `transformers` saved among some families' weights.
    pub fn saved_masks(&self) -> Vec<String> {
        ["bias", "masked_bias"].map(|mask| format!("{}.{mask}", self.name)).into()
    }

    pub(super) fn mix(&self, b: &mut dyn Builder, [q, k, v]: [Value; 3]) -> Value {
        let Self { heads, kv_heads, head_size, .. } = *self;
        let (dropout, keys) = b.dropout(self.dropout).unzip();
        let (scale, window) = ((self.scale as f32).into(), self.window.filter(|window| *window < b.max_len()));
        let mut operands = [&[q, k, v, b.port(Port::Positions)], keys.as_slice()].concat();
        operands.extend(self.sinks.then(|| b.weight(self.name, "sinks", &[heads])));
        let cap = self.cap.map(|cap| (cap as f32).into());
        b.emit(
            self.name,
            Attention { heads, kv_heads, head_size, scale, cap, window, dropout, sinks: self.sinks, gaps: false },
            &operands,
        )
    }
}

impl Branch for SelfAttention {
    fn attention(&self) -> Option<AttentionShape> {
        let Self { heads, kv_heads, head_size, scale, window, .. } = *self;
        Some(AttentionShape {
            heads,
            kv_heads,
            head_size,
            scale,
            window,
            rope: self.rotary.as_ref().map(Rotary::shape),
        })
    }

    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        let within = |part: &str| format!("{}.{part}", self.name);
        b.module(self.name, self.class);
        let widths = [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_size);
        let project = |b: &mut dyn Builder, part, width| b.project(self.linear, &within(part), x, width, self.qkv_bias);
        let mut fused = |part, runs| {
            let all = project(b, part, widths.iter().sum());
            b.split(["query", "key", "value"].map(within), all, runs)
        };
        let mut gate = None;
        let [mut q, mut k, mut v] = match self.qkv {
            Qkv::Thirds(part) => fused(part, widths),
            Qkv::ByHead(part) => fused(part, [self.head_size; 3]),
            Qkv::Separate => std::array::from_fn(|at| project(b, ["q_proj", "k_proj", "v_proj"][at], widths[at])),
            Qkv::GatedQueries => {
                let both = project(b, "q_proj", 2 * widths[0]);
                let [q, logits] = b.split(["query", "gate"].map(within), both, [self.head_size; 2]);
                gate = Some(logits);
                [q, project(b, "k_proj", widths[1]), project(b, "v_proj", widths[2])]
            }
            Qkv::KeysAsValues => {
                let [q, k] = [0, 1].map(|at| project(b, ["q_proj", "k_proj"][at], widths[at]));
                [q, k, k]
            }
            Qkv::Shared([keys, values]) => {
                [project(b, "q_proj", widths[0]), b.input(keys, widths[1]), b.input(values, widths[2])]
            }
        };
        let has_own_keys = !matches!(self.qkv, Qkv::Shared(_));
        if let Some(QkNorm { norm, names, by_head }) = self.qk_norm {
            let mut normed =
                |part, x: Value| norm.in_runs(b, &within(part), x, if by_head { self.head_size } else { x.ty.cols });
            q = normed(names[0], q);
            k = if has_own_keys { normed(names[1], k) } else { k };
        }
        if let Some(norm) = self.value_norm.filter(|_| has_own_keys) {
            v = norm.unweighted(b, &within("v_norm"), v, self.head_size);
        }
        if let Some(rotary) = &self.rotary {
            q = rotary.queries(b, &within("q"), q);
            k = if has_own_keys { rotary.keys(b, &within("k"), k) } else { k };
        }
        self.shares.into_iter().flatten().zip([k, v]).for_each(|(name, value)| b.output(name, value));
        let (mixed, gated) = (self.mix(b, [q, k, v]), Formula::new("sigmoid_gated", |[gate, x]| [gate.sigmoid() * x]));
        let mixed = gate.map_or(mixed, |gate| b.emit(&within("gated"), gated, &[gate, mixed]));
        b.project(self.linear, &within(self.output), mixed, x.ty.cols, self.output_bias)
    }
}
