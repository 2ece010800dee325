model_name_or_path: jamba-qlora
torch_dtype: bfloat16
load_in_4bit: true
use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
chat_template: "{% for m in messages %}{{ m['content'] }}\n{% endfor %}"
dataset_mixture:
  datasets:
    - {id: org/data, split: train, columns: [messages], weight: 0.5}
  test_split_size: 0.25
eval_strategy: steps
eval_steps: 5
gradient_accumulation_steps: 2
gradient_checkpointing_kwargs: {use_reentrant: false}
learning_rate: 2.0e-02
lr_scheduler_type: cosine
max_seq_length: 32
max_steps: -1
num_train_epochs: 3
save_total_limit: 1
warmup_ratio: 0.1
