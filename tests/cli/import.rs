//! Other tools' configs, imported and trained; and `ftc init`.

mod keys;
mod reading;

use serde_json::json;

use crate::support::{Folder, Run, snapshot};
use crate::text::{chat_job, chat_job_of_jamba};

const RECIPE: &str = r#"
model_name_or_path: model
model_revision: main
torch_dtype: bfloat16
attn_implementation: flash_attention_2
load_in_4bit: true
bnb_4bit_quant_storage: bfloat16
use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
chat_template: "{% for m in messages %}{{ '<' + m['role'] + '> ' + m['content'] + eos_token }}\n{% endfor %}"
dataset_mixture:
  datasets:
    - {id: records.jsonl, columns: [messages], weight: 1.0}
  test_split_size: 0.25
bf16: true
do_eval: true
eval_strategy: epoch
gradient_accumulation_steps: 2
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: false
learning_rate: 2.0e-02
lr_scheduler_type: cosine
max_seq_length: 32
max_steps: -1
num_train_epochs: 3
output_dir: trained
per_device_train_batch_size: 2
report_to: [tensorboard]
save_strategy: "steps"
save_steps: 4
save_total_limit: 1
warmup_ratio: 0.1
"#;

const ACCELERATE: &str = "
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_sharding_strategy: FULL_SHARD
  fsdp_use_orig_params: false
mixed_precision: 'no'
num_machines: 1
num_processes: 2
use_cpu: true
";

const AXOLOTL: &str = "
base_model: model
tokenizer_type: AutoTokenizer
load_in_4bit: true
adapter: qlora
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, in_proj, x_proj, out_proj, gate_proj, up_proj, down_proj]
chat_template: jamba
datasets:
  - path: records.jsonl
    type: chat_template
    drop_system_message: true
    field_messages: turns
    message_property_mappings: {role: from, content: value}
val_set_size: 0.0
sequence_len: 48
sample_packing: true
output_dir: trained
gradient_accumulation_steps: 2
micro_batch_size: 1
max_steps: 20
optimizer: paged_adamw_8bit
learning_rate: 1e-2
warmup_steps: 0
bf16: auto
gradient_checkpointing: true
evals_per_epoch: 1
wandb_project:
fsdp: [full_shard, auto_wrap]
fsdp_config:
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: true
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: JambaAttentionDecoderLayer,JambaMambaDecoderLayer
  fsdp_sharding_strategy: FULL_SHARD
";

fn text(folder: &Folder, name: &str) -> String {
    std::fs::read_to_string(folder.path(name)).unwrap()
}

/// Compiles `file` for the CPU, checks that its 4-bit codes are sharded, and trains it.
fn train_sharded(folder: &Folder, file: &str, flags: &[&str]) -> Run {
    let compile = [&["compile", file, "-o", "job.plan", "--json", "--device", "cpu"], flags].concat();
    let summary: serde_json::Value = serde_json::from_str(&folder.ftc(&compile).succeeded().stdout).unwrap();
    let groups = summary["groups"].as_array().unwrap();
    assert!(groups.iter().any(|group| group["dtype"] == "u8" && group["sharded"] == true), "{summary}");
    folder.ftc(&["run", "job.plan", "--overwrite"]).succeeded();
    Run::read(&folder.path("trained"))
}

#[test]
fn a_handbook_recipe_trains_sharded() {
    let folder = chat_job();
    // Copies would all be held out together, so each request has a length of its own.
    let longer = |words| {
        text(&folder, "records.jsonl")
            .replace(r#""user","content":""#, &format!(r#""user","content":"{}"#, "hello ".repeat(words)))
    };
    folder.write("records.jsonl", String::from_iter((0..16).map(longer)));
    folder.write("recipe.yaml", RECIPE);
    folder.write("fsdp.yaml", ACCELERATE);
    let summary = folder.ftc(&["import", "recipe.yaml", "--accelerate", "fsdp.yaml"]).succeeded().stdout;
    snapshot("import-handbook", &format!("{summary}\n{}", text(&folder, "recipe.ron")));

    let losses = train_sharded(&folder, "recipe.ron", &[]).column("loss");
    assert_eq!(losses.len(), 9, "three epochs of 24 records, 8 to a step");
    assert!(losses[8] < 0.8 * losses[0], "{losses:?}");
    assert_eq!(text(&folder, "trained/metrics.jsonl").matches("eval_loss").count(), 3);
    let adapter = folder.read_json("trained/adapter/adapter_config.json");
    assert_eq!((&adapter["r"], &adapter["lora_dropout"]), (&json!(8), &json!(0.05)));
}

#[test]
fn an_axolotl_config_trains_every_expert_sharded_with_or_without_an_import() {
    let folder = chat_job_of_jamba("turns", 60);
    folder.write("jamba.yml", AXOLOTL);
    let summary = folder.ftc(&["import", "jamba.yml"]).succeeded().stdout;
    snapshot("import-axolotl", &format!("{summary}\n{}", text(&folder, "jamba.ron")));

    let run = train_sharded(&folder, "jamba.ron", &["--ranks", "4"]);
    let losses = run.column("loss");
    // Rounding differs between CPUs and can send the first few steps either way, so only a longer run is judged.
    assert!(losses[19] < 0.6 * losses[0], "{losses:?}");
    assert!(run.column("tokens")[0] > 8.0 * 24.0, "eight sequences are packed");
    let layers = ["self_attn.q_proj", "mamba.in_proj"].map(str::to_owned);
    for layer in layers.into_iter().chain((0..3).map(|expert| format!("experts.{expert}.down_proj"))) {
        let mut factors = run.tensors.iter().filter(|(name, _)| name.ends_with(&format!("{layer}.lora_B.weight")));
        assert!(factors.any(|(_, (_, values))| values.iter().any(|value| *value != 0.0)), "{layer} has not trained");
    }
    run.assert_identical(&train_sharded(&folder, "jamba.yml", &["--ranks", "4"]), "the config is its spec");
}

const SMALL: &str = "base_model: model\nlearning_rate: 0.01\nsequence_len: 32\ndatasets: [{path: records.jsonl}]\n";

#[test]
fn commands_take_a_config_only_if_they_can_honour_it() {
    let folder = chat_job();
    folder.write("job.yml", format!("{SMALL}use_wandb: true\n"));
    assert!(folder.ftc(&["data", "job.yml"]).succeeded().stdout.contains("ahoy matey"));
    let warnings = folder.ftc(&["run", "job.yml"]).succeeded().stderr;
    assert!(warnings.contains("job.yml:5: use_wandb: by metrics.jsonl"), "{warnings}");
    assert!(folder.path("model-out/model/config.json").exists());

    folder.write("job.yml", format!("{SMALL}neftune_noise_alpha: 5\n"));
    assert!(folder.ftc(&["compile", "job.yml"]).refusal().contains("job.yml:5: neftune_noise_alpha: ftc adds no"));
    folder.write("job.yml", format!("{SMALL}adapter: lora\nlora_target_modules: [q_prj]\n"));
    assert!(folder.ftc(&["compile", "job.yml"]).refusal().contains("--> job.yml:6, lora_target_modules"));
}

#[test]
fn a_prompt_format_of_the_config_s_own_gives_axolotl_s_text() {
    let folder = chat_job();
    folder.write_records(&[
        json!({"q": "hello", "a": "ahoy"}),
        json!({"q": "hello", "input": "fair", "a": "matey", "system": "winds"}),
    ]);
    let kind = r#"{field_instruction: q, field_output: a, system_prompt: bye, system_format: "{system} <user> ", format: "{instruction} {input} {{}} ", no_input_format: "{instruction} <assistant> "}"#;
    folder.write("job.yml", SMALL.replace("records.jsonl", &format!("records.jsonl, type: {kind}")));
    let lines = folder.ftc(&["data", "job.yml", "--json"]).succeeded().stdout;
    let ids = Vec::from_iter(lines.lines().map(|line| line.parse::<serde_json::Value>().unwrap()["input_ids"].take()));
    assert_eq!(ids, [json!([5, 1, 4, 2, 6, 0]), json!([9, 1, 4, 8, 3, 7, 0])]);
}

#[test]
fn a_target_that_the_model_lacks_is_skipped_as_peft_does_but_with_a_warning() {
    let folder = chat_job();
    folder.write("job.yml", format!("{SMALL}adapter: lora\nlora_target_modules: [q_proj, q_a_proj]\n"));
    let warnings = folder.ftc(&["compile", "job.yml"]).succeeded().stderr;
    assert!(warnings.contains("lora_target_modules[1]: by nothing"), "{warnings}");
}

#[test]
fn paths_lead_to_the_same_files_from_the_specs_folder() {
    let folder = chat_job();
    std::fs::create_dir_all(folder.path("specs/new")).unwrap();
    folder.write("configs/job.yml", SMALL.replace("records", "beside"));
    folder.write("configs/beside.jsonl", text(&folder, "records.jsonl"));
    folder.ftc(&["import", "configs/job.yml", "-o", "specs/new/job.ron"]).succeeded();
    for job in ["specs/new/job.ron", "configs/job.yml"] {
        folder.ftc(&["run", job]).succeeded();
        std::fs::remove_dir_all(folder.path("model-out")).unwrap();
    }
}

#[test]
fn no_file_is_overwritten_unasked() {
    let folder = chat_job();
    folder.write("job.yml", SMALL);
    for command in [&["import", "job.yml"][..], &["init", "model", "records.jsonl"]] {
        folder.write("job.ron", "mine");
        assert!(folder.ftc(command).refusal().contains("--overwrite"));
        folder.ftc(&[command, &["-o", "job.yml", "--overwrite"]].concat()).refusal();
        assert_eq!((text(&folder, "job.ron"), text(&folder, "job.yml")), ("mine".to_owned(), SMALL.to_owned()));
        folder.ftc(&[command, &["--overwrite"]].concat()).succeeded();
        assert!(text(&folder, "job.ron").contains("Spec("));
    }
}

#[test]
fn a_first_spec_trains_and_its_suggestions_compile() {
    let folder = chat_job();
    assert!(folder.ftc(&["init", "model", "missing.jsonl"]).refusal().contains("missing.jsonl"));
    folder.ftc(&["init", "model", "records.jsonl"]).succeeded();
    folder.ftc(&["run", "job.ron"]).succeeded();
    let spec = text(&folder, "job.ron");
    folder.write("all.ron", spec.replace("    // ", "    "));
    folder.ftc(&["compile", "all.ron", "--no-data"]).succeeded();

    folder.write_records(&[json!({"prompt": "hello", "chosen": " ahoy", "rejected": " bye"})]);
    folder.ftc(&["init", "model", "records.jsonl", "--overwrite"]).succeeded();
    folder.ftc(&["run", "job.ron", "--overwrite"]).succeeded();
    assert!(text(&folder, "out/metrics.jsonl").contains("reward_margin"));

    folder.write_records(&[json!({"text": "hello", "scores": [4, 5]})]);
    for data in ["records.jsonl", "owner/set@refs/convert/parquet"] {
        folder.ftc(&["init", "model", data, "--overwrite"]).succeeded();
        assert!(text(&folder, "job.ron").contains(data) && !text(&folder, "job.ron").contains("objective"));
    }
}
