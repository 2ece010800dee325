//! GPT-2's kind of tokenizer, from `vocab.json` and `merges.txt`.

use std::path::Path;

use ftc_ir::Result;
use serde_json::{Value, json};

use super::{Parts, Settings, VOCABULARY_FILE, unusable};
use crate::files;

const END: &str = "<|endoftext|>";
/// How Qwen2 cuts a text before it merges.
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) fn parts(vocabulary_path: &Path, merges_path: &Path, settings: &Settings) -> Result<Parts> {
    let bytes = |use_regex: bool| {
        let prefix = settings.flag("add_prefix_space") == Some(true);
        json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": use_regex})
    };
    let composed = json!({"type": "NFC"});
    let (normalizer, pre_tokenizer, own_role) = match (settings.class.as_deref(), settings.model_type.as_str()) {
        (_, "qwen2") | (Some("Qwen2Tokenizer"), _) | (None, "qwen3" | "qwen3_moe") => {
            let words =
                json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
            (composed, json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]}), &[("pad_token", END)][..])
        }
        (Some("GPTNeoXTokenizer"), _) | (None, "gpt_neox") => {
            (composed, bytes(true), &[("bos_token", END), ("pad_token", "<|padding|>")][..])
        }
        (Some("GPT2Tokenizer") | None, _) => (Value::Null, bytes(true), &[("bos_token", END)][..]),
        (Some(_), _) => return Err(settings.unknown_class(VOCABULARY_FILE)),
    };

    let (vocabulary, text) = (files::read_object(vocabulary_path)?, files::read_text(merges_path)?);
    let merge = |(number, line): (usize, &str)| {
        let known = |token: &str| vocabulary.contains_key(token);
        let pair = line.split_once(' ').filter(|(a, b)| known(a) && known(b) && known(&format!("{a}{b}")));
        let broken =
            || unusable(merges_path, format!("line {number} is not a merge of two tokens of {VOCABULARY_FILE}"));
        pair.map(|pair| json!(pair)).ok_or_else(broken)
    };
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty() && !line.starts_with("#version"));
    let merges = lines.map(merge).collect::<Result<Value>>()?;
    let mut pipeline = json!({
        "version": "1.0", "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": bytes(true),
        "model": {"type": "BPE"},
    });
    (pipeline["model"]["vocab"], pipeline["model"]["merges"]) = (vocabulary.into(), merges);
    let roles = [("eos_token", END), ("unk_token", END)].iter().chain(own_role);
    Ok(Parts { pipeline, roles: roles.map(|(role, text)| (*role, (*text).to_owned())).collect(), whole: Vec::new() })
}
