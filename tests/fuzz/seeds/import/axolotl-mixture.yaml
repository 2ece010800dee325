base_model: jamba-qlora
learning_rate: 1e-4
max_steps: 10
chat_template: qwen3
datasets:
  - path: org/a
    data_files: ["x/*.jsonl"]
    type: {field_instruction: q, system_prompt: Be brief., format: "{instruction} {{ {input}", no_input_format: "{instruction}"}
  - {path: org/b, name: en, split: "train[:5%]", type: chatml.intel}
test_datasets: [{path: org/c}]
pretraining_dataset:
unfrozen_parameters: ["^lm_head.weight$", "model.layers.[0-1].+mamba"]
special_tokens: {eos_token: <a>, additional_special_tokens: [<b>]}
dataset_exact_deduplication: true
