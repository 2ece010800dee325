//! Replies: what must not change them, and the room that a plan has for them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::families::job;
use crate::support::{Folder, Output, model};
use crate::text::chat_job;

const PROMPT: &str = "w3 w7 w11 w4 w30 w9 w21";

#[test]
fn a_reply_does_not_depend_on_the_ranks_or_on_what_ran_before() {
    for fixture in ["mistral-window", "jamba-full"] {
        let folder = job(fixture, &json!({"eos_token_id": null, "max_position_embeddings": 24}));
        model::write_numbered_words(&folder);
        // Shorter than the prompt, which the samples therefore read in several passes.
        folder.write_records(&[json!({"input_ids": [5, 6, 7]}), json!({"input_ids": [9, 8]})]);
        let alone = folder.write_spec("alone", &["data.max_len: 4"]);
        let ask = |most| folder.ftc(&["generate", &alone, "--base", "--prompt", PROMPT, "--max-tokens", most]);
        let [whole, cut] = ["18", "19"].map(|most| ask(most).succeeded());
        assert_eq!([&whole, &cut].map(|output| output.stderr.contains("cut short")), [false, true]);
        let reply = cut.stdout;
        assert_eq!(reply.split_whitespace().count(), 24 - 7 + 1, "{reply}");

        let samples = format!(r#"output.samples: ["w1", "{PROMPT}"]"#);
        let split = ["target.ranks: 2", "sharding.strategy: Full", "sharding.offload: Params"];
        let job = ["data.max_len: 24", "train.optimizer: Sgd(lr: 1e-12)", &samples];
        let spec = folder.write_spec("split", &[&split[..], &job].concat());
        let samples = folder.ftc(&["run", &spec, "--poison"]).succeeded().stdout;
        assert_eq!(samples.matches(&format!("{PROMPT}\n    {reply}")).count(), 2, "{reply}{samples}");
        assert_eq!(folder.ftc(&["generate", &spec, "--prompt", PROMPT]).succeeded().stdout, reply);
    }
}

fn room(error: &str) -> usize {
    let (_, rest) = error.split_once("room for ").unwrap_or_else(|| panic!("{error}"));
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn samples_get_the_room_that_training_leaves() {
    let (folder, samples) = (Folder::with_job(4), format!("output.samples: [{:?}]", "w1 ".repeat(5000)));
    model::write_numbered_words(&folder);
    let room = |settings: &[&str]| room(&folder.refuse(&[settings, &[&samples]].concat()));
    let peak_holds_caches = |settings: &[&str]| {
        let spec = folder.write_spec("job", settings);
        folder.ftc(&["compile", &spec, "-v"]).succeeded().stdout.contains("caches for replies")
    };
    let (small, large) =
        (["data.max_len: 4096", "train.recompute: Layers"], ["data.max_len: 4096", "train.micro_batch: 4"]);
    assert_eq!((room(&small), peak_holds_caches(&small)), (256, true));
    assert!((257..4096).contains(&room(&large)) && !peak_holds_caches(&large));
    assert_eq!(room(&["data.max_len: 40"]), 40);
}

#[test]
fn generation_has_the_models_context_but_keeps_the_angles_that_trained() {
    let room = |folder: Folder, settings: &[&str]| {
        model::write_numbered_words(&folder);
        let spec = folder.write_spec("job", settings);
        room(&folder.ftc(&["generate", &spec, "--base", "--prompt", &"w5 ".repeat(5000)]).refusal())
    };
    assert_eq!(room(job("mistral-window", &json!({"max_position_embeddings": 3000})), &["data.max_len: 8"]), 3000);
    let phi = || job("phi3-short", &json!({"max_position_embeddings": 1024}));
    assert_eq!([room(phi(), &["data.max_len: 8"]), room(phi(), &["data.max_len: 257"])], [256, 1024]);
}

#[test]
fn a_model_too_large_to_train_still_replies() {
    let folder = Folder::with_job(4);
    model::write_numbered_words(&folder);
    let job = ["adapter: Full", "data.max_len: 4096", "train.micro_batch: 1000", r#"target.memory: "100MiB""#];
    assert!(folder.ftc(&["compile", &folder.write_spec("job", &job), "--no-data"]).refusal().contains("does not fit"));
    assert!(folder.ftc(&["generate", "job.ron", "--base", "--prompt", PROMPT]).succeeded().stdout.contains('w'));
}

fn replies(folder: &Folder, prompts: &[String], flags: &[&str]) -> Vec<String> {
    folder.write(
        "prompts.jsonl",
        prompts.iter().map(|prompt| format!("{}\n", json!({"prompt": prompt}))).collect::<String>(),
    );
    let ask = ["generate", "job.ron", "--base", "--prompts", "prompts.jsonl", "--max-tokens", "9", "--poison"];
    let lines = folder.ftc(&[&ask, flags].concat()).succeeded().stdout;
    let lines = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    assert!(lines.iter().map(|line| line["record"]["prompt"].as_str().unwrap()).eq(prompts));
    lines.iter().map(|line| line["reply"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_reply_among_many_is_the_reply_alone() {
    // More than are written at once, and one that is longer than a pass.
    let prompt = |number: usize| {
        (0..if number == 33 { 140 } else { 1 + number % 11 })
            .map(|at| format!("w{} ", (at * number + 3) % 40))
            .collect()
    };
    let prompts: Vec<String> = (0..70).map(prompt).collect();
    for fixture in ["mistral-window", "jamba-full", "qwen3-next-full", "gpt-oss-full"] {
        let folder = job(fixture, &json!({"eos_token_id": [4, 9, 17, 30, 33], "max_position_embeddings": 160}));
        model::write_numbered_words(&folder);
        folder.write_spec("job", &[]);
        let all = replies(&folder, &prompts, &[]);
        assert!(BTreeSet::from_iter(all.iter().map(|reply| reply.split_whitespace().count())).len() > 1, "{all:?}");
        for number in [0, 33, 69] {
            let ask = ["generate", "job.ron", "--base", "--prompt", &prompts[number], "--max-tokens", "9"];
            assert_eq!(folder.ftc(&ask).succeeded().stdout.trim_end(), all[number], "{fixture}");
        }
    }
}

#[test]
fn a_draw_depends_on_the_seed_and_the_record_and_on_no_other_reply() {
    let folder = Folder::with_job(4);
    model::write_numbered_words(&folder);
    folder.write_spec("job", &["precision: Bf16"]);
    let (mut prompts, hot) = (vec![PROMPT.to_owned(); 40], ["--temperature", "1.5"]);
    let drawn = replies(&folder, &prompts, &hot);
    assert!(BTreeSet::from_iter(&drawn).len() > 30, "{drawn:?}");
    assert_ne!(replies(&folder, &prompts, &[&hot[..], &["--seed", "7"]].concat()), drawn);
    assert_eq!(
        replies(&folder, &prompts, &[&hot[..], &["--top-p", "0.001"]].concat()),
        replies(&folder, &prompts, &[])
    );
    prompts[..39].fill("w8".to_owned());
    assert_eq!(replies(&folder, &prompts, &hot)[39], drawn[39]);
}

#[test]
fn a_bad_record_among_the_prompts_is_named() {
    let folder = chat_job();
    folder.write("prompts.jsonl", "{\"prompt\": \"hello\"}\n{\"text\": \"bye\"}\n");
    let ask = |file| folder.ftc(&["generate", &folder.write_spec("job", &[]), "--base", "--prompts", file]).refusal();
    assert!(ask("prompts.jsonl").contains("prompts.jsonl:2") && ask("a/b").contains("a/b"));
}

#[test]
fn a_chat_remembers_its_turns_until_told_not_to() {
    let folder = chat_job();
    let job = [
        "adapter: Full",
        "train.optimizer: AdamW(lr: 0.01)",
        "train.epochs: 40",
        "target.ranks: 2",
        "sharding.strategy: Full",
    ];
    let turns = [("user", "hello"), ("assistant", "ahoy matey"), ("user", "hello"), ("assistant", "fair winds")];
    let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
    folder.write_records(&[json!({"messages": turns})]);
    folder.train("job", &job);
    folder.write("typed.txt", "hello\n\nhello\n/new\nhello\n");
    let typed = std::fs::File::open(folder.path("typed.txt")).unwrap();
    let chat = Output::of(folder.ftc_command(&["chat", "job.ron"]).stdin(typed).output().unwrap()).succeeded();
    assert_eq!(chat.stdout, "ahoy matey\nfair winds\nahoy matey\n");
    // A chat's last reply is left for the model to write.
    assert_eq!(folder.json(&["generate", "job.ron", "--prompts", "records.jsonl"])["reply"], "fair winds");
}
