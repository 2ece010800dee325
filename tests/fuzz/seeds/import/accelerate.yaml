distributed_type: FSDP
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_offload_params: true
  fsdp_sharding_strategy: HYBRID_SHARD
mixed_precision: 'no'
num_machines: 2
num_processes: 4
