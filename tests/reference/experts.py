"""Experts as linear layers of their own, which PEFT adapts and bitsandbytes quantizes one by one, and their loss."""

from typing import Any

import bitsandbytes.functional as bnb
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from case import Quantize


class Experts(torch.nn.ModuleList):  # type: ignore[misc, unused-ignore]
    """The arithmetic of transformers' fused experts."""

    def __init__(self, fused: Any, quantize: Quantize | None) -> None:
        super().__init__()
        for gate_up, down in zip(fused.gate_up_proj.detach(), fused.down_proj.detach(), strict=True):
            weights = zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True)
            self.append(torch.nn.ModuleDict({name: linear(weight, quantize) for name, weight in weights}))

    def forward(self, x: Any, choices: Any, weights: Any) -> Any:
        total = torch.zeros_like(x)
        experts: Any = self
        for number, expert in enumerate(experts):
            gated = torch.nn.functional.silu(expert.gate_proj(x)) * expert.up_proj(x)
            total = total + expert.down_proj(gated) * (weights * (choices == number)).sum(dim=1, keepdim=True)
        return total


def linear(weight: Any, quantize: Quantize | None) -> torch.nn.Linear:
    if quantize:
        options = {"blocksize": 64, "quant_type": quantize.codebook, "compress_statistics": quantize.double}
        weight = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.contiguous(), **options))
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight.clone()
    return layer


def unfuse(base: Any, quantize: Quantize | None) -> None:
    for layer in base.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = Experts(layer.mlp.experts, quantize)
    # By this name PEFT would look for fused experts.
    base.config.model_type = "llama"


def balancing_loss(network: Any, records: list[dict[str, list[int]]]) -> Any:
    """Over all the tokens of one pass. Each record runs alone, so there is no padding."""
    ids = [torch.tensor([record["input_ids"]]) for record in records]
    logits = [network(input_ids=own, output_router_logits=True, use_cache=False).router_logits for own in ids]
    layers = tuple(torch.cat(layer) for layer in zip(*logits, strict=True))
    return load_balancing_loss_func(layers, layers[0].shape[1], network.config.num_experts_per_tok)
