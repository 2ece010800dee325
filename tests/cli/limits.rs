//! Past each limit of `docs/limits.md`, a refusal that names it, in little memory. At a limit, a plan.

use std::fs::File;

use serde_json::{Value, json};

use crate::objectives::preference_job;
use crate::support::model::write_numbered_words;
use crate::support::{Folder, Output, Run, snapshot};

/// Runs `ftc` in 1 GiB of address space. The time-out only guards against a hang.
pub fn confined(folder: &Folder, arguments: &str) -> Output {
    let line = format!("ulimit -v 1048576; exec timeout 300 '{}' {arguments}", env!("CARGO_BIN_EXE_ftc"));
    Output::of(folder.command("sh").args(["-c", &line]).output().unwrap())
}

fn compile(folder: &Folder, settings: &[&str], flags: &str) -> Output {
    confined(folder, &format!("compile {} {flags}", folder.write_spec("job", settings)))
}

/// Compiles a model that is only a config: a tiny Llama's, with `changes`.
fn compile_model(changes: &Value, settings: &[&str]) -> Output {
    let folder = Folder::empty();
    folder.write_model(changes);
    std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    compile(&folder, settings, "--no-data --json")
}

/// Pads a file to more than `confined` could hold, with zeros that take no room on disk.
fn inflate(folder: &Folder, name: &str) {
    File::options().create(true).append(true).open(folder.path(name)).unwrap().set_len(4 << 30).unwrap();
}

fn nested(depth: usize) -> String {
    "[".repeat(depth) + &"]".repeat(depth)
}

#[track_caller]
pub fn assert_refused(output: Output, limit: &str) {
    let error = output.refusal();
    assert!(error.contains(limit) && error.len() < 1000, "{error}");
}

#[test]
fn a_setting_past_its_limit_is_refused() {
    let folder = Folder::with_job(4);
    let settings: [&[&str]; 12] = [
        &["adapter: Lora(rank: 4097)"],
        &["data.max_len: 4194305"],
        &["objective: Rrhf()", "data.candidates: 33"],
        &["train.micro_batch: 65537"],
        &["train.micro_batch: 65536", "data.max_len: 65"],
        &["train.accumulate: 65537"],
        &["train.steps: 2147483649"],
        &["train.steps: 18446744073709551616"],
        &["train.epochs: 2147483649"],
        &["target.ranks: 4097"],
        &["target.nodes: 4097"],
        &["target.threads: 1025"],
    ];
    let case = |settings: &[&str]| {
        format!("## {}\n{}\n", settings.join(", "), compile(&folder, settings, "--no-data").refusal())
    };
    snapshot("errors-limits", &settings.map(case).concat());
    assert_refused(compile(&folder, &[], "--ranks 18446744073709551615"), "from 1 to 4096");
}

#[test]
fn a_model_past_a_limit_is_refused() {
    let wide = 1 << 20;
    let models = [
        (json!({"num_hidden_layers": 2049}), "from 1 to 2048"),
        (json!({"num_hidden_layers": u64::MAX}), "from 1 to 2048"),
        (json!({"hidden_size": wide + 1}), "from 1 to 1048576"),
        (json!({"intermediate_size": wide + 1}), "from 1 to 1048576"),
        (json!({"num_attention_heads": wide + 1}), "from 1 to 1048576"),
        (json!({"head_dim": 514}), "at most 512"),
        (json!({"vocab_size": (1 << 22) + 1}), "from 1 to 4194304"),
        (json!({"model_type": "mixtral", "num_local_experts": 1025}), "from 1 to 1024"),
        (json!({"model_type": "jamba", "mamba_d_state": 17}), "above 16"),
        (json!({"model_type": "jamba", "mamba_d_conv": 5}), "above 4"),
        (
            json!({"hidden_size": wide, "intermediate_size": wide, "head_dim": 8, "num_hidden_layers": 6}),
            "over 17,592,186,044,416 parameters",
        ),
    ];
    for (changes, limit) in models {
        assert_refused(compile_model(&changes, &[]), limit);
    }
}

#[test]
fn sizes_within_their_limits_do_not_overflow_together() {
    let changes = json!({
        "model_type": "mixtral", "hidden_size": 2, "head_dim": 2, "intermediate_size": 1 << 20,
        "num_hidden_layers": 1024, "num_local_experts": 1024, "num_experts_per_tok": 1024,
    });
    assert_refused(compile_model(&changes, &["data.max_len: 4194304"]), "over 64.00 PiB");
}

#[test]
fn a_job_at_the_limits_compiles() {
    let target = [r#"target.device: Cuda("1000TiB")"#, r#"target.memory: "1000TiB""#, "sharding.strategy: Full"];
    let long = ["train.steps: 2147483648", "train.accumulate: 65536", "train.micro_batch: 65536"];
    let jobs: [(Value, &[&str]); 4] = [
        (json!({"num_hidden_layers": 2048}), &[r#"adapter: Lora(targets: ["q_proj"])"#]),
        (json!({"hidden_size": 1 << 20, "head_dim": 256, "vocab_size": 1 << 22}), &["adapter: Lora(rank: 4096)"]),
        (json!({"model_type": "mixtral", "num_local_experts": 1024}), &["data.max_len: 4194304"]),
        (json!({}), &[&long[..], &["target.ranks: 4096", "target.nodes: 4096", "target.threads: 1024"]].concat()),
    ];
    for (changes, settings) in jobs {
        compile_model(&changes, &[&target, settings].concat()).succeeded();
    }
}

#[test]
fn the_peak_counts_the_tables_of_a_great_many_tensors() {
    let reserve = |experts: usize| {
        let changes = json!({"model_type": "mixtral", "num_local_experts": experts});
        let summary: Value =
            compile_model(&changes, &["adapter: Lora(experts: true)"]).succeeded().stdout.parse().unwrap();
        summary["memory"]["device_by_kind"]["reserve for tables of tensors"].as_u64()
    };
    assert_eq!(reserve(8), None);
    // Three layers of experts with three weights each, and two factors for each weight.
    assert_eq!(reserve(1024).unwrap() - reserve(512).unwrap(), 512 * 27 * 2048);
}

#[test]
fn a_file_past_its_limit_is_refused_unread() {
    let files = [
        ("huge.ron", "compile huge.ron", "limit of 4.00 MiB"),
        ("huge.plan", "run huge.plan", "limit of 256.0 MiB"),
        ("huge.yml", "import huge.yml", "too large for a config"),
        ("model/config.json", "compile job.ron", "limit of 4.00 MiB"),
        ("model/tokenizer.json", "data job.ron", "limit of 128.0 MiB"),
        ("model/tokenizer_config.json", "data job.ron", "limit of 128.0 MiB"),
        ("model/chat_template.jinja", "data job.ron", "limit of 128.0 MiB"),
        ("data/README.md", "data folder.ron", "limit of 128.0 MiB"),
        ("data/state.json", "data folder.ron", "limit of 128.0 MiB"),
        ("start/adapter_config.json", "compile start.ron", "limit of 128.0 MiB"),
    ];
    for (name, command, limit) in files {
        let folder = Folder::with_job(0);
        write_numbered_words(&folder);
        folder.write_records(&[json!({"text": "w1 w2"})]);
        folder.write_spec("job", &[]);
        folder.write("data/a.arrow", "");
        folder.write_spec("folder", &[r#"data.source: "data""#]);
        folder.write("start/adapter_model.safetensors", "");
        folder.write_spec("start", &[r#"adapter: Lora(init_from: "start")"#]);
        inflate(&folder, name);
        assert_refused(confined(&folder, command), limit);
    }
    assert_refused(confined(&Folder::empty(), "compile /dev/zero -o job.plan"), "limit of 4.00 MiB");
}

#[test]
fn an_index_of_weights_past_its_limit_is_refused_unread() {
    let folder = Folder::with_job(4);
    std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    inflate(&folder, "model/model.safetensors.index.json");
    assert_refused(compile(&folder, &[], ""), "limit of 128.0 MiB");
}

#[test]
fn no_file_of_a_run_is_read_whole_whatever_its_size() {
    let (folder, job) = (preference_job(), ["objective: Dpo()", "train.steps: 3", "output.save_every: 1"]);
    let whole = folder.train("whole", &job);
    folder.train_with("job", &job, &["--stop-after", "2"]);
    inflate(&folder, "job/checkpoints/step-2/manifest");
    inflate(&folder, "job/checkpoints/reference-scores");
    let log = confined(&folder, "run job.ron --resume --threads 1 --stop-after 2").succeeded().stderr;
    assert!(log.contains("manifest is larger than the limit of 2.00 GiB"), "{log}");
    // The log is streamed to its end, so this is only as long as it must be.
    File::options().append(true).open(folder.path("job/metrics.jsonl")).unwrap().set_len(1 << 30).unwrap();
    confined(&folder, "run job.ron --resume --threads 1").succeeded();
    whole.assert_identical(&Run::read(&folder.path("job")), "resumed");

    confined(&folder, "merge job.ron -o merged --threads 1").succeeded();
    inflate(&folder, "job/adapter/.ftc-export");
    confined(&folder, "generate job.ron --prompt w1 --max-tokens 1 --threads 1").succeeded();
    inflate(&folder, "merged/.ftc-merge");
    assert_refused(confined(&folder, "merge job.ron -o merged --overwrite"), "which no merge wrote");
}

#[test]
fn a_header_past_its_limit_is_refused_unread() {
    let folder = Folder::with_job(4);
    folder.write("model/model.safetensors", (3u64 << 30).to_le_bytes());
    inflate(&folder, "model/model.safetensors");
    assert_refused(compile(&folder, &[], ""), "is not a safetensors file");
}

#[test]
fn a_record_past_a_limit_is_refused() {
    let folder = Folder::with_job(0);
    let records = [
        (format!(r#"{{"input_ids": [{}1]}}"#, "1,".repeat(8 << 20)), "larger than 16.00 MiB"),
        (format!(r#"{{"input_ids": [1, 2], "more": {}}}"#, nested(127)), "more than 127 levels"),
        (format!(r#"{{"input_ids": {}}}"#, nested(1 << 20)), "more than 127 levels"),
    ];
    for (record, limit) in records {
        folder.write("records.jsonl", record);
        assert_refused(compile(&folder, &[], ""), limit);
    }
    folder.write("records.jsonl", format!(r#"{{"input_ids": [1, 2], "more": {}}}"#, nested(126)));
    compile(&folder, &[], "").succeeded();

    let table = |columns: usize| format!("input_ids{0}\n\"[1, 2]\"{0}\n", ",a".repeat(columns - 1));
    folder.write("wide.csv", table(16_385));
    assert_refused(compile(&folder, &[r#"data.source: "wide.csv""#], ""), "more than 16,384 cells");
    folder.write("wide.csv", table(16_384));
    compile(&folder, &[r#"data.source: "wide.csv""#], "").succeeded();
}

#[test]
fn a_long_record_within_its_limit_takes_bounded_memory() {
    let folder = Folder::with_job(0);
    write_numbered_words(&folder);
    // The shape that takes the most memory for its size.
    let lists = |bytes: usize| format!("[{}]", vec![nested(100); bytes / 201].join(","));
    let record = |bytes| format!(r#"{{"input_ids": [1, 2], "more": {}}}"#, lists(bytes));
    let text = |bytes: usize| "a.".repeat(bytes / 2);
    let ranked = json!({"query": text(1 << 20), "responses": vec![""; 10_000]}).to_string();
    let compile_file = |name: &str, content: String, setting: &str| {
        folder.write(name, content);
        compile(&folder, &[&format!("data.source: {name:?}"), setting], "")
    };
    assert_refused(compile_file("a.txt", record(15 << 20), "objective: Sft"), "holds JSON");
    assert_refused(compile_file("a.jsonl", ranked, "objective: Rrhf()"), "not from 2 to 32");
    compile_file("a.jsonl", record(3 << 20), "objective: Sft").succeeded();
    compile_file("b.txt", text(300_000), "objective: Sft").succeeded();
}

#[test]
fn deep_nesting_is_refused_without_a_deep_stack() {
    let (folder, deep) = (Folder::with_job(4), nested(100_000));
    assert_refused(compile(&folder, &[&format!("data.source: {deep}")], ""), "cannot read the spec");
    assert_refused(compile(&folder, &[&format!("data.source: {}", "(".repeat(100_000))], ""), "job.ron:");
    folder.write("deep.yml", format!("datasets: {}", nested(17)));
    assert_refused(confined(&folder, "import deep.yml"), "more than 16 levels");
    folder.write("model/config.json", format!(r#"{{"more": {deep}}}"#));
    assert_refused(compile(&folder, &[], ""), "more than 127 levels");
}

#[test]
fn a_plan_past_the_address_space_is_refused_before_any_step() {
    let folder = Folder::with_job(4);
    let spec = folder.write_spec("job", &["train.micro_batch: 16384", r#"target.memory: "8GiB""#]);
    // A machine with less memory than that refuses it sooner, in other words.
    assert_refused(confined(&folder, &format!("run {spec} --threads 1")), "memory");
    assert!(!folder.path("job/metrics.jsonl").exists());
}
