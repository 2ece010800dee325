//! GGUF files, in the real llama.cpp.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::families::job;
use crate::support::{Folder, Output, Random, VOCABULARY, model, read_tensors, repository, write_tensors};

const PROMPT: &str = "the cat sat on a mat and the dog ate";
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}\
                        {% if add_generation_prompt %}<assistant>{% endif %}";
const SPECIALS: [&str; 7] = ["<unk>", "<s>", "</s>", "<system>", "<user>", "<assistant>", "<end>"];

/// The folder of llama.cpp's programs.
pub fn llama_cpp() -> PathBuf {
    let installed = Output::of(Command::new(repository().join("scripts/install-llama-cpp")).output().unwrap());
    installed.succeeded().stdout.trim_end().into()
}

fn llama(folder: &Folder, program: &str, arguments: &[&str]) -> String {
    let output = folder.command(llama_cpp().join(program)).args(["-m", "model.gguf"]).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Letters and a few merges, as SentencePiece has them or as GPT-2 does. Some of the model's rows have no token.
fn write_tokenizer(folder: &Folder, is_sentencepiece: bool) {
    let (space, line_end) = if is_sentencepiece { ("▁", "<0x0A>") } else { ("Ġ", "Ċ") };
    let merges = [["a", "t"], ["h", "e"], [space, "t"], ["t", "he"], [space, "a"], [space, "at"]];
    let plain = [space, line_end].map(String::from).into_iter().chain(('a'..='z').map(String::from));
    let tokens = SPECIALS.map(String::from).into_iter().chain(plain).chain(merges.map(|pair| pair.concat()));
    let added = SPECIALS.into_iter().zip(0..).map(|(content, id)| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let splitter = match is_sentencepiece {
        true => json!({"type": "Metaspace", "replacement": space, "prepend_scheme": "first", "split": false}),
        false => json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true}),
    };
    let model = json!({"type": "BPE", "vocab": Value::from_iter(tokens.zip(0..)), "merges": merges, "byte_fallback": is_sentencepiece});
    let mut tokenizer = json!({"added_tokens": Value::from_iter(added), "pre_tokenizer": splitter, "decoder": splitter, "model": model});
    if is_sentencepiece {
        let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let bos = json!({"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}});
        tokenizer["post_processor"] =
            json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": bos});
    }
    folder.write("model/tokenizer.json", tokenizer.to_string());
    let settings = json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE});
    folder.write("model/tokenizer_config.json", settings.to_string());
}

/// A tiny Llama of six layers, made into another family.
fn family_job(changes: &Value) -> Folder {
    let (folder, family) = (Folder::empty(), changes["model_type"].as_str().unwrap());
    let mut config = json!({"head_dim": 8, "pad_token_id": 0, "eos_token_id": 2, "tie_word_embeddings": false});
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    model::write_sized(&folder, [32, 56, 6], &config);
    let (file, mut random) = (folder.path("model/model.safetensors"), Random(7));
    let mut tensors = read_tensors(&file);
    let head_norms = [("self_attn.q_norm.weight", 8), ("self_attn.k_norm.weight", 8)];
    let vectors = match family {
        "qwen2" => vec![("self_attn.q_proj.bias", 32), ("self_attn.k_proj.bias", 16), ("self_attn.v_proj.bias", 16)],
        "qwen3" => head_norms.into(),
        "gemma3_text" => {
            [head_norms, [("pre_feedforward_layernorm.weight", 32), ("post_feedforward_layernorm.weight", 32)]].concat()
        }
        _ => Vec::new(),
    };
    for layer in (0..6).map(|layer| format!("model.layers.{layer}")) {
        for (name, width) in &vectors {
            tensors.insert(format!("{layer}.{name}"), (vec![*width], (0..*width).map(|_| random.signed()).collect()));
        }
        let fused: [(&str, &[&str]); 2] = [
            ("self_attn.qkv", &["self_attn.q", "self_attn.k", "self_attn.v"]),
            ("mlp.gate_up", &["mlp.gate", "mlp.up"]),
        ];
        for (whole, parts) in fused.into_iter().filter(|_| family == "phi3") {
            let values = Vec::from_iter(
                parts.iter().flat_map(|part| tensors.remove(&format!("{layer}.{part}_proj.weight")).unwrap().1),
            );
            tensors.insert(format!("{layer}.{whole}_proj.weight"), (vec![values.len() / 32, 32], values));
        }
    }
    write_tensors(&file, &tensors);
    write_tokenizer(&folder, matches!(family, "mistral" | "gemma3_text" | "phi3"));
    folder.write_records(&[json!({"prompt": PROMPT, "completion": "he"})]);
    folder
}

/// Checks a chat's tokens. Gives how far llama.cpp's log-probabilities after the prompt are from those of the model that trained, for a few tokens.
fn gap(folder: &Folder, kind: &str) -> f64 {
    let ids = &folder.json(&["data", "job.ron", "--json"])["input_ids"];
    let prompt = ids.as_array().unwrap().split_inclusive(|id| id == 5).next().unwrap();
    folder.ftc(&["merge", "job.ron", "-o", "model.gguf", "--gguf", kind, "--overwrite"]).succeeded();
    let adds_bos = folder.read_json("model/tokenizer.json")["post_processor"].is_object();
    let text = format!("{}<user>{PROMPT}<end><assistant>", if adds_bos { "" } else { "<s>" });
    let tokenized = llama(folder, "llama-tokenize", &["-p", &text, "--ids"]);
    assert_eq!(tokenized.parse::<Value>().unwrap(), json!(prompt));

    llama(
        folder,
        "llama-debug",
        &["-p", PROMPT, "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--save-logits"],
    );
    let bytes = fs::read(folder.path("data/llamacpp-model-tokens.bin")).unwrap();
    let prompt = &Vec::from_iter(bytes.as_chunks().0.iter().map(|bytes| json!(u32::from_le_bytes(*bytes))))[..];
    let bytes = fs::read(folder.path("data/llamacpp-model.bin")).unwrap();
    let logits = Vec::from_iter(bytes.as_chunks().0.iter().map(|bytes| f64::from(f32::from_le_bytes(*bytes))));
    assert_eq!(logits.len(), VOCABULARY);
    let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    let own = |token: usize| {
        let labels = [vec![-100; prompt.len()], vec![token as i64]].concat();
        folder.write(
            "next.jsonl",
            json!({"input_ids": ([prompt, &[json!(token)]].concat()), "labels": labels}).to_string(),
        );
        -folder.json(&["eval", "job.ron", "--set", "data.eval_source=next.jsonl"])["loss"].as_f64().unwrap()
    };
    [9, 20, 31].map(|token| (logits[token] - total - own(token)).abs()).into_iter().fold(0.0, f64::max)
}

#[test]
fn llama_cpp_computes_the_model_that_was_trained_in_every_family() {
    let llama3 = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16});
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16});
    let long = json!({"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 9.0]});
    let families = [
        json!({"model_type": "llama", "rope_scaling": llama3, "tie_word_embeddings": true}),
        json!({"model_type": "mistral", "rope_theta": 100.0, "sliding_window": null}),
        json!({"model_type": "qwen2", "rope_scaling": yarn}),
        json!({"model_type": "qwen3", "rope_theta": 50.0}),
        json!({"model_type": "gemma3_text", "sliding_window": 5, "query_pre_attn_scalar": 8, "rope_theta": 100.0,
            "rope_local_base_freq": 10.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        json!({"model_type": "phi3", "rope_scaling": long, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 16}),
        json!({"model_type": "smollm3", "rope_theta": 100.0}),
    ];
    for changes in families {
        let folder = family_job(&changes);
        folder.train("job", &["train.steps: 2"]);
        let gap = gap(&folder, "f16");
        assert!(gap < 0.02, "{gap} for {changes}");
    }
}

#[test]
fn each_type_gives_the_taught_reply_and_stops() {
    let folder = family_job(&json!({"model_type": "llama"}));
    folder.write_records(&[json!({"prompt": "hat", "completion": "the<new> cat"})]);
    folder.train("job", &[r#"model.add_tokens: ["<new>"]"#, "train.steps: 80", "train.optimizer: AdamW(lr: 0.01)"]);
    for kind in ["f16", "bf16", "q8_0"] {
        folder.ftc(&["merge", "job.ron", "-o", "model.gguf", "--gguf", kind, "--overwrite"]).succeeded();
        // `llama-completion` prints through a logging thread, and can exit before that has written the reply.
        let arguments = ["-st", "-p", "hat", "--temp", "0", "-n", "20", "-t", "1", "--simple-io"];
        let shown = llama(&folder, "llama-cli", &arguments);
        assert!(shown.contains("> hat\n\nthe<new> cat\n\n[ Prompt:"), "{kind}: {shown}");
    }
    let modelfile = fs::read_to_string(folder.path("Modelfile")).unwrap();
    crate::support::snapshot("modelfile", &modelfile);
}

#[test]
fn no_file_of_the_user_s_is_replaced() {
    let folder = family_job(&json!({"model_type": "llama"}));
    folder.train("job", &[]);
    let merge = |name, flags: &[&str]| folder.ftc(&[&["merge", "job.ron", "-o", name], flags].concat());
    assert!(merge("a.gguf", &[]).refusal().contains("--gguf f16"));
    folder.write("mine.gguf", "mine");
    assert!(merge("mine.gguf", &["--gguf", "f16", "--overwrite"]).refusal().contains("no GGUF file to replace"));

    merge("ship/a.gguf", &["--gguf", "f16"]).succeeded();
    assert!(merge("ship/a.gguf", &["--gguf", "f16"]).refusal().contains("--overwrite"));
    let edited = fs::read_to_string(folder.path("ship/Modelfile")).unwrap() + "PARAMETER temperature 0\n";
    folder.write("ship/Modelfile", &edited);
    merge("ship/a.gguf", &["--gguf", "q8_0", "--overwrite"]).succeeded();
    assert_eq!(folder.list("ship"), ["Modelfile", "a.Modelfile", "a.gguf"]);
    assert_eq!(fs::read_to_string(folder.path("ship/Modelfile")).unwrap(), edited);
}

#[test]
fn a_model_that_llama_cpp_would_compute_otherwise_is_refused_with_the_converter_s_command() {
    let cases = [
        (job("gpt2-full", &json!({})), "family `gpt2`"),
        (family_job(&json!({"model_type": "llama", "hidden_act": "gelu"})), "another activation"),
        (family_job(&json!({"model_type": "smollm3", "no_rope_layer_interval": 2})), "no_rope_layers"),
        (family_job(&json!({"model_type": "gemma3_text", "query_pre_attn_scalar": 3})), "query_pre_attn_scalar"),
    ];
    for (folder, cause) in cases {
        folder.train("job", &["train.steps: 1"]);
        let error = folder.ftc(&["merge", "job.ron", "-o", "model.gguf", "--gguf", "f16"]).refusal();
        assert!(error.contains(cause) && error.contains("convert_hf_to_gguf.py merged"), "{error}");
        assert!(!folder.list("").iter().any(|name| name.contains("gguf")));
    }
}
