//! Bad input exits 1 before training, with its place, cause and remedy.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;

use crate::support::{Folder, Output, VOCABULARY, read_tensors, snapshot, write_tensors};

/// Errors under a heading each.
fn report<'a>(cases: impl IntoIterator<Item = (&'a str, String)>) -> String {
    cases.into_iter().map(|(title, error)| format!("## {title}\n{error}\n")).collect()
}

#[test]
fn faults_in_the_spec() {
    let folder = Folder::with_job(4);
    let settings = [
        "train.acumulate: 2",
        "quantize: Nf4",
        "precision: BF16",
        r#"precision: "Bf16""#,
        "train.micro_batch: 0",
        "train.micro_batch: -1",
        "train.optimizer: AdamW(lr: NaN)",
        "train.eval_every: 5",
        "adapter: Lora(dropout: 1.0)",
        r#"adapter: Lora(targets: ["q_proj", "v_prj"])"#,
        r#"adapter: Lora(targets: ["query_key_value"])"#,
        r#"adapter: Lora(targets: ["norm"])"#,
        r#"adapter: Lora(targets: [])"#,
        r#"adapter: Lora(train_also: ["wte"])"#,
        r#"adapter: Lora(init_from: "nowhere")"#,
        r#"quantize: Nf4(skip: ["attn"])"#,
        "quantize: Nf4(block: 48)",
        r#"sharding.wrap: Classes(["GPT2Block"])"#,
        "sharding.strategy: Hybrid(group: 3)",
        r#"target.device: Cuda("TPU")"#,
        r#"target.memory: "20""#,
        r#"model.source: "./modle""#,
        r#"data.source: "record.jsonl""#,
    ];
    snapshot("errors-spec", &report(settings.map(|setting| (setting, folder.refuse(&[setting])))));
    assert!(folder.refuse(&["adapter: Full", "quantize: Nf4()"]).contains("4-bit weights cannot train"));
    assert_eq!(folder.ftc(&["run", "job.ron", "--no-such-flag"]).status, 2);
}

#[test]
fn faults_in_the_model() {
    let folder = Folder::with_job(4);
    let mut cases = Vec::new();
    let configs = [
        ("an unknown architecture", json!({"model_type": "rwkv"})),
        ("an unknown rope type", json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}})),
        ("heads in unequal groups", json!({"num_key_value_heads": 3})),
        ("a size that is not a number", json!({"hidden_size": "32"})),
        ("a config that does not match the weights", json!({"intermediate_size": 64})),
    ];
    for (title, changes) in configs {
        folder.write_model(&changes);
        cases.push((title, folder.refuse(&[])));
    }

    folder.write_model(&json!({}));
    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    weights.remove("model.norm.weight");
    write_tensors(&folder.path("model/model.safetensors"), &weights);
    cases.push(("a missing tensor", folder.refuse(&[])));
    folder.cut_short("model/model.safetensors");
    cases.push(("cut-off weights", folder.refuse(&[])));
    std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    folder.ftc(&["compile", "job.ron"]).succeeded();
    cases.push(("no weights", folder.refuse(&[])));
    folder.cut_short("model/config.json");
    cases.push(("a cut-off config", folder.refuse(&[])));
    snapshot("errors-model", &report(cases));
}

#[test]
fn faults_in_the_data() {
    let folder = Folder::with_job(0);
    let good = json!({"input_ids": [1, 2, 3, 4, 5, 6]});
    let records = [
        ("an id past the vocabulary", vec![good.clone(), json!({"input_ids": [5, VOCABULARY, 7]})]),
        ("nothing to train", vec![json!({"input_ids": [5, 6], "labels": [-100, -100]})]),
        ("labels of another length", vec![json!({"input_ids": [5, 6, 7], "labels": [5, 6]})]),
        ("an unknown shape", vec![json!({"question": "?", "answer": "!"})]),
        ("text with no tokenizer", vec![json!({"text": "Hello"})]),
        ("no records", vec![]),
    ];
    let refuse = |(title, records): (_, Vec<_>)| {
        folder.write_records(&records);
        (title, folder.refuse(&[]))
    };
    let mut cases = Vec::from(records.map(refuse));
    folder.write_records(&[good.clone(), good]);
    cases.push(("a record too long", folder.refuse(&["data.max_len: 4", "data.overlong: Error"])));
    folder.cut_short("records.jsonl");
    cases.push(("a cut-off file", folder.refuse(&[])));
    snapshot("errors-data", &report(cases));
}

#[test]
fn faults_in_the_plan() {
    let folder = Folder::with_job(4);
    let run = || folder.ftc(&["run", "job.plan"]).refusal();
    folder.ftc(&["compile", &folder.write_spec("job", &[])]).succeeded();
    folder.write_records(&[json!({"input_ids": [1, 2, 3]})]);
    let mut cases = vec![("the data changed", run())];
    folder.write_model(&json!({"rms_norm_eps": 0.5}));
    cases.push(("the config changed", run()));
    folder.cut_short("job.plan");
    cases.push(("a cut-off plan", run()));
    cases.push(("a plan written over the spec", folder.ftc(&["compile", "job.ron", "-o", "job.ron"]).refusal()));
    cases.push(("a plan in a spec's place", folder.ftc(&["data", "job.plan"]).refusal()));
    snapshot("errors-plan", &report(cases));
}

#[cfg(feature = "hub")]
#[test]
fn a_hub_that_refuses() {
    let (folder, listener) = (Folder::with_job(4), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let reply =
                "HTTP/1.1 403 Forbidden\r\nX-Error-Code: GatedRepo\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    let mut command = folder.ftc_command(&["run", &folder.write_spec("job", &[r#"model.source: "org/gated""#])]);
    command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &endpoint).env("NO_PROXY", "127.0.0.1");
    snapshot("errors-hub", &Output::of(command.output().unwrap()).refusal().replace(&endpoint, "[hub]"));
}

#[test]
fn what_only_the_end_of_a_run_needs_is_checked_at_compile_time() {
    let folder = Folder::with_job(4);
    for (setting, named) in
        [(r#"data.chat_template: "missing.jinja""#, "missing.jinja"), (r#"output.samples: ["Hi"]"#, "tokenizer")]
    {
        assert!(folder.ftc(&["compile", &folder.write_spec("job", &[setting])]).refusal().contains(named), "{setting}");
    }
}

#[test]
fn settings_that_would_silently_lose_text_or_training_are_reported() {
    let folder = Folder::with_job(4);
    let spec = folder.write_spec("job", &["train.steps: 1", "train.warmup: Ratio(0.1)"]);
    assert!(folder.ftc(&["compile", &spec]).succeeded().stderr.contains("never reached"));
    folder.write_records(&[json!({"a": [1, 2], "b": [3, 4]})]);
    assert!(folder.refuse(&[r#"data.columns: {"a": "input_ids", "b": "input_ids"}"#]).contains("renames both"));
}
