//! What keys mean, and what leaving them out means.

use ftc_compiler::Spec;

use crate::support::{Folder, snapshot};

pub const AXOLOTL: &str = "base_model: org/model\nlearning_rate: 1e-4\ndatasets: [{path: org/data}]\n";
const HANDBOOK: &str = "model_name_or_path: org/model\ndataset_name: org/data\n";
const OLDER_HANDBOOK: &str = "model_name_or_path: org/model\ndataset_mixer: {org/data: 1.0}\n";

pub fn import(folder: &Folder, config: impl AsRef<[u8]>) -> String {
    folder.write("job.yml", config);
    folder.ftc(&["import", "job.yml", "-o", "-"]).succeeded().stdout
}

pub fn settings(spec: &str) -> Spec {
    Spec::parse(spec, "job.ron").unwrap()
}

/// Checks that each case's keys are honoured, and give settings whose `Debug` form has the parts between ` & `.
fn assert_settings(folder: &Folder, base: &str, cases: &[(&str, &str)]) {
    for (keys, wanted) in cases {
        let spec = import(folder, format!("{base}{keys}"));
        let found = format!("{:?}", settings(&spec));
        assert!(wanted.split(" & ").all(|part| found.contains(part)), "{keys} should give {wanted}:\n{spec}");
        assert!(!spec.contains("REFUSED"), "{spec}");
    }
}

#[test]
fn a_key_left_out_has_that_tools_default() {
    let (folder, peft) = (Folder::empty(), "use_peft: true\nload_in_4bit: true\n");
    let configs = [AXOLOTL.to_owned(), format!("{HANDBOOK}{peft}"), format!("{OLDER_HANDBOOK}do_eval: true")];
    snapshot("import-defaults", &configs.map(|config| import(&folder, config)).join("\n"));
}

#[test]
fn axolotls_keys_mean_what_they_do_there() {
    let cases = [
        ("bf16: auto\nfp16: true", "precision: F16"),
        ("bf16: false", "precision: F32"),
        ("lr_scheduler: constant\nwarmup_steps: 10", "Constant, warmup: Steps(0)"),
        ("lr_scheduler: constant_with_warmup\nwarmup_steps: 10\nwarmup_ratio: 0.5", "Constant, warmup: Steps(10)"),
        ("warmup_steps: 1\nadam_beta2: 0.95", "Steps(2) & betas: (0.9, 0.95)"),
        ("max_steps: 50\nval_set_size: 0.1\neval_steps: 0.1", "eval_every: Some(5) & eval_at_start: true"),
        ("num_epochs: 2\nsave_steps: 0.25", "saves_per_epoch: Some(2)"),
        ("save_strategy: no", "save_every: None, saves_per_epoch: None"),
        ("batch_size: 8\nmicro_batch_size: 2", "micro_batch: 2, accumulate: 4"),
        ("optimizer: sgd\nweight_decay: 0.0", "Sgd { lr: 0.0001 }"),
        ("adapter: lora\nrl: dpo\ndpo_beta: 0.2\nlora_dropout: 0.1", "beta: 0.2 & dropout: 0.0, targets"),
        ("adapter: qlora\nbnb_config_kwargs: {bnb_4bit_quant_type: fp4}", "Fp4 & double_quant: true"),
        (
            "tokens: [<a>]\nspecial_tokens: {eos_token: <b>, pad_token: <c>}",
            r#"add_tokens: ["<a>"], special_tokens: {"eos_token": "<b>", "pad_token": "<c>"}"#,
        ),
        ("test_datasets: [{path: org/other}]", r#"eval_split: Some("test") & "org/other""#),
        ("test_datasets: [{path: org/other, split: train}]", r#"eval_split: Some("train")"#),
        ("train_on_inputs: true\nmin_sample_len: 9", "train_on: Messages & min_len: 9"),
        ("dataset_exact_deduplication: true\nchat_template: gemma3", r#"deduplicate: true & Some("gemma")"#),
        ("chat_template: qwen3", r#"chat_template: Some("chatml")"#),
        ("base_model: org/Qwen3-8B\nchat_template: qwen3", "chat_template: None"),
        (
            "datasets: [{path: a/b, name: x, field_messages: m}, {path: c/d, split: y, data_files: 'z/*.json'}]",
            r#""a/b", config: Some("x"), split: Some("train"), files: [], columns: Some({"m": "messages"}) & "c/d", config: None, split: Some("y"), files: ["z/*.json"], columns: None"#,
        ),
        (
            "pretraining_dataset: [{path: a/b, text_column: body, skip: 5}]\nmax_steps: 10\nsequence_len: 1024",
            r#"{"body": "text"} & split: "train[5:165]" & overlong: Split"#,
        ),
        ("datasets: [{path: a/b, type: chat_template}]", r#"ignore: ["history", "input", "context", "query"]"#),
        (
            "adapter: lora\nlora_target_linear: true\nlora_target_modules: [model.embed_tokens]",
            r#"["all-linear", "model.embed_tokens"]"#,
        ),
        ("adapter: lora\nlora_target_modules: '.*(q|v)_proj'", r#"targets: [".*(q|v)_proj"]"#),
        (
            "adapter: lora\nlora_target_modules: [q_proj]\nlora_target_parameters: [mlp.experts.gate_up_proj, mlp.experts.down_proj]",
            r#"["q_proj", "all-experts"] & experts: true"#,
        ),
        (
            "model_quantization_config: Mxfp4Config\nmodel_quantization_config_kwargs: {dequantize: true}",
            "quantize: Off",
        ),
        (
            "rl: kto\nkto_desirable_weight: 0.2\ndatasets: [{path: a/b, type: llama3.ultra}]",
            r#"desirable_weight: 0.2 & Some("llama3") & prompt_format: Auto"#,
        ),
        ("test_datasets: [{path: org/data, split: test}]", r#"eval_split: Some("test"), eval_source: None"#),
        ("test_datasets: [{path: test.jsonl, split: train}]", r#"eval_split: None & "test.jsonl""#),
        ("datasets: [{path: json, data_files: [a.json, b.json], field: body}]", r#""b.json" & {"body": "text"}"#),
        ("datasets: [{path: a/b, split: 'x[:20%]', revision: v1}]", r#""a/b@v1" & split: "x[:20%]""#),
        ("datasets: [{path: a.txt, type: completion}]\nexcess_length_strategy: drop", "Lines & overlong: Split"),
        ("datasets: [{path: a/b, type: completion}, {path: c/d, type: chat_template}]", "overlong: Split"),
        (
            "datasets: [{path: a/b, type: alpaca, train_on_split: train}]\nchat_template: chatml",
            r#"Some("none") & Drop"#,
        ),
        ("datasets: [{path: a/b, type: alpaca}, {path: c/d, type: chat_template}]", "chat_template: None"),
        ("rl: dpo\ndatasets: [{path: a/b, type: {field_prompt: q}}]", "prompt_format: Plain & lr: Some(0.0001)"),
        ("rl: dpo\ndatasets: [{path: a/b, type: chat_template.default}]", "prompt_format: Auto"),
        (
            "chat_template_kwargs: {a: false, b: 'no', c: [1, 0.5, ~, low]}",
            r#""a": Bool(false), "b": String("no"), "c": Array [Number(1), Number(0.5), Null, String("low")]"#,
        ),
        ("base_model: org/Qwen3-30B-A3B\nadapter: lora\nlora_target_linear: true", "experts: false"),
        ("base_model: org/Qwen3-30B-A3B\nadapter: lora\nlora_target_modules: [down_proj]", "experts: true"),
        ("base_model: org/gemma-4-26B-A4B\nadapter: lora\nlora_target_modules: [down_proj]", "experts: false"),
        ("base_model: org/Mixtral\nadapter: lora\nlora_target_modules: [q_proj]", "experts: false"),
        ("model_config: {output_router_logits: true, router_aux_loss_coef: 0.02}", "router_loss: Some(0.02)"),
    ];
    assert_settings(&Folder::empty(), AXOLOTL, &cases);
}

#[test]
fn the_handbooks_keys_mean_what_they_do_there() {
    let pooled = "dataset_mixture:\n  datasets: [{id: a/b, split: train_sft}, {id: a/b, split: test_sft}]\n  \
                  test_split_size: 1000";
    let weighted = "dataset_mixture: {datasets: [{id: a/b, split: x, weight: 0.07}, {id: a/b, split: y}]}";
    let cases = [
        ("warmup_steps: 0\nwarmup_ratio: 0.1", "Ratio(0.1)"),
        ("eval_strategy: steps\nlogging_steps: 5", r#"eval_every: Some(5) & eval_split: Some("test")"#),
        ("save_strategy: epoch\nsave_steps: 7", "save_every: None, saves_per_epoch: Some(1)"),
        ("assistant_only_loss: true\npacking: true", "packing: true & train_on: Response"),
        ("beta: 0.01\nuse_peft: true", "beta: 0.01 & lr: Some(1e-6) & dropout: 0.0, targets & train_on: Response"),
        ("seed: 1", "text_files: Lines & overlong: Truncate & prompt_format: Plain"),
        ("packing: true\npacking_strategy: bfd_split", "overlong: Split"),
        ("dataset_mixture: {datasets: [{id: a/b, columns: [messages, chat_template_kwargs]}]}", r#""a/b""#),
        (weighted, r#"split: Some("x[:7%]") & split: Some("y")"#),
        ("dataset_mixture: {datasets: [{id: a/b, weight: 2.5}]}", "weight: Some(2.5)"),
        (pooled, r#"split: "train_sft", eval_split: Some("test_sft")"#),
    ];
    assert_settings(&Folder::empty(), HANDBOOK, &cases);
    let splits = ("dataset_splits: [train_sft, test_sft]\nevaluation_strategy: epoch", cases[6].1);
    assert_settings(
        &Folder::empty(),
        OLDER_HANDBOOK,
        &[splits, ("dataset_mixer: {a/b: 0.5, c/d: 0.5}", "train[:50%]")],
    );
}

#[test]
fn fsdp_and_deepspeed_become_a_strategy() {
    let folder = Folder::empty();
    let zero = r#"{"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": true}},
                   "bf16": {"enabled": "auto"}, "gradient_clipping": 0.5, "train_batch_size": "auto"}"#;
    folder.write("speed.json", zero);
    let cases = [
        ("fsdp: shard_grad_op auto_wrap offload", "strategy: GradOp & offload: Params"),
        ("fsdp_version: 2\nfsdp_config: {reshard_after_forward: false}", "strategy: GradOp"),
        ("fsdp_config: {activation_checkpointing: true}\ngradient_checkpointing: false", "strategy: Full & Layers"),
        ("dp_shard_size: 4\ndp_replicate_size: 2\nfsdp_config: {reshard_after_forward: true}", "group: 4 & Some(8)"),
        ("deepspeed: speed.json", "strategy: Full & offload: Params & clip: 0.5"),
        ("deepspeed: {zero_optimization: {stage: 2.0}}", "strategy: GradOp"),
        ("deepspeed: deepspeed_configs/zero3_bf16.json", "strategy: Full"),
    ];
    assert_settings(&folder, AXOLOTL, &cases);

    folder.write("job.yml", HANDBOOK);
    let launches = [
        ("DEEPSPEED\ndeepspeed_config: {zero_stage: 3, offload_param_device: none}", "strategy: Full"),
        ("DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: speed.json}", "offload: Params"),
        ("FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}", "Hybrid { group: 8 }"),
        ("MULTI_GPU", "strategy: Replicate"),
    ];
    for (keys, wanted) in launches {
        folder.write("launch.yaml", format!("num_processes: 16\nnum_machines: 2\ndistributed_type: {keys}"));
        let spec = folder.ftc(&["import", "job.yml", "--accelerate", "launch.yaml", "-o", "-"]).succeeded().stdout;
        let found = format!("{:?}", settings(&spec));
        assert!(found.contains(wanted) && found.contains("ranks: Some(16), nodes: 2"), "{spec}");
    }
    folder.write("job.yml", format!("{HANDBOOK}deepspeed: speed.json"));
    let spec = folder.ftc(&["import", "job.yml", "--accelerate", "launch.yaml", "-o", "-"]).succeeded().stdout;
    assert!(spec.contains("strategy: Full") && !spec.contains("REFUSED"), "the config overrules MULTI_GPU: {spec}");
    assert!(folder.ftc(&["import", "launch.yaml"]).refusal().contains("--accelerate"));
}

#[test]
fn a_flag_that_replaces_a_key_exists() {
    let folder = Folder::empty();
    let keys = "profiler_steps: 3\nsave_first_step: true\noverwrite_output_dir: true\nresume_from_checkpoint: a";
    let (spec, help) = (import(&folder, format!("{AXOLOTL}{keys}")), folder.ftc(&["run", "--help"]).succeeded().stdout);
    let flags = Vec::from_iter(spec.split("`ftc run ").skip(1).filter_map(|rest| rest.split(['`', ' ']).next()));
    assert_eq!(flags.len(), 4, "{spec}");
    assert!(flags.iter().all(|flag| help.split_whitespace().any(|word| word == *flag)), "{flags:?}");
}

#[test]
fn methods_and_their_settings_are_translated() {
    let folder = Folder::empty();
    let common = "base_model: org/model\nlearning_rate: 1e-4\ndatasets: [{path: org/data, type: chat_template}]";
    let cases: &[(&str, &[&str])] = &[
        ("adapter: lora\npeft_use_dora: true\ncosine_min_lr_ratio: 0.1", &["dora: true", "min_lr_ratio: 0.1"]),
        ("lr_scheduler: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr: 5e-5}", &["min_lr_ratio: 0.5"]),
        ("adapter: lora\nlora_target_linear: true\nlora_target_modules: [lm_head]", &[r#"["all-linear", "lm_head"]"#]),
        ("rl: dpo\ndpo_label_smoothing: 0.1\nrpo_alpha: 0.5", &["label_smoothing: 0.1", "sft_weight: 0.5"]),
        ("rl: dpo\ndpo_loss_type: [apo_zero]", &["loss: ApoZero"]),
        ("rl: ipo", &["objective: Dpo(", "loss: Ipo"]),
        ("rl: orpo\norpo_alpha: 0.2", &["objective: Orpo(", "beta: 0.2"]),
        ("rl: simpo\nsimpo_gamma: 0.3", &["objective: Simpo(", "beta: 0.1", "gamma: 0.3", "sft_weight: 1.0"]),
        ("val_set_size: 0.1\neval_steps: 5\nearly_stopping_patience: 3", &["patience: 3"]),
    ];
    for (keys, fields) in cases {
        let spec = import(&folder, format!("{common}\n{keys}"));
        assert!(fields.iter().all(|field| spec.contains(field)) && !spec.contains("REFUSED"), "{spec}");
    }
}

#[test]
fn no_key_vanishes() {
    let folder = Folder::empty();
    folder.write("speed.json", r#"{"zero_optimization": {"stage": 1, "novel": 1}, "gradient_clipping": 0.5}"#);
    let config = "
base_model: org/model
learning_rate: 1e-4
learning_rate: 2e-4
sequense_len: 100
hub_token: secret
novel: {inner: [{deep: 1}], empty: }
datasets:
  - {path: org/data, shards: 4, type: jeopardy, roles: {user: [human], assistant: [pirate]}, novel: 1}
  - {path: org/other, name: second}
adapter: lora
lora_target_modules: [q_proj, '.*_proj']
loraplus_lr_ratio: 16
num_epochs: 1.5
optimizer: lion_8bit
max_grad_norm: 1.0
plugins: [axolotl.integrations.liger.LigerPlugin, mine.Plugin]
deepspeed: speed.json
";
    let spec = import(&folder, config);
    assert!(!spec.contains("secret"));
    let output = folder.ftc(&["import", "job.yml"]).succeeded();
    snapshot("import-refusals", &format!("{}{}\n{spec}", output.stdout, output.stderr));
}

#[test]
fn a_key_that_changes_the_result_is_never_called_needless() {
    let keys = [
        "gradient_accumulation_steps: 2",
        "liger_use_token_scaling: true",
        "sample_packing_sequentially: true",
        "group_by_length: true",
        "resize_token_embeddings_to_32x: true",
        "shuffle_merged_datasets: false",
        "mean_resizing_embeddings: false",
        "sage_attention: true",
        "eta_min: 1e-6",
        "quantize_moe_experts: false",
    ];
    let folder = Folder::empty();
    folder.write("job.yml", format!("{AXOLOTL}base_model: org/Mixtral\nadapter: qlora\n{}", keys.join("\n")));
    let summary = folder.ftc(&["import", "job.yml"]).succeeded().stdout;
    for key in keys.map(|line| line.split(':').next().unwrap()) {
        assert!(summary.contains(key), "{key} is neither replaced nor refused:\n{summary}");
    }
}

#[test]
fn unfrozen_parameters_are_matched_against_the_names_of_parameters() {
    let folder = Folder::empty();
    folder.write_model(&serde_json::json!({"tie_word_embeddings": true}));
    let patterns =
        "['^lm_head.weight$', model.layers.2., 'model.layers.[01].+gate.+weight', model.norm.*, model.layers.9]";
    let spec = import(&folder, format!("{AXOLOTL}base_model: model\nunfrozen_parameters: {patterns}"));
    let wanted = ["model.layers.0.mlp.gate_proj", "model.layers.1.mlp.gate_proj", "model.layers.2", "model.norm"];
    assert_eq!(settings(&spec).train.only, wanted);
    assert!(spec.contains("unfrozen_parameters[0], unfrozen_parameters[4]: by nothing"), "{spec}");
}
