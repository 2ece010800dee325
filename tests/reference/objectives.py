"""The ranking objectives, on one record. Each response is the log-probabilities of its trained tokens."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class Objective:
    def ron(self) -> str:
        settings = ", ".join(f"{name}: {value}" for name, value in asdict(self).items())
        return f"{type(self).__name__}({settings})"

    def of(self, responses: list[Any], at_start: list[Any]) -> Any:
        """The responses come best first. `at_start` is what they were before training."""
        raise NotImplementedError


@dataclass(frozen=True)
class Rrhf(Objective):
    weight: float
    length_penalty: float

    def of(self, responses: list[Any], at_start: list[Any]) -> Any:
        rewards = torch.stack([tokens.sum() / len(tokens) ** self.length_penalty for tokens in responses])
        return self.weight * (rewards[None] - rewards[:, None]).triu().relu().sum() - responses[0].mean()


@dataclass(frozen=True)
class Dpo(Objective):
    beta: float
    loss: Literal["Sigmoid", "Hinge", "Ipo", "ApoZero"] = "Sigmoid"
    label_smoothing: float = 0.0
    sft_weight: float = 0.0

    def of(self, responses: list[Any], at_start: list[Any]) -> Any:
        good, bad = responses[0] - at_start[0], responses[1] - at_start[1]
        logit = self.beta * (good.sum() - bad.sum())
        match self.loss:
            case "Sigmoid":
                label = torch.tensor(1 - self.label_smoothing)
                loss = torch.nn.functional.binary_cross_entropy_with_logits(logit, label)
            case "Hinge":
                loss = (1 - logit).clamp(min=0)
            case "Ipo":
                loss = (good.mean() - bad.mean() - 0.5 / self.beta).square()
            case "ApoZero":
                loss = 1 - (self.beta * good.sum()).sigmoid() + (self.beta * bad.sum()).sigmoid()
        return loss - self.sft_weight * responses[0].mean()


@dataclass(frozen=True)
class Orpo(Objective):
    beta: float

    def of(self, responses: list[Any], at_start: list[Any]) -> Any:
        good, bad = (tokens.mean().exp().logit() for tokens in responses)
        return -responses[0].mean() - self.beta * logsigmoid(good - bad)


@dataclass(frozen=True)
class Simpo(Objective):
    beta: float
    gamma: float
    sft_weight: float

    def of(self, responses: list[Any], at_start: list[Any]) -> Any:
        good, bad = (tokens.mean() for tokens in responses)
        return -logsigmoid(self.beta * good - self.beta * bad - self.gamma) - self.sft_weight * good
