//! The small Gemma 4s give each layer an input of its own: a second embedding of the token, and a projection of the first.

use std::sync::LazyLock;

use ftc_ir::Result;
use ftc_ir::formula::activations::Activation;
use ftc_ir::graph::{Name, Value};
use ftc_ir::op::{Map, Split};

use crate::model::blocks::{Decoder, Embedding, Norm, Step, Wiring};
use crate::model::{Builder, Config};

/// What every layer calls its own input.
pub(super) const OWN: Name = "layer_input";

pub(super) fn name_of(layer: usize) -> Name {
    static NAMES: LazyLock<Vec<String>> =
        LazyLock::new(|| (0..Config::MAX_LAYERS).map(|layer| format!("layer_input_{layer}")).collect());
    &NAMES[layer]
}

#[derive(Clone, Copy, Debug)]
pub(super) struct LayerInputs {
    /// Of all the layers' inputs side by side.
    embedding: Embedding,
    norm: Norm,
    depth: usize,
    /// Of one layer's.
    width: usize,
}

impl LayerInputs {
    pub fn read(config: &Config, decoder: &Decoder) -> Result<Option<Self>> {
        let width = config.count("hidden_size_per_layer_input", Config::MAX_WIDTH / decoder.depth)?;
        if width == 0 {
            return Ok(None);
        }
        let rows = config.size("vocab_size_per_layer_input", usize::MAX)?;
        config.refuse(
            rows != Some(decoder.embedding.vocabulary),
            "a Gemma 4 whose `vocab_size_per_layer_input` is not its `vocab_size`",
        )?;
        let name = match config.wrapper {
            Some(_) => "model.language_model.embed_tokens_per_layer",
            None => "model.embed_tokens_per_layer",
        };
        let embedding = Embedding { name, factor: (width as f64).sqrt(), ..decoder.embedding };
        Ok(Some(Self { embedding, norm: decoder.norm(), depth: decoder.depth, width }))
    }

    /// The step after the embedding, which gives out every layer's input and leaves the stream as it is.
    pub fn make(self) -> Step {
        let Self { embedding, norm, depth, width } = self;
        Step::replace(move |b: &mut dyn Builder, x: Value| {
            let beside = |name: &str| embedding.name.replace("embed_tokens_per_layer", name);
            let embedded = embedding.build(b, depth * width);
            let projected = b.linear(&beside("per_layer_model_projection"), x, depth * width, false);
            let projected = b.scaled("projected", projected, (x.ty.cols as f64).sqrt().recip());
            let projected = norm.in_runs(b, &beside("per_layer_projection_norm"), projected, width);
            let sum = b.emit("layer_inputs", Map::add(), &[projected, embedded]);
            let all = b.scaled("layer_inputs", sum, 0.5f64.sqrt());
            let first = b.emit(name_of(0), Split { widths: vec![width; depth] }, &[all]);
            (0..depth).for_each(|layer| b.output(name_of(layer), first.sibling(layer, first.ty)));
            x
        })
    }

    /// The step in which a layer takes its input, behind a gate.
    pub fn take(self, activation: Activation) -> Step {
        Step::add("informed", Wiring::post_norm("post_per_layer_input_norm"), move |b: &mut dyn Builder, x: Value| {
            let operands = [b.linear("per_layer_input_gate", x, self.width, false), b.input(OWN, self.width)];
            let gated = b.emit("per_layer_input", activation.gated(), &operands);
            b.linear("per_layer_projection", gated, x.ty.cols, false)
        })
    }
}
