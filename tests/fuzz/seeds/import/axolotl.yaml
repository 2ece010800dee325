base_model: jamba-qlora
load_in_4bit: true
adapter: qlora
lora_r: &rank 8
lora_alpha: *rank
lora_dropout: 0.05
lora_target_linear: true
chat_template: jamba
datasets:
  - path: org/data
    type: chat_template
    split: "train[:20%]"
    field_messages: turns
    message_property_mappings: {role: from, content: value}
tokens: ["<a>"]
special_tokens: {eos_token: "<b>"}
val_set_size: 0.05
sequence_len: 48
sample_packing: true
micro_batch_size: 1
batch_size: 8
num_epochs: 1.5
optimizer: paged_adamw_8bit
learning_rate: 1e-2
warmup_steps: 10
evals_per_epoch: 1
bf16: auto
fsdp: [full_shard, auto_wrap]
fsdp_config:
  fsdp_transformer_layer_cls_to_wrap: JambaAttentionDecoderLayer,JambaMambaDecoderLayer
