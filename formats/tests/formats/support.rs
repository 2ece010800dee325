//! A folder with a tiny model, whose tokenizer has a token for each byte and a few merges.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use ftc_formats::data::{self, Dataset, Encoded, IGNORE};
use ftc_formats::model::ModelFiles;
use ftc_formats::tensors::TensorWriter;
use ftc_formats::text::TextCodec;
use ftc_ir::dialect::Dialect;
use ftc_ir::job::{DataRecipe, EvalRecords, Overlong, PromptFormat, TextFiles, TrainOn};
use ftc_ir::{DType, Result};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub static USUAL: std::sync::LazyLock<Dialect> = std::sync::LazyLock::new(Dialect::default);

pub const VOCABULARY: usize = 300;
/// The special tokens, from id 0.
const SPECIAL: [&str; 7] = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|eom|>", "<|bom|>"];
pub const BOS: u32 = 0;
pub const EOS: u32 = 1;

pub struct Folder(TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With a model in `base` whose tokenizer adds a BOS, pads with its EOS, and has no template.
    pub fn new() -> Self {
        let folder = Self::empty();
        folder.write("base/config.json", "{}");
        folder.write("base/tokenizer.json", tokenizer().to_string());
        folder.set_template(Value::Null);
        folder
    }

    pub fn set_template(&self, template: Value) {
        let settings = json!({
            "bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": "</s>", "chat_template": template,
        });
        self.write("base/tokenizer_config.json", settings.to_string());
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    pub fn write_records(&self, name: &str, records: &[Value]) {
        self.write(name, records.iter().map(|record| format!("{record}\n")).collect::<String>());
    }

    pub fn write_vector(&self, name: &str, tensor: &str, values: &[f32]) {
        self.write(name, "");
        let mut writer = TensorWriter::create(&self.path(name), &[(tensor, [values.len()], DType::F32)]).unwrap();
        writer.write(bytemuck::cast_slice(values)).unwrap();
        writer.finish().unwrap();
    }

    pub fn model(&self) -> ModelFiles {
        ModelFiles::locate(self.root(), "base", None).unwrap()
    }

    pub fn codec(&self, template: Option<&str>) -> TextCodec {
        TextCodec::load(&self.model(), self.root(), template).unwrap()
    }

    pub fn encode_file(&self, recipe: &DataRecipe) -> Result<Vec<Encoded>> {
        let mut all = Vec::new();
        data::encode(self.root(), recipe, &self.model(), Some(VOCABULARY), &|_| (), &mut |record| {
            all.extend(record.into_iter().map(|(encoded, _)| encoded));
            Ok(())
        })?;
        Ok(all)
    }

    pub fn encode(&self, recipe: &DataRecipe, record: Value) -> Result<Encoded> {
        self.write_records("data.jsonl", &[record]);
        Ok(self.encode_file(recipe)?.remove(0))
    }

    /// A record's sequences as text, with each run of trained tokens between « and », and " | " between two.
    pub fn marked(&self, recipe: &DataRecipe, record: Value) -> String {
        self.write_records("data.jsonl", &[record]);
        Vec::from_iter(self.encode_file(recipe).unwrap().into_iter().map(|it| self.mark(it))).join(" | ")
    }

    fn mark(&self, Encoded { ids, labels }: Encoded) -> String {
        let codec = self.codec(None);
        let tokens: Vec<_> = ids.into_iter().zip(labels).collect();
        let mark = |run: &[(u32, u32)]| {
            assert!(run.iter().all(|&(id, label)| label == id || label == IGNORE));
            let text = codec.decode_verbatim(&run.iter().map(|&(id, _)| id).collect::<Vec<_>>()).unwrap();
            if run[0].1 == IGNORE { text } else { format!("«{text}»") }
        };
        tokens.chunk_by(|left, right| (left.1 == IGNORE) == (right.1 == IGNORE)).map(mark).collect()
    }

    pub fn prepare(&self, recipe: &DataRecipe) -> Result<Dataset> {
        Dataset::prepare(self.root(), recipe, &self.model(), VOCABULARY, &self.path("cache"), &|_| ())
    }
}

/// A file that PyTorch or transformers wrote.
pub fn fixture(name: &str) -> Vec<u8> {
    fs::read(fixture_path(name)).unwrap()
}

pub fn fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// It asks for truncation and padding, which must not happen.
pub fn tokenizer() -> Value {
    let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    alphabet.sort();
    let merges = [["a", "b"], ["Ġ", "Y"]];
    let tokens = SPECIAL.map(String::from).into_iter().chain(alphabet).chain(merges.map(|pair| pair.concat()));
    let added = |(content, id): (&str, u32)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 64}, "direction": "Left", "pad_id": EOS, "pad_type_id": 0, "pad_token": "</s>",
        },
        "added_tokens": SPECIAL.into_iter().zip(0..).map(added).collect::<Vec<_>>(),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "post_processor": {"type": "Sequence", "processors": [bytes, {
            "type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        }]},
        "model": {"type": "BPE", "vocab": tokens.zip(0..).collect::<BTreeMap<_, u32>>(), "merges": merges},
    })
}

pub fn recipe() -> DataRecipe {
    DataRecipe {
        sources: vec!["data.jsonl".into()],
        config: None,
        split: "train".into(),
        eval: EvalRecords::None,
        eval_split: None,
        columns: BTreeMap::new(),
        format: BTreeMap::new(),
        ignore: Vec::new(),
        min_len: 0,
        deduplicate: false,
        encoding: None,
        text_files: TextFiles::Whole,
        drop_system: false,
        max_len: 512,
        whole_up_to: None,
        overlong: Overlong::Truncate,
        packing: false,
        train_on: TrainOn::Response,
        chat_template: None,
        template_arguments: BTreeMap::new(),
        prompt_format: PromptFormat::Auto,
        responses: Default::default(),
    }
}

pub fn with_template(template: &str) -> DataRecipe {
    DataRecipe { chat_template: Some(template.into()), ..recipe() }
}

/// A chat of alternating turns, from the user's.
pub fn chat(turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages: Vec<_> = roles.zip(turns).map(|(role, content)| json!({"role": role, "content": content})).collect();
    json!({"messages": messages})
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in:\n{message}");
}
