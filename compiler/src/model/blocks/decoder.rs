//! The skeleton of every family: an embedding, layers of two branches around a residual stream, and a head.

use ftc_ir::Result;
use ftc_ir::dialect::Dialect;
use ftc_ir::graph::Value;
use ftc_ir::op::{self, Map, SelectRows};
use ftc_ir::plan::Port;

use super::{Branch, Embedding};
use crate::model::{Architecture, BlockDefinition, Builder, Config};

pub(crate) const HEAD: &str = "lm_head";

/// The settings that a model's norms share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    class: &'static str,
    op: op::Norm,
}

impl Norm {
    /// Normalizes each `run` of channels by itself.
    pub fn in_runs(self, b: &mut dyn Builder, name: &str, x: Value, run: usize) -> Value {
        b.module(name, self.class);
        let mut operands = vec![x, b.weight(name, "weight", &[run])];
        operands.extend(self.op.centered.then(|| b.weight(name, "bias", &[run])));
        b.emit(name, self.op, &operands)
    }

    pub fn build(self, b: &mut dyn Builder, name: &str, x: Value) -> Value {
        self.in_runs(b, name, x, x.ty.cols)
    }
}

/// How a layer's norms and branches meet the residual stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wiring {
    /// One branch after the other, each reading a norm of the stream.
    PreNorm,
    /// One branch after the other, with the stream normalized after each.
    PostNorm,
    /// Each branch reads a norm of the layer's input: the same one, if the two have one name.
    Parallel,
}

pub(crate) struct Decoder {
    pub depth: usize,
    pub width: usize,
    pub embedding: Embedding,
    /// The module that holds the layers.
    pub stack: &'static str,
    pub norm: Norm,
    /// The norms of the mixer and of the feed-forward network.
    pub layer_norms: [&'static str; 2],
    pub wiring: Wiring,
    /// The dropout rate on each branch's result, if the family has one.
    pub dropout: Option<f64>,
    pub last_norm: Option<&'static str>,
    pub head_bias: bool,
    /// The modules around the blocks, with their classes.
    pub containers: Vec<(&'static str, &'static str)>,
    pub dialect: Dialect,
    tied: bool,
    layers: Vec<BlockDefinition>,
}

impl Decoder {
    /// Llama's skeleton. The classes are those of the whole model, of the model without its head, and of the norms.
    pub fn read(config: &Config, [whole, headless, class]: [&'static str; 3]) -> Result<Self> {
        let eps = config.needed("rms_norm_eps", |key| config.positive(key))? as f32;
        let norm = Norm { class, op: op::Norm { eps: eps.into(), centered: false } };
        let decoder = Self::new(config, whole, ("model", headless), norm)?;
        Ok(Self { embedding: decoder.embedding.padded(config)?, ..decoder })
    }

    /// Llama's names with layer norms. `base` is the name and class of the model without its head.
    pub fn with_layer_norms(
        config: &Config,
        class: &'static str,
        base: (&'static str, &'static str),
        eps: f64,
    ) -> Result<Self> {
        let op = op::Norm { eps: (eps as f32).into(), centered: true };
        Self::new(config, class, base, Norm { class: "LayerNorm", op })
    }

    /// GPT-2's skeleton, without its positions. The keys are those of the embedding's and the branches' dropout.
    pub fn gpt(config: &Config, classes: [&'static str; 2], dropouts: [&str; 2]) -> Result<Self> {
        let eps = config.needed("layer_norm_epsilon", |key| config.positive(key))?;
        let decoder = Self::with_layer_norms(config, classes[0], ("transformer", classes[1]), eps)?;
        Ok(Self {
            embedding: Embedding {
                name: "transformer.wte",
                dropout: Some(config.rate(dropouts[0])?),
                ..decoder.embedding
            },
            stack: "transformer.h",
            layer_norms: ["ln_1", "ln_2"],
            dropout: Some(config.rate(dropouts[1])?),
            last_norm: Some("transformer.ln_f"),
            ..decoder
        })
    }

    fn new(config: &Config, class: &'static str, base: (&'static str, &'static str), norm: Norm) -> Result<Self> {
        Ok(Self {
            depth: config.needed("num_hidden_layers", |key| config.size(key, Config::MAX_LAYERS))?,
            width: config.width("hidden_size")?,
            embedding: Embedding::read(config)?,
            stack: "model.layers",
            norm,
            layer_norms: ["input_layernorm", "post_attention_layernorm"],
            wiring: Wiring::PreNorm,
            dropout: None,
            last_norm: Some("model.norm"),
            head_bias: false,
            containers: vec![("", class), base],
            dialect: Dialect::default(),
            tied: config.is_on("tie_word_embeddings")?,
            layers: Vec::new(),
        })
    }

    /// Appends a layer.
    pub fn layer(&mut self, class: &'static str, mixer: impl Branch + 'static, feed_forward: impl Branch + 'static) {
        let Self { width, norm, layer_norms: [first, second], wiring, dropout, .. } = *self;
        self.layers.push(BlockDefinition::new("layer", format!("{}.{}", self.stack, self.layers.len()), move |b| {
            b.module("", class);
            let step = |b: &mut dyn Builder, name: &str, branch: &dyn Branch, input: Value, stream: Value| {
                let change = branch.build(b, input);
                let change = b.dropped(&format!("{name}.dropped"), change, dropout);
                b.emit(name, Map::add(), &[stream, change])
            };
            let x = b.hidden(width);
            if wiring == Wiring::PostNorm {
                let attended = step(b, "attended", &mixer, x, x);
                let x = norm.build(b, first, attended);
                let output = step(b, "output", &feed_forward, x, x);
                return norm.build(b, second, output);
            }
            let normed = norm.build(b, first, x);
            let attended = step(b, "attended", &mixer, normed, x);
            let normed = match wiring {
                Wiring::Parallel if first == second => normed,
                Wiring::Parallel => norm.build(b, second, x),
                Wiring::PreNorm | Wiring::PostNorm => norm.build(b, second, attended),
            };
            step(b, "output", &feed_forward, normed, attended)
        }));
    }

    pub fn finish(self, family: &'static str) -> Architecture {
        let Self { width, embedding, norm, last_norm, head_bias, .. } = self;
        let first = BlockDefinition::new("embedding", "", move |b| embedding.build(b, width));
        let last = BlockDefinition::new("head", "", move |b| {
            let normed = |b: &mut dyn Builder, x| last_norm.map_or(x, |name| norm.build(b, name, x));
            let x = b.hidden(width);
            let x = if let Some(narrow) = embedding.narrow {
                // An adapter's dropout needs every token's row, so rows are picked only after this layer.
                let x = normed(b, x);
                let x = b.linear(narrow.outward, x, narrow.width, false);
                scored(b, x)
            } else {
                let x = scored(b, x);
                normed(b, x)
            };
            b.head(HEAD, x, embedding.vocabulary, head_bias)
        });
        Architecture {
            family,
            vocabulary: embedding.vocabulary,
            learned_positions: embedding.positions.map(|positions| positions.count),
            blocks: [first].into_iter().chain(self.layers).chain([last]).collect(),
            containers: self.containers,
            ties: self.tied.then_some((HEAD, embedding.name)).into_iter().collect(),
            renamed: Vec::new(),
            dialect: self.dialect,
        }
    }
}

/// The rows whose successors are scored.
fn scored(b: &mut dyn Builder, x: Value) -> Value {
    let operands = [x, b.port(Port::ScoredRows)];
    b.emit("scored", SelectRows, &operands)
}
