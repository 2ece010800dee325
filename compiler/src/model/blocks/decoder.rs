//! The skeleton of every family: an embedding, layers around a residual stream, and a head.

use ftc_ir::Result;
use ftc_ir::dialect::Dialect;
use ftc_ir::graph::{Name, Value};
use ftc_ir::op::SelectRows;
use ftc_ir::plan::Port;
use ftc_ir::shape::{AttentionShape, Shape};

use super::{Branch, Embedding, Norm, Residual, Step, Wiring};
use crate::model::wrapper::LANGUAGE_MODEL;
use crate::model::{Architecture, BlockDefinition, Builder, Config};

pub(crate) const HEAD: &str = "lm_head";

pub(crate) struct Decoder {
    pub depth: usize,
    pub width: usize,
    pub embedding: Embedding,
    /// What follows the embedding in its block.
    pub after_embedding: Vec<Step>,
    /// The module that holds the layers.
    pub stack: &'static str,
    pub residual: Residual,
    /// Of a usual layer's mixer, and of its feed-forward network.
    pub wiring: [Wiring; 2],
    pub last_norm: Option<&'static str>,
    pub head_bias: bool,
    /// For a head with no bias.
    pub logit_factor: f64,
    pub logit_cap: Option<f64>,
    pub tied: bool,
    /// The modules around the blocks, with their classes.
    pub containers: Vec<(&'static str, &'static str)>,
    pub dialect: Dialect,
    layers: Vec<BlockDefinition>,
    attention: Vec<AttentionShape>,
}

impl Decoder {
    /// Llama's skeleton. The classes are those of the whole model, of the model without its head, and of the norms.
    pub fn read(config: &Config, [whole, headless, norm]: [&'static str; 3]) -> Result<Self> {
        Self::with_norm(config, [whole, headless], Norm::rms(norm, config.factor("rms_norm_eps")?))
    }

    pub fn with_norm(config: &Config, [whole, headless]: [&'static str; 2], norm: Norm) -> Result<Self> {
        let mut decoder = Self::new(config, whole, ("model", headless), norm)?;
        decoder.embedding = decoder.embedding.padded(config)?;
        if let Some(wrapper) = config.wrapper {
            let [whole, outer] = wrapper.classes;
            decoder.containers = vec![("", whole), ("model", outer), (LANGUAGE_MODEL, headless)];
            decoder.embedding.name = "model.language_model.embed_tokens";
            (decoder.stack, decoder.last_norm) = ("model.language_model.layers", Some("model.language_model.norm"));
            decoder.dialect = wrapper.dialect();
        }
        Ok(decoder)
    }

    /// Llama's names with layer norms. `base` is the name and class of the model without its head.
    pub fn with_layer_norms(
        config: &Config,
        class: &'static str,
        base: (&'static str, &'static str),
        eps: f64,
    ) -> Result<Self> {
        Self::new(config, class, base, Norm::layer("LayerNorm", eps, true))
    }

    /// GPT-2's skeleton, without its positions. The keys are those of the embedding's and the branches' dropout.
    pub fn gpt(config: &Config, classes: [&'static str; 2], dropouts: [&str; 2]) -> Result<Self> {
        let eps = config.factor("layer_norm_epsilon")?;
        let decoder = Self::with_layer_norms(config, classes[0], ("transformer", classes[1]), eps)?;
        Ok(Self {
            embedding: Embedding {
                name: "transformer.wte",
                dropout: Some(config.rate(dropouts[0])?),
                ..decoder.embedding
            },
            stack: "transformer.h",
            wiring: ["ln_1", "ln_2"].map(Wiring::pre_norm),
            residual: Residual { dropout: Some(config.rate(dropouts[1])?), ..decoder.residual },
            last_norm: Some("transformer.ln_f"),
            ..decoder
        })
    }

    fn new(config: &Config, class: &'static str, base: (&'static str, &'static str), norm: Norm) -> Result<Self> {
        Ok(Self {
            depth: config.needed("num_hidden_layers", |key| config.size(key, Config::MAX_LAYERS))?,
            width: config.width("hidden_size")?,
            embedding: Embedding::read(config)?,
            after_embedding: Vec::new(),
            stack: "model.layers",
            residual: Residual { norm, dropout: None, factor: 1.0 },
            wiring: ["input_layernorm", "post_attention_layernorm"].map(Wiring::pre_norm),
            last_norm: Some("model.norm"),
            head_bias: false,
            logit_factor: 1.0,
            logit_cap: None,
            containers: vec![("", class), base],
            dialect: Dialect::default(),
            tied: config.is_on("tie_word_embeddings")?,
            layers: Vec::new(),
            attention: Vec::new(),
        })
    }

    pub const fn norm(&self) -> Norm {
        self.residual.norm
    }

    /// Appends a usual layer.
    pub fn layer(&mut self, class: &'static str, mixer: impl Branch + 'static, feed_forward: impl Branch + 'static) {
        let [first, second] = self.wiring;
        self.attention.extend(mixer.attention());
        self.layer_of(class, vec![Step::add("attended", first, mixer), Step::add("output", second, feed_forward)]);
    }

    pub fn layer_of(&mut self, class: &'static str, steps: Vec<Step>) {
        let Self { width, residual, .. } = *self;
        self.layers.push(BlockDefinition::new("layer", format!("{}.{}", self.stack, self.layers.len()), move |b| {
            b.module("", class);
            let x = b.hidden(width);
            residual.build(b, &steps, x)
        }));
    }

    /// Lets the last layer read the value `outer` under the name `own`.
    pub fn alias(&mut self, own: Name, outer: Name) {
        self.layers.last_mut().into_iter().for_each(|layer| layer.alias = Some([own, outer]));
    }

    pub fn finish(self, family: &'static str) -> Architecture {
        let Self { width, embedding, after_embedding, residual, last_norm, head_bias, logit_factor, logit_cap, .. } =
            self;
        let first = BlockDefinition::new("embedding", "", move |b| {
            let x = embedding.build(b, width);
            residual.build(b, &after_embedding, x)
        });
        let last = BlockDefinition::new("head", "", move |b| {
            let normed = |b: &mut dyn Builder, x| last_norm.map_or(x, |name| residual.norm.build(b, name, x));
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
            let x = b.scaled("scaled", x, logit_factor);
            b.head(HEAD, x, embedding.vocabulary, head_bias, logit_cap)
        });
        Architecture {
            family,
            vocabulary: embedding.vocabulary,
            learned_positions: embedding.positions.map(|positions| positions.count),
            blocks: [first].into_iter().chain(self.layers).chain([last]).collect(),
            containers: self.containers,
            ties: self.tied.then_some((HEAD, embedding.name)).into_iter().collect(),
            adapts_experts: true,
            dialect: self.dialect,
            shape: Shape {
                family,
                context: None,
                norm_eps: residual.norm.op.eps.0,
                activation: None,
                logit_cap,
                attention: self.attention,
            },
        }
    }
}

/// The rows whose successors are scored.
fn scored(b: &mut dyn Builder, x: Value) -> Value {
    let operands = [x, b.port(Port::ScoredRows)];
    b.emit("scored", SelectRows, &operands)
}
