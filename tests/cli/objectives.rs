//! RRHF and DPO, from their records to resuming.

use serde_json::{Value, json};

use crate::support::{Folder, ranked_records, snapshot};
use crate::text::chat_job;

const DPO: [&str; 5] = [
    "objective: Dpo(beta: 0.5)",
    "train.epochs: 4",
    "train.micro_batch: 2",
    "data.shuffle: true",
    r#"data.eval_source: "records.jsonl""#,
];

pub fn preference_job() -> Folder {
    let folder = chat_job();
    let pair = |(prompt, chosen, rejected)| json!({"prompt": [{"role": "user", "content": prompt}], "chosen": chosen, "rejected": rejected});
    let pairs =
        [("hello", "ahoy matey", "bye"), ("bye", "fair winds", "hello hello ahoy"), ("hello bye", "ahoy", "winds")];
    folder.write_records(&pairs.map(pair));
    folder
}

#[test]
fn dpo_starts_at_log_2_and_learns_the_preferences() {
    let run = preference_job().train("run", &[&DPO[..], &["quantize: Nf4()", "train.eval_at_start: true"]].concat());
    let (margin, accuracy) = (run.column("reward_margin"), run.column("ranking_accuracy"));
    assert!([run.column("loss")[0], run.evaluations[0].1].iter().all(|loss| (loss - 2f64.ln()).abs() < 1e-5));
    assert!(
        margin[0].abs() < 1e-5 && margin[7] > 0.1 && accuracy[7] == 1.0 && run.evaluations[1].1 < 0.6,
        "{margin:?}"
    );
}

#[test]
fn dpo_keeps_its_reference_across_ranks_and_resumes_even_if_the_file_is_lost() {
    let (folder, job) = (preference_job(), [&DPO[..], &["adapter: Full", "train.optimizer: Sgd(lr: 0.005)"]].concat());
    let whole = folder.train("whole", &job);
    let sharded = [&job[..], &["target.ranks: 2", "train.micro_batch: 1", "sharding.strategy: Full"]].concat();
    whole.assert_close(&folder.train_with("sharded", &sharded, &["--poison"]), 1e-4, "on two ranks");

    folder.train_with("run", &job, &["--stop-after", "3"]);
    let resume = |stop| folder.ftc(&["run", "run.ron", "--resume", "--stop-after", stop]).succeeded().stderr;
    assert!(!resume("4").contains("reference"), "the scores are taken once");
    folder.cut_short("run/checkpoints/reference-scores");
    assert!(resume("5").contains("reference"));
    whole.assert_identical(&folder.train_with("run", &job, &["--resume"]), "after resuming");
}

#[test]
fn dpo_holds_no_second_model() {
    let folder = preference_job();
    let weights = |objective| {
        let summary = folder.summary(&["adapter: Full", objective], &["--no-data"]);
        summary["groups"].as_array().unwrap().iter().map(|group| group["bytes"].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(weights("objective: Dpo()"), weights("objective: Sft"));
}

#[test]
fn rrhf_with_four_bits_is_the_same_on_any_split() {
    let folder = Folder::with_job(0);
    folder.write_records(&ranked_records(7));
    let job =
        ["objective: Rrhf(weight: 0.5)", "quantize: Nf4()", "train.epochs: 2", r#"data.eval_source: "records.jsonl""#];
    let plain = folder.train("plain", &[&job[..], &["train.micro_batch: 6"]].concat());
    let split = ["target.ranks: 3", "train.accumulate: 2", "sharding.strategy: Full", "train.recompute: Layers"];
    let sharded = folder.train_with("sharded", &[&job[..], &split].concat(), &["--poison"]);
    plain.assert_close(&sharded, 2e-5, "three ranks");
    let accuracies = plain.column("ranking_accuracy").into_iter().zip(sharded.column("ranking_accuracy"));
    assert!(accuracies.into_iter().all(|(a, b)| (a - b).abs() < 1e-6));
}

#[test]
fn memory_is_planned_for_the_worst_record_and_a_response_with_no_room_is_named() {
    let folder = Folder::with_job(0);
    let record = |query: usize, responses: usize| json!({"query_ids": vec![1; query], "response_ids": vec![[2, 3]; responses], "scores": Vec::from_iter(0..responses)});
    folder.write_records(&[record(2, 2), record(8, 2), record(5, 6)]);
    let settings = ["objective: Rrhf()", "data.max_len: 8"];
    let train = &folder.summary(&settings, &[])["data"]["train"];
    assert_eq!([&train["records"], &train["dropped"], &train["longest"]], [2, 1, 42]);

    let mut report = folder.ftc(&["compile", "job.ron"]).succeeded().stderr;
    for extra in ["data.candidates: 4", "data.packing: true", "data.max_len: 2", "objective: Dpo()", "objective: Sft"] {
        report += &format!("\n## {extra}\n{}", folder.refuse(&[&settings[..], &[extra]].concat()));
    }
    report += &format!(
        "\n## --no-data\n{}",
        folder.ftc(&["compile", &folder.write_spec("job", &settings), "--no-data"]).refusal()
    );
    snapshot("errors-ranking", &report);
}

#[test]
fn every_spelling_of_a_preference_gives_the_same_tokens() {
    let folder = chat_job();
    let turn = |role, content| json!({"role": role, "content": content});
    let (ask, good, bad) = (turn("user", "hello"), turn("assistant", "ahoy"), turn("assistant", "bye"));
    folder.write_records(&[
        json!({"prompt": [ask], "chosen": [good], "rejected": [bad]}),
        json!({"chosen": [ask, good], "rejected": [ask, bad]}),
        json!({"prompt": "hello", "chosen": [ask, good], "rejected": [ask, bad]}),
        json!({"prompt": "hello", "chosen": [good], "rejected": [bad]}),
        json!({"instruction": "hello", "input": "", "chosen": "ahoy", "rejected": "bye"}),
        json!({"conversations": [{"from": "human", "value": "hello"}], "chosen": {"from": "gpt", "value": "ahoy"}, "rejected": bad}),
    ]);
    let lines = folder.ftc(&["data", &folder.write_spec("job", &DPO), "--json"]).succeeded().stdout;
    let first: Value = serde_json::from_str(lines.lines().next().unwrap()).unwrap();
    assert_eq!(
        first["responses"][1],
        json!({"input_ids": [1, 4, 0, 2, 5, 0], "labels": [-100, -100, -100, -100, 5, 0], "score": 0.0})
    );
    assert_eq!(lines, format!("{}\n", lines.lines().next().unwrap()).repeat(6));
}

/// Attention's dropout keeps prompts apart, and at this rate it drops nothing.
#[test]
fn a_shared_prompt_gives_the_result_of_one_for_each_response_in_a_smaller_pass() {
    for fixture in
        ["mistral-window", "gemma2-full", "gemma4-small-lora", "gpt-oss-full", "deepseek-v3-full", "gpt2-full"]
    {
        let folder = crate::families::job(fixture, &json!({}));
        folder.write_records(&ranked_records(5));
        let run = |name, rate| {
            let job = ["objective: Rrhf()", "train.micro_batch: 3", rate, r#"data.eval_source: "records.jsonl""#];
            let run = folder.train_with(name, &job, &["--poison"]);
            let plan = folder.ftc(&["explain", &format!("{name}.ron")]).succeeded().stdout;
            let tokens = plan.split("program train (up to ").nth(1).unwrap().split(' ').next().unwrap();
            (run, plan.contains("shared prompts"), tokens.parse::<usize>().unwrap())
        };
        let [shared, apart] = [run("shared", "model.dropout: 0.0"), run("apart", "model.dropout: 1e-12")];
        assert!(shared.1 && !apart.1 && shared.2 < apart.2, "{fixture}");
        apart.0.assert_close(&shared.0, 2e-5, fixture);
    }
}
