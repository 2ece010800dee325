//! How much fits a card, and what a plan gives up for it. Nothing here needs a GPU or weights.

use ftc_cuda::kernels::{Step, Variant};
use ftc_ir::Plan;
use serde_json::{Value, json};

use crate::support::{Folder, repository};

const GIB: u64 = 1 << 30;

/// Holds the configs of Llama-3.1-8B and Llama-3-70B, as `8b/` and `70b/`.
fn models() -> Folder {
    let folder = Folder::empty();
    let config = std::fs::read(repository().join("examples/models/llama-3-70b/config.json")).unwrap();
    folder.write("70b/config.json", &config);
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    let sizes =
        json!({"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32});
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    folder.write("8b/config.json", config.to_string());
    folder
}

/// QLoRA at rank 32, unless `settings` say otherwise.
fn write(folder: &Folder, model: &str, card: &str, max_len: u64, settings: &[&str]) -> String {
    let own = [
        format!("model.source: {model:?}"),
        format!("target.device: Cuda({card:?})"),
        format!("data.max_len: {max_len}"),
    ];
    let usual = [
        "precision: Bf16",
        "quantize: Nf4()",
        "adapter: Lora(rank: 32)",
        "train.optimizer: AdamW()",
        "target.memory: None",
    ];
    folder.write_spec("job", &[&own.each_ref().map(String::as_str)[..], &usual, settings].concat())
}

fn compile(folder: &Folder, model: &str, card: &str, max_len: u64, settings: &[&str]) -> Value {
    folder.json(&["compile", &write(folder, model, card, max_len, settings), "--no-data", "--json"])
}

fn decision<'a>(summary: &'a Value, subject: &str) -> &'a str {
    let found = summary["decisions"].as_array().unwrap().iter().find(|decision| decision["subject"] == subject);
    found.map_or("none", |decision| decision["choice"].as_str().unwrap())
}

fn bytes(summary: &Value, key: &str) -> u64 {
    summary["memory"][key].as_u64().unwrap()
}

/// Lowering itself refuses a count that is too large for a kernel's 32-bit argument.
fn assert_launches_fit(folder: &Folder) {
    let plan = Plan::from_bytes(&std::fs::read(folder.path("job.plan")).unwrap()).unwrap();
    for variants in [Variant::ALL.into(), Default::default()] {
        for step in ftc_cuda::largest_steps(&plan, &variants) {
            for launch in step.launches() {
                let fits = launch.grid.iter().zip([i32::MAX as u32, 65_535, 65_535]).all(|(size, most)| *size <= most);
                assert!(fits, "{} has the grid {:?}", launch.entry, launch.grid);
            }
            if let Step::Library(gemm) = step {
                assert!([gemm.m, gemm.n, gemm.k].iter().all(|size| i32::try_from(*size).is_ok()), "{gemm:?}");
            }
        }
    }
}

#[test]
fn the_longest_contexts_fit_with_the_weights_on_the_card_and_no_launch_overflows() {
    let folder = models();
    for (model, card, max_len) in [("8b", "H100", 750_000), ("8b", "RTX 4090", 150_000), ("70b", "H100", 150_000)] {
        let summary = compile(&folder, model, card, max_len, &[]);
        assert!(decision(&summary, "offload").ends_with("of activations, embeddings"), "{model} on {card}");
        assert_launches_fit(&folder);
    }
}

#[test]
fn no_launch_of_any_family_overflows_in_the_longest_pass() {
    let folder = Folder::empty();
    for case in
        ["jamba-full", "qwen3-next-full", "nemotron-h-full", "gpt-oss-full", "lfm2-moe-full", "gemma4-experts-full"]
    {
        let model = repository().join("tests/fixtures").join(case).join("model").display().to_string();
        compile(&folder, &model, "4096GiB", 1 << 22, &["adapter: Full", "quantize: Off"]);
        assert_launches_fit(&folder);
    }
}

#[test]
fn the_8b_job_fits_7_gib_with_no_weight_of_a_layer_offloaded() {
    let job = [
        "adapter: Lora(rank: 16)",
        "train.micro_batch: 2",
        "sharding.offload: Activations",
        r#"target.memory: "7GiB""#,
    ];
    let summary = compile(&models(), "8b", "H100", 2048, &job);
    assert!(bytes(&summary, "peak_bytes_per_rank") <= 7 * GIB && !decision(&summary, "offload").contains("weights"));
}

#[test]
fn only_what_overflows_leaves_the_card() {
    let folder = models();
    let on_host = |max_len| bytes(&compile(&folder, "8b", "RTX 4090", max_len, &[]), "host_bytes_per_rank") / GIB;
    let [none, some, more] = [16_000, 60_000, 90_000].map(on_host);
    assert!(none == 0 && 0 < some && some < 60_000 * 32 * 8192 / GIB - 2 && some < more, "{some} and {more} GiB");

    let streamed = |card| decision(&compile(&folder, "70b", card, 2048, &[]), "offload").to_owned();
    let units = |card| streamed(card).split("the weights of ").nth(1).unwrap()[..2].trim().parse::<usize>().unwrap();
    assert!(units("40GiB") < units("24GiB") && units("24GiB") < 80);

    let full = compile(&folder, "8b", "H100", 2048, &["adapter: Full", "quantize: Off"]);
    assert_eq!(decision(&full, "offload"), "optimizer state");
}

#[test]
fn a_known_host_takes_attentions_output_where_that_is_faster_and_refuses_what_it_cannot_hold() {
    let folder = models();
    let with_host = |size: &str| compile(&folder, "8b", "H100", 300_000, &[&format!("target.host_memory: {size:?}")]);
    let (large, small) = (with_host("200GiB"), with_host("40GiB"));
    assert_eq!(
        [&large, &small].map(|it| decision(it, "recompute")),
        ["keep attention in 32 layers", "keep input in 32 layers"]
    );
    assert!(large["estimated_step_seconds"].as_f64() < small["estimated_step_seconds"].as_f64());
    assert!(bytes(&small, "host_bytes_per_rank") < bytes(&small, "host_bytes_per_node"));
    assert!(bytes(&small, "host_bytes_per_node") <= 40 * GIB);

    let spec = write(&folder, "8b", "H100", 300_000, &["target.ranks: 8", r#"target.host_memory: "40GiB""#]);
    let error = folder.ftc(&["compile", &spec, "--no-data"]).refusal();
    assert!(error.contains("of host memory for each node"), "{error}");
    let enough = format!("target.host_memory={}", error.split('"').find(|part| part.ends_with("MiB")).unwrap());
    folder.ftc(&["compile", &spec, "--no-data", "--set", &enough]).succeeded();
}

#[test]
fn auto_leaves_a_margin_on_the_card_unless_the_job_needs_it() {
    let folder = models();
    let roomy = compile(&folder, "8b", "24GiB", 30_000, &[]);
    assert!((23 * GIB..=24 * GIB - 24 * GIB / 50).contains(&bytes(&roomy, "peak_bytes_per_rank")));

    let job = ["sharding.offload: Never"];
    let least = bytes(&compile(&folder, "8b", "24GiB", 2048, &job), "least_bytes_per_rank");
    let spec = write(&folder, "8b", &format!("{}B", least + 1000), 2048, &job);
    assert!(folder.ftc(&["compile", &spec, "--no-data"]).succeeded().stderr.contains("leaves only"));
}

#[test]
fn what_fits_is_the_most_that_compiles_with_no_warning() {
    let (folder, card, job) = (Folder::with_job(2), "1300MiB", ["quantize: Off", "sharding.offload: Never"]);
    let spec = write(&folder, "model", card, 64, &job);
    let limits = folder.json(&["compile", &spec, "--what-fits", "--no-data", "--json"]);
    let text = folder.ftc(&["compile", &spec, "--what-fits"]).succeeded().stdout;
    assert!(
        text.starts_with("longest sequence ")
            && text.contains("\nlargest micro-batch ")
            && !folder.path("job.plan").exists()
    );
    let fits = |max_len: u64, micro_batch: u64| {
        let spec =
            write(&folder, "model", card, max_len, &[job[0], job[1], &format!("train.micro_batch: {micro_batch}")]);
        let output = folder.ftc(&["compile", &spec, "--no-data"]);
        output.status == 0 && !output.stderr.contains("leaves only")
    };
    let longest = limits["longest_sequence"]["max_len"].as_u64().unwrap();
    let largest = limits["largest_micro_batch"]["micro_batch"].as_u64().unwrap();
    assert!(fits(longest, 1) && !fits(longest + 256, 1) && fits(64, largest) && !fits(64, largest + 1), "{limits}");

    let nothing = folder.ftc(&["compile", &spec, "--what-fits", "--device", "1GiB"]).succeeded().stdout;
    assert!(nothing.contains("none: not even"), "{nothing}");
}
