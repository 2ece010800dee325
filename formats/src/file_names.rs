//! What `transformers` and PEFT call the small files of a model's folder.

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const SETTINGS_FILE: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
pub const TEMPLATE_FILE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
pub const TEXT_FILES: [&str; 5] =
    [TOKENIZER_FILE, SETTINGS_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE];

pub const ADDED_TOKENS_FILE: &str = "added_tokens.json";
pub const MERGES_FILE: &str = "merges.txt";
pub const SENTENCEPIECE_FILE: &str = "tokenizer.model";
pub const VOCABULARY_FILE: &str = "vocab.json";
/// What stands for `tokenizer.json` in a model that has none.
pub const OLDER_TEXT_FILES: [&str; 4] = [ADDED_TOKENS_FILE, MERGES_FILE, SENTENCEPIECE_FILE, VOCABULARY_FILE];

/// All that a tokenizer and its chat templates may be read from.
pub fn text_files() -> impl Iterator<Item = &'static str> {
    TEXT_FILES.into_iter().chain(OLDER_TEXT_FILES)
}

/// Where a multimodal model's processor kept its chat template before there was a [`TEMPLATE_FILE`].
pub const PROCESSOR_TEMPLATE_FILE: &str = "chat_template.json";
/// How a multimodal model prepares images, videos and sound.
pub const PROCESSOR_FILES: [&str; 4] =
    ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json", PROCESSOR_TEMPLATE_FILE];
