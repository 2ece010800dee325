//! Axolotl's top-level keys that depend on no other.

use crate::draft::Pick::Same;
use crate::draft::Rule::{Choice, Count, Flag, Needless, Number, Only, Refused, Replaced, Usual};
use crate::draft::Table;
use crate::trainer::{
    METRICS, NO_PADDING, ONLY_LOSS, OWN_KERNELS, OWN_READER, OWN_TOKENIZER, PLAIN_DPO, PLANNED_MEMORY,
};

pub(super) const OWN_CONFIG: &str = "ftc takes the model as its config.json describes it; edit a copy of that";

const OWN_ORDER: &str = "a new order of all records in every epoch; `data.shuffle: false` keeps the files'";

pub(super) const KEYS: Table = &[
    ("sequence_len", Count("data.max_len")),
    ("sample_packing", Flag("data.packing")),
    ("micro_batch_size", Count("train.micro_batch")),
    (
        "train_on_inputs",
        Choice("data.train_on", &[("true yes on", Same("Messages")), ("false no off", Same("Response"))]),
    ),
    (
        "excess_length_strategy",
        Choice("data.overlong", &[("drop", Same("Drop")), ("truncate", Same("Truncate")), ("raise", Same("Error"))]),
    ),
    (
        "model_type type_of_model tokenizer_type tokenizer_use_fast is_llama_derived_model is_mistral_derived_model \
         is_qwen_derived_model is_falcon_derived_model",
        Needless("ftc knows it from the model"),
    ),
    (
        "cls_model_config",
        Replaced("the model as its config.json describes it; of a multimodal one, the language model trains"),
    ),
    ("test_value eta_min adam_eps", Replaced("nothing, as Axolotl has no such key and ignores it too")),
    ("liger_use_token_scaling", Refused("ftc weighs every token alike")),
    ("strict", Needless("ftc checks every key")),
    (
        "flash_attention flash_attn_* flash_optimum xformers_attention sdp_attention sdpa_varlen flex_attention \
         flex_attn_compile_kwargs eager_attention fused_attn_kernel liger_* unsloth_* \
         cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_kernels use_scattermoe use_sonicmoe \
         experts_implementation deepcompile torchdistx_path gemma4_hybrid_attn_impl use_dsv4_kernels \
         use_glm_dsa_kernels llama4_linearized_experts embeddings_skip_upcast fp32_norm*",
        Needless(OWN_KERNELS),
    ),
    ("sage_attention", Replaced("exact attention")),
    (
        "device_map max_memory gpu_memory_limit gc_steps gc_collect_steps qlora_sharded_model_loading \
         experimental_skip_move_to_device selective_checkpointing eval_batch_size fsdp_version \
         fsdp_final_state_dict_type",
        Needless(PLANNED_MEMORY),
    ),
    ("layer_offloading", Replaced("`sharding.offload`, which offloads if nothing else fits")),
    ("quantize_moe_experts", Needless("`quantize` covers experts too")),
    ("pad_to_sequence_len batch_flattening", Needless(NO_PADDING)),
    ("resize_token_embeddings_to_32x", Replaced("a row for each token, and no unused ones")),
    (
        "sample_packing_sequentially sample_packing_group_size sample_packing_bin_size max_packed_sequence_len",
        Replaced("ftc's packing, which fills each sequence from the whole data set"),
    ),
    ("shuffle_before_merging_datasets", Replaced(OWN_ORDER)),
    (
        "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset \
         num_dataset_shards_to_save sample_packing_* eval_sample_packing multipack_real_batches \
         total_num_tokens total_supervised_tokens streaming_multipack_buffer_size pretrain_multipack_buffer_size",
        Needless(OWN_READER),
    ),
    ("shuffle_merged_datasets", Usual(OWN_ORDER)),
    ("eot_tokens", Replaced("the token that the template ends a reply with")),
    ("mean_resizing_embeddings", Usual("new rows that start near the mean of the old ones")),
    ("pretrain_multipack_attn", Usual("packs whose texts do not attend to each other")),
    ("dataset_exact_deduplication", Flag("data.deduplicate")),
    ("min_sample_len", Count("data.min_len")),
    ("streaming", Replaced("reading all of each split ahead of the run; a slice such as `train[:100000]` reads less")),
    ("tokenizer_use_mistral_common", Replaced("the tokenizer.json and the chat template in the model's folder")),
    ("hf_use_auth_token", Replaced("HF_TOKEN, or the token of `hf auth login`")),
    ("use_tensorboard include_tkps", Needless("ftc does so anyway")),
    (
        "use_wandb wandb_* use_mlflow mlflow_* hf_mlflow_* use_comet comet_* use_trackio trackio_* use_swanlab \
         swanlab_* use_otel_metrics otel_*",
        Replaced(METRICS),
    ),
    ("loss_watchdog_*", Replaced("a stop at the first step that is not finite; a high loss does not stop ftc")),
    (
        "generate_samples num_generation_samples generation_* eval_table_* eval_max_new_tokens",
        Replaced("`output.samples`"),
    ),
    ("save_first_step", Replaced("`ftc run --stop-after 1`")),
    ("profiler_*", Replaced("`ftc run --profile`")),
    ("merge_lora merge_method", Replaced("`ftc merge`")),
    ("gradio_*", Replaced("`ftc generate`")),
    ("use_ray ray_* resources_per_worker", Replaced("`target.ranks`, `target.nodes` and `mpiexec`")),
    ("push_dataset_to_hub", Refused("ftc uploads nothing")),
    ("do_bench_eval bench_* do_causal_lm_eval eval_causal_lm_metrics", Refused(ONLY_LOSS)),
    ("eval_sequence_len", Refused("ftc evaluates at `data.max_len`")),
    ("dataset_shard_*", Refused("write a slice in `data.split`, such as `train[:10%]`")),
    ("default_system_message", Refused("write it into the records or the template")),
    ("added_tokens_overrides shrink_embeddings fix_untrained_tokens", Refused("ftc only adds tokens")),
    ("tokenizer_legacy", Refused(OWN_TOKENIZER)),
    ("rope_scaling model_kwargs reinit_weights use_pose pose_* s2_attention scaling_softmax*", Refused(OWN_CONFIG)),
    ("processor_* image_* freeze_mm_modules", Refused("ftc trains text models only")),
    (
        "gptq* fp8* qat quantization model_quantization_config* nvfp4_* dsv4_fp4_* use_onebitllms",
        Refused("ftc quantizes to NF4 or FP4 only"),
    ),
    ("lisa_*", Refused("the same weights train in every step; `train.only` chooses them")),
    ("embedding_lr embedding_lr_scale lr_groups lr_div_factor jagged_*", Refused("ftc has one rate and one schedule")),
    ("reward_model process_reward_model num_labels center_rewards_coefficient", Refused("ftc trains no reward models")),
    ("trl vllm", Refused("online RL's rewards are code; write `Grpo` in a spec, or give them to ftc in Python")),
    ("ebft use_eaft eaft_*", Refused("ftc has no such loss")),
    (
        "tensor_parallel_size context_parallel_size sequence_parallel_degree expert_parallel_size",
        Only("1", "ftc splits a job by data only"),
    ),
];

pub(super) const PAIR_KEYS: Table = &[
    ("rl_beta dpo_beta orpo_alpha", Number("objective.beta")),
    ("max_prompt_len", Replaced("`data.max_len`, which bounds a prompt with its response")),
];

pub(super) const KTO_KEYS: Table = &[
    ("kto_desirable_weight", Number("objective.desirable_weight")),
    ("kto_undesirable_weight", Number("objective.undesirable_weight")),
];

pub(super) const SIMPO_KEYS: Table =
    &[("simpo_gamma", Number("objective.gamma")), ("cpo_alpha", Number("objective.sft_weight"))];

pub(super) const DPO_KEYS: Table = &[
    ("dpo_label_smoothing", Number("objective.label_smoothing")),
    ("rpo_alpha", Number("objective.sft_weight")),
    ("dpo_use_weighting dpo_norm_loss dpo_loss_weights", Refused(PLAIN_DPO)),
    ("dpo_use_liger_kernel dpo_padding_free dpo_use_logits_to_keep", Needless(OWN_KERNELS)),
    ("dpo_generate_during_eval", Refused(ONLY_LOSS)),
];
