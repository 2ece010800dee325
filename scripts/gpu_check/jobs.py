"""Runs the `ftc` binary."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .report import CheckError

LORA_RANK = 16
SEQUENCES = 2
LORA = f"adapter: Lora(rank: {LORA_RANK}, alpha: 32.0)"
QLORA = f"quantize: Nf4(), {LORA}"


@dataclass(frozen=True)
class Ftc:
    binary: str
    deadline: float
    # Those on variants that were not used.
    notes: list[str]

    def __call__(self, *arguments: str | Path) -> str:
        # ftc finds CUDA's libraries in the wheels that came with this Python's torch.
        environment = {**os.environ, "VIRTUAL_ENV": sys.prefix}
        command, left = [self.binary, *map(str, arguments)], self.deadline - time.monotonic()
        if left <= 0:
            raise CheckError("the time is up; raise --minutes, or choose checks with --only")
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=left, check=False)
        if done.returncode != 0:
            raise CheckError(f"`ftc {arguments[0]}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        for line in done.stderr.splitlines():
            if line.startswith("plain kernels run") and line not in self.notes:
                self.notes.append(line)
                print(f"  {line}")
        return done.stdout


@dataclass(frozen=True)
class Job:
    """Its folder holds `model` and `records.jsonl`."""

    ftc: Ftc
    folder: Path
    name: str

    @property
    def plan(self) -> Path:
        return self.folder / f"{self.name}.plan"

    @property
    def output(self) -> Path:
        return self.folder / self.name

    def compile(self, settings: str, train: str, target: str) -> int:
        """Gives the planned peak."""
        spec = self.plan.with_suffix(".ron")
        spec.write_text(
            f'Spec(model: (source: "model"), data: (source: "records.jsonl", shuffle: false), {settings}, '
            f'train: (schedule: Constant, warmup: Steps(0), {train}), target: ({target}), output: (dir: "{self.name}"))'
        )
        return int(json.loads(self.ftc("compile", spec, "--json"))["memory"]["peak_bytes_per_rank"])

    def run(self, *flags: str) -> list[dict[str, float]]:
        self.ftc("run", self.plan, *flags)
        return [json.loads(line) for line in (self.output / "metrics.jsonl").read_text().splitlines()]
