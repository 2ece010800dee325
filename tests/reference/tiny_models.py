"""Configs of tiny models, for each family."""

from dataclasses import replace
from typing import Any

from case import Model


def llama(hidden: int, mlp: int, layers: int, heads: tuple[int, int], **config: Any) -> Model:
    """`heads` counts the query heads, then the key and value heads."""
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    attention = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "max_position_embeddings": 256}
    return Model({**sizes, **attention, "vocab_size": 53, "rms_norm_eps": 1e-5, **config})


def like_llama(family: str, layers: int, **config: Any) -> Model:
    return replace(llama(16, 24, layers, (2, 1), **config), family=family)


def gpt(family: str, **config: Any) -> Model:
    sizes = {"vocab_size": 53, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return Model(
        {**sizes, "max_position_embeddings": 48, "bos_token_id": 0, "eos_token_id": 0, **config}, family=family
    )


def jamba(**config: Any) -> Model:
    """Attention between two Mamba layers. Norms of so few channels would magnify rounding, but for the large eps."""
    layers = {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1, "num_key_value_heads": 1}
    return gpt("jamba", **{**layers, "intermediate_size": 4, "num_experts": 1, "rms_norm_eps": 0.1, **config})


GPT2 = gpt("gpt2", n_inner=24, embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0, scale_attn_by_inverse_layer_idx=True)
NEOX_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}


def mixture(family: str, hidden: int, mlp: int, layers: int, **config: Any) -> Model:
    return replace(llama(hidden, mlp, layers, (2, 1), **config), family=family)


QWEN3_MOE = {"moe_intermediate_size": 12, "num_experts": 5, "num_experts_per_tok": 3}

SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
TOWER = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


def recent(family: str, layers: int, **config: Any) -> Model:
    """Its default special tokens would lie outside the vocabulary."""
    return like_llama(family, layers, **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **config})


def gemma(family: str, layers: int, **config: Any) -> Model:
    """So many norms of so few channels would magnify rounding, but for the large eps."""
    return recent(family, layers, **{"head_dim": 8, "sliding_window": 5, "rms_norm_eps": 0.1, **config})


def gemma4(family: str, layers: int, **config: Any) -> Model:
    kinds = {"layer_types": SLIDING_THEN_FULL * (layers // 2), "global_head_dim": 16}
    return gemma(family, layers, **{**kinds, "final_logit_softcapping": 3.0, **config})


def multimodal(family: str, text: Model, **config: Any) -> Model:
    return Model({"text_config": {**text.config, "model_type": text.family}, **config}, family=family)


def published(model: Model, **keys: Any) -> Model:
    return replace(model, published_keys=keys)


def phi3(**rope: Any) -> Model:
    factors = {"short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0]}
    parameters = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75, **factors, **rope}
    trained = rope["original_max_position_embeddings"]
    return recent("phi3", 1, rope_parameters=parameters, original_max_position_embeddings=trained, sliding_window=9)


def lfm2(family: str, **config: Any) -> Model:
    return recent(family, 2, layer_types=["full_attention", "conv"], **config)


def delta_net(family: str, layers: int, **config: Any) -> Model:
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    heads |= {"linear_key_head_dim": 8, "linear_value_head_dim": 3}
    kinds = ["linear_attention", "full_attention"][:layers]
    return recent(family, layers, head_dim=8, layer_types=kinds, rms_norm_eps=0.1, **heads, **config)


MAMBA2 = {"mamba_n_heads": 4, "mamba_chunk_size": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# The limit is so low that the clamps act.
GPT_OSS = {"head_dim": 8, "sliding_window": 5, "num_local_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": 1.5}


def routed(family: str, **config: Any) -> Model:
    """A dense layer, then one whose tokens each choose three experts within two of three groups."""
    sizes = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "n_shared_experts": 2}
    return recent(family, 2, **sizes, n_group=3, topk_group=2, routed_scaling_factor=1.5, **config)


def latent(family: str, values: int, **config: Any) -> Model:
    sizes = {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": values, "kv_lora_rank": 8, "q_lora_rank": 12}
    model = routed(family, **{**sizes, "rms_norm_eps": 0.01, **config})
    return replace(model, config={**model.config, "num_key_value_heads": 2})
