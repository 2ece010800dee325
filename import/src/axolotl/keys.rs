//! Axolotl's top-level keys that depend on no other.

use crate::draft::Pick::Same;
use crate::draft::Rule::{Choice, Count, Flag, Needless, Number, Only, Refused, Replaced};
use crate::draft::Table;
use crate::trainer::{
    METRICS, NO_PADDING, ONLY_LOSS, OWN_KERNELS, OWN_READER, OWN_TOKENIZER, PLAIN_DPO, PLANNED_MEMORY,
};

pub(super) const OWN_CONFIG: &str = "ftc takes the model as its config.json describes it; edit a copy of that";

pub(super) const KEYS: Table = &[
    ("sequence_len", Count("data.max_len")),
    ("sample_packing", Flag("data.packing")),
    ("micro_batch_size", Count("train.micro_batch")),
    ("train_on_inputs", Choice("data.train_on", &[("true yes on", Same("All")), ("false no off", Same("Response"))])),
    (
        "excess_length_strategy",
        Choice("data.overlong", &[("drop", Same("Drop")), ("truncate", Same("Truncate")), ("raise", Same("Error"))]),
    ),
    (
        "model_type type_of_model tokenizer_type tokenizer_use_fast is_llama_derived_model is_mistral_derived_model \
         is_qwen_derived_model is_falcon_derived_model",
        Needless("ftc knows it from the model"),
    ),
    ("strict", Needless("ftc checks every key")),
    (
        "flash_attention flash_attn_* flash_optimum xformers_attention sdp_attention sdpa_varlen flex_attention \
         flex_attn_compile_kwargs eager_attention sage_attention fused_attn_kernel liger_* unsloth_* \
         cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_kernels use_scattermoe use_sonicmoe \
         experts_implementation deepcompile torchdistx_path embeddings_skip_upcast fp32_norm*",
        Needless(OWN_KERNELS),
    ),
    (
        "device_map max_memory gpu_memory_limit gc_steps gc_collect_steps qlora_sharded_model_loading \
         experimental_skip_move_to_device selective_checkpointing eval_batch_size fsdp_version \
         fsdp_final_state_dict_type",
        Needless(PLANNED_MEMORY),
    ),
    ("layer_offloading", Replaced("`sharding.offload`, which offloads if nothing else fits")),
    ("quantize_moe_experts", Needless("`quantize` covers experts too")),
    ("pad_to_sequence_len batch_flattening resize_token_embeddings_to_32x", Needless(NO_PADDING)),
    (
        "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset \
         num_dataset_shards_to_save sample_packing_* eval_sample_packing multipack_real_batches \
         max_packed_sequence_len total_num_tokens total_supervised_tokens shuffle_before_merging_datasets",
        Needless(OWN_READER),
    ),
    ("shuffle_merged_datasets", Needless("every epoch is shuffled anew")),
    ("eot_tokens", Needless("ftc finds the end of a turn from the template")),
    ("mean_resizing_embeddings", Needless("new rows start at the mean of the old ones")),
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
    ("pretraining_dataset streaming* pretrain_*", Refused("ftc does not stream data sets")),
    (
        "dataset_exact_deduplication min_sample_len dataset_shard_*",
        Refused("ftc filters no records; `data.split` takes a slice"),
    ),
    ("default_system_message", Refused("write it into the records or the template")),
    ("added_tokens_overrides shrink_embeddings fix_untrained_tokens", Refused("ftc only adds tokens")),
    ("tokenizer_use_mistral_common tokenizer_legacy", Refused(OWN_TOKENIZER)),
    ("rope_scaling model_kwargs reinit_weights use_pose pose_* s2_attention scaling_softmax*", Refused(OWN_CONFIG)),
    ("processor_* image_* freeze_mm_modules", Refused("ftc trains text models only")),
    ("gptq* fp8* qat quantization model_quantization_config*", Refused("ftc quantizes to NF4 or FP4 only")),
    ("unfrozen_parameters lisa_*", Refused("ftc trains every weight, or an adapter and its `train_also`")),
    ("embedding_lr embedding_lr_scale lr_groups lr_div_factor jagged_*", Refused("ftc has one rate and one schedule")),
    (
        "reward_model process_reward_model num_labels trl vllm ebft kto_* use_eaft eaft_*",
        Refused("ftc has no reward models, and `Kto` and `Grpo` are set in a spec"),
    ),
    (
        "tensor_parallel_size context_parallel_size sequence_parallel_degree expert_parallel_size",
        Only("1", "ftc splits a job by data only"),
    ),
];

pub(super) const PAIR_KEYS: Table = &[
    ("rl_beta dpo_beta orpo_alpha", Number("objective.beta")),
    ("max_prompt_len", Replaced("`data.max_len`, which bounds a prompt with its response")),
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
