//! Jobs that grow the vocabulary. The fixtures compare their arithmetic with PEFT's.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, Run, VOCABULARY, read_tensors, repository};

pub const ADD: &str = r#"model.add_tokens: ["<new>", "<newer>"]"#;
pub const WIDTH: usize = 32;
pub const EMBEDDING_ROWS: &str = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta";

/// Gives the model a tokenizer of `size` whole words, with no pad token.
pub fn write_tokenizer(folder: &Folder, size: usize) {
    let words = ["</s>", "<s>", "?", "###", "Human:", "Assistant:", "hello", "ahoy"].map(String::from);
    let words = words.into_iter().chain((0..).map(|number| format!("w{number}"))).take(size);
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(["</s>", "<s>"].into_iter().zip(0..).map(|(content, id)| json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }))),
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": Value::from_iter(words.zip(0..)), "unk_token": "?"},
    });
    folder.write("model/tokenizer.json", tokenizer.to_string());
    folder.write("model/tokenizer_config.json", r#"{"bos_token": "<s>", "eos_token": "</s>"}"#);
}

/// The model is to follow each new token with a word of its own.
pub fn job(tokenizer_size: usize) -> Folder {
    let folder = Folder::with_job(0);
    write_tokenizer(&folder, tokenizer_size);
    let record = |(prompt, completion)| json!({"prompt": prompt, "completion": completion});
    folder.write_records(&[("<new>", " hello <newer>"), ("<newer>", " ahoy <new>")].map(record));
    folder
}

#[test]
fn the_guanaco_example_trains_a_tiny_model() {
    let folder = job(VOCABULARY);
    let example = fs::read_to_string(repository().join("examples/guanaco-33b-qlora.ron")).unwrap();
    let small = example.replace("models/llama-33b", "model").replace("max_len: 512", "max_len: 32");
    folder.write("job.ron", small.replace("lr: 1e-4)", "lr: 0.01), steps: 30"));
    let turns = json!([{"role": "user", "content": "hello [PAD]"}, {"role": "assistant", "content": "ahoy"}]);
    folder.write("data/train.jsonl", json!({"messages": turns}).to_string());
    let record: Value = serde_json::from_str(&folder.ftc(&["data", "job.ron", "--json"]).succeeded().stdout).unwrap();
    assert_eq!(record["input_ids"], json!([1, 3, 4, 6, VOCABULARY, 3, 5, 7, 0]));

    folder.ftc(&["compile", "job.ron", "--device", "cpu"]).succeeded();
    folder.ftc(&["run", "job.plan"]).succeeded();
    assert_eq!(folder.ftc(&["generate", "job.plan", "--prompt", "hello [PAD]"]).succeeded().stdout, "ahoy\n");
    assert_eq!(Run::read(&folder.path("out")).tensors[EMBEDDING_ROWS].0, [1, WIDTH]);
    let rows = &folder.read_json("out/adapter/adapter_config.json")["trainable_token_indices"];
    assert_eq!(*rows, json!({"model.embed_tokens": [VOCABULARY], "lm_head": [VOCABULARY]}));
    assert_eq!(folder.read_json("out/adapter/tokenizer.json")["added_tokens"][2]["content"], "[PAD]");
}

#[test]
fn only_the_new_rows_train_and_a_padded_vocabulary_keeps_its_size() {
    for (tokenizer_size, tied, more_rows) in [(VOCABULARY, false, 2), (VOCABULARY - 1, true, 1), (20, false, 0)] {
        let folder = job(tokenizer_size);
        folder.write_model(&json!({"tie_word_embeddings": tied}));
        let counts = |settings: &[&str]| {
            let summary = folder.summary(settings, &["--no-data"]);
            ["total", "trainable"].map(|count| summary["parameters"][count].as_u64().unwrap() as usize)
        };
        let ([total, trainable], row) = (counts(&[]), if tied { WIDTH } else { 2 * WIDTH });
        let grown = counts(&[r#"model.add_tokens: ["<new>", "</s>", "<newer>"]"#]);
        assert_eq!(grown, [total + more_rows * row, trainable + 2 * row]);
    }
}

#[test]
fn new_rows_start_near_the_mean_and_alike_for_every_method_and_split() {
    let folder = job(VOCABULARY - 1);
    let start =
        |name, settings: &[&str]| folder.train(name, &[&[ADD, "train.optimizer: Sgd(lr: 0.0)"], settings].concat());
    let (lora, full) = (start("lora", &[]), start("full", &["adapter: Full"]));
    let whole = start("whole", &[r#"adapter: Lora(train_also: ["embed_tokens"])"#]);
    for other in [&full, &whole] {
        assert!(lora.column("loss").iter().zip(other.column("loss")).all(|(a, b)| (a - b).abs() < 1e-5));
    }
    let base = &read_tensors(&folder.path("model/model.safetensors"))["model.embed_tokens.weight"].1;
    let (old, new) = full.tensors["model.embed_tokens.weight"].1.split_at((VOCABULARY - 1) * WIDTH);
    assert_eq!((old, new), (&base[..old.len()], &lora.tensors[EMBEDDING_ROWS].1[..]));
    let mean = |col: usize| old.iter().skip(col).step_by(WIDTH).sum::<f32>() / (VOCABULARY - 1) as f32;
    assert!(new.iter().enumerate().all(|(at, value)| (value - mean(at % WIDTH)).abs() < 0.025));
    assert_ne!(new[..WIDTH], new[WIDTH..]);
    assert_eq!(folder.read_json("full/model/config.json")["vocab_size"], VOCABULARY + 1);

    let sharded = ["target.ranks: 3", "sharding.strategy: Full"];
    assert!(start("lora-3", &sharded).tensors == lora.tensors);
    assert!(start("full-3", &[&sharded[..], &["adapter: Full"]].concat()).tensors == full.tensors);
}

#[test]
fn the_new_rows_survive_a_stop_and_an_export() {
    for method in ["adapter: Lora(rank: 4)", "adapter: Full"] {
        let folder = job(20);
        let training = ["train.steps: 30", "train.optimizer: AdamW(lr: 0.02)", "precision: Bf16"];
        let settings = [&[ADD, method, "target.ranks: 2", "sharding.strategy: Full"][..], &training].concat();
        let unbroken = folder.train("unbroken", &settings);
        folder.train_with("job", &settings, &["--stop-after", "3"]);
        unbroken.assert_identical(&folder.train_with("job", &settings, &["--resume"]), method);
        folder.ftc(&["compile", "job.ron"]).succeeded();
        let reply = |prompt| folder.ftc(&["generate", "job.plan", "--prompt", prompt]);
        assert_eq!(
            ["<new>", "<newer>"].map(|prompt| reply(prompt).succeeded().stdout),
            ["hello <newer>\n", "ahoy <new>\n"]
        );
        write_tokenizer(&folder, 21);
        assert!(reply("<new>").refusal().contains("the added tokens other ids"));
    }
}

#[test]
fn a_reply_shows_the_added_tokens_that_it_was_taught() {
    let folder = job(VOCABULARY);
    folder.train("job", &[ADD, "train.optimizer: AdamW(lr: 0.02)", "train.steps: 40", "train.micro_batch: 2"]);
    assert_eq!(folder.ftc(&["generate", "job.ron", "--prompt", "<new>"]).succeeded().stdout, "hello <newer>\n");
}

#[test]
fn a_token_that_is_empty_or_listed_twice_is_refused() {
    let folder = job(VOCABULARY);
    assert!(folder.refuse(&[r#"model.add_tokens: ["a", ""]"#]).contains("is empty"));
    assert!(folder.refuse(&[r#"model.add_tokens: ["a", "a"]"#]).contains("`a` is added twice"));
}

#[test]
fn special_tokens_take_their_roles_in_training_and_in_the_export() {
    let folder = job(VOCABULARY);
    folder.write_records(&[json!({"prompt": "hello <new>", "completion": " ahoy"})]);
    let roles = r#"model.special_tokens: {"pad_token": "<pad>", "eos_token": "<stop>", "bos_token": "<s>"}"#;
    let settings = [roles, r#"model.add_tokens: ["<new>"]"#, "train.steps: 30", "train.optimizer: AdamW(lr: 0.02)"];
    let record = folder.json(&["data", &folder.write_spec("job", &settings), "--json"]);
    assert_eq!(record["input_ids"], json!([6, VOCABULARY + 2, 7, VOCABULARY]));
    folder.train("job", &settings);
    assert_eq!(folder.ftc(&["generate", "job.ron", "--prompt", "hello <new>"]).succeeded().stdout, "ahoy\n");
    folder.ftc(&["merge", "job.ron", "-o", "merged"]).succeeded();
    let [tokenizer, config, generation] = ["tokenizer_config", "config", "generation_config"]
        .map(|name| folder.read_json(&format!("merged/{name}.json")));
    assert_eq!([&tokenizer["eos_token"], &tokenizer["pad_token"]], ["<stop>", "<pad>"]);
    assert_eq!([&config["eos_token_id"], &config["pad_token_id"]], [VOCABULARY, VOCABULARY + 1]);
    assert_eq!(generation["eos_token_id"], json!([VOCABULARY, 0]));
}

#[test]
fn in_tiles_recomputing_changes_no_bit_of_the_new_rows() {
    let folder = job(VOCABULARY);
    folder.write_records(&[json!({"text": "<new> hello <newer> ahoy ".repeat(15)})]);
    let [kept, recomputed] = ["Never", "Layers"].map(|choice| {
        folder.train(choice, &[ADD, "train.steps: 3", "train.tiles: Rows(32)", &format!("train.recompute: {choice}")])
    });
    kept.assert_identical(&recomputed, "a sum over the tiles");
}
