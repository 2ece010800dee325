//! A tokenizer from a SentencePiece `tokenizer.model`.
//!
//! transformers has two ways with one. `LlamaTokenizer` takes only the pieces. Its general class, which Mistral and
//! Jamba get whatever they name, also follows the model's own settings.

use std::collections::HashSet;
use std::path::Path;

use ftc_ir::{Diagnostic, Result};
use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::normalizers::Precompiled;

use super::proto::{BPE, CONTROL, Model, NORMAL, Piece, UNIGRAM, USER_DEFINED};
use super::{Parts, SENTENCEPIECE_FILE, Settings, unusable};
use crate::text::charsmap;

/// What stands for a space.
const SPACE: &str = "▁";

pub(super) fn parts(path: &Path, settings: &mut Settings) -> Result<Parts> {
    let bytes = crate::read_at_most("read", path, crate::bounded::MOST_TEXT_BYTES)?;
    if is_tiktoken(&bytes) {
        let cause =
            format!("{} is a tiktoken vocabulary, whose pattern and special tokens are in code", path.display());
        let remedy = "put the model's tokenizer.json beside it; if it has none, load the tokenizer in transformers, \
                      whose `save_pretrained` writes one";
        return Err(Diagnostic::new(cause, remedy));
    }
    let model = Model::parse(&bytes).ok_or_else(|| unusable(path, "it is cut short, or not a SentencePiece model"))?;
    match (settings.class.as_deref(), settings.model_type.as_str()) {
        (_, "mistral" | "mixtral" | "jamba")
        | (None | Some("LLaMATokenizer" | "PreTrainedTokenizer" | "TokenizersBackend"), _) => {
            general(model, settings).map_err(|fault| unusable(path, fault))
        }
        (Some("LlamaTokenizer"), _) => Ok(llama(&model, settings)),
        (Some(_), _) => Err(settings.unknown_class(SENTENCEPIECE_FILE)),
    }
}

/// Each line of such a file has a token in Base64, and its rank.
fn is_tiktoken(bytes: &[u8]) -> bool {
    let line = bytes.split(|&byte| byte == b'\n').next().and_then(|line| str::from_utf8(line).ok());
    line.and_then(|line| line.trim_end().split_once(' ')).is_some_and(|(token, rank)| {
        token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte)) && rank.parse::<u32>().is_ok()
    })
}

fn llama(model: &Model, settings: &Settings) -> Parts {
    let prefixed = settings.flag("add_prefix_space").unwrap_or(true);
    let mut bpe = bpe(model, &Vec::from_iter(&model.pieces));
    bpe["byte_fallback"] = true.into();
    let mut pipeline = json!({
        "version": "1.0",
        "pre_tokenizer": metaspace(prefixed, settings.flag("legacy").unwrap_or(false)),
        "decoder": decoder(prefixed),
    });
    pipeline["model"] = bpe;
    let roles = [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")];
    let roles = roles.map(|(role, text)| (role, text.to_owned())).into();
    Parts { pipeline, roles, whole: of_kinds(model, &[CONTROL, USER_DEFINED]) }
}

fn general(mut model: Model, settings: &mut Settings) -> Result<Parts, String> {
    for (id, token) in &mut settings.listed {
        token.normalized &= !model.add_dummy_prefix;
        // The settings may give a placeholder its real text.
        if model.algorithm == BPE && *id < model.pieces.len() && model.pieces.iter().all(|it| it.text != token.content)
        {
            model.pieces[*id].text.clone_from(&token.content);
        }
    }
    let mut kept_whole = Vec::from_iter(of_kinds(&model, &[USER_DEFINED]).into_iter().map(|token| token.content));
    kept_whole.sort_by_key(|text| std::cmp::Reverse(text.chars().count()));

    let mut cutter = match model.algorithm {
        BPE => {
            let mut pieces = Vec::from_iter(model.pieces.iter().filter(|piece| piece.kind == NORMAL));
            // Adding 0 makes the two zeros equal.
            pieces.sort_by(|a, b| (b.score + 0.0).total_cmp(&(a.score + 0.0)));
            let mut bpe = bpe(&model, &pieces);
            (bpe["unk_token"], bpe["ignore_merges"]) =
                (json!(model.text(model.unknown_id)), json!(!kept_whole.is_empty()));
            bpe
        }
        UNIGRAM => {
            let scored = model.pieces.iter().map(|piece| json!([piece.text, f64::from(piece.score)]));
            json!({"type": "Unigram", "unk_id": model.unknown_id, "vocab": Value::from_iter(scored)})
        }
        _ => return Err("it cuts text into words or characters, and ftc knows BPE and unigram models".to_owned()),
    };
    cutter["byte_fallback"] = model.byte_fallback.into();

    let legacy = settings.flag("legacy").unwrap_or(true);
    let mut splitters = Vec::from_iter(model.add_dummy_prefix.then(|| metaspace(true, legacy)));
    if !kept_whole.is_empty() {
        let pattern = Vec::from_iter(kept_whole.iter().map(|text| literal(text))).join("|");
        splitters
            .push(json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}));
    }
    let mut pipeline = json!({
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": normalizers(&model, legacy)?},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": decoder(model.add_dummy_prefix),
    });
    pipeline["model"] = cutter;
    let roles = [("bos_token", model.bos_id), ("eos_token", model.eos_id), ("unk_token", model.unknown_id)];
    let roles = roles.into_iter().filter_map(|(role, id)| Some((role, model.text(id)?.to_owned()))).collect();
    Ok(Parts { pipeline, roles, whole: of_kinds(&model, &[CONTROL]) })
}

fn normalizers(model: &Model, legacy: bool) -> Result<Vec<Value>, String> {
    let mut steps = Vec::new();
    if !model.charsmap.is_empty() {
        let table = Some(model.charsmap).filter(|table| charsmap::is_plausible(table, table.len()));
        steps.push(json!(table.and_then(|table| Precompiled::from(table).ok()).ok_or(charsmap::DAMAGED)?));
    }
    let replacements = [
        (model.remove_extra_whitespaces, r"\A +| +\z", ""),
        (model.remove_extra_whitespaces, " {2,}", " "),
        (model.escape_whitespaces, " ", SPACE),
        // SentencePiece puts its space even before another, which `Metaspace` does not.
        (model.add_dummy_prefix && legacy, r"\A▁", "▁▁"),
    ];
    let wanted = replacements.into_iter().filter(|(wanted, ..)| *wanted);
    steps.extend(wanted.map(|(_, from, to)| json!({"type": "Replace", "pattern": {"Regex": from}, "content": to})));
    Ok(steps)
}

/// A model has no list of merges. Any two of `pieces` that make a third merge, in the order of that third.
fn bpe(model: &Model, pieces: &[&Piece]) -> Value {
    let mergeable: HashSet<&str> = pieces.iter().map(|piece| piece.text.as_str()).collect();
    let cuts = pieces.iter().flat_map(|piece| piece.text.char_indices().map(|(at, _)| piece.text.split_at(at)));
    let merges = cuts.filter(|(left, right)| mergeable.contains(left) && mergeable.contains(right));
    let mut bpe = json!({"type": "BPE", "fuse_unk": true});
    bpe["vocab"] = model.pieces.iter().map(|piece| piece.text.as_str()).zip(0u32..).collect();
    bpe["merges"] = merges.map(|pair| json!(pair)).collect();
    bpe
}

fn of_kinds(model: &Model, kinds: &[u64]) -> Vec<AddedToken> {
    let pieces = model.pieces.iter().filter(|piece| kinds.contains(&piece.kind));
    pieces.map(|piece| AddedToken::from(&piece.text, piece.kind == CONTROL).normalized(false)).collect()
}

/// Under `legacy`, the text after each added token gets a space too.
fn metaspace(prefixed: bool, legacy: bool) -> Value {
    let scheme = match (prefixed, legacy) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false})
}

fn decoder(prefixed: bool) -> Value {
    json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": usize::from(prefixed), "stop": 0},
    ]})
}

/// A regular expression for exactly this text.
fn literal(text: &str) -> String {
    text.chars()
        .flat_map(|letter| r"\.+*?()|[]{}^$".contains(letter).then_some('\\').into_iter().chain([letter]))
        .collect()
}
