//! Replies: what must not change them, and the room that a plan has for them.

use serde_json::json;

use crate::families::job;
use crate::support::{Folder, model};

const PROMPT: &str = "w3 w7 w11 w4 w30 w9 w21";

#[test]
fn a_reply_does_not_depend_on_the_ranks_or_on_what_ran_before() {
    for fixture in ["mistral-window", "jamba-full"] {
        let folder = job(fixture, &json!({"eos_token_id": null}));
        model::write_numbered_words(&folder);
        // Shorter than the prompt, which is therefore read in several passes.
        folder.write_records(&[json!({"input_ids": [5, 6, 7]}), json!({"input_ids": [9, 8]})]);
        let alone = folder.write_spec("alone", &["data.max_len: 24"]);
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
    }
}

#[test]
fn a_generous_max_len_gives_replies_the_room_that_training_leaves() {
    let folder = Folder::with_job(4);
    model::write_numbered_words(&folder);
    let room = |settings: &[&str]| {
        let prompt = "w1 ".repeat(5000);
        let error =
            folder.ftc(&["generate", &folder.write_spec("job", settings), "--base", "--prompt", &prompt]).refusal();
        let (_, rest) = error.split_once("room for ").unwrap_or_else(|| panic!("{error}"));
        rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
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
