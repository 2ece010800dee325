"""Jobs on random tokens, and the measuring of a process that trains one."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA, RATE = 16, 32, 2e-4
# Steps that meet cold pages and caches.
WARM_UP = 2
# The two sides take turns this many times.
RUNS = 3


@dataclass(frozen=True)
class Job:
    method: str  # qlora, lora or full
    model: str = MODEL
    length: int = 512
    dropout: float = 0.0
    steps: int = WARM_UP + 5
    recompute: str = "Never"
    ranks: int = 1
    strategy: str = "Auto"
    accumulate: int = 1
    # How the PyTorch side runs it.
    peer_compiles: bool = True
    peer_dtype: str = "bfloat16"

    def write(self, folder: Path, vocabulary: int) -> None:
        draw = random.Random(1)
        count = self.steps * self.ranks * self.accumulate
        records = ({"input_ids": [draw.randrange(vocabulary) for _ in range(self.length)]} for _ in range(count))
        (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        lora = f"Lora(rank: {RANK}, alpha: {ALPHA}.0, dropout: {self.dropout})"
        (folder / "job.ron").write_text(f"""Spec(
            model: (source: {json.dumps(self.model, ensure_ascii=False)}),
            quantize: {"Nf4()" if self.method == "qlora" else "Off"},
            adapter: {"Full" if self.method == "full" else lora},
            data: (source: "records.jsonl", max_len: {self.length}, shuffle: false),
            train: (optimizer: AdamW(lr: {RATE}), schedule: Constant, recompute: {self.recompute},
                    accumulate: {self.accumulate}),
            sharding: (strategy: {self.strategy}),
            target: (device: Cpu, ranks: {self.ranks}),
        )""")


@dataclass(frozen=True)
class Figures:
    step_seconds: float  # the median after the warm-up
    mean_step_seconds: float  # for steps that differ in their work
    first_step_seconds: float  # from launch
    peak_mib: float
    first_loss: float


def medians(runs: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def ftc() -> str:
    return os.path.abspath(os.environ.get("FTC_BIN", Path(__file__).parent.parent / "target/release/ftc"))


def measure(command: list[str], folder: Path) -> Figures:
    """Runs a trainer that writes a line to `out/metrics.jsonl` as each step ends."""
    metrics, errors = folder / "out/metrics.jsonl", folder / "errors.txt"
    shutil.rmtree(metrics.parent, ignore_errors=True)
    metrics.parent.mkdir()
    with errors.open("w") as log:
        launched = time.monotonic()
        trainer = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    # The process must be left for `wait4`, which alone tells its peak memory.
    alive = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while not (metrics.exists() and metrics.stat().st_size) and os.waitid(os.P_PID, trainer.pid, alive) is None:
        time.sleep(0.01)
    first_step_seconds = time.monotonic() - launched
    _, trainer.returncode, usage = os.wait4(trainer.pid, 0)
    if trainer.returncode:
        sys.exit(f"{errors.read_text()}\n{command[0]} failed")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    seconds = [step["seconds"] for step in steps[WARM_UP:]]
    return Figures(
        statistics.median(seconds),
        statistics.mean(seconds),
        first_step_seconds,
        usage.ru_maxrss / 1024,
        steps[0]["loss"],
    )
