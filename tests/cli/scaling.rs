//! Memory grows no faster than the job. `benches/scaling.py` measures larger jobs, and their time.

use serde_json::json;

use crate::promise::resident;
use crate::support::Folder;

const MIB: u64 = 1 << 20;

fn peak(folder: &Folder, command: &str, settings: &[&str], flags: &[&str]) -> u64 {
    let spec = folder.write_spec("job", settings);
    let (output, peak) =
        resident::measure(folder.ftc_command(&[&[command, &spec], flags].concat()), &folder.path("log"));
    output.succeeded();
    peak
}

#[test]
fn compiling_takes_memory_in_proportion_to_the_layers_and_none_for_the_ranks() {
    let compile = |layers: usize, ranks: &str| {
        let folder = Folder::empty();
        folder.write_model(&json!({"num_hidden_layers": layers}));
        std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
        let target = [r#"target.device: Cuda("A100-80GB")"#, r#"target.memory: "70GiB""#, "sharding.strategy: Full"];
        let peak = peak(&folder, "compile", &target, &["--no-data", "--ranks", ranks]);
        (peak, folder.path("job.plan").metadata().unwrap().len())
    };
    let [small, deep, wide] = [compile(80, "8"), compile(800, "8"), compile(80, "1024")];
    assert!(deep.0 < 10 * small.0 && deep.1 < 11 * small.1, "{small:?}, then {deep:?}");
    assert!(wide.0 < small.0 + 4 * MIB && wide.1 < small.1 * 5 / 4, "{small:?}, then {wide:?}");
}

#[test]
fn the_tokens_of_a_data_set_stay_on_disk() {
    let folder = Folder::with_job(0);
    // The second has 16 MB of ids and labels.
    let [small, large] = [200, 2000].map(|records| {
        folder.write("records.jsonl", format!("{}\n", json!({"input_ids": vec![7; 1000]})).repeat(records));
        folder.write_model(&json!({"max_position_embeddings": 1000}));
        peak(&folder, "compile", &[], &[])
    });
    assert!(large < small + 4 * MIB, "{small}, then {large}");
}

#[test]
fn the_plan_counts_the_parsing_of_the_costliest_record() {
    let folder = Folder::with_job(0);
    let lists = vec!["[".repeat(100) + &"]".repeat(100); 10_000].join(",");
    folder.write("records.jsonl", format!(r#"{{"input_ids": [3, 4, 5], "more": [{lists}]}}"#));
    let used = peak(&folder, "run", &[], &[]);
    let planned = folder.summary(&[], &[])["memory"]["peak_bytes_per_rank"].as_u64().unwrap();
    assert!(used <= planned, "{used}, of {planned}");
}

#[test]
fn memory_stays_flat_over_2000_steps() {
    let folder = Folder::with_job(0);
    folder.write_records(&[json!({"input_ids": [3, 4, 5]})]);
    let job = [r#"data.eval_source: "records.jsonl""#, "train.eval_every: 20", "output.save_every: 100"];
    let [short, long] = ["train.steps: 200", "train.steps: 2000"]
        .map(|steps| peak(&folder, "run", &[&job[..], &[steps]].concat(), &["--overwrite", "--threads", "1"]));
    assert!(long < short + 2 * MIB, "{short}, then {long}");
}
