"""The jobs that the fixtures hold, and how each is written as a spec."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from objectives import Dpo, Objective, Orpo, Rrhf, Simpo


@dataclass(frozen=True)
class Model:
    """A tiny model with random weights."""

    config: dict[str, Any]
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    # config.json as transformers 4 wrote it.
    old_spelling: bool = False
    shard_bytes: int = 1 << 30
    # Saved with each layer's experts in two tensors.
    fused: bool = False
    # Saved with the experts as MXFP4 codes.
    mxfp4: bool = False
    # Saved in FP8, with a scale for each block of this shape. If it is empty, each matrix has one scale.
    fp8_block: tuple[int, ...] | None = None
    seed: int = 0
    family: str = "llama"
    # The format of `torch.save` to use instead of safetensors. The legacy one gets two shards.
    pickled: Literal["zip", "legacy"] | None = None
    # As on the hub: the tensors lack their outermost prefix, and these buffers lie among them.
    published_buffers: tuple[str, ...] = ()
    # Keys as published configs have them, in place of those that transformers saves. None removes a key.
    published_keys: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lora:
    rank: int = 4
    alpha: float = 8.0
    targets: tuple[str, ...] = ("all-linear",)
    rslora: bool = False
    train_also: tuple[str, ...] = ()
    experts: bool = False
    dora: bool = False

    def ron(self) -> str:
        lists = f"targets: {json.dumps(self.targets)}, train_also: {json.dumps(self.train_also)}"
        lists += ", experts: true" if self.experts else ""
        lists += ", dora: true" if self.dora else ""
        rslora = json.dumps(self.rslora)
        return f'Lora(rank: {self.rank}, alpha: {self.alpha}, rslora: {rslora}, {lists}, init_from: "start")'


@dataclass(frozen=True)
class Quantize:
    codebook: Literal["nf4", "fp4"]
    double: bool

    def ron(self) -> str:
        return f"{self.codebook.capitalize()}(block: 64, double_quant: {json.dumps(self.double)})"


@dataclass(frozen=True)
class Saved:
    """The model is saved again after quantizing, and the spec does not mention it."""

    storage: Literal["uint8", "bfloat16"] = "uint8"
    skip: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Sgd:
    lr: float = 0.1

    def ron(self) -> str:
        return f"Sgd(lr: {self.lr})"


@dataclass(frozen=True)
class AdamW:
    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 0.95)
    # With a tiny eps, the rounding error in a gradient near zero becomes a whole step.
    eps: float = 1e-3
    weight_decay: float = 0.1

    def ron(self) -> str:
        return f"AdamW(lr: {self.lr}, betas: {self.betas}, eps: {self.eps}, weight_decay: {self.weight_decay})"


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    # A model of its own, or the earlier case whose model it shares.
    model: "Model | Case"
    # None trains every weight.
    lora: Lora | None = field(default_factory=Lora)
    quantize: Quantize | None = None
    saved: Saved | None = None
    added_tokens: int = 0
    records: int = 6
    eval_records: int = 0
    epochs: int = 1
    micro_batch: int = 2
    accumulate: int = 1
    optimizer: Sgd | AdamW = field(default_factory=Sgd)
    schedule: Literal["Constant", "Linear", "Cosine"] = "Constant"
    warmup: int = 0
    clip: float = 0.0
    router_loss: float = 0.0
    # None is SFT.
    objective: Objective | None = None
    precision: Literal["F32", "Bf16"] = "F32"

    @property
    def model_source(self) -> str:
        return "model" if isinstance(self.model, Model) else f"../{self.model.name}/model"

    def ron(self) -> str:
        evaluation = ', eval_source: "eval.jsonl"' if self.eval_records else ""
        router_loss = f", router_loss: {self.router_loss}" if self.router_loss else ""
        tokens = [f"<{number}>" for number in range(self.added_tokens)]
        added = f", add_tokens: {json.dumps(tokens)}" if tokens else ""
        quantize = "" if self.saved else f"\n    quantize: {self.quantize.ron() if self.quantize else 'Off'},"
        objective = f"\n    objective: {self.objective.ron()}," if self.objective else ""
        return f"""\
// {self.about}
Spec(
    model: (source: "{self.model_source}"{added}{router_loss}),{quantize}
    adapter: {self.lora.ron() if self.lora else "Full"},
    precision: {self.precision},{objective}
    data: (source: "records.jsonl"{evaluation}, shuffle: false),
    train: (
        epochs: {self.epochs},
        micro_batch: {self.micro_batch},
        accumulate: {self.accumulate},
        optimizer: {self.optimizer.ron()},
        schedule: {self.schedule},
        warmup: Steps({self.warmup}),
        clip: {self.clip},
    ),
    target: (device: Cpu),
)
"""


def llama(hidden: int, mlp: int, layers: int, heads: tuple[int, int], **config: Any) -> Model:
    """`heads` counts the query heads, then the key and value heads."""
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    attention = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "max_position_embeddings": 256}
    return Model({**sizes, **attention, "vocab_size": 53, "rms_norm_eps": 1e-5, **config})


def rope(kind: str, old_spelling: bool, **settings: float) -> Case:
    # With these, the eight frequencies fall in all three bands of llama3 and of yarn.
    parameters = {"rope_type": kind, "rope_theta": 1000.0, **settings}
    model = replace(llama(16, 8, 1, (2, 1), head_dim=16, rope_parameters=parameters), old_spelling=old_spelling)
    spelling = "old" if old_spelling else "new"
    about = f"Rope of type {kind}, in the {spelling} spelling of config.json."
    return Case(f"rope-{kind}-{spelling}", about, model, Lora(rank=2, targets=("q_proj", "k_proj")), records=4)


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


LORA = Case(
    "lora-gqa-sgd",
    "LoRA on grouped heads, with accumulation, a short last step in each epoch and evaluation.",
    llama(32, 40, 2, (4, 2)),
    records=11,
    eval_records=3,
    epochs=2,
    accumulate=2,
)

FULL = Case(
    "full-tied-adamw",
    "Full training with a tied head and biases: AdamW with decay, clipping, and a cosine after a warm-up.",
    replace(llama(24, 36, 2, (3, 3), tie_word_embeddings=True, attention_bias=True, mlp_bias=True), dtype="float32"),
    lora=None,
    records=12,
    optimizer=AdamW(),
    schedule="Cosine",
    warmup=2,
    clip=1.0,
)

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

GPT2 = gpt("gpt2", n_inner=24, embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0, scale_attn_by_inverse_layer_idx=True)
GPT2_FULL = Case(
    "gpt2-full",
    "GPT-2 as published, with scores scaled by the layer's number.",
    replace(GPT2, published_buffers=("h.0.attn.bias", "h.0.attn.masked_bias")),
    lora=None,
)
GPTJ_FULL = Case("gptj-full", "GPT-J, whose head's bias trains.", gpt("gptj", n_inner=24, rotary_dim=6), lora=None)
NEOX_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
OPT_PROJECTED = Case(
    "opt-postnorm-projected",
    "OPT with norms after the branches and a narrow embedding, whose padding row takes no gradient from lookups.",
    gpt("opt", ffn_dim=24, dropout=0.0, do_layer_norm_before=False, word_embed_proj_dim=12),
    lora=None,
)

FAMILIES = [
    Case("mistral-window", "A window shorter than the records.", like_llama("mistral", 1, sliding_window=5)),
    Case(
        "qwen2-window",
        "Qwen2 with a window in its second layer.",
        like_llama("qwen2", 2, use_sliding_window=True, sliding_window=5, max_window_layers=1),
    ),
    Case("qwen3-full", "Qwen3, whose heads' norms train.", like_llama("qwen3", 1, head_dim=12), lora=None),
    GPT2_FULL,
    Case("gpt2-lora", "LoRA on Conv1D layers.", GPT2_FULL),
    Case("gpt2-nf4", "Conv1D weights are quantized transposed.", GPT2_FULL, quantize=Quantize("nf4", double=False)),
    GPTJ_FULL,
    Case(
        "gpt-neo-full",
        "GPT-Neo with a global and a local layer.",
        gpt("gpt_neo", intermediate_size=24, attention_types=[[["global", "local"], 1]], window_size=5),
        lora=None,
        optimizer=Sgd(0.02),
    ),
    Case(
        "gpt-neox-parallel",
        "GPT-NeoX in the old spelling of config.json, with LoRA and the head in full.",
        replace(gpt("gpt_neox", intermediate_size=24, rope_parameters=NEOX_ROPE), old_spelling=True),
        Lora(train_also=("lm_head",)),
    ),
    Case(
        "gpt-neox-sequential",
        "GPT-NeoX with one branch after the other.",
        gpt("gpt_neox", intermediate_size=24, rope_parameters=NEOX_ROPE, use_parallel_residual=False),
        lora=None,
    ),
    Case("opt-prenorm", "OPT with norms before the branches.", gpt("opt", ffn_dim=24, dropout=0.0)),
    OPT_PROJECTED,
    Case("opt-projected-lora", "LoRA reaches the embedding's two projections.", OPT_PROJECTED),
    Case(
        "jamba-full",
        "Jamba with experts, and biases on its projections. `A_log` and the convolution decay, and `D` does not.",
        jamba(
            num_experts=3,
            expert_layer_period=3,
            expert_layer_offset=2,
            mamba_dt_rank=3,
            mamba_d_state=5,
            mamba_proj_bias=True,
        ),
        lora=None,
        optimizer=AdamW(),
    ),
    Case(
        "jamba-qlora",
        "Jamba with all four of Mamba's projections in 4 bits, and a convolution of three taps and no bias.",
        jamba(hidden_size=20, mamba_d_conv=3, mamba_conv_bias=False),
        Lora(rank=2, targets=("in_proj", "x_proj", "out_proj", "v_proj", "up_proj")),
        Quantize("nf4", double=False),
        optimizer=Sgd(lr=0.02),
    ),
]


def mixture(family: str, hidden: int, mlp: int, layers: int, **config: Any) -> Model:
    return replace(llama(hidden, mlp, layers, (2, 1), **config), family=family)


QWEN3_MOE = {"moe_intermediate_size": 12, "num_experts": 5, "num_experts_per_tok": 3}

EXPERTS = [
    Case(
        "mixtral-full-fused-balanced",
        "Full training of a Mixtral that is saved fused, with the balancing loss over passes of unequal weight.",
        replace(mixture("mixtral", 16, 12, 2, num_local_experts=4), fused=True),
        lora=None,
        records=7,
        eval_records=2,
        accumulate=2,
        router_loss=0.5,
    ),
    Case(
        "qwen3-moe-qlora-experts",
        "QLoRA on a dense layer and on experts that are not whole blocks, with the router trained and balanced.",
        mixture("qwen3_moe", 20, 24, 2, mlp_only_layers=[0], norm_topk_prob=True, **QWEN3_MOE),
        Lora(rank=2, experts=True, train_also=("gate",)),
        Quantize("nf4", double=True),
        optimizer=AdamW(),
        router_loss=0.1,
    ),
    Case(
        "qwen3-moe-fused-window",
        "LoRA beside fused experts in every second layer, with weights that are not renormalized, and a window.",
        replace(
            mixture(
                "qwen3_moe", 16, 8, 3, decoder_sparse_step=2, use_sliding_window=True, sliding_window=5, **QWEN3_MOE
            ),
            fused=True,
        ),
        Lora(rank=2, targets=("q_proj", "v_proj")),
    ),
]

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
SLOW = Sgd(0.02)
# A recurrence magnifies rounding.
SLOWER = Sgd(0.005)


def routed(family: str, **config: Any) -> Model:
    """A dense layer, then one whose tokens each choose three experts within two of three groups."""
    sizes = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "n_shared_experts": 2}
    return recent(family, 2, **sizes, n_group=3, topk_group=2, routed_scaling_factor=1.5, **config)


def latent(family: str, values: int, **config: Any) -> Model:
    sizes = {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": values, "kv_lora_rank": 8, "q_lora_rank": 12}
    model = routed(family, **{**sizes, "rms_norm_eps": 0.01, **config})
    return replace(model, config={**model.config, "num_key_value_heads": 2})


RECENT_FAMILIES = [
    Case(
        "deepseek-v2-full",
        "DeepSeek-V2 with one layer for the queries, a softmax within groups, and biases.",
        latent(
            "deepseek_v2",
            6,
            q_lora_rank=None,
            topk_method="group_limited_greedy",
            first_k_dense_replace=1,
            mlp_bias=True,
        ),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "deepseek-v3-full",
        "DeepSeek-V3, whose values are narrower than its keys, and whose YaRN scales the scores.",
        latent(
            "deepseek_v3",
            6,
            first_k_dense_replace=1,
            attention_bias=True,
            rope_parameters={**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
        ),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "glm4-moe-full",
        "GLM-4.5, with half of each head turned.",
        routed("glm4_moe", head_dim=8, use_qk_norm=True, attention_bias=True),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "glm4-moe-lite-full",
        "GLM's lite form with experts first, values wider than its keys, and a rope in halves.",
        latent("glm4_moe_lite", 10, mlp_layer_types=["sparse", "dense"], rope_interleave=False),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "fp8-blocks",
        "DeepSeek-V3 in FP8, with a scale for each block.",
        replace(latent("deepseek_v3", 8, first_k_dense_replace=1), fp8_block=(2, 4)),
        Lora(rank=2, targets=("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")),
        optimizer=SLOW,
    ),
    Case("fp8-tensors", "FP8 with one scale a matrix.", replace(recent("llama", 1), fp8_block=()), Lora(rank=2)),
    Case(
        "gemma2-full",
        "Gemma 2, with caps so low that they bend most scores and logits.",
        gemma("gemma2", 2, query_pre_attn_scalar=3, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "gemma3-published",
        "Gemma 3 with the keys of its published configs, whose scaling is for the full layers only.",
        published(
            gemma("gemma3_text", 2, query_pre_attn_scalar=12),
            layer_types=None,
            rope_parameters=None,
            sliding_window_pattern=2,
            rope_theta=2000.0,
            rope_local_base_freq=50.0,
            rope_scaling={"rope_type": "linear", "factor": 4.0},
        ),
        Lora(rank=2),
        optimizer=SLOW,
    ),
    Case(
        "gemma3-vision-full",
        "A multimodal Gemma 3, whose tower comes through unchanged.",
        multimodal(
            "gemma3",
            gemma("gemma3_text", 1, query_pre_attn_scalar=12),
            vision_config={**TOWER, "image_size": 4, "patch_size": 2},
            mm_tokens_per_image=4,
        ),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "gemma4-small-lora",
        "A multimodal Gemma 4 with an input for each layer, and late layers that use earlier keys and values.",
        multimodal(
            "gemma4",
            gemma4(
                "gemma4_text",
                4,
                intermediate_size=8,
                hidden_size_per_layer_input=4,
                vocab_size_per_layer_input=53,
                num_kv_shared_layers=2,
                use_double_wide_mlp=True,
            ),
        ),
        Lora(rank=2),
        optimizer=SLOW,
    ),
    Case(
        "gemma4-experts-full",
        "Gemma 4 with experts, which are saved fused, and with the keys' layer for the values.",
        gemma4(
            "gemma4_text",
            2,
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=2,
            enable_moe_block=True,
            num_experts=3,
            top_k_experts=2,
            moe_intermediate_size=4,
        ),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "gemma4-unified-published",
        "The unified Gemma 4, with the keys that its published config has for the full layers.",
        published(
            gemma4("gemma4_unified_text", 2, attention_k_eq_v=True, num_global_key_value_heads=2),
            per_layer_config=None,
            global_head_dim=16,
            num_global_key_value_heads=2,
        ),
        Lora(rank=2),
        optimizer=SLOW,
    ),
    Case(
        "phi3-short",
        "Phi-3 within the length that it was trained for, with a partial rope.",
        phi3(original_max_position_embeddings=256, factor=4.0),
        Lora(rank=2),
    ),
    Case(
        "phi3-long",
        "Phi-3 on records that are all beyond that length.",
        phi3(original_max_position_embeddings=1, attention_factor=1.2),
        Lora(rank=2, targets=("qkv_proj",)),
    ),
    Case(
        "smollm3-window",
        "SmolLM3, whose second layer has a window and no rope.",
        published(
            recent("smollm3", 2, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=5),
            no_rope_layers=None,
            layer_types=None,
        ),
        Lora(rank=2),
    ),
    Case(
        "granite-full",
        "Granite's four factors.",
        recent(
            "granite",
            1,
            embedding_multiplier=3.0,
            attention_multiplier=0.2,
            residual_multiplier=0.4,
            logits_scaling=2.5,
        ),
        lora=None,
    ),
    Case("olmo2-full", "OLMo 2.", recent("olmo2", 1, rms_norm_eps=0.1), lora=None),
    Case(
        "olmo3-published",
        "OLMo 3 with the keys of its published config, whose YaRN is for the full layers only.",
        published(
            recent("olmo3", 2, rms_norm_eps=0.1, sliding_window=5, layer_types=SLIDING_THEN_FULL),
            rope_parameters=None,
            rope_theta=1000.0,
            rope_scaling=YARN,
        ),
        Lora(rank=2),
    ),
    Case(
        "ministral-published",
        "Ministral, whose published config calls it a Mistral.",
        published(
            recent("ministral", 2, head_dim=8, sliding_window=5, layer_types=SLIDING_THEN_FULL), model_type="mistral"
        ),
        Lora(rank=2),
    ),
    Case(
        "mistral3-vision-lora",
        "A multimodal Ministral 3, whose queries grow every 8 positions. Only its files say that its head is not tied.",
        published(
            multimodal(
                "mistral3",
                recent(
                    "ministral3",
                    1,
                    head_dim=8,
                    rope_parameters={
                        **YARN,
                        "factor": 32.0,
                        "original_max_position_embeddings": 8,
                        "llama_4_scaling_beta": 0.3,
                    },
                ),
                vision_config={**TOWER, "model_type": "pixtral", "image_size": 4, "patch_size": 2},
                tie_word_embeddings=False,
            ),
            tie_word_embeddings=None,
        ),
        Lora(rank=2),
    ),
    Case(
        "cohere2-full",
        "Cohere 2, with a layer of each kind.",
        recent("cohere2", 2, sliding_window=5, layer_types=SLIDING_THEN_FULL, logit_scale=0.7),
        lora=None,
    ),
    Case(
        "qwen2-moe-full",
        "Qwen2-MoE with its shared expert and its balancing loss, and a window in the first layer.",
        recent(
            "qwen2_moe", 1, shared_expert_intermediate_size=6, use_sliding_window=True, sliding_window=5, **QWEN3_MOE
        ),
        lora=None,
        router_loss=0.2,
    ),
    Case(
        "gpt-oss-full",
        "gpt-oss, with its sinks, its balancing loss and the rope that a config with none stands for.",
        published(recent("gpt_oss", 2, swiglu_alpha=1.3, **GPT_OSS), rope_parameters=None),
        lora=None,
        optimizer=SLOW,
        router_loss=0.2,
    ),
    Case(
        "gpt-oss-mxfp4",
        "LoRA of gpt-oss, whose experts are MXFP4 as in the published checkpoints.",
        replace(llama(64, 32, 1, (2, 1), **GPT_OSS), family="gpt_oss", mxfp4=True),
        Lora(rank=2),
        optimizer=SLOW,
    ),
    Case(
        "lfm2-full",
        "LFM2, with biases around its convolution, and an MLP whose width is derived.",
        lfm2("lfm2", conv_bias=True, block_ffn_dim_multiplier=0.8, block_multiple_of=5),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "lfm2-moe-full",
        "LFM2 with sigmoid routers, whose biases steer the choice and do not train.",
        lfm2("lfm2_moe", num_dense_layers=1, routed_scaling_factor=1.5, **QWEN3_MOE),
        lora=None,
        optimizer=SLOW,
    ),
    Case(
        "qwen3-5-vision-lora",
        "A multimodal Qwen 3.5, with a Gated DeltaNet in one layer and gated attention in the other.",
        multimodal(
            "qwen3_5",
            delta_net("qwen3_5_text", 2),
            vision_config={
                "depth": 1,
                "hidden_size": 4,
                "intermediate_size": 4,
                "num_heads": 1,
                "out_hidden_size": 4,
                "patch_size": 1,
                "num_position_embeddings": 4,
            },
        ),
        Lora(rank=2),
        optimizer=SLOWER,
    ),
    Case(
        "qwen3-5-moe-full",
        "Qwen 3.5 with experts that are saved fused.",
        replace(delta_net("qwen3_5_moe_text", 1, shared_expert_intermediate_size=6, **QWEN3_MOE), fused=True),
        lora=None,
        optimizer=SLOWER,
    ),
    Case(
        "qwen3-next-full",
        "Qwen3-Next, whose DeltaNet has its input layers fused by key head.",
        delta_net("qwen3_next", 2, shared_expert_intermediate_size=6, mlp_only_layers=[1], **QWEN3_MOE),
        lora=None,
        optimizer=SLOWER,
    ),
    Case(
        "nemotron-h-full",
        "Nemotron-H with a layer of each kind, groups that are normalized apart, and limits on the step.",
        recent(
            "nemotron_h",
            4,
            layers_block_type=["linear_attention", "mlp", "full_attention", "moe"],
            head_dim=4,
            mamba_num_heads=4,
            mamba_head_dim=5,
            ssm_state_size=4,
            n_groups=2,
            chunk_size=8,
            time_step_limit=[0.3, 1.0],
            n_routed_experts=6,
            n_group=3,
            topk_group=2,
            moe_intermediate_size=8,
            moe_shared_expert_intermediate_size=7,
            routed_scaling_factor=1.5,
        ),
        lora=None,
        optimizer=SLOWER,
    ),
    Case(
        "granite-hybrid-full",
        "Granite 4, with experts under their own names on disk, and attention with no positions.",
        recent(
            "granitemoehybrid",
            2,
            layer_types=["linear_attention", "full_attention"],
            intermediate_size=8,
            shared_intermediate_size=7,
            num_local_experts=3,
            mamba_d_state=4,
            residual_multiplier=0.7,
            **MAMBA2,
        ),
        lora=None,
        optimizer=SLOWER,
    ),
    Case(
        "falcon-h1-lora",
        "Falcon-H1 with all its factors, a norm before the gate, and more states than one op takes.",
        recent(
            "falcon_h1",
            1,
            mamba_d_ssm=12,
            mamba_d_state=131,
            mamba_rms_norm=True,
            lm_head_multiplier=0.7,
            embedding_multiplier=2.0,
            mlp_multipliers=[0.8, 0.6],
            key_multiplier=0.5,
            attention_in_multiplier=1.2,
            attention_out_multiplier=0.9,
            ssm_multipliers=[0.9, 0.8, 0.3, 0.4, 1.2],
            ssm_in_multiplier=1.3,
            ssm_out_multiplier=0.6,
            **MAMBA2,
        ),
        Lora(rank=2, targets=("in_proj", "k_proj", "gate_proj")),
        optimizer=SLOWER,
    ),
]

# With a tokenizer, for records of text.
RRHF = Case("rrhf", "RRHF.", llama(16, 24, 1, (2, 1)), Lora(rank=2), records=4, objective=Rrhf(0.7, 0.5))


def pairs(name: str, objective: Objective) -> Case:
    return replace(RRHF, name=name, about=f"{objective.ron()}.", model=RRHF, objective=objective, epochs=2)


TABLES = Lora(rank=2, targets=("embed_tokens", "q_proj", "lm_head"))
METHODS = [
    RRHF,
    pairs("dpo", Dpo(0.3)),
    pairs("dpo-smoothed-with-sft", Dpo(0.2, label_smoothing=0.1, sft_weight=0.5)),
    pairs("dpo-hinge", Dpo(0.1, "Hinge")),
    pairs("dpo-ipo", Dpo(0.5, "Ipo")),
    pairs("dpo-apo-zero", Dpo(0.1, "ApoZero")),
    pairs("orpo", Orpo(0.3)),
    pairs("simpo", Simpo(2.0, 0.7, 0.2)),
    Case("dora", "DoRA, whose magnitudes do not decay.", LORA, Lora(rank=2, dora=True), optimizer=AdamW()),
    Case("dora-nf4", "DoRA on 4-bit weights.", LORA, Lora(rank=2, dora=True), Quantize("nf4", double=False)),
    Case("dora-gpt2", "DoRA on Conv1D layers, which have biases.", GPT2_FULL, Lora(rank=2, dora=True)),
    Case("lora-tables", "LoRA on the embedding and the head.", LORA, TABLES),
    Case("lora-tables-tied", "LoRA on both ends of a tied weight.", FULL, TABLES),
]

CASES = [
    *FAMILIES,
    *EXPERTS,
    *RECENT_FAMILIES,
    LORA,
    FULL,
    Case(
        "nf4-double",
        "QLoRA with double quantization. The MLP's matrices have more than 256 blocks.",
        replace(llama(80, 208, 1, (5, 1)), seed=3),
        quantize=Quantize("nf4", double=True),
        optimizer=AdamW(),
    ),
    Case(
        "fp4-odd-sizes",
        "FP4, with matrices that are not whole blocks, and some that are not whole bytes.",
        llama(27, 43, 2, (3, 1), head_dim=6),
        Lora(rank=3),
        Quantize("fp4", double=False),
    ),
    Case(
        "full-sharded",
        "Full training with an untied head, from weights in several files.",
        replace(llama(16, 24, 3, (2, 1)), shard_bytes=6000),
        lora=None,
        schedule="Linear",
    ),
    Case(
        "train-also-tied",
        "LoRA, and the embedding in full, which stays tied to the head.",
        FULL,
        Lora(targets=("q_proj", "down_proj"), train_also=("embed_tokens",)),
    ),
    Case(
        "train-also-norm",
        "LoRA, and some norms in full, which take no decay.",
        LORA,
        Lora(targets=("v_proj",), train_also=("input_layernorm", "model.norm")),
        optimizer=AdamW(),
    ),
    Case(
        "lora-subset-rslora",
        "Rank-stabilized LoRA on some siblings and not others, with none in the first layer's attention.",
        LORA,
        Lora(rank=5, alpha=4.0, targets=("layers.1.self_attn.k_proj", "up_proj"), rslora=True),
    ),
    Case(
        "pickle-zip",
        "pytorch_model.bin, in which the tied head shares the embedding's storage.",
        replace(gpt("opt", ffn_dim=24, dropout=0.0), pickled="zip"),
        lora=None,
    ),
    Case(
        "pickle-legacy-shards",
        "Shards in the format of PyTorch before 1.6.",
        replace(llama(16, 24, 1, (2, 1)), pickled="legacy"),
        Lora(rank=2),
    ),
    Case(
        "saved-nf4-double",
        "A 4-bit checkpoint whose codes are labelled bf16. The MLP's matrices have more than 256 blocks.",
        llama(80, 208, 1, (5, 1)),
        Lora(rank=2, targets=("q_proj", "down_proj")),
        Quantize("nf4", double=True),
        Saved("bfloat16"),
    ),
    Case(
        "saved-fp4-skip",
        "A 4-bit checkpoint of odd sizes, with some layers as floats and its head as codes.",
        llama(27, 43, 2, (3, 1), head_dim=6),
        Lora(rank=2),
        Quantize("fp4", double=False),
        Saved(skip=("model.layers.1.mlp", "o_proj", "vision_tower")),
    ),
    Case("saved-gpt2", "Conv1D weights are saved transposed.", GPT2, Lora(rank=2), Quantize("nf4", True), Saved()),
    Case(
        "added-tokens",
        "Added tokens, from an adapter that PEFT saved with copies of the grown tables.",
        LORA,
        Lora(targets=("q_proj",)),
        added_tokens=3,
        optimizer=AdamW(),
    ),
    Case("added-tokens-tied", "So many tokens that no column is unused.", FULL, Lora(rank=2), added_tokens=16),
    Case("added-tokens-bias", "One token, and a head whose bias grows.", GPTJ_FULL, Lora(rank=2), added_tokens=1),
    rope("default", old_spelling=True),
    rope("linear", old_spelling=True, factor=2.0),
    rope("linear", old_spelling=False, factor=3.0),
    rope("llama3", old_spelling=True, **LLAMA3),
    rope("llama3", old_spelling=False, **LLAMA3),
    rope("yarn", old_spelling=True, factor=4.0, original_max_position_embeddings=64),
    rope("yarn", old_spelling=False, factor=4.0, original_max_position_embeddings=64, beta_fast=4.0, beta_slow=0.5),
    *METHODS,
]


def in_bf16(name: str) -> Case:
    """The same job, records and start, so that the two show how far bf16 moves PyTorch's own results."""
    (case,) = (case for case in CASES if case.name == name)
    model = case if isinstance(case.model, Model) else case.model
    return replace(case, name=f"{name}-bf16", about=f"{name} in bf16.", model=model, precision="Bf16")


CASES += [in_bf16(name) for name in ("lora-gqa-sgd", "nf4-double", "full-tied-adamw", "dpo")]
