//! What the compiler makes of whole jobs.

use serde_json::Value;

use crate::support::{Folder, repository, snapshot};

/// The summary and the text form.
fn compiled(folder: &Folder, spec: &str, flags: &[&str]) -> String {
    let summary = folder.ftc(&[&["compile", spec, "-o", "job.plan", "--verbose"], flags].concat()).succeeded().stdout;
    format!("{summary}\n{}", folder.ftc(&["explain", "job.plan"]).succeeded().stdout)
}

#[test]
fn qlora_on_one_cpu() {
    let folder = Folder::with_job(8);
    let settings = ["quantize: Nf4()", "precision: Bf16", "adapter: Lora(rank: 4, dropout: 0.1)", "target.threads: 2"];
    snapshot("plan-qlora", &compiled(&folder, &folder.write_spec("job", &settings), &[]));
}

#[test]
fn full_training_with_hybrid_shards_and_offload() {
    let folder = Folder::with_job(8);
    folder.write_model(&serde_json::json!({"tie_word_embeddings": true}));
    let target =
        ["target.ranks: 4", "target.threads: 1", "sharding.strategy: Hybrid(group: 2)", "sharding.offload: Params"];
    let method =
        ["adapter: Full", "precision: Bf16", "train.optimizer: AdamW(weight_decay: 0.1)", "train.recompute: Layers"];
    let spec = folder
        .write_spec("job", &[&target[..], &method, &[r#"sharding.wrap: Classes(["LlamaDecoderLayer"])"#]].concat());
    snapshot("plan-full-hybrid-offload", &compiled(&folder, &spec, &[]));
}

#[test]
fn the_llama3_70b_example() {
    let spec = repository().join("examples/llama3-70b-qlora-fsdp.ron");
    snapshot("plan-llama3-70b-qlora-fsdp", &compiled(&Folder::empty(), spec.to_str().unwrap(), &["--no-data"]));
}

#[test]
fn the_other_examples() {
    for name in ["gpt2-xl-rrhf", "opt-1.3b-full", "jamba-mini-qlora", "guanaco-33b-qlora"] {
        let spec = repository().join(format!("examples/{name}.ron"));
        snapshot(&format!("plan-{name}"), &compiled(&Folder::empty(), spec.to_str().unwrap(), &["--no-data"]));
    }
}

/// QLoRA of the 70B model at 2,048 tokens, with every choice left to the compiler.
fn write_70b(folder: &Folder, extra: &str) {
    let model = repository().join("examples/models/llama-3-70b");
    folder
        .write("job.ron", format!(r#"(model: (source: {model:?}), quantize: Nf4(), data: (source: "none"), {extra})"#));
}

#[test]
fn auto_gathers_and_offloads_only_when_it_must() {
    let folder = Folder::empty();
    write_70b(&folder, "");
    for (device, ranks, sharded, offloaded) in [
        ("A100-80GB", "8", false, false),
        ("48GiB", "1", false, false),
        ("23GiB", "1", true, true),
        ("RTX 4090", "4", true, false),
    ] {
        let output = folder.ftc(&["compile", "job.ron", "--no-data", "--json", "--device", device, "--ranks", ranks]);
        let summary: Value = serde_json::from_str(&output.succeeded().stdout).unwrap();
        assert_eq!(summary["parameters"]["total"], 70_553_706_496_u64);
        let groups = summary["groups"].as_array().unwrap();
        let codes = Vec::from_iter(groups.iter().filter(|group| group["dtype"] == "u8"));
        let on_host = codes.iter().filter(|group| group["offloaded"] == true).count();
        assert!(on_host < codes.len() && (on_host > 0) == offloaded, "{device}: {on_host}");
        assert!(offloaded || codes[0]["sharded"] == sharded, "{device}");
    }
}

#[test]
fn a_job_that_does_not_fit_is_told_what_would() {
    let folder = Folder::empty();
    write_70b(&folder, "train: (micro_batch: 4, recompute: Layers), sharding: (offload: Never)");
    let compile =
        |memory: &str| folder.ftc(&["compile", "job.ron", "--no-data", "--device", "H100", "--memory", memory]);
    let error = compile("50GiB").refusal();
    snapshot("errors-budget", &error);
    compile(error.split('"').nth(1).unwrap()).succeeded();
}

#[test]
fn a_plan_is_the_same_bytes_each_time_and_moves_with_its_files() {
    let (first, second) = (Folder::with_job(4), Folder::with_job(4));
    for folder in [&first, &second] {
        folder.ftc(&["compile", &folder.write_spec("job", &["quantize: Nf4()"]), "-o", "plans/job.plan"]).succeeded();
    }
    let plan = std::fs::read(first.path("plans/job.plan")).unwrap();
    assert!(plan == std::fs::read(second.path("plans/job.plan")).unwrap());
    first.ftc(&["run", second.path("plans/job.plan").to_str().unwrap()]).succeeded();
    assert!(second.path("job/adapter/adapter_config.json").exists() && !first.path("job").exists());
}

#[test]
fn a_layer_can_be_followed_through_the_passes() {
    let folder = Folder::with_job(2);
    let job = ["precision: Bf16", "quantize: Nf4()", r#"adapter: Lora(targets: ["down_proj"])"#];
    let spec = folder.write_spec("job", &job);
    let down_projection = |pass| {
        let graphs = folder.ftc(&["explain", &spec, "--after", pass]).succeeded().stdout;
        let is_of_it = |line: &&str| ["down_proj", " output:", " d.mlp.gated:"].iter().any(|name| line.contains(name));
        let lines = graphs.lines().filter(is_of_it).map(|line| format!("{line}\n"));
        format!("after {pass}\n{}", String::from_iter(lines))
    };
    snapshot("passes", &["lower", "assign-types", "differentiate", "fuse"].map(down_projection).join("\n"));
}
