//! Only a multimodal model's language model trains. The rest comes through as it was.

use std::fs;

use ftc_formats::tensors::{Dtype, TensorFiles};
use serde_json::json;

use crate::families::job;
use crate::merge::{merge, plain_loss};
use crate::support::{Folder, Tensors, model, read_tensors, write_tensors};

const GEMMA: &str = "gemma3-vision-full";
const PROCESSOR: &str = r#"{"image_processor_type": "Gemma3ImageProcessor"}"#;

fn base(folder: &Folder) -> Tensors {
    read_tensors(&folder.path("model/model.safetensors"))
}

#[track_caller]
fn assert_whole(folder: &Folder, output: &str) {
    let (base, file) = (base(folder), folder.path(output).join("model.safetensors"));
    let (found, files) = (read_tensors(&file), TensorFiles::open([&file]).unwrap());
    assert!(found.keys().eq(base.keys()), "{output}: {:?}", found.keys());
    for (name, tensor) in &base {
        let is_tower = !name.starts_with("language_model.");
        assert_eq!(
            files.info(name).unwrap().dtype,
            if is_tower { Dtype::BF16 } else { Dtype::F32 },
            "{output}: {name}"
        );
        assert!(is_tower == (found[name] == *tensor) || !is_tower && !name.contains("_proj"), "{output}: {name}");
    }
    assert_eq!(fs::read_to_string(folder.path(output).join("preprocessor_config.json")).unwrap(), PROCESSOR);
}

#[test]
fn towers_and_processors_reach_every_whole_model_unchanged() {
    for (adapter, exports) in [("adapter: Full", &["job/model", "exported"][..]), ("adapter: Lora(rank: 2)", &[])] {
        let folder = job(GEMMA, &json!({}));
        folder.write("model/preprocessor_config.json", PROCESSOR);
        let spec = folder.write_spec("job", &[adapter, "target.ranks: 2"]);
        let log = folder.ftc(&["run", &spec]).succeeded().stderr;
        assert!(!log.contains("outside the language model"), "{log}");
        folder.ftc(&["export", &spec, "-o", "exported"]).succeeded();
        merge(&folder, "merged", &[]);
        merge(&folder, "from-checkpoint", &["--checkpoint", "last"]);
        exports.iter().chain(&["merged", "from-checkpoint"]).for_each(|output| assert_whole(&folder, output));
    }
}

#[test]
fn prediction_layers_and_the_unused_keys_of_sharing_layers_are_carried_too() {
    let unused = "model.language_model.layers.3.self_attn.k_proj.weight";
    for (fixture, extra, warns) in [("mistral-window", "mtp.fc.weight", true), ("gemma4-small-lora", unused, false)] {
        let (folder, tensor) = (job(fixture, &json!({})), (vec![3], vec![1.0, 2.0, 3.0]));
        let mut tensors = base(&folder);
        tensors.insert(extra.to_owned(), tensor.clone());
        write_tensors(&folder.path("model/model.safetensors"), &tensors);
        let spec = folder.write_spec("job", &["adapter: Full", "precision: Bf16", "train.steps: 1"]);
        assert_eq!(folder.ftc(&["run", &spec]).succeeded().stderr.contains(extra), warns, "{fixture}");
        assert_eq!(read_tensors(&folder.path("job/model/model.safetensors"))[extra], tensor);
        assert_eq!(merge(&folder, "merged", &["--checkpoint", "last"])[extra], tensor);
    }
}

#[test]
fn a_surplus_tensor_within_the_language_model_is_still_refused() {
    let (folder, name) = (job(GEMMA, &json!({})), "language_model.model.layers.1.mlp.up_proj.weight");
    let mut tensors = base(&folder);
    tensors.insert(name.to_owned(), (vec![1], vec![1.0]));
    write_tensors(&folder.path("model/model.safetensors"), &tensors);
    assert!(folder.refuse(&[]).contains(name));
}

#[test]
fn an_adapter_names_nothing_that_a_tower_has_too() {
    let folder = job(GEMMA, &json!({}));
    let adapter = r#"adapter: Lora(rank: 2, targets: ["q_proj", "mlp.up_proj"], train_also: ["norm"])"#;
    let run = folder.train("job", &[adapter, "train.steps: 1"]);
    assert!(run.tensors.keys().all(|name| name.starts_with("base_model.model.model.language_model.")));
    let config = folder.read_json("job/adapter/adapter_config.json");
    assert_eq!(config["target_modules"], r"(?=model\.language_model\.|lm_head$)(.*\.)?(q_proj|mlp\.up_proj)");
    assert_eq!(config["modules_to_save"], json!(["model.language_model.norm"]));
}

#[test]
fn added_tokens_grow_every_table_and_the_language_model_s_config() {
    let folder = job("gemma4-small-lora", &json!({}));
    model::write_numbered_words(&folder);
    folder.write_records(&[json!({"input_ids": [5, 53, 7, 54, 53, 9]})]);
    let settings = [r#"model.add_tokens: ["<a>", "<b>"]"#, r#"data.eval_source: "records.jsonl""#];
    let trained = folder.train("job", &settings).evaluations[0].1;
    merge(&folder, "merged", &[]);
    let text = &folder.read_json("merged/config.json")["text_config"];
    assert_eq!([&text["vocab_size"], &text["vocab_size_per_layer_input"]], [55, 55]);
    assert!((plain_loss(&folder, "merged", "records.jsonl") - trained).abs() < 1e-5 * trained);
}

#[test]
fn a_head_that_only_the_files_show_is_stated_in_a_merge() {
    let folder = job("mistral3-vision-lora", &json!({}));
    folder.train("job", &["train.steps: 1"]);
    assert!(merge(&folder, "merged", &[]).contains_key("language_model.lm_head.weight"));
    assert_eq!(folder.read_json("merged/config.json")["tie_word_embeddings"], false);
}

#[test]
fn the_processor_s_template_serves_until_the_spec_replaces_it() {
    let folder = job(GEMMA, &json!({}));
    model::write_numbered_words(&folder);
    let template =
        |mark: &str| format!("{{% for m in messages %}}{mark} {{{{ m.content }}}} {{{{ eos_token }}}} {{% endfor %}}");
    folder.write("model/chat_template.json", json!({"chat_template": template("w7")}).to_string());
    let turns = json!([{"role": "user", "content": "w11"}, {"role": "assistant", "content": "w12"}]);
    folder.write_records(&[json!({"messages": turns})]);
    let all = "data.train_on: All";
    let ids = &folder.json(&["data", &folder.write_spec("own", &[all]), "--json"])["input_ids"];
    assert_eq!(*ids, json!([7, 11, 2, 7, 12, 2]));

    folder.train("job", &[all, &format!("data.chat_template: {:?}", template("w8"))]);
    let has = |name: &str| folder.path("job/adapter").join(name).exists();
    assert!(has("chat_template.jinja") && !has("chat_template.json"));
}

#[test]
fn records_with_images_or_sound_are_refused() {
    let folder = job(GEMMA, &json!({}));
    folder.write_records(&[json!({"input_ids": [5, 6], "images": []}), json!({"input_ids": [5, 6], "audio": "a.wav"})]);
    let refusal = folder.refuse(&[]);
    assert!(refusal.contains("the record has `audio`") && refusal.contains("records.jsonl:2"), "{refusal}");
    folder.train("job", &[r#"data.columns: {"audio": "unused"}"#]);
}
