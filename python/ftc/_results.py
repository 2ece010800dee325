"""What a job reports. Each class has the fields of the Rust type of its name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Progress:
    """A download, tokenizing or loading has come further. The counts are bytes."""

    what: str
    done: int
    total: int


@dataclass(frozen=True)
class Started:
    """All is loaded. `done_steps` are those that a checkpoint stands for."""

    done_steps: int
    steps: int
    threads: int
    kernels: str


@dataclass(frozen=True)
class Step:
    """One optimizer step, over all ranks. The measures of other objectives are `None`."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    seconds: float
    reward_margin: float | None
    ranking_accuracy: float | None
    reward: float | None

    def metrics(self) -> dict[str, float]:
        """The figures by name, for a logger."""
        return {name: value for name, value in vars(self).items() if name != "step" and value is not None}


@dataclass(frozen=True)
class Evaluation:
    """The scores on the evaluation records. The measures of other objectives are `None`."""

    step: int
    loss: float
    perplexity: float | None
    token_accuracy: float | None
    reward_margin: float | None
    ranking_accuracy: float | None
    reward: float | None
    kl: float | None
    records: int
    trained_tokens: int

    def metrics(self) -> dict[str, float]:
        """The figures, each under `eval_` and its name, for a logger."""
        return {f"eval_{name}": value for name, value in vars(self).items() if name != "step" and value is not None}


@dataclass(frozen=True)
class Saved:
    """The checkpoint of this step is whole on disk."""

    step: int


@dataclass(frozen=True)
class Sample:
    """The reply to one of `output.samples`, before or after training."""

    prompt: str
    reply: str
    trained: bool


@dataclass(frozen=True)
class Note:
    """A remark for a person."""

    text: str


Event = Progress | Started | Step | Evaluation | Saved | Sample | Note


@dataclass(frozen=True)
class Outcome:
    """How a run ended, after `steps` in all. One that was stopped has saved, but has no export."""

    steps: int
    export: Path | None
    exported_step: int | None

    @property
    def finished(self) -> bool:
        return self.export is not None


@dataclass(frozen=True)
class Reply:
    """One of the replies that GRPO has sampled. `is_finished` says that the model ended it, and not `max_tokens`."""

    text: str
    tokens: list[int]
    is_finished: bool
    record: dict[str, Any]


@dataclass(frozen=True)
class Figures:
    """A plan's sizes and limits. `steps` is `None` if it depends on data that was not read."""

    parameters: int
    trainable_parameters: int
    vocabulary: int
    steps: int | None
    sequences_per_step: int
    tokens_per_record: int
    tokens_per_sequence: int
    ranks: int
    nodes: int
    peak_bytes_per_rank: int
    budget_bytes_per_rank: int
    host_bytes_per_rank: int
    sent_bytes_per_step: int
    estimated_step_seconds: float
