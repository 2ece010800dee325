//! A model's tokenizer and chat template.

mod bounds;
mod charsmap;
mod chat;
mod convert;
mod dropped;
mod encode;
mod export;
mod gguf;
mod jinja;
mod json;
mod memory;
mod modelfile;
mod repeats;
mod source;
mod tools;
mod turns;
mod vocabulary;
mod windows;

use std::collections::BTreeMap;
use std::path::Path;

pub(crate) use chat::{Chat, ReplyPart, content, message};
use chat::{ChatTemplate, Marker};
pub(crate) use dropped::REASONING_KEYS;
use encode::untokenizable;
pub use encode::{Encoded, IGNORE};
pub use export::export;
use ftc_ir::job::DataRecipe;
use ftc_ir::{Diagnostic, Result};
use jinja::Jinja;
pub(crate) use jinja::TextTemplate;
pub(crate) use json::python_json;
pub use memory::memory_bound;
pub(crate) use repeats::repeats;
use tokenizers::{PostProcessorWrapper, Tokenizer};
pub use vocabulary::{NewRows, new_rows, special_rows};
use vocabulary::{Roles, Vocabulary};
pub(crate) use windows::WINDOW;

use crate::file_names::{GENERATION_CONFIG, OLDER_TEXT_FILES, TEXT_FILES, TOKENIZER_FILE};
use crate::files::{self, Object};
use crate::model::ModelFiles;
use crate::panics::tokenizing;

pub struct TextCodec {
    tokenizer: Tokenizer,
    /// What the tokenizer puts before every text: a BOS, or nothing.
    opening: Vec<u32>,
    bos: Option<u32>,
    eos: Option<u32>,
    stop_tokens: Vec<u32>,
    /// A fault in the model's own template is kept for the first chat, so that it does not stop plain text.
    template: Option<Result<ChatTemplate>>,
    tool_template: Option<Result<ChatTemplate>>,
}

impl TextCodec {
    /// As a job reads and writes text.
    pub fn of(model: &ModelFiles, root: &Path, recipe: &DataRecipe) -> Result<Self> {
        Self::with_arguments(model, root, recipe.chat_template.as_deref(), &recipe.template_arguments)
    }

    /// `chat_template` overrides the model's: Jinja text, the path of a `.jinja` file, a format's name, or `none`.
    pub fn load(model: &ModelFiles, root: &Path, chat_template: Option<&str>) -> Result<Self> {
        Self::with_arguments(model, root, chat_template, &BTreeMap::new())
    }

    fn with_arguments(
        model: &ModelFiles,
        root: &Path,
        chat_template: Option<&str>,
        arguments: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let (tokenizer, opening, mut special) = load_tokenizer(model)?;
        let config = model.language_settings()?;
        let mut special_id = |name: &str| {
            let named = special.iter().rfind(|(key, _)| key == name).and_then(|(_, text)| tokenizer.token_to_id(text));
            named.or_else(|| {
                let id = *token_ids(&config, &format!("{name}_id")).first()?;
                special.push((name.to_owned(), tokenizer.id_to_token(id)?));
                Some(id)
            })
        };
        let (bos, eos) = (special_id("bos_token"), special_id("eos_token"));

        let mut codec =
            Self { tokenizer, opening, bos, eos, stop_tokens: Vec::new(), template: None, tool_template: None };
        let sources = source::templates(model, root, chat_template)?;
        if let Some(unused) = arguments.keys().find(|name| !sources.iter().flatten().any(|it| it.contains(*name))) {
            let cause = format!("the job has no chat template that reads `{unused}`");
            return Err(Diagnostic::new(cause, "correct its name, or remove it").in_field("data.template_arguments"));
        }
        let compile = |source: String| {
            let jinja = Jinja::compile(&source::with_defaults(&source, arguments), &special)?;
            ChatTemplate::new(jinja, |text| codec.markers(text))
        };
        [codec.template, codec.tool_template] = sources.map(|source| source.map(compile));
        if let (Some(_), Some(Err(error))) = (chat_template, &codec.template) {
            return Err(error.clone().in_field("data.chat_template"));
        }

        let mut stops =
            [&config, &model.settings(GENERATION_CONFIG)?].map(|file| token_ids(file, "eos_token_id")).concat();
        stops.extend(eos.into_iter().chain(codec.end_of_turn()));
        stops.sort_unstable();
        stops.dedup();
        Ok(Self { stop_tokens: stops, ..codec })
    }

    /// The tokens that ask for a reply to `user`: through the chat template if there is one, else the bare text.
    pub fn prompt(&self, user: &str, system: Option<&str>) -> Result<Vec<u32>> {
        let ids = if self.has_template() && (system.is_some() || !self.is_formatted(user)) {
            let messages: Vec<_> =
                system.map(|text| message("system", text)).into_iter().chain([message("user", user)]).collect();
            self.asking(Chat { messages, ..Chat::default() })?
        } else {
            self.opened(&system.map_or(user.to_owned(), |system| format!("{system}\n\n{user}")))?
        };
        if ids.is_empty() {
            return Err(Diagnostic::new("the prompt has no tokens", "give some text for the model to continue"));
        }
        Ok(ids)
    }

    /// The tokens that ask for the next reply in a conversation, whose messages each have a role and a text.
    pub fn conversation(&self, messages: &[(&str, String)]) -> Result<Vec<u32>> {
        self.asking(Chat {
            messages: messages.iter().map(|(role, text)| message(role, text)).collect(),
            ..Chat::default()
        })
    }

    pub(crate) fn asking(&self, mut chat: Chat) -> Result<Vec<u32>> {
        let template = self.template(chat.tools.is_some())?;
        self.fit_tools(&mut chat)?;
        self.templated(&template.ask(chat)?)
    }

    /// The tokens that end a reply.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        tokenizing(|| self.tokenizer.decode(ids, true)).map_err(untokenizable)
    }

    /// The text of `ids`, without special tokens other than those in `kept`.
    pub fn decode_keeping(&self, ids: &[u32], kept: &[String]) -> Result<String> {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let is_shown = |id: &u32| added.get(id).is_none_or(|token| !token.special || kept.contains(&token.content));
        self.decode_verbatim(&Vec::from_iter(ids.iter().copied().filter(is_shown)))
    }

    /// The text of `ids`, special tokens included.
    pub fn decode_verbatim(&self, ids: &[u32]) -> Result<String> {
        tokenizing(|| self.tokenizer.decode(ids, false)).map_err(untokenizable)
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// Whether `prompt` has been through the chat template already.
    pub(crate) fn is_formatted(&self, prompt: &str) -> bool {
        self.template(false).is_ok_and(|template| template.has_formatted(prompt))
    }

    /// `reply` without the end of turn, or the EOS, that its author has put after it.
    pub(crate) fn without_ending<'a>(&self, reply: &'a str) -> &'a str {
        let endings = [self.end_of_turn(), self.eos].into_iter().flatten().filter_map(|id| self.marker(id));
        endings.filter_map(|ending| reply.trim_end().strip_suffix(ending)).next().unwrap_or(reply)
    }

    /// The token that the chat template ends a reply with, if it writes one.
    pub(crate) fn end_of_turn(&self) -> Option<u32> {
        self.template.as_ref()?.as_ref().ok()?.end_of_turn
    }

    fn template(&self, for_tools: bool) -> Result<&ChatTemplate> {
        match self.tool_template.as_ref().filter(|_| for_tools).or(self.template.as_ref()) {
            Some(template) => template.as_ref().map_err(Clone::clone),
            None => Err(Diagnostic::new(
                "messages need a chat template, and the job has none",
                "set `data.chat_template` (to \"chatml\", say), or use the model's instruction-tuned version",
            )),
        }
    }

    /// The text of an added token, other than the runs of white space that some vocabularies add.
    fn marker(&self, id: u32) -> Option<&str> {
        let token = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        Some(token.content.as_str()).filter(|text| !text.trim().is_empty())
    }

    fn markers(&self, text: &str) -> Result<Vec<Marker>> {
        let encoding = tokenizing(|| self.tokenizer.encode(text, false)).map_err(untokenizable)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        // The unknown token is an added one too, but stands for other text than its own.
        let written = |id| self.marker(id).filter(|marker| text.contains(marker)).map(str::to_owned);
        Ok(tokens.filter_map(|(&id, &(_, end))| Some(Marker { id, text: written(id)?, end })).collect())
    }
}

/// Checks that `chat_template` gives or names valid Jinja. Records may never use it, but the export does.
pub(crate) fn check_template(root: &Path, chat_template: &str) -> Result<()> {
    if source::is_none(chat_template) {
        return Ok(());
    }
    let source = source::from_setting(root, chat_template)?;
    Jinja::compile(&source, &[]).map(drop).map_err(|error| error.in_field("data.chat_template"))
}

/// Of all that decides how text becomes tokens, but for `config.json`.
pub(crate) fn fingerprint(model: &ModelFiles, root: &Path, chat_template: Option<&str>) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    let older = if model.file(TOKENIZER_FILE)?.is_some() { &[][..] } else { &OLDER_TEXT_FILES };
    for name in TEXT_FILES.iter().chain(older) {
        if let Some(path) = model.file(name)? {
            hasher.update(name.as_bytes()).update(files::hash_file(&path)?.as_bytes());
        }
    }
    hasher.update(serde_json::json!((&model.added_tokens, &model.roles)).to_string().as_bytes());
    if let Some(setting) = chat_template.filter(|setting| !source::is_none(setting)) {
        hasher.update(source::from_setting(root, setting)?.as_bytes());
    }
    Ok(files::fingerprint(hasher.finalize()))
}

/// The tokenizer, set to change no text's length, the tokens that it would have put before each, and its roles.
fn load_tokenizer(model: &ModelFiles) -> Result<(Tokenizer, Vec<u32>, Roles)> {
    let Vocabulary { mut tokenizer, roles, .. } = vocabulary::read(model)?.ok_or_else(|| {
        let remedy = "text needs a tokenizer: that file, a tokenizer.model, or vocab.json with merges.txt. \
                      Records of `input_ids` need none";
        model.lacks(TOKENIZER_FILE, remedy)
    })?;
    vocabulary::add(&mut tokenizer, &model.special_tokens())?;
    tokenizer.with_padding(None).with_truncation(None).map_err(untokenizable)?;
    let sample = tokenizing(|| tokenizer.encode("a", true)).map_err(untokenizable)?;
    let added = sample.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
    let opening = sample.get_ids()[..added].to_vec();
    // Beside adding tokens, a post-processor may trim white space from their offsets.
    tokenizer.with_post_processor(None::<PostProcessorWrapper>);
    Ok((tokenizer, opening, roles))
}

fn unusable(path: &Path, fault: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::new(format!("{} is not a usable tokenizer: {fault}", path.display()), "copy or download it again")
}

/// The id, or the list of them, under `key`.
fn token_ids(settings: &Object, key: &str) -> Vec<u32> {
    let values = settings.get(key).map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    values.unwrap_or_default().iter().filter_map(|value| value.as_u64()?.try_into().ok()).collect()
}
