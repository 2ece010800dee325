"""PyTorch's optimizers for a case."""

from typing import Any
from unittest.mock import patch

import torch

from case import AdamW, Case, Muon


class F32Muon(torch.optim.Muon):  # type: ignore[misc, unused-ignore]
    """PyTorch's own code, with f32 where it names bf16. ftc iterates in f32 for a job in f32."""

    def step(self, closure: Any = None) -> Any:
        with patch.object(torch, "bfloat16", torch.float32):
            return super().step(closure)


def for_case(case: Case, weights: dict[str, Any]) -> list[Any]:
    settings, optimizers = case.optimizer, []
    if not isinstance(settings, AdamW):
        return [torch.optim.SGD(weights.values(), lr=settings.lr)]
    if isinstance(settings, Muon):
        matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2 and ".layers." in name}
        weights = {name: weight for name, weight in weights.items() if name not in matrices}
        muon = F32Muon if case.precision == "F32" else torch.optim.Muon
        shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        own: dict[str, Any] = {"momentum": settings.momentum, "nesterov": settings.nesterov}
        optimizers.append(muon(matrices.values(), adjust_lr_fn="match_rms_adamw", **shared, **own))
    # Biases and the weights of norms are the only vectors.
    groups = [
        {"params": [weight for weight in weights.values() if weight.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in weights.values() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return [torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps), *optimizers]
