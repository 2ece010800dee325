//! What a run leaves for other programs and for people: the export, its card, the event file and the curve.

use std::fs;

use serde_json::json;

use crate::added_tokens::{ADD, job};
use crate::support::{Folder, Output, Run, VOCABULARY, read_tensors, snapshot, write_tensors};

#[test]
fn a_misspelt_target_among_good_ones_and_an_adapter_whose_keys_match_nothing_are_named() {
    let folder = Folder::with_job(2);
    assert!(folder.refuse(&[r#"adapter: Lora(targets: ["q_proj", "v_prj", "o_proj"])"#]).contains("`v_prj`"));
    let adapter = folder.train("first", &[]).tensors;
    let renamed = adapter.into_iter().map(|(name, tensor)| (name.replace(".weight", ".default.weight"), tensor));
    write_tensors(&folder.path("first/adapter/adapter_model.safetensors"), &renamed.collect());
    let start = folder.refuse(&[r#"adapter: Lora(rank: 4, init_from: "first/adapter")"#]);
    for error in [start, folder.ftc(&["merge", "first.ron", "-o", "merged"]).refusal()] {
        assert!(error.contains("no tensor") && error.contains("lora_A.default.weight"), "{error}");
    }
}

#[test]
fn a_merge_carries_added_tokens_and_their_rows_and_a_padded_vocabulary_keeps_its_size() {
    for (tokenizer_size, rows) in [(VOCABULARY, VOCABULARY + 2), (20, VOCABULARY)] {
        let folder = job(tokenizer_size);
        folder.train("job", &[ADD, "train.steps: 30", "train.micro_batch: 2", "train.optimizer: AdamW(lr: 0.01)"]);
        folder.ftc(&["merge", "job.ron", "-o", "merged"]).succeeded();
        assert_eq!(folder.read_json("merged/config.json")["vocab_size"], rows);
        assert_eq!(read_tensors(&folder.path("merged/model.safetensors"))["lm_head.weight"].0[0], rows);
        let plain = folder.write_spec("plain", &[r#"model.source: "merged""#]);
        // A reply shows the spec's added tokens. To the merged model they are special tokens like any other.
        let of_job = (&["generate", "job.ron"][..], ["hello <newer>\n", "ahoy <new>\n"]);
        for (asked, expected) in [of_job, (&["generate", &plain, "--base"], ["hello\n", "ahoy\n"])] {
            let reply = |prompt| folder.ftc(&[asked, &["--prompt", prompt]].concat()).succeeded().stdout;
            assert_eq!(["<new>", "<newer>"].map(reply), expected, "{asked:?}");
        }
    }
}

#[test]
fn a_sharded_export_that_fails_leaves_no_part_and_the_next_is_whole() {
    let folder = Folder::with_job(3);
    let settings = ["adapter: Full", "target.ranks: 3", "sharding.strategy: Full"];
    let whole = folder.train("job", &settings);
    assert!(whole.tensors.keys().eq(read_tensors(&folder.path("model/model.safetensors")).keys()));
    fs::remove_dir_all(folder.path("job/model")).unwrap();
    let names = folder.list("job");
    let limited = format!("ulimit -f 16; exec '{}' run job.ron --resume", env!("CARGO_BIN_EXE_ftc"));
    let error = Output::of(folder.command("sh").args(["-c", &limited]).output().unwrap()).refusal();
    assert!(error.contains("model.safetensors") && folder.list("job") == names, "{error}");
    whole.assert_identical(&folder.train_with("job", &settings, &["--resume"]), "once there is room");
}

#[test]
fn cards_record_the_spec_that_trained_and_nothing_private() {
    let (folder, token) = (Folder::with_job(2), format!("hf_{}", "Q".repeat(34)));
    let spec = folder.write_spec("job", &["quantize: Nf4()", r#"data.eval_source: "records.jsonl""#]);
    let text = fs::read_to_string(folder.path(&spec)).unwrap();
    folder.write(&spec, format!("// Run with HF_TOKEN={token}\n{text}"));
    let spec = folder.path(&spec).display().to_string();
    Output::of(folder.ftc_command(&["run", &spec]).env("HF_TOKEN", &token).output().unwrap()).succeeded();
    folder.write("job.ron", text.replace("lr: 0.05", "lr: 9.0"));
    folder.ftc(&["merge", &spec, "-o", "merged"]).succeeded();

    let read = |name: &str| fs::read_to_string(folder.path(name)).unwrap();
    let private = [token, folder.path("").display().to_string().trim_end_matches('/').to_owned()];
    for name in ["job/adapter/README.md", "job/adapter/.ftc-export", "merged/README.md"] {
        assert!(!private.iter().any(|secret| read(name).contains(secret)), "{}", read(name));
    }
    let loss = format!("{:.4}", Run::read(&folder.path("job")).evaluations[0].1);
    let cards = [read("job/adapter/README.md"), read("merged/README.md")].join("\n");
    snapshot("cards", &cards.replace(&loss, "[loss]").replace(env!("CARGO_PKG_VERSION"), "[version]"));
}

/// Each event's step and `train/loss`, if it has one. The bytes around them are checked in `ftc-formats`.
fn plotted_losses(folder: &Folder) -> Vec<(u8, f32)> {
    let read = |name: &String| fs::read(folder.path("job/tensorboard").join(name)).unwrap();
    let (bytes, mut losses) = (Vec::from_iter(folder.list("job/tensorboard").iter().flat_map(read)), Vec::new());
    let mut rest = &bytes[..];
    while let Some(length) = rest.first_chunk().copied().map(u64::from_le_bytes) {
        let (event, tag) = (&rest[12..][..length as usize], b"train/loss\x15");
        if let Some(at) = event.windows(tag.len()).position(|window| window == tag) {
            losses.push((event[10], f32::from_le_bytes(*event[at + tag.len()..].first_chunk().unwrap())));
        }
        rest = &rest[16 + length as usize..];
    }
    losses
}

#[test]
fn after_a_resume_tensorboard_and_the_curve_have_each_step_once() {
    let folder = Folder::with_job(6);
    folder.train_with("job", &["output.save_every: 2"], &["--stop-after", "3"]);
    // As if the run had been killed after logging step 3.
    fs::remove_dir_all(folder.path("job/checkpoints/step-3")).unwrap();
    let log = folder.ftc(&["run", "job.ron", "--resume"]).succeeded().stderr;
    let losses = Run::read(&folder.path("job")).column("loss");
    assert_eq!(plotted_losses(&folder), Vec::from_iter((1..=6).zip(losses.iter().map(|loss| *loss as f32))));
    let axis = log.lines().skip_while(|line| !line.contains('└')).nth(1).unwrap_or_else(|| panic!("{log}"));
    assert_eq!(Vec::from_iter(axis.split_whitespace()), ["1", "6"]);

    folder.write_records(&[json!({"input_ids": [1, 2]})]);
    folder.ftc(&["run", "job.ron", "--overwrite"]).succeeded();
    assert_eq!(plotted_losses(&folder).len(), 1);
}
