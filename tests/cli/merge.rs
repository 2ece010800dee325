//! A merged folder is the trained model, and merging loses nothing that is not its own.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, Output, Run, Tensors, copy_tree, model, read_tensors, repository};

const EVAL: &str = r#"data.eval_source: "records.jsonl""#;

/// The loss of the model in the folder `model`, as it stands.
pub fn plain_loss(folder: &Folder, model: &str, records: &str) -> f64 {
    let settings = [("model.source", model), ("data.source", records), ("data.eval_source", records)];
    let settings = settings.map(|(field, path)| format!("{field}: {path:?}"));
    let spec = folder.write_spec("plain", &[&settings.each_ref().map(String::as_str)[..], &["adapter: Full"]].concat());
    folder.json(&["eval", &spec, "--base"])["loss"].as_f64().unwrap()
}

#[track_caller]
pub fn merge(folder: &Folder, output: &str, flags: &[&str]) -> Tensors {
    folder.ftc(&[&["merge", "job.ron", "-o", output], flags].concat()).succeeded();
    let shards = folder.list(output).into_iter().filter(|name| name.ends_with(".safetensors"));
    shards.flat_map(|name| read_tensors(&folder.path(output).join(name))).collect()
}

/// Each of these starts from an adapter that changes the model, and trains it further.
#[test]
fn every_kind_of_result_merges_to_the_model_that_was_trained() {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/fixtures"), &folder.path(""));
    let four_bits = ["nf4-double", "fp4-odd-sizes", "saved-nf4-double", "saved-fp4-skip"];
    let transposed = ["gpt2-lora", "gpt2-nf4", "saved-gpt2"];
    let whole_tensors = ["train-also-tied", "added-tokens", "added-tokens-tied", "added-tokens-bias"];
    let others = ["lora-subset-rslora", "qwen3-moe-qlora-experts", "jamba-qlora", "pickle-legacy-shards"];
    let methods = ["dora", "dora-nf4", "dora-gpt2", "lora-tables", "lora-tables-tied"];
    let full = ["gpt-neox-parallel", "full-tied-adamw"];
    let families = ["gemma4-small-lora", "gemma4-experts-full", "mistral3-vision-lora", "lfm2-moe-full", "phi3-long"];
    let latent = ["deepseek-v3-full", "fp8-blocks", "fp8-tensors"];
    for case in [&four_bits[..], &latent, &transposed, &whole_tensors, &others, &methods, &full, &families].concat() {
        let [spec, merged, records] = ["job.ron", "merged", "records.jsonl"].map(|name| format!("{case}/{name}"));
        let text = fs::read_to_string(folder.path(&spec)).unwrap();
        folder.write(&spec, text.replace("shuffle: false", r#"eval_source: "records.jsonl", shuffle: false"#));
        folder.ftc(&["run", &spec]).succeeded();
        folder.ftc(&["merge", &spec, "-o", &merged]).succeeded();
        let (trained, found) =
            (Run::read(&folder.path(case).join("out")).evaluations[0].1, plain_loss(&folder, &merged, &records));
        assert!((found - trained).abs() < 2e-6 * trained, "{case}: {found}, not {trained}");
    }
}

/// The widest matrices take several rounds to quantize, and several tasks to merge.
#[test]
fn neither_threads_nor_shards_change_a_large_merge() {
    let folder = Folder::with_job(1);
    model::write_sized(&folder, [128, 4200, 1], &json!({}));
    let trained = folder.train("job", &["quantize: Nf4()", "adapter: Lora(rank: 2)", EVAL]).evaluations[0].1;
    let whole = merge(&folder, "whole", &["--threads", "1"]);
    assert!(whole == merge(&folder, "shards", &["--threads", "3", "--shard-size", "3MB"]));
    assert!(folder.list("shards").contains(&"model-00003-of-00003.safetensors".to_owned()));
    let found = plain_loss(&folder, "shards", "records.jsonl");
    assert!((found - trained).abs() < 1e-5 * trained, "{found}, not {trained}");
}

#[test]
fn a_merge_is_in_the_spec_s_precision_unless_f32_is_asked_for() {
    let folder = Folder::with_job(4);
    folder.train("job", &["precision: Bf16", "quantize: Nf4()", r#"adapter: Lora(targets: ["q_proj"])"#]);
    let (narrow, wide) = (merge(&folder, "narrow", &[]), merge(&folder, "wide", &["--f32"]));
    assert_eq!(
        ["narrow", "wide"].map(|name| folder.read_json(&format!("{name}/config.json"))["dtype"].clone()),
        ["bfloat16", "float32"]
    );
    for (name, (_, values)) in &wide {
        assert_eq!(*values != narrow[name].1, name.contains("q_proj"), "{name}");
        assert!(values.iter().zip(&narrow[name].1).all(|(wide, narrow)| (wide - narrow).abs() < 3e-3), "{name}");
    }
}

/// The base lies on the grid of bf16, as published models do, and the changes are a small part of one step of it.
#[test]
fn a_merge_in_bf16_keeps_changes_that_are_below_its_precision() {
    let folder = Folder::with_job(8);
    let still = ["precision: Bf16", "adapter: Full", "train.optimizer: Sgd(lr: 0.0)"];
    let base = folder.train("base", &still).tensors;
    folder.train("job", &["precision: Bf16", r#"model.source: "base/model""#, "train.optimizer: Sgd(lr: 0.001)"]);
    let [wanted, kept] = [merge(&folder, "wide", &["--f32"]), merge(&folder, "narrow", &[])].map(|merged| {
        Vec::from_iter(
            base.iter().flat_map(|(name, (_, old))| merged[name].1.iter().zip(old).map(|(new, old)| new - old)),
        )
    });
    let along = |change: &[f32]| change.iter().zip(&wanted).map(|(change, wanted)| change * wanted).sum::<f32>();
    assert!(kept.iter().filter(|change| **change != 0.0).count() < kept.len() / 2);
    assert!((along(&kept) / along(&wanted) - 1.0).abs() < 0.1, "{} of {}", along(&kept), along(&wanted));
}

#[test]
fn an_adapter_goes_onto_the_original_weights_when_asked() {
    let folder = Folder::with_job(4);
    let on_four_bits = folder.train("job", &["quantize: Nf4()", EVAL]).evaluations[0].1;
    let scored = folder.ftc(&["eval", "job.ron", "--onto", "original"]).succeeded();
    let loss = scored.stdout.parse::<Value>().unwrap()["loss"].as_f64().unwrap();
    assert!(!scored.stderr.contains("trained with") && (loss - on_four_bits).abs() > 1e-3, "{}", scored.stderr);
    merge(&folder, "merged", &["--onto", "original"]);
    assert!((plain_loss(&folder, "merged", "records.jsonl") - loss).abs() < 1e-5);
    folder.train("floats", &[]);
    assert!(folder.ftc(&["merge", "floats.ron", "-o", "other", "--onto", "original"]).refusal().contains("no 4-bit"));
}

#[test]
fn a_spec_merges_without_the_gpu_the_memory_or_the_data_that_it_trained_with() {
    let folder = Folder::with_job(4);
    folder.train("job", &["quantize: Nf4()"]);
    let at_home = merge(&folder, "home", &[]);
    fs::remove_file(folder.path("records.jsonl")).unwrap();
    folder.write_spec("job", &["quantize: Nf4()", "target.device: Gpu", "target.ranks: 8", r#"target.memory: "1MiB""#]);
    assert!(at_home == merge(&folder, "away", &[]));
}

#[test]
fn a_tied_embedding_stays_one_tensor_and_untouched() {
    let folder = Folder::with_job(4);
    folder.write_model(&json!({"tie_word_embeddings": true}));
    folder.train("job", &["quantize: Nf4()"]);
    let (base, merged) = (read_tensors(&folder.path("model/model.safetensors")), merge(&folder, "merged", &[]));
    assert!(base.keys().eq(merged.keys()) && base["model.embed_tokens.weight"] == merged["model.embed_tokens.weight"]);
    assert_eq!(folder.read_json("merged/config.json")["tie_word_embeddings"], Value::Bool(true));
}

#[test]
fn no_adapter_is_merged_into_another_base_than_it_saw() {
    let folder = Folder::with_job(4);
    let attempt = |settings: &[&str]| folder.ftc(&["merge", &folder.write_spec("job", settings), "-o", "merged"]);
    assert!(attempt(&[]).refusal().contains("no trained result"));
    folder.train("job", &["quantize: Nf4()"]);
    let changes: [(&[&str], &str); 4] = [
        (&[], "and the plan has `quantize: Off`"),
        (&["quantize: Nf4(block: 32)"], "Nf4(block: 32"),
        (&[r#"quantize: Nf4(skip: ["up_proj"])"#], "other layers in 4 bits"),
        (&["quantize: Nf4()", "precision: Bf16"], "quantized from bf16"),
    ];
    for (settings, cause) in changes {
        let error = attempt(settings).refusal();
        assert!(error.contains(cause), "{error}");
    }
    model::write_numbered_words(&folder);
    let spec = folder.write_spec("job", &[EVAL]);
    for command in [&["eval", &spec][..], &["generate", &spec, "--prompt", "w1"]] {
        let warning = folder.ftc(command).succeeded().stderr;
        assert!(warning.contains("warning: the adapter was trained with `quantize: Nf4("), "{warning}");
    }

    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    weights.get_mut("model.norm.weight").unwrap().1[0] += 1.0;
    crate::support::write_tensors(&folder.path("model/model.safetensors"), &weights);
    assert!(attempt(&["quantize: Nf4()"]).refusal().contains("weights have changed"));
    assert!(!folder.list("").iter().any(|name| name.starts_with("merged")));
}

#[test]
fn only_an_earlier_merge_is_replaced_and_only_when_asked() {
    let folder = Folder::with_job(4);
    folder.train("job", &[]);
    let refusal = |output: &str| folder.ftc(&["merge", "job.ron", "-o", output, "--overwrite"]).refusal();
    folder.write("notes/a.txt", "mine");
    let places = [
        ("notes", "`a.txt`"),
        ("notes/a.txt", "is a file"),
        ("model", "the base model"),
        ("job/adapter/new", "next run"),
        (".", "current folder"),
    ];
    for (output, cause) in places {
        assert!(refusal(output).contains(cause), "{output}");
    }
    assert_eq!(fs::read_to_string(folder.path("notes/a.txt")).unwrap(), "mine");

    fs::create_dir(folder.path("empty")).unwrap();
    std::os::unix::fs::symlink("empty", folder.path("link")).unwrap();
    let first = merge(&folder, "link", &["--shard-size", "20kB"]);
    assert!(folder.path("link").is_symlink() && first == merge(&folder, "new/inner/", &[]));
    assert!(folder.ftc(&["merge", "job.ron", "-o", "empty"]).refusal().contains("--overwrite"));
    folder.write("empty.ftc-merging/draft/left-by-a-kill", "");
    assert!(first == merge(&folder, "empty", &["--overwrite"]));
    assert_eq!(folder.list("empty"), [".ftc-merge", "README.md", "config.json", "model.safetensors"]);
    folder.write("empty/model.gguf", "hours of work");
    assert!(first == merge(&folder, "empty", &["--overwrite"]) && folder.path("empty/model.gguf").exists());
}

#[test]
fn a_full_disk_leaves_the_earlier_merge_and_nothing_else() {
    let folder = Folder::with_job(4);
    folder.train("job", &[]);
    let (earlier, names) = (merge(&folder, "merged", &[]), folder.list(""));
    let limited = format!("ulimit -f 16; exec '{}' merge job.ron -o merged --overwrite", env!("CARGO_BIN_EXE_ftc"));
    let error = Output::of(folder.command("sh").args(["-c", &limited]).output().unwrap()).refusal();
    assert!(error.contains("model.safetensors"), "{error}");
    assert!(folder.list("") == names && read_tensors(&folder.path("merged/model.safetensors")) == earlier);
}
