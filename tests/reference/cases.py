"""All the jobs that the fixtures hold. Those here test methods, objectives and formats."""

from dataclasses import replace

from case import AdamW, Case, Lora, Model, Muon, Quantize, Saved
from family_cases import EXPERTS, FAMILIES, GPT2_FULL, GPTJ_FULL, RECENT_FAMILIES
from objectives import Dpo, Objective, Orpo, Rrhf, Simpo
from tiny_models import GPT2, gpt, llama


def rope(kind: str, old_spelling: bool, **settings: float) -> Case:
    # With these, the eight frequencies fall in all three bands of llama3 and of yarn.
    parameters = {"rope_type": kind, "rope_theta": 1000.0, **settings}
    model = replace(llama(16, 8, 1, (2, 1), head_dim=16, rope_parameters=parameters), old_spelling=old_spelling)
    spelling = "old" if old_spelling else "new"
    about = f"Rope of type {kind}, in the {spelling} spelling of config.json."
    return Case(f"rope-{kind}-{spelling}", about, model, Lora(rank=2, targets=("q_proj", "k_proj")), records=4)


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
    replace(FULL, name="muon-full", about="Muon on the layers' matrices, and AdamW.", model=FULL, optimizer=Muon()),
    Case("muon-lora", "Muon on LoRA's thin matrices.", LORA, optimizer=Muon(nesterov=False), clip=0.5),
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


CASES += [in_bf16(name) for name in ("lora-gqa-sgd", "nf4-double", "full-tied-adamw", "dpo", "muon-full", "muon-lora")]
