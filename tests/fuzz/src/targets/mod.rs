//! Each target, with its seeds in a module of its own.

mod checkpoints;
mod data;
mod models;
mod plans;
mod specs;

use crate::Target;

pub const TARGETS: &[Target] = &[
    Target { name: "plan", words: plans::WORDS, seeds: plans::files },
    Target { name: "execute", words: plans::WORDS, seeds: plans::parts },
    Target { name: "checkpoint", words: "", seeds: checkpoints::files },
    Target { name: "spec", words: specs::SPEC_WORDS, seeds: specs::specs },
    Target { name: "import", words: specs::YAML_WORDS, seeds: specs::imports },
    Target { name: "family", words: models::CONFIG_WORDS, seeds: models::families },
    Target { name: "config", words: models::CONFIG_WORDS, seeds: models::configs },
    Target { name: "safetensors", words: models::TENSOR_WORDS, seeds: models::safetensors },
    Target { name: "torch", words: "", seeds: models::pickles },
    Target { name: "tokenizer", words: "", seeds: models::tokenizers },
    Target { name: "records", words: data::RECORD_WORDS, seeds: data::texts },
    Target { name: "tables", words: "", seeds: data::tables },
    Target { name: "compressed", words: "", seeds: data::compressed },
    Target { name: "template", words: data::JINJA_WORDS, seeds: data::templates },
];

/// A plan or a manifest with the right checksum, so that a change gets past it.
fn sealed(format: &str, body: &[u8]) -> Vec<u8> {
    [format!("{format} {}\n", blake3::hash(body)).as_bytes(), body].concat()
}

fn unsealed(file: &[u8]) -> Vec<u8> {
    file.splitn(2, |byte| *byte == b'\n').last().unwrap().to_vec()
}
