//! The skeleton of Llama and its descendants: an embedding, layers of two branches that each read an RMS norm of the
//! residual stream and add to it, a last norm and a head.

use ftc_ir::Result;

use super::Branch;
use crate::model::{Architecture, BlockDefinition, Config};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub(crate) struct Decoder {
    pub depth: usize,
    pub width: usize,
    pub eps: f64,
    /// The norms before the mixer and before the feed-forward network.
    pub layer_norms: [&'static str; 2],
    pub last_norm: &'static str,
    vocabulary: usize,
    tied: bool,
    classes: [&'static str; 3],
    layers: Vec<BlockDefinition>,
}

impl Decoder {
    /// `classes` are those of the whole model, of the model without its head, and of the norms.
    pub fn read(config: &Config, classes: [&'static str; 3]) -> Result<Self> {
        Ok(Self {
            depth: config.needed("num_hidden_layers", |key| config.size(key, Config::MAX_LAYERS))?,
            width: config.width("hidden_size")?,
            eps: config.needed("rms_norm_eps", |key| config.positive(key))?,
            layer_norms: ["input_layernorm", "post_attention_layernorm"],
            last_norm: "model.norm",
            vocabulary: config.needed("vocab_size", |_| config.vocabulary())?,
            tied: config.is_on("tie_word_embeddings")?,
            classes,
            layers: Vec::new(),
        })
    }

    /// Appends a layer.
    pub fn layer(&mut self, class: &'static str, mixer: impl Branch + 'static, feed_forward: impl Branch + 'static) {
        let Self { width, eps, layer_norms: [first, second], classes: [.., norm], .. } = *self;
        self.layers.push(BlockDefinition::new("layer", format!("model.layers.{}", self.layers.len()), move |b| {
            b.container("", class);
            let x = b.hidden(width);
            let normed = b.rms_norm(first, norm, x, eps);
            let mixed = mixer.build(b, normed);
            let x = b.add("attended", x, mixed);
            let normed = b.rms_norm(second, norm, x, eps);
            let change = feed_forward.build(b, normed);
            b.add("output", x, change)
        }));
    }

    pub fn finish(self, family: &'static str) -> Architecture {
        let Self { vocabulary, width, eps, last_norm, classes: [whole, headless, norm], .. } = self;
        let embedding = BlockDefinition::new("embedding", "", move |b| b.embed(EMBEDDING, vocabulary, width));
        let head = BlockDefinition::new("head", "", move |b| {
            let x = b.scored_hidden(width);
            let normed = b.rms_norm(last_norm, norm, x, eps);
            b.head(HEAD, normed, vocabulary)
        });
        Architecture {
            family,
            vocabulary,
            blocks: [embedding].into_iter().chain(self.layers).chain([head]).collect(),
            containers: vec![("", whole), ("model", headless)],
            ties: self.tied.then_some((HEAD, EMBEDDING)).into_iter().collect(),
        }
    }
}
