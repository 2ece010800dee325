//! From token ids to the residual stream.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::{Embed, Map};
use ftc_ir::plan::{Origin, Port};

use crate::model::{Builder, Config};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Embedding {
    pub name: &'static str,
    pub vocabulary: usize,
    /// The token whose row takes no gradient from its lookups.
    pub padding: Option<u32>,
    /// On each row. It is rounded to the type of the weights first, as Gemma's is.
    pub factor: f64,
    pub narrow: Option<Narrow>,
    pub positions: Option<Positions>,
    /// Its rate, if the family has dropout here.
    pub dropout: Option<f64>,
}

/// An embedding and a head of another width than the layers, and the linear layers that lead in and out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Narrow {
    pub width: usize,
    pub inward: &'static str,
    pub outward: &'static str,
}

/// A learned table with a row for each place in a record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Positions {
    pub name: &'static str,
    pub class: &'static str,
    /// The row of the first place.
    pub first: usize,
    pub count: usize,
}

impl Positions {
    /// GPT-2's.
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            name: "transformer.wpe",
            class: "Embedding",
            first: 0,
            count: config.width("max_position_embeddings")?,
        })
    }
}

impl Embedding {
    pub fn read(config: &Config) -> Result<Self> {
        let vocabulary = config.needed("vocab_size", |_| config.vocabulary())?;
        Ok(Self {
            name: "model.embed_tokens",
            vocabulary,
            padding: None,
            factor: 1.0,
            narrow: None,
            positions: None,
            dropout: None,
        })
    }

    /// As in PyTorch, a negative id counts from the end; early Llama conversions have -1.
    pub fn padded(self, config: &Config) -> Result<Self> {
        let rows = self.vocabulary as i64;
        let padding = config.read("pad_token_id", &format!("an id in the vocabulary of {rows}"), |value| {
            value.as_i64().filter(|id| (-rows..rows).contains(id)).map(|id| id.rem_euclid(rows) as u32)
        })?;
        Ok(Self { padding, ..self })
    }

    pub fn build(self, b: &mut dyn Builder, width: usize) -> Value {
        let own_width = self.narrow.map_or(width, |narrow| narrow.width);
        let mut x = b.embed(self.name, self.vocabulary, own_width, self.padding);
        if self.factor != 1.0 {
            let factor = b.constant(&format!("{}_factor", self.name), &[own_width], Origin::Filled(self.factor as f32));
            x = b.product_of(&format!("{}.scaled", self.name), [x, factor]);
        }
        if let Some(narrow) = self.narrow {
            x = b.linear(narrow.inward, x, width, false);
        }
        if let Some(Positions { name, class, first, count }) = self.positions {
            b.module(name, class);
            let operands = [b.weight(name, "weight", &[first + count, width]), b.port(Port::Positions)];
            let places = b.emit(name, Embed { first, padding: None }, &operands);
            x = b.emit("placed", Map::add(), &[x, places]);
        }
        b.dropped("dropped", x, self.dropout)
    }
}
