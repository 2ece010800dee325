//! A base model that is taught a chat format whose tokens it never learned.

use std::fs;

use serde_json::{Value, json};

use crate::added_tokens::{ADD, EMBEDDING_ROWS, WIDTH, write_tokenizer};
use crate::support::{Folder, VOCABULARY, read_tensors, write_tensors};

/// The end of a turn, a spare special token, and the start of a turn.
const SPECIAL: [(usize, &str); 3] = [(9, "w1"), (20, "w12"), (30, "w22")];
const TEMPLATE: &str = r#"data.chat_template: "{% for m in messages %}w22 {{ m.content }} w1 {% endfor %}{{ 'w22' if add_generation_prompt }}""#;
const TRAINING: [&str; 4] =
    [TEMPLATE, "train.optimizer: AdamW(lr: 0.02)", "train.steps: 40", r#"data.eval_source: "eval.jsonl""#];

/// With `unlearned`, the end of a turn has nearly the spare token's row in that table.
fn job(unlearned: Option<&str>) -> Folder {
    let folder = Folder::with_job(0);
    write_tokenizer(&folder, VOCABULARY);
    let listed = SPECIAL
        .map(|(id, content)| (id.to_string(), json!({"content": content, "special": true, "single_word": true})));
    let settings = json!({"eos_token": "</s>", "added_tokens_decoder": Value::from_iter(listed)});
    folder.write("model/tokenizer_config.json", settings.to_string());
    folder.write_records(&[json!({"prompt": "hello", "completion": "ahoy"})]);
    folder.write("eval.jsonl", json!({"prompt": "hello hello", "completion": "ahoy"}).to_string());
    if let Some(table) = unlearned {
        let mut tensors = read_tensors(&folder.path("model/model.safetensors"));
        let values = &mut tensors.get_mut(table).unwrap().1;
        values.copy_within(20 * WIDTH..21 * WIDTH, 9 * WIDTH);
        values[9 * WIDTH] += 0.01;
        write_tensors(&folder.path("model/model.safetensors"), &tensors);
    }
    folder
}

#[test]
fn only_unlearned_rows_train_and_they_start_as_the_base_has_them() {
    let learned = job(None);
    assert!(!learned.train("job", &[TEMPLATE]).tensors.contains_key(EMBEDDING_ROWS));
    for table in ["model.embed_tokens.weight", "lm_head.weight"] {
        let folder = job(Some(table));
        let still = [TEMPLATE, ADD, "train.optimizer: Sgd(lr: 0.0)"];
        let (lora, full) =
            (folder.train("job", &still), folder.train("full", &[&still[..], &["adapter: Full"]].concat()));
        let ids = &folder.read_json("job/adapter/adapter_config.json")["trainable_token_indices"];
        assert_eq!(ids["lm_head"], json!([9, VOCABULARY, VOCABULARY + 1]));
        assert_eq!(
            lora.tensors[EMBEDDING_ROWS].1[..WIDTH],
            full.tensors["model.embed_tokens.weight"].1[9 * WIDTH..10 * WIDTH]
        );
        assert!((lora.column("loss")[0] - full.column("loss")[0]).abs() < 1e-5);
    }
}

#[test]
fn the_taught_model_stops_and_its_merge_scores_as_it_does() {
    let folder = job(Some("lm_head.weight"));
    let run = folder.train("job", &[&TRAINING[..], &["target.ranks: 2", "sharding.strategy: Full"]].concat());
    for device in [&[][..], &["--device", "cpu"]] {
        let ask = [&["generate", "job.ron", "--prompt", "hello"], device].concat();
        assert_eq!(folder.ftc(&ask).succeeded().stdout, "ahoy\n");
    }
    folder.ftc(&["merge", "job.ron", "-o", "merged"]).succeeded();
    assert_eq!(folder.read_json("merged/generation_config.json")["eos_token_id"], json!([9, 0]));
    let merged = folder.json(&["eval", "job.ron", "--base", "--set", "model.source=merged", "--set", "adapter=Full"]);
    assert!((merged["loss"].as_f64().unwrap() - run.evaluations[0].1).abs() < 1e-4);
    assert!(
        fs::read_to_string(folder.path("job/adapter/README.md")).unwrap().contains("Serve the folder that `ftc merge`")
    );

    let next =
        folder.write_spec("next", &[&TRAINING[..], &[r#"adapter: Lora(rank: 4, init_from: "job/adapter")"#]].concat());
    let start = folder.json(&["eval", &next, "--base"])["loss"].as_f64().unwrap();
    assert!((start - run.evaluations[0].1).abs() < 1e-4, "`--base` is the model as the run starts");
}

#[test]
fn a_plan_that_could_not_see_the_rows_is_refused_before_it_trains() {
    let folder = job(Some("lm_head.weight"));
    folder.ftc(&["compile", &folder.write_spec("job", &[TEMPLATE]), "--no-data"]).succeeded();
    assert!(folder.ftc(&["run", "job.plan"]).refusal().contains("never learned `w1`"));
}
