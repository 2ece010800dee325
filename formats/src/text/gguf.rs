//! A tokenizer in llama.cpp's terms. It has tokenizers of its own, and a file picks one by name.

use std::collections::HashMap;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::{TextCodec, source};
use crate::gguf::Metadata;
use crate::model::ModelFiles;

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACE: char = '▁';

#[derive(Clone, Copy)]
enum Kind {
    Normal = 1,
    Unknown = 2,
    /// Never shown in a reply.
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

fn refusal() -> Diagnostic {
    Diagnostic::new(
        "ftc knows no tokenizer of llama.cpp's that splits text as this model's does",
        "merge into a folder with `ftc merge JOB -o merged`, then run llama.cpp's `python convert_hf_to_gguf.py merged`",
    )
}

/// llama.cpp's name for the way that a byte-level tokenizer splits text into words.
fn splitter(tokenizer: &Value) -> Option<&'static str> {
    let own = &tokenizer["pre_tokenizer"];
    let steps = own["pretokenizers"].as_array().map_or(std::slice::from_ref(own), Vec::as_slice);
    let (bytes, before) = steps.split_last().filter(|(last, _)| last["type"] == "ByteLevel")?;
    let (lead, upper, lower) =
        (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let rest = |digits, ends| format!(r"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{ends}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
    let plain = |digits| format!(r"{CONTRACTIONS}|{lead}\p{{L}}+{}", rest(digits, ""));
    let cased =
        |end: &str, digits| format!("{lead}{upper}*{lower}+{end}|{lead}{upper}+{lower}*{end}{}", rest(digits, "/"));
    let patterns = [
        (plain("{1,3}"), if tokenizer["model"]["ignore_merges"] == true { "llama-bpe" } else { "dbrx" }),
        (plain(""), "qwen2"),
        (cased("", ""), "tekken"),
        (cased(&format!("{CONTRACTIONS}?"), "{1,3}"), "gpt-4o"),
    ];
    match (before, bytes["use_regex"] != false) {
        _ if bytes["add_prefix_space"] == true => None,
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["individual_digits"] == true => Some("smollm"),
        ([split], false) => patterns.into_iter().find(|(it, _)| split["pattern"]["Regex"] == *it).map(|(_, name)| name),
        _ => None,
    }
}

fn merges(tokenizer: &Value) -> impl Iterator<Item = (&str, &str)> {
    let pairs = tokenizer["model"]["merges"].as_array().into_iter().flatten();
    pairs.filter_map(|pair| pair[0].as_str().zip(pair[1].as_str()))
}

impl TextCodec {
    /// Adds the tokenizer, for an embedding of `rows`, and `model`'s chat templates. `taught` are the tokens that the
    /// job added, and `chats` says whether it trained on the template's texts.
    pub fn describe_for_gguf(
        &self,
        model: &ModelFiles,
        (rows, taught, chats): (usize, &[String], bool),
        metadata: &mut Metadata,
    ) -> Result<()> {
        let json = serde_json::to_value(&self.tokenizer).map_err(Diagnostic::bug)?;
        let added = self.tokenizer.get_added_tokens_decoder();
        let is_pieces = json["model"]["byte_fallback"] == true && self.tokenizer.token_to_id("<0x0A>").is_some();
        let unknown = json["model"]["unk_token"].as_str().and_then(|text| self.tokenizer.token_to_id(text));
        let token = |id: u32| {
            let Some(text) = self.tokenizer.id_to_token(id) else { return (format!("[PAD{id}]"), Kind::Unused) };
            let kind = match added.get(&id) {
                _ if is_pieces && unknown == Some(id) => Kind::Unknown,
                _ if self.stop_tokens.contains(&id) => Kind::Control,
                Some(own) if own.special && !taught.contains(&text) => Kind::Control,
                Some(_) => Kind::UserDefined,
                None if is_pieces && text.len() == 6 && text.starts_with("<0x") => Kind::Byte,
                None => Kind::Normal,
            };
            (text, kind)
        };
        let tokens = Vec::from_iter((0..rows as u32).map(token));
        metadata.set_all("tokenizer.ggml.tokens", tokens.iter().map(|(text, _)| text.as_str()));
        metadata.set_all("tokenizer.ggml.token_type", tokens.iter().map(|(_, kind)| *kind as i32));

        if json["model"]["type"] != "BPE" {
            return Err(refusal());
        } else if is_pieces {
            // llama.cpp joins the neighbours whose piece scores highest, which is the earliest merge.
            let mut ranks = HashMap::new();
            merges(&json)
                .enumerate()
                .for_each(|(rank, (left, right))| _ = ranks.entry([left, right].concat()).or_insert(rank));
            let score = |(text, _): &(String, Kind)| ranks.get(text).map_or(-1e9, |rank| -(*rank as f32));
            metadata.set("tokenizer.ggml.model", "llama");
            metadata.set_all("tokenizer.ggml.scores", tokens.iter().map(score));
            metadata.set("tokenizer.ggml.add_space_prefix", self.starts_with_space(chats)?);
            // Only by this name does it drop the white space after a special token, and it then needs these.
            let has = |text| self.tokenizer.token_to_id(text).is_some();
            if added.values().any(|token| token.rstrip)
                && ["<unk>", "<s>", "</s>", "<|endoftext|>"].into_iter().all(has)
            {
                metadata.set("general.name", "phi3");
            }
        } else {
            let pairs = Vec::from_iter(merges(&json).map(|(left, right)| format!("{left} {right}")));
            metadata.set("tokenizer.ggml.model", "gpt2");
            metadata.set("tokenizer.ggml.pre", splitter(&json).ok_or_else(refusal)?);
            metadata.set_all("tokenizer.ggml.merges", pairs.iter().map(String::as_str));
        }

        // It stops at these three, and at some that it knows by their text.
        let others = self.stop_tokens.iter().copied().filter(|id| Some(*id) != self.end_of_turn());
        let stops = self.end_of_turn().into_iter().chain(others).filter(|id| Some(*id) != self.eos);
        let named = [("bos", self.bos.or(self.eos)), ("eos", self.eos), ("unknown", unknown)];
        let named = named.into_iter().filter_map(|(name, id)| Some((name, id?)));
        for (name, id) in named.chain(["eot", "eom"].into_iter().zip(stops)).filter(|(_, id)| (*id as usize) < rows) {
            metadata.set(&format!("tokenizer.ggml.{name}_token_id"), id as usize);
        }
        metadata.set("tokenizer.ggml.add_bos_token", self.adds_bos(chats)?);
        metadata.set("tokenizer.ggml.add_eos_token", false);
        let templates = source::templates(model, "".as_ref(), None)?;
        for (key, source) in ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"].into_iter().zip(templates)
        {
            source.inspect(|source| metadata.set(key, source.as_str()));
        }
        Ok(())
    }

    /// Whether llama.cpp is to add a BOS: if the tokenizer does, unless the chats that trained had none.
    pub(super) fn adds_bos(&self, chats: bool) -> Result<bool> {
        let is_opened = |ids: &[u32]| self.bos.is_some() && ids.first().copied() == self.bos;
        Ok(is_opened(&self.opening) && (!chats || is_opened(&self.prompt("a", None)?)))
    }

    /// llama.cpp puts its space at the start of a text and after each special token alike. A chat's texts follow those.
    fn starts_with_space(&self, chats: bool) -> Result<bool> {
        let before = self.eos.filter(|_| chats).and_then(|id| self.marker(id)).unwrap_or_default();
        let pieces = self.ids(&format!("{before}a"))?.into_iter().filter_map(|id| self.tokenizer.id_to_token(id));
        Ok(pieces.collect::<String>().contains(SPACE))
    }
}
