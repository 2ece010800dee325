//! GRPO and KTO, from their records to resuming. `tests/fixtures` holds both to TRL.

use serde_json::json;

use crate::families::job;
use crate::support::{Folder, model, snapshot};
use crate::text::chat_job;

/// About one reply in three of an untrained model earns the first reward.
const REWARDED: [&str; 5] = [
    r#"objective: Grpo(group: 4, max_tokens: 5, temperature: 1.3, rewards: [Matches(r"w[1-4]\b"), Length(target: 3)])"#,
    "train.micro_batch: 4",
    "train.steps: 3",
    "data.shuffle: true",
    r#"data.eval_source: "records.jsonl""#,
];

fn prompts(folder: Folder) -> Folder {
    model::write_numbered_words(&folder);
    let prompt =
        |len: usize| json!({"prompt": Vec::from_iter((0..len).map(|at| format!("w{}", 5 + at * len % 40))).join(" ")});
    folder.write_records(&[3, 1, 9, 2, 14, 6, 4].map(prompt));
    folder
}

#[test]
fn grpo_is_the_same_on_any_split_and_resumes_bit_for_bit() {
    for (fixture, beta) in [("mistral-window", "0.5"), ("jamba-full", "0.0"), ("qwen3-next-full", "0.5")] {
        let (folder, objective) =
            (prompts(job(fixture, &json!({}))), REWARDED[0].replace("group", &format!("beta: {beta}, group")));
        let job = [&REWARDED[..], &[&objective, "quantize: Nf4()", "adapter: Lora(rank: 4, dropout: 0.1)"]].concat();
        let plain = folder.train("plain", &job);
        assert!(plain.column("grad_norm").iter().all(|norm| *norm > 0.0), "{fixture}");

        let split = ["target.ranks: 2", "train.micro_batch: 1", "train.accumulate: 2", "sharding.strategy: Full"];
        let split = [&job[..], &split].concat();
        let sharded = folder.train_with("sharded", &split, &["--poison"]);
        plain.assert_close(&sharded, 5e-5, fixture);
        assert_eq!(plain.column("reward"), sharded.column("reward"));

        folder.train_with("resumed", &split, &["--stop-after", "1"]);
        sharded.assert_identical(&folder.train_with("resumed", &split, &["--resume"]), fixture);
        assert_eq!(folder.json(&["eval", "sharded.ron"])["reward"].as_f64(), Some(-sharded.evaluations[0].1));
    }
}

#[test]
fn grpo_teaches_each_prompt_its_answer() {
    let folder = chat_job();
    folder.write("records.csv", "Question,Answer\nhello,ahoy\nbye,winds\n");
    let job = [
        r#"objective: Grpo(group: 32, max_tokens: 1, rewards: [Answer()])"#,
        r#"data.source: "records.csv""#,
        r#"data.columns: {"question": "prompt"}"#,
        "adapter: Full",
        "train.optimizer: AdamW(lr: 0.003)",
        "train.micro_batch: 2",
        "train.steps: 40",
    ];
    let rewards = folder.train("job", &job).column("reward");
    assert!(rewards[0] < 0.2 && rewards[39] > 0.8, "{rewards:?}");
    let reply =
        |prompt| folder.ftc(&["generate", "job.ron", "--prompt", prompt, "--max-tokens", "1"]).succeeded().stdout;
    assert_eq!(["hello", "bye"].map(reply), ["ahoy\n", "winds\n"]);
}

#[test]
fn a_reward_that_tells_no_replies_apart_gets_a_warning() {
    let folder = prompts(Folder::with_job(0));
    let spec = folder.write_spec("job", &[r#"objective: Grpo(group: 2, max_tokens: 2, rewards: [Matches("zzz")])"#]);
    assert_eq!(folder.ftc(&["run", &spec]).succeeded().stderr.matches("teaches nothing").count(), 1);
}

#[test]
fn a_chats_label_is_of_its_last_reply() {
    let folder = chat_job();
    let turns = [("user", "hello"), ("assistant", "ahoy"), ("user", "bye"), ("assistant", "winds")];
    let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
    folder.write_records(&[
        json!({"messages": turns, "label": false}),
        json!({"prompt": turns[..3], "completion": turns[3..], "label": false}),
    ]);
    let lines = folder.ftc(&["data", &folder.write_spec("job", &["objective: Kto()"]), "--json"]).succeeded().stdout;
    let (whole, split) = lines.split_once('\n').unwrap();
    assert_eq!(whole, split.trim_end());
}

#[test]
fn grpo_holds_no_second_model() {
    let folder = prompts(Folder::with_job(0));
    let groups = |objective| folder.summary(&[objective], &["--no-data"])["groups"].clone();
    assert_eq!(groups("objective: Grpo(beta: 0.1, max_tokens: 8)"), groups("objective: Sft"));
}

fn labelled_job() -> Folder {
    let folder = chat_job();
    let answers = [
        ("hello", "ahoy matey", true),
        ("hello", "bye", false),
        ("bye", "fair winds", true),
        ("bye hello", "ahoy ahoy ahoy", false),
        ("bye bye", "winds", true),
    ];
    folder.write_records(
        &answers.map(|(prompt, completion, label)| json!({"prompt": prompt, "completion": completion, "label": label})),
    );
    folder
}

#[test]
fn kto_learns_the_labels_on_any_split_and_resumes_bit_for_bit() {
    let folder = labelled_job();
    let job =
        ["objective: Kto(beta: 0.5)", "train.epochs: 4", "train.micro_batch: 4", "data.shuffle: true", REWARDED[4]];
    let plain = folder.train("plain", &job);
    assert!((plain.column("loss")[0] - 0.5).abs() < 1e-5 && plain.evaluations[0].1 < 0.4, "{:?}", plain.evaluations);
    let split =
        [&job[..], &["target.ranks: 2", "train.micro_batch: 1", "train.accumulate: 2", "sharding.strategy: Full"]]
            .concat();
    let sharded = folder.train_with("sharded", &split, &["--poison"]);
    plain.assert_close(&sharded, 5e-5, "two ranks");
    folder.train_with("resumed", &split, &["--stop-after", "3"]);
    sharded.assert_identical(&folder.train_with("resumed", &split, &["--resume"]), "resumed");
    assert!((folder.json(&["eval", "plain.ron"])["loss"].as_f64().unwrap() - plain.evaluations[0].1).abs() < 1e-5);
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    let (folder, mut report) = (prompts(Folder::with_job(0)), String::new());
    let short = "objective: Grpo(max_tokens: 4, rewards: [Length(target: 2)])";
    for settings in [
        &["objective: Grpo(max_tokens: 4)"][..],
        &[r#"objective: Grpo(max_tokens: 4, rewards: [Matches("(w")])"#],
        &["objective: Grpo(max_tokens: 4, rewards: [Answer()])"],
        &["objective: Grpo(max_tokens: 4, rewards: [Answer])"],
        &["objective: Grpo(group: 1)"],
        &["objective: Grpo(temperature: 0.0)"],
        &["objective: Grpo(max_tokens: 100000)"],
        &["objective: Grpo(beta: 0.1)", "adapter: Full"],
        &[short, "data.max_len: 8"],
        &[short, "data.overlong: Truncate"],
        &["objective: Kto()"],
        &["objective: Kto()", "adapter: Lora(dropout: 0.1)"],
    ] {
        report += &format!("## {}\n{}\n", settings.join(", "), folder.refuse(settings));
    }
    snapshot("errors-grpo", &report);
}
