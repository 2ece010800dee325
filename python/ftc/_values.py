"""Python's values as a spec has them. docs/spec.md describes each choice and its settings."""

import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ._errors import Error

# The fields whose choices with no settings are given as texts, as in `precision="Bf16"`.
_NAMED = {
    "adapter",
    "device",
    "loss",
    "objective",
    "offload",
    "optimizer",
    "overlong",
    "precision",
    "prompt_format",
    "quantize",
    "recompute",
    "schedule",
    "strategy",
    "text_files",
    "tiles",
    "train_on",
    "wrap",
}


class Choice:
    """A choice with settings: `Lora(rank=8)` is the spec's `Lora(rank: 8)`."""

    def __init__(self, *values: object, **settings: object) -> None:
        self.values = values
        self.settings = settings

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self.settings.items())
        return f"{type(self).__name__}({', '.join([*map(repr, self.values), *settings])})"


class Source(Choice):
    """An entry of `data.source` with settings of its own. Its `path` may be records."""


class Lora(Choice):
    """For `adapter`."""


class Nf4(Choice):
    """For `quantize`."""


class Fp4(Choice):
    """For `quantize`."""


class AdamW(Choice):
    """For `train.optimizer`."""


class Muon(Choice):
    """For `train.optimizer`."""


class Sgd(Choice):
    """For `train.optimizer`."""


class Steps(Choice):
    """For `train.warmup`."""


class Ratio(Choice):
    """For `train.warmup`."""


class Rows(Choice):
    """For `train.tiles`."""


class Dpo(Choice):
    """For `objective`."""


class Orpo(Choice):
    """For `objective`."""


class Simpo(Choice):
    """For `objective`."""


class Rrhf(Choice):
    """For `objective`."""


class Kto(Choice):
    """For `objective`."""


class Grpo(Choice):
    """For `objective`."""


class Matches(Choice):
    """One of GRPO's `rewards`."""


class Answer(Choice):
    """One of GRPO's `rewards`."""


class Length(Choice):
    """One of GRPO's `rewards`."""


class Weighted(Choice):
    """One of GRPO's `rewards`, times a weight."""


class Hybrid(Choice):
    """For `sharding.strategy`."""


class Classes(Choice):
    """For `sharding.wrap`."""


class Cuda(Choice):
    """For `target.device`."""


def absolute(path: str | os.PathLike[str]) -> Path:
    """So that a later change of the current folder changes nothing."""
    return Path(path).expanduser().absolute()


def ron(value: object) -> str:
    match value:
        case None:
            return "None"
        case bool():
            return str(value).lower()
        case numbers.Integral():
            return str(int(value))
        case numbers.Real():
            return repr(float(value))
        case str():
            return '"' + re.sub(r'["\\\x00-\x1f]', lambda found: f"\\u{{{ord(found[0]):x}}}", value) + '"'
        case os.PathLike():
            return ron(os.fspath(value))
        case tuple() | list():
            return f"[{', '.join(map(ron, value))}]"
        case Mapping():
            return "{" + ", ".join(f"{ron(key)}: {ron(entry)}" for key, entry in value.items()) + "}"
        case Choice():
            settings = (f"{name}: {of_field(name, entry)}" for name, entry in value.settings.items())
            return f"{type(value).__name__}({', '.join([*map(ron, value.values), *settings])})"
    raise Error(f"a spec has no value of type `{type(value).__name__}`", "give a number, a text, a list or a choice")


def of_field(name: str, value: object) -> str:
    """`value` as the field or setting with this last name takes it."""
    if name in _NAMED and isinstance(value, str) and value.isidentifier():
        return f"{value}()" if any(value == choice.__name__ for choice in Choice.__subclasses__()) else value
    if name == "betas" and isinstance(value, tuple | list):
        return f"({', '.join(map(ron, value))})"
    return ron(value)
