//! `ftc eval`.

use serde_json::{Value, json};

use crate::objectives::preference_job;
use crate::support::model::write_numbered_words;
use crate::support::{Folder, VOCABULARY, ranked_records, read_tensors, write_tensors};

const EVAL: [&str; 2] = [r#"data.eval_source: "records.jsonl""#, "train.eval_at_start: true"];
const SHARDED: [&str; 2] = ["target.ranks: 3", "sharding.strategy: Full"];

/// Trains, and checks `ftc eval` of the base and of the result, on one rank and on three, against the run's own lines.
fn evaluations(folder: &Folder, method: &[&str]) -> [Value; 2] {
    let settings = [&EVAL, method].concat();
    folder.train("job", &settings);
    let metrics = std::fs::read_to_string(folder.path("job/metrics.jsonl")).unwrap();
    let logged = [metrics.lines().next(), metrics.lines().last()].map(|line| line.unwrap().parse::<Value>().unwrap());
    let results = [&["eval", "job.ron", "--base"][..], &["eval", "job.ron"]].map(|arguments| folder.json(arguments));
    for (line, result) in logged.iter().zip(&results) {
        assert_eq!(line["eval_loss"], result["loss"]);
        assert!(["reward_margin", "ranking_accuracy"].iter().all(|key| line[key] == result[key]), "{line} {result}");
    }
    let sharded = folder.json(&["eval", &folder.write_spec("job", &[&settings[..], &SHARDED].concat()), "--poison"]);
    for (key, value) in results[1].as_object().unwrap() {
        let [one, three] = [value, &sharded[key]].map(|value| value.as_f64().unwrap());
        assert!((one - three).abs() <= 1e-5 * one.abs(), "{key}: {one} on one rank, {three} on three");
    }
    results
}

fn keys(result: &Value) -> Vec<&str> {
    result.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn sft_gives_the_run_s_own_loss_on_any_rank_count() {
    for method in ["quantize: Nf4()", "adapter: Full"] {
        let [base, trained] = evaluations(&Folder::with_job(5), &[method, "train.epochs: 3"]);
        assert_eq!(keys(&trained), ["loss", "perplexity", "token_accuracy", "records", "trained_tokens"]);
        assert_eq!(trained["perplexity"], trained["loss"].as_f64().unwrap().exp());
        assert!(trained["records"] == 5 && trained["token_accuracy"].as_f64() > base["token_accuracy"].as_f64());
    }
}

#[test]
fn ranking_objectives_give_their_own_measures() {
    let ranked = Folder::with_job(0);
    ranked.write_records(&ranked_records(4));
    let dpo = "objective: Dpo(beta: 0.5)";
    let jobs: [(_, &[_]); 3] = [
        (ranked, &["objective: Rrhf()"]),
        (preference_job(), &[dpo, "quantize: Nf4()"]),
        (preference_job(), &[dpo, "adapter: Full"]),
    ];
    for (folder, method) in jobs {
        let [base, trained] = evaluations(&folder, method);
        assert_eq!(keys(&trained), ["loss", "reward_margin", "ranking_accuracy", "records", "trained_tokens"]);
        assert_ne!(base["loss"], trained["loss"]);
    }
}

#[test]
fn a_token_is_right_only_if_it_is_likelier_than_every_other() {
    let folder = Folder::with_job(0);
    let ending = |token: usize| json!({"input_ids": [3, 9, token], "labels": [-100, -100, token]});
    let accuracy = |tokens: &[usize]| {
        folder.write_records(&Vec::from_iter(tokens.iter().copied().map(ending)));
        folder.json(&["eval", &folder.write_spec("job", &EVAL), "--base"])["token_accuracy"].as_f64().unwrap()
    };
    let mut tokens = Vec::from_iter(0..VOCABULARY);
    assert_eq!(accuracy(&tokens), 1.0 / VOCABULARY as f64);
    let losses = folder.train("still", &["train.optimizer: Sgd(lr: 0.0)"]).column("loss");
    tokens.sort_by(|a, b| losses[*a].total_cmp(&losses[*b]));
    assert_eq!(accuracy(&[tokens[0], tokens[1], tokens[0], tokens[0]]), 0.75);

    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    weights.get_mut("lm_head.weight").unwrap().1.fill(0.0);
    write_tensors(&folder.path("model/model.safetensors"), &weights);
    assert_eq!(accuracy(&[0, 1]), 0.0, "a tie is not a right answer");
}

#[test]
fn a_result_is_tried_on_this_machine_whatever_target_its_plan_has() {
    let folder = Folder::with_job(5);
    write_numbered_words(&folder);
    let job = [EVAL[0], "quantize: Nf4()", "train.optimizer: AdamW(lr: 0.01)"];
    folder.train("job", &job);
    let generate = |file, flags: &[&str]| {
        folder.ftc(&[&["generate", file, "--prompt", "w3 w4", "--max-tokens", "5"], flags].concat())
    };
    let (scores, reply) = (folder.json(&["eval", "job.ron"]), generate("job.ron", &[]).succeeded().stdout);

    let cluster = ["target.ranks: 128", "target.nodes: 2", "sharding.strategy: Hybrid(group: 64)"];
    let gpus = [r#"target.device: Cuda("A100-80GB")"#, r#"target.memory: "70GiB""#];
    folder.ftc(&["compile", &folder.write_spec("job", &[&job[..], &cluster, &gpus].concat())]).succeeded();
    for file in ["job.plan", "job.ron"] {
        for error in [folder.ftc(&["eval", file]).refusal(), generate(file, &[]).refusal()] {
            assert!(error.contains("help: add `--device cpu`"), "{error}");
        }
        assert_eq!(folder.json(&["eval", file, "--device", "cpu"]), scores);
        assert_eq!(generate(file, &["--device", "cpu"]).succeeded().stdout, reply);
    }

    std::fs::remove_file(folder.path("job.ron")).unwrap();
    folder.write_records(&[json!({"input_ids": [1, 2]})]);
    assert!(folder.ftc(&["eval", "job.plan", "--device", "cpu"]).refusal().contains("stale"));
    std::fs::remove_file(folder.path("records.jsonl")).unwrap();
    assert_eq!(generate("job.plan", &["--device", "cpu"]).succeeded().stdout, reply);
}

#[test]
fn a_result_is_tried_elsewhere_without_the_adapter_that_it_started_from() {
    let folder = Folder::with_job(4);
    folder.train("start", &["adapter: Lora()"]);
    folder.train("job", &[EVAL[0], r#"adapter: Lora(init_from: "start/adapter")"#]);
    let scores = folder.json(&["eval", "job.ron"]);
    std::fs::remove_dir_all(folder.path("start")).unwrap();
    assert_eq!(folder.json(&["eval", "job.ron", "--device", "cpu"]), scores);
}

#[test]
fn what_cannot_be_scored_is_refused() {
    let folder = Folder::with_job(4);
    assert!(folder.ftc(&["eval", &folder.write_spec("job", &[]), "--base"]).refusal().contains("data.eval_source"));
    folder.ftc(&["compile", &folder.write_spec("job", &EVAL)]).succeeded();
    assert!(folder.ftc(&["eval", "job.plan"]).refusal().contains("`--base`"));

    let mut weights = read_tensors(&folder.path("model/model.safetensors"));
    weights.get_mut("model.norm.weight").unwrap().1[0] = f32::NAN;
    write_tensors(&folder.path("model/model.safetensors"), &weights);
    assert!(folder.ftc(&["eval", "job.plan", "--base"]).refusal().contains("the first bad op"));
    folder.write_records(&[json!({"input_ids": [1, 2]})]);
    assert!(folder.ftc(&["eval", "job.plan", "--base"]).refusal().contains("stale"));
}
