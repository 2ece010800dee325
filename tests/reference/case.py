"""What a fixture's job is made of, and how it is written as a spec."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from objectives import Objective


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
class Muon(AdamW):
    """The inherited settings are for all but the layers' matrices."""

    momentum: float = 0.9
    nesterov: bool = True

    def ron(self) -> str:
        own = f"Muon(momentum: {self.momentum}, nesterov: {json.dumps(self.nesterov)}, "
        return super().ron().replace("AdamW(", own)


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
