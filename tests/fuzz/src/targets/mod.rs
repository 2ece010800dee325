//! Each target, with its seeds in a module of its own.

mod checkpoints;
mod data;
mod models;
mod plans;
mod specs;

use crate::Target;

pub const TARGETS: &[Target] = &[
    Target { name: "plan", cases: 30, words: plans::WORDS, seeds: plans::files },
    Target { name: "execute", cases: 150, words: plans::WORDS, seeds: plans::parts },
    Target { name: "checkpoint", cases: 20, words: "", seeds: checkpoints::files },
    Target { name: "spec", cases: 30, words: specs::SPEC_WORDS, seeds: specs::specs },
    Target { name: "import", cases: 150, words: specs::YAML_WORDS, seeds: specs::imports },
    Target { name: "family", cases: 300, words: models::CONFIG_WORDS, seeds: models::families },
    Target { name: "config", cases: 5, words: models::CONFIG_WORDS, seeds: models::configs },
    Target { name: "safetensors", cases: 200, words: models::TENSOR_WORDS, seeds: models::safetensors },
    Target { name: "torch", cases: 300, words: "", seeds: models::pickles },
    Target { name: "tokenizer", cases: 60, words: "", seeds: models::tokenizers },
    Target { name: "records", cases: 200, words: data::RECORD_WORDS, seeds: data::texts },
    Target { name: "tables", cases: 150, words: "", seeds: data::tables },
    Target { name: "compressed", cases: 200, words: "", seeds: data::compressed },
    Target { name: "template", cases: 100, words: data::JINJA_WORDS, seeds: data::templates },
];

/// A plan or a manifest with the right checksum, so that a change gets past it.
fn sealed(format: &str, body: &[u8]) -> Vec<u8> {
    [format!("{format} {}\n", blake3::hash(body)).as_bytes(), body].concat()
}

fn unsealed(file: &[u8]) -> Vec<u8> {
    file.splitn(2, |byte| *byte == b'\n').last().unwrap().to_vec()
}
