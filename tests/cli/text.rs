//! From chats to a model that replies as it was taught.

use serde_json::{Value, json};

use crate::families::job;
use crate::support::{Folder, snapshot};

/// Gives the model a tokenizer of whole words: these special ones, then a few plain ones.
pub fn write_tokenizer(folder: &Folder, specials: &[&str]) {
    let words = [specials, &["?", "hello", "bye", "ahoy", "matey", "fair", "winds"]].concat();
    let special = |id: usize| json!({"id": id, "content": words[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let vocabulary: serde_json::Map<_, _> =
        words.iter().enumerate().map(|(id, word)| (word.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter((0..specials.len()).map(special)),
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    });
    folder.write("model/tokenizer.json", tokenizer.to_string());
}

/// A Jamba with the special tokens of its chat format, and `count` ShareGPT chats, each under `key`.
pub fn chat_job_of_jamba(key: &str, count: usize) -> Folder {
    let folder = job("jamba-full", &json!({}));
    write_tokenizer(&folder, &["<end>", "<start>", "<|bom|>", "<|eom|>", "<|system|>", "<|user|>", "<|assistant|>"]);
    folder.write("model/tokenizer_config.json", json!({"bos_token": "<start>", "eos_token": "<end>"}).to_string());
    let chat = |number: usize| {
        let (prompt, reply) = [("hello", "ahoy matey "), ("bye", "fair winds ")][number % 2];
        let turns = [("system", "hello"), ("human", prompt), ("gpt", &reply.repeat(1 + number % 3))];
        json!({key: turns.map(|(from, value)| json!({"from": from, "value": value}))})
    };
    folder.write_records(&Vec::from_iter((0..count).map(chat)));
    folder
}

/// A job whose model has such a tokenizer and a chat template, and whose pad token is its EOS.
pub fn chat_job() -> Folder {
    let folder = Folder::with_job(0);
    write_tokenizer(&folder, &["<end>", "<user>", "<assistant>"]);
    let template = "{% for m in messages %}<{{ m.role }}> {{ m.content }}<end> {% endfor %}\
                    {% if add_generation_prompt %}<assistant> {% endif %}";
    folder.write(
        "model/tokenizer_config.json",
        json!({"eos_token": "<end>", "pad_token": "<end>", "chat_template": template}).to_string(),
    );
    let chat = |(user, reply)| json!({"messages": [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]});
    folder.write_records(&[("hello", "ahoy matey"), ("bye", "fair winds")].map(chat));
    folder
}

#[test]
fn data_shows_what_is_trained() {
    let folder = chat_job();
    let spec = folder.write_spec("job", &[]);
    let lines = folder.ftc(&["data", &spec, "--json"]).succeeded().stdout;
    let first: Value = serde_json::from_str(lines.lines().next().unwrap()).unwrap();
    assert_eq!(first, json!({"input_ids": [1, 4, 0, 2, 6, 7, 0], "labels": [-100, -100, -100, -100, 6, 7, 0]}));
    snapshot("data-chat", &folder.ftc(&["data", &spec]).succeeded().stdout);
}

#[test]
fn data_names_the_records_that_it_leaves_out() {
    let folder = Folder::with_job(0);
    folder.write_records(&[json!({"input_ids": [1, 2]}), json!({"input_ids": [1, 2, 3, 4]})]);
    let spec = folder.write_spec("job", &["data.max_len: 3", "data.overlong: Drop"]);
    let output = folder.ftc(&["data", &spec, "--json"]).succeeded();
    assert_eq!(output.stdout.lines().count(), 1);
    assert!(
        ["1 record dropped", "records.jsonl:2"].iter().all(|part| output.stderr.contains(part)),
        "{}",
        output.stderr
    );
}

#[test]
fn the_trained_model_gives_its_replies_and_stops() {
    let common = [
        "precision: Bf16",
        "train.steps: 40",
        "train.micro_batch: 2",
        "train.optimizer: AdamW(lr: 0.01)",
        r#"output.samples: ["hello"]"#,
    ];
    for method in [&["quantize: Nf4()"][..], &["adapter: Full", "target.ranks: 2", "sharding.strategy: Full"]] {
        let folder = chat_job();
        folder.ftc(&["compile", &folder.write_spec("job", &[&common[..], method].concat())]).succeeded();
        let generate = |flags: &[&str]| folder.ftc(&[&["generate", "job.plan", "--max-tokens", "8"], flags].concat());
        assert!(generate(&["--prompt", "hello"]).refusal().contains("ftc run"));

        let samples = folder.ftc(&["run", "job.plan"]).succeeded().stdout;
        assert!(
            samples.ends_with("after training: hello\n    ahoy matey\n")
                && samples.matches("ahoy matey\n").count() == 1,
            "{samples}"
        );
        assert_eq!(generate(&["--prompt", "bye"]).succeeded().stdout, "fair winds\n");
        assert_ne!(generate(&["--prompt", "bye", "--base"]).succeeded().stdout, "fair winds\n");
    }
}
