#!/usr/bin/env python3
"""Measures how the cost of a job grows with its data, layers, ranks and steps. Needs 2.5 GB in the temporary folder.

Give the names of some parts to run only those: auto, layers, ranks, tokens, text, steps.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jobs import MODEL, ftc

REPOSITORY = Path(__file__).resolve().parent.parent
LLAMA_70B = REPOSITORY / "examples/models/llama-3-70b"
TINY = REPOSITORY / "tests/fixtures/lora-gqa-sgd/model"
MEGABYTE = 10**6
STEPS = 2000


@dataclass(frozen=True)
class Cost:
    seconds: float  # of CPU, on all threads
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.seconds:9.3f} s{self.peak_mib:7.1f} MiB"


def quoted(path: Path | str) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def start(folder: Path, *arguments: str) -> subprocess.Popen[bytes]:
    """Starts ftc with no tokens in its cache."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    environment = os.environ | {"FTC_CACHE": str(folder / "cache")}
    with (folder / "log.txt").open("w") as log:
        return subprocess.Popen([ftc(), *arguments], cwd=folder, env=environment, stdout=log, stderr=log)


def compile_spec(folder: Path, spec: str, *flags: str, fits: bool = True) -> Cost:
    """The cheapest of five runs, or of as many as begin within half a second."""
    (folder / "job.ron").write_text(spec)
    costs: list[Cost] = []
    while len(costs) < 5 and sum(cost.seconds for cost in costs) < 0.5:
        compiler = start(folder, "compile", "job.ron", *flags)
        _, compiler.returncode, usage = os.wait4(compiler.pid, 0)
        log = (folder / "log.txt").read_text()
        if not (compiler.returncode == 0 if fits else "does not fit" in log):
            sys.exit(f"{spec}\n{log}\nthe job was meant to {'compile' if fits else 'be too big'}")
        costs.append(Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return min(costs, key=lambda cost: cost.seconds)


def compile_70b(folder: Path, card: str, ranks: int, layers: int = 80, adapter: str = "Lora()") -> Cost:
    """QLoRA with every choice left to `Auto`; or, with `adapter` as `Full`, a job that is too big."""
    config = json.loads((LLAMA_70B / "config.json").read_text()) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    spec = f"""Spec(
        model: (source: "."), quantize: {"Off" if adapter == "Full" else "Nf4()"}, adapter: {adapter},
        data: (max_len: 2048), train: (micro_batch: 4, accumulate: 2),
        target: (device: Cuda("{card}"), ranks: {ranks}, nodes: {max(1, ranks // 8)}),
    )"""
    return compile_spec(folder, spec, "--no-data", fits=adapter != "Full")


def compile_data(folder: Path, model: Path | str, record: Callable[[], object], megabytes: int) -> Cost:
    """Repeats one megabyte of records."""
    block = ""
    while len(block) < MEGABYTE:
        block += json.dumps(record()) + "\n"
    with (folder / "records.jsonl").open("w") as records:
        records.writelines(block for _ in range(megabytes))
    spec = f'Spec(model: (source: {quoted(model)}), data: (source: "records.jsonl"), target: (device: Cuda("H200")))'
    return compile_spec(folder, spec)


def compare(title: str, small: Cost, large: Cost) -> None:
    ratios = f"time x{large.seconds / small.seconds:.1f}, memory x{large.peak_mib / small.peak_mib:.1f}"
    print(f"{title:42}{small}{large}   {ratios}", flush=True)


def auto(folder: Path) -> None:
    for card, ranks in [("A100-80GB", 8), ("48GiB", 1), ("23GiB", 2)]:
        print(f"{f'70B on {ranks} x {card}':42}{compile_70b(folder, card, ranks)}", flush=True)


def layers(folder: Path) -> None:
    """The cards grow with the model, so that both searches have the same kind of choice to make."""
    for title, gib, ranks, adapter in [
        ("sharded", 40, 8, "Lora()"),
        ("offloaded", 23, 1, "Lora()"),
        ("refused", 40, 8, "Full"),
    ]:
        costs = (compile_70b(folder, f"{gib * times}GiB", ranks, 80 * times, adapter) for times in (1, 10))
        compare(f"80 and 800 layers, {title}", *costs)


def ranks(folder: Path) -> None:
    compare("8 and 1,024 ranks", *(compile_70b(folder, "A100-80GB", count) for count in (8, 1024)))


def tokens(folder: Path) -> None:
    draw = random.Random(1)

    def record() -> object:
        return {"input_ids": draw.choices(range(128000), k=draw.randint(64, 1024))}

    compare("100 MB and 1 GB of tokens", *(compile_data(folder, LLAMA_70B, record, size) for size in (100, 1000)))


def text(folder: Path) -> None:
    draw = random.Random(1)
    words = (REPOSITORY / "LICENSE-APACHE").read_text().split()

    def record() -> object:
        return {"text": " ".join(draw.choices(words, k=draw.randint(50, 800)))}

    compare("2 and 20 MB of text", *(compile_data(folder, MODEL, record, size) for size in (2, 20)))


def resident_mib(process: int) -> float:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def steps(folder: Path) -> None:
    """Samples the resident memory of a run in its second and its last tenth."""
    draw, vocabulary = random.Random(1), json.loads((TINY / "config.json").read_text())["vocab_size"]
    records = ({"input_ids": draw.choices(range(vocabulary), k=draw.randint(8, 48))} for _ in range(1000))
    (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "job.ron").write_text(f"""Spec(
        model: (source: {quoted(TINY)}), data: (source: "records.jsonl", eval_fraction: 0.02, max_len: 48),
        train: (steps: {STEPS}, micro_batch: 2, accumulate: 2, eval_every: 20),
        target: (device: Cpu, ranks: 2), sharding: (strategy: Full), output: (save_every: 20),
    )""")
    trainer, metrics = start(folder, "run", "job.ron", "--threads", "2"), folder / "out/metrics.jsonl"
    tenths: dict[int, list[float]] = {}
    while trainer.poll() is None:
        # Memory comes first, so that a sample never counts for a step that had ended before it.
        mib, done = resident_mib(trainer.pid), metrics.read_bytes().count(b'"lr"') if metrics.exists() else 0
        tenths.setdefault(10 * done // STEPS, []).append(mib)
        time.sleep(0.02)
    if trainer.returncode:
        sys.exit(f"{(folder / 'log.txt').read_text()}\nthe run failed")
    early, late = (statistics.median(tenths[tenth]) for tenth in (1, 9))
    print(f"{'steps 200 to 400 and 1,800 to 2,000':42}{early:18.2f} MiB{late:18.2f} MiB   memory x{late / early:.2f}")


def main() -> None:
    parts = {part.__name__: part for part in [auto, layers, ranks, tokens, text, steps]}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
