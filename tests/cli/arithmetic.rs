//! Faults of arithmetic that trainers are known for, each shown to be absent.

use serde_json::json;

use crate::support::{Folder, read_tensors, write_tensors};

const DROPOUT: [&str; 4] =
    ["precision: Bf16", "adapter: Lora(rank: 4, dropout: 0.2)", "model.dropout: 0.1", "train.micro_batch: 3"];

#[test]
fn a_step_is_a_mean_over_tokens_however_it_is_cut() {
    let folder = Folder::with_job(11);
    let common = ["train.epochs: 2", "train.schedule: Cosine", "train.warmup: Ratio(0.2)", "train.clip: 0.3"];
    let whole = folder.train("whole", &[&common[..], &["train.micro_batch: 4"]].concat());
    let passes = folder.train("passes", &[&common[..], &["train.accumulate: 4"]].concat());
    assert_eq!(whole.steps.len(), 6, "an epoch's last step takes what is left");
    whole.assert_close(&passes, 1e-5, "one pass against four");
}

#[test]
fn clipping_counts_a_tied_weight_once() {
    let folder = Folder::with_job(4);
    folder.write_model(&json!({"tie_word_embeddings": true}));
    let run = folder
        .train("run", &["adapter: Full", "train.micro_batch: 4", "train.clip: 0.25", "train.optimizer: Sgd(lr: 1.0)"]);
    let before = read_tensors(&folder.path("model/model.safetensors"));
    assert!(before.keys().eq(run.tensors.keys()), "the export stays tied");
    let moves =
        before.iter().flat_map(|(name, (_, old))| old.iter().zip(&run.tensors[name].1).map(|(a, b)| f64::from(a - b)));
    let moved = moves.map(|x| x * x).sum::<f64>().sqrt();
    assert!(run.column("grad_norm")[0] > 0.5 && (moved - 0.25).abs() < 1e-4, "{moved}");
}

#[test]
fn updates_too_small_for_bf16_add_up() {
    let folder = Folder::with_job(1);
    let lora = r#"adapter: Lora(rank: 4, train_also: ["model.norm"])"#;
    let run = folder.train("run", &["precision: Bf16", lora, "train.steps: 20", "train.optimizer: AdamW(lr: 1e-6)"]);
    let before = &read_tensors(&folder.path("model/model.safetensors"))["model.norm.weight"].1;
    let mut moves: Vec<f32> =
        before.iter().zip(&run.tensors["base_model.model.model.norm.weight"].1).map(|(a, b)| (a - b).abs()).collect();
    moves.sort_by(f32::total_cmp);
    assert!((1.8e-5..2.2e-5).contains(&moves[moves.len() / 2]), "{moves:?}");
}

#[test]
fn a_step_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint() {
    let folder = Folder::with_job(0);
    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    weights.get_mut("model.embed_tokens.weight").unwrap().1[7 * 32] = f32::INFINITY;
    write_tensors(&folder.path("model/model.safetensors"), &weights);
    folder.write_records(&[[1, 2, 3], [4, 5, 6], [6, 7, 8], [1, 2, 3]].map(|ids| json!({"input_ids": ids})));

    let error = folder.ftc(&["run", &folder.write_spec("job", &["output.save_every: 1"])]).refusal();
    assert!(error.contains("step 3") && error.contains("embed"), "{error}");
    assert_eq!(crate::support::Run::read(&folder.path("job")).steps.len(), 2);
    assert!(folder.path("job/checkpoints/step-2").exists() && !folder.path("job/checkpoints/step-3").exists());
    assert!(!folder.path("job/adapter").exists());
}

#[test]
fn recomputation_is_bit_identical_at_every_level_under_dropout() {
    let folder = Folder::with_job(9);
    let with = |extra: &[&str]| {
        [&DROPOUT[..], &["quantize: Nf4()"], extra].concat().iter().map(|s| s.to_string()).collect::<Vec<_>>()
    };
    let train = |name: &str, extra: &[&str]| {
        folder.train_with(name, &Vec::from_iter(with(extra).iter().map(String::as_str)), &["--poison"])
    };
    let never = train("never", &["train.recompute: Never"]);
    never.assert_identical(&train("layers", &["train.recompute: Layers"]), "Layers");

    // Each budget is a byte under the last plan's peak, which walks `Auto` down through the levels.
    let (mut budget, mut levels) = (r#"target.memory: "1GiB""#.to_owned(), String::new());
    for rung in 0.. {
        let summary =
            folder.summary(&Vec::from_iter(with(&[&budget, "target.threads: 2"]).iter().map(String::as_str)), &[]);
        never.assert_identical(&train(&format!("rung-{rung}"), &[&budget, "target.threads: 2"]), &budget);
        levels += &summary["decisions"].to_string();
        let [peak, least] = ["peak_bytes_per_rank", "least_bytes_per_rank"].map(|key| &summary["memory"][key]);
        if peak == least {
            break;
        }
        budget = format!(r#"target.memory: "{}B""#, peak.as_u64().unwrap() - 1);
    }
    assert!(["keep products", "keep attention", "keep input"].iter().all(|level| levels.contains(level)), "{levels}");
}

#[test]
fn each_dropout_changes_training_but_not_evaluation() {
    let folder = Folder::with_job(6);
    let evaluate = [r#"data.eval_source: "records.jsonl""#, "train.eval_at_start: true"];
    let train = |name, change: &[&str]| folder.train(name, &[&DROPOUT[..], &evaluate, change].concat());
    let both = train("both", &[]);
    for calmer in [train("lora", &["model.dropout: 0.0"]), train("attention", &["adapter: Lora(rank: 4)"])] {
        assert_ne!(both.column("grad_norm")[0], calmer.column("grad_norm")[0]);
        assert_eq!(both.evaluations[0], calmer.evaluations[0]);
    }
}

#[test]
fn the_thread_count_and_poison_change_no_bit() {
    let folder = Folder::with_job(9);
    for (name, method) in [("qlora", "quantize: Nf4()"), ("full", "adapter: Full")] {
        let settings = [&DROPOUT[..], &[method, "train.optimizer: AdamW(lr: 0.01)"]].concat();
        let one = folder.train_with(name, &settings, &["--threads", "1"]);
        one.assert_identical(&folder.train_with(name, &settings, &["--threads", "3", "--poison", "--overwrite"]), name);
    }
}

#[test]
fn a_packed_record_does_not_see_its_neighbour() {
    let folder = Folder::with_job(0);
    let run = |name, neighbour: [u32; 6]| {
        let untrained = json!({"input_ids": neighbour, "labels": [-100, -100, -100, -100, -100, -100]});
        folder.write_records(&[untrained, json!({"input_ids": [9, 8, 7, 6]})]);
        folder.train(name, &["adapter: Full", "data.packing: true"])
    };
    let first = run("first", [1, 2, 3, 4, 5, 6]);
    assert_eq!(first.column("tokens"), [10.0], "both records are in one step");
    first.assert_identical(&run("second", [20, 21, 22, 23, 24, 25]), "another neighbour");
}

#[test]
fn evaluation_follows_its_cadence_and_is_the_training_loss_of_the_same_records() {
    let folder = Folder::with_job(5);
    let evaluate = [r#"data.eval_source: "records.jsonl""#, "train.eval_at_start: true", "train.eval_every: 2"];
    let run = folder.train("run", &[&evaluate[..], &["train.steps: 5", "train.micro_batch: 5"]].concat());
    assert_eq!(Vec::from_iter(run.evaluations.iter().map(|(step, _)| *step)), [0, 2, 4, 5]);
    for (step, loss) in &run.evaluations[..3] {
        assert!((run.column("loss")[*step as usize] - loss).abs() < 1e-5, "step {step}");
    }
    assert!(run.evaluations[3].1 < run.evaluations[0].1);
}

#[test]
fn f16_rescales_instead_of_overflowing_or_losing_small_gradients() {
    let folder = Folder::with_job(0);
    // Weights that f16 holds exactly get the same 4-bit codes in both precisions.
    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    weights.values_mut().flat_map(|(_, values)| values).for_each(|value| *value = (*value * 1024.0).round() / 1024.0);
    // With a loud last norm and one trained token in a step, the first loss scale overflows f16.
    weights.get_mut("model.norm.weight").unwrap().1.iter_mut().for_each(|value| *value *= 4.0);
    write_tensors(&folder.path("model/model.safetensors"), &weights);
    folder.write_records(&[json!({"input_ids": [1, 2]}), json!({"input_ids": [3, 4, 5, 6, 7, 8]})]);
    for (name, method) in [("full", "adapter: Full"), ("qlora", "quantize: Nf4()")] {
        let job = [method, "train.steps: 4", "train.optimizer: Sgd(lr: 0.01)"];
        let half = [&job[..], &["precision: F16"]].concat();
        let whole = folder.train_with(name, &half, &["--poison"]);
        folder.train(&format!("{name}-f32"), &job).assert_close(&whole, 0.02, name);
        let manifest = std::fs::read_to_string(folder.path(&format!("{name}/checkpoints/step-4/manifest"))).unwrap();
        let manifest: serde_json::Value = serde_json::from_str(manifest.split_once('\n').unwrap().1).unwrap();
        assert!((256.0..65536.0).contains(&manifest["loss_scale"].as_f64().unwrap()), "{}", manifest["loss_scale"]);

        folder.train_with(name, &half, &["--overwrite", "--stop-after", "1"]);
        whole.assert_identical(&folder.train_with(name, &half, &["--resume"]), "the scale is restored");
    }
}

#[test]
fn a_profile_counts_the_steps_after_the_second_and_changes_nothing() {
    let (folder, job) = (Folder::with_job(8), ["target.ranks: 2", "sharding.strategy: Full"]);
    folder.train("plain", &job).assert_identical(&folder.train_with("timed", &job, &["--profile"]), "profiled");
    let profile = folder.profile("timed");
    assert_eq!((&profile["steps"], &profile["ops"]["attention"]["launches"]), (&2.into(), &6.into()));
    assert!(profile["ops"]["attention"]["flops"].as_f64().unwrap() > 0.0);
    assert!(profile["ops"]["sgd, deferred"]["launches"].as_u64().unwrap() > 0);
    assert!(profile["ops"]["updates that were deferred"]["launches"].as_u64().unwrap() > 0);
    assert!(profile["ops"]["wait for a transfer"]["launches"].as_u64().unwrap() > 0);

    folder.train_with("timed", &job, &["--profile", "--resume"]);
    assert_eq!(folder.profile("timed"), profile, "a run with no step left has nothing to put in its place");
    folder.train_with("timed", &job, &["--overwrite"]);
    assert_eq!(folder.list("timed"), folder.list("plain"));
}
