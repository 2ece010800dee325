"""A compiled job."""

import html
import json
import sys
import time
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Literal, overload

from . import _ftc
from ._call import Call
from ._results import Evaluation, Event, Figures, Note, Outcome, Reply, Sample, Started, Step
from ._values import absolute

Checkpoint = int | Literal["best", "last"] | None
OnEvent = Callable[[Event], object] | None
Reward = Callable[[Reply], float]


class _Printer:
    """Shows a run on standard error: about a step a second, and all else but its downloads."""

    def __init__(self) -> None:
        self._steps = 0
        self._shown = 0.0

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._steps = event.steps
                return
            case Step() if event.step == self._steps or time.monotonic() > self._shown + 1:
                self._shown = time.monotonic()
                reward = "" if event.reward is None else f"  reward {event.reward:.4f}"
                line = f"step {event.step}/{self._steps}  loss {event.loss:.4f}{reward}"
            case Evaluation():
                line = f"step {event.step}  evaluation loss {event.loss:.4f}"
            case Sample():
                line = f"{'after' if event.trained else 'before'} training: {event.prompt}\n    {event.reply}"
            case Note():
                line = event.text
            case _:
                return
        print("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in line), file=sys.stderr)


def _summed(rewards: Reward | Iterable[Reward], call: Call) -> Callable[[str], float] | None:
    functions = [rewards] if callable(rewards) else list(rewards)

    def reward(text: str) -> float:
        fields = json.loads(text)
        reply = Reply(**fields | {"record": json.loads(fields["record"])})
        return call.on_caller(lambda: sum(float(function(reply)) for function in functions))

    return reward if functions else None


class Plan:
    """A job whose types, shards and memory are settled. `Spec.compile` makes one.

    `checkpoint` is a step's number, `"best"` or `"last"`. The default is the run's newest result.
    """

    def __init__(self, native: _ftc.Plan) -> None:
        self._native = native

    @classmethod
    def load(cls, file: str | PathLike[str]) -> "Plan":
        return cls(_ftc.Plan.load(absolute(file)))

    def save(self, file: str | PathLike[str]) -> None:
        """It replaces an earlier plan, but no other file."""
        self._native.save(absolute(file))

    def summary(self) -> str:
        """What the plan trains, on what, and in how much memory."""
        return self._native.summary()

    def figures(self) -> Figures:
        return Figures(**json.loads(self._native.figures()))

    def explain(self, *, full: bool = False) -> str:
        """The plan's text form, with the rule behind each type, cast and group."""
        return self._native.explain(full)

    def train(
        self,
        *,
        on_step: Callable[[Step], object] | None = None,
        on_event: OnEvent = None,
        rewards: Reward | Iterable[Reward] = (),
        resume: bool = False,
        overwrite: bool = False,
        stop_after: int | None = None,
        threads: int | None = None,
        quiet: bool = False,
    ) -> Outcome:
        """Trains on the spec's data. Under GRPO, `rewards` are added to those of the spec.

        Ctrl-C, or an exception in `on_step` or `on_event`, lets the step end and saves, and is then raised.
        """
        printer = None if quiet else _Printer()

        def report(event: Event) -> None:
            for listener in (printer, on_event):
                if listener:
                    listener(event)
            if on_step and isinstance(event, Step):
                on_step(event)

        call, run = Call(report, threads), (resume, overwrite, stop_after)
        ended = json.loads(call.run(lambda native: self._native.train(native, run, _summed(rewards, call))))
        return Outcome(**ended | {"export": ended["export"] and Path(ended["export"])})

    def evaluate(
        self,
        *,
        base: bool = False,
        checkpoint: Checkpoint = None,
        rewards: Reward | Iterable[Reward] = (),
        threads: int | None = None,
        on_event: OnEvent = None,
    ) -> Evaluation:
        """Scores the evaluation records with the trained model, or with `base` the model as the run started.

        Outside a run, the result's `step` is 0.
        """
        call = Call(on_event, threads, checkpoint)
        scores = call.run(lambda native: self._native.evaluate(native, base, _summed(rewards, call)))
        return Evaluation(**json.loads(scores))

    @overload
    def generate(
        self,
        prompt: str,
        *,
        system: str | None = ...,
        max_tokens: int = ...,
        temperature: float = ...,
        top_p: float = ...,
        seed: int | None = ...,
        base: bool = ...,
        checkpoint: Checkpoint = ...,
        threads: int | None = ...,
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: list[str],
        *,
        system: str | None = ...,
        max_tokens: int = ...,
        temperature: float = ...,
        top_p: float = ...,
        seed: int | None = ...,
        base: bool = ...,
        checkpoint: Checkpoint = ...,
        threads: int | None = ...,
    ) -> list[str]: ...

    def generate(
        self,
        prompt: str | list[str],
        *,
        system: str | None = None,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        base: bool = False,
        checkpoint: Checkpoint = None,
        threads: int | None = None,
    ) -> str | list[str]:
        """The trained model's reply. Each call loads the model, and the prompts of a list are answered together."""
        texts = [prompt] if isinstance(prompt, str) else list(prompt)
        like = (system, max_tokens, temperature, top_p, seed)
        replies = Call(None, threads, checkpoint).run(lambda call: self._native.generate(call, base, texts, like))
        return replies[0] if isinstance(prompt, str) else replies

    def merge(
        self,
        path: str | PathLike[str],
        *,
        gguf: Literal["f16", "bf16", "q8_0"] | None = None,
        f32: bool = False,
        onto_original: bool = False,
        checkpoint: Checkpoint = None,
        overwrite: bool = False,
        threads: int | None = None,
        on_event: OnEvent = None,
    ) -> None:
        """Writes the trained model as a folder that `transformers` loads, or with `gguf` as one file for llama.cpp."""
        target, flags = absolute(path), (overwrite, f32, onto_original)
        Call(on_event, threads, checkpoint).run(lambda call: self._native.merge(call, target, gguf, flags))

    def export(self, folder: str | PathLike[str], *, checkpoint: Checkpoint = None, overwrite: bool = False) -> int:
        """Writes a checkpoint as an adapter or a model, and gives its step."""
        target = absolute(folder)
        return Call(None, None, checkpoint).run(lambda call: self._native.export(call, target, overwrite))

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        # In a frame, the page's styles stay out of the notebook's.
        page = html.escape(self._native.page())
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40em; border: 0"></iframe>'
