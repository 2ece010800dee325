"""Trains the same steps with ftc and with the PyTorch stack, one process after the other, and prints the ratios."""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from huggingface_hub import snapshot_download

from jobs import MODEL, RUNS, WARM_UP, Figures, Job, ftc, measure, medians

PEER = [sys.executable, "-B", str(Path(__file__).with_name("peer.py"))]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/versus", description=__doc__)
    parser.add_argument("method", nargs="?", choices=["qlora", "lora", "full"], default="qlora")
    parser.add_argument("--model", default=MODEL, help="a hub id, a folder, or `mixtral` or `jamba` for a random one")
    parser.add_argument("--length", type=int, default=512, help="tokens in a step")
    parser.add_argument("--dropout", type=float, default=0.0, help="of LoRA")
    parser.add_argument("--steps", type=int, default=5, help=f"timed steps, after {WARM_UP} others")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernels", default="best", help="ftc's instruction set, such as avx2")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--peer-f32", action="store_true", help="for a CPU with no bf16 instructions")
    options = parser.parse_args()
    if min(options.steps, options.threads, options.length - 1) < 1:
        parser.error("--steps and --threads must be at least 1, and --length at least 2")
    return options


def fetch(model: str, folder: Path) -> Path:
    if model in ("mixtral", "jamba"):
        # A child inherits its parent's peak memory, so torch stays out of this process.
        subprocess.run([*PEER, "create", model, folder / "model"], check=True)
        return folder / "model"
    if Path(model).is_dir():
        return Path(model).resolve()
    return Path(snapshot_download(model, allow_patterns=["config.json", "model*.safetensors*"]))


def main() -> None:
    options = arguments()
    with tempfile.TemporaryDirectory() as name:
        folder, threads = Path(name), str(options.threads)
        model = fetch(options.model, folder)
        job = Job(options.method, str(model), options.length, options.dropout, WARM_UP + options.steps)
        job = replace(job, peer_compiles=not options.eager, peer_dtype="float32" if options.peer_f32 else "bfloat16")
        job.write(folder, json.loads((model / "config.json").read_text())["vocab_size"])
        (folder / "job.pickle").write_bytes(pickle.dumps(job))
        os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS=threads, FTC_CACHE=str(folder / "cache"))
        commands = [ftc(), "run", "job.ron", "--threads", threads, "--kernels", options.kernels], [*PEER, "train"]
        pairs = [[measure(command, folder) for command in commands] for _ in range(RUNS)]

    ours, theirs = pairs[0]
    if not abs(ours.first_loss / theirs.first_loss - 1) < 0.02:
        sys.exit(f"the first losses are {ours.first_loss} and {theirs.first_loss}: the two did different work")
    print(f"{options.method} of {options.model}, {job.length} tokens a step, {threads} threads")
    print(f"{'':20}{'ftc':>9}{'PyTorch':>9}{'ratio':>8}")
    rows: list[tuple[str, Callable[[Figures], float], int]] = [
        ("tokens/s", lambda run: job.length / run.step_seconds, 0),
        ("peak RSS, MiB", lambda run: run.peak_mib, 0),
        ("launch to step 1, s", lambda run: run.first_step_seconds, 1),
    ]
    for label, figure, digits in rows:
        mine, other, ratio = medians([(figure(a), figure(b), figure(a) / figure(b)) for a, b in pairs])
        print(f"{label:20}{mine:9.{digits}f}{other:9.{digits}f}{ratio:8.2f}")


if __name__ == "__main__":
    main()
