"""Times real jobs on SmolLM2-135M-Instruct with LoRA, in ftc and in TRL's own trainers, and prints the ratios."""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from jobs import ALPHA, MODEL, RANK, RATE, RUNS, WARM_UP, ftc, measure, medians

CHATS = Path(__file__).parent.parent / "examples/data/train.jsonl"
GROUP, MAX_TOKENS = 8, 32
# Each objective as a spec has it, and its records in a step.
JOBS = {
    "sft": ("Sft", 8),
    "dpo": ("Dpo()", 4),
    "grpo": (f"Grpo(group: {GROUP}, max_tokens: {MAX_TOKENS}, rewards: [Matches(r'^.{{0,120}}\\.')])", 2),
}


def records(job: str, count: int) -> list[dict[str, Any]]:
    """Chats of one to four of the example's exchanges."""
    draw, exchanges = random.Random(1), [json.loads(line)["messages"][-2:] for line in CHATS.read_text().splitlines()]
    chats = [[turn for pair in draw.sample(exchanges, draw.randint(1, 4)) for turn in pair] for _ in range(count)]
    if job == "sft":
        return [{"messages": chat} for chat in chats]
    if job == "dpo":
        return [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": draw.choice(exchanges)[1:]} for chat in chats]
    return [{"prompt": chat[:-1]} for chat in chats]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/versus trainers", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help="of sft, dpo and grpo")
    parser.add_argument("--steps", type=int, default=3, help=f"timed steps, after {WARM_UP} others")
    parser.add_argument("--peer-f32", action="store_true", help="for a CPU with no bf16 instructions")
    options = parser.parse_args()
    model, steps = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]), WARM_UP + options.steps
    print(f"{'seconds a step':16}{'ftc':>8}{'TRL':>8}{'ratio':>8}")
    for job in options.jobs:
        objective, batch = JOBS[job]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "records.jsonl").write_text("".join(json.dumps(it) + "\n" for it in records(job, steps * batch)))
            (folder / "job.ron").write_text(f"""Spec(
                model: (source: {json.dumps(model, ensure_ascii=False)}),
                adapter: Lora(rank: {RANK}, alpha: {ALPHA}.0),
                objective: {objective.replace("'", '"')},
                data: (source: "records.jsonl", shuffle: false{", train_on: All" * (job == "sft")}),
                train: (micro_batch: {batch}, optimizer: AdamW(lr: {RATE})),
                target: (device: Cpu),
            )""")
            os.environ.update(HF_HUB_OFFLINE="1", FTC_CACHE=str(folder / "cache"))
            peer = [sys.executable, "-B", str(Path(__file__).with_name("trl_peer.py"))]
            dtype = "float32" if options.peer_f32 else "bfloat16"
            commands = [ftc(), "run", "job.ron"], [*peer, job, model, dtype, str(steps)]
            pairs = [[measure(command, folder).mean_step_seconds for command in commands] for _ in range(RUNS)]
        ours, theirs, ratio = medians([(ours, theirs, theirs / ours) for ours, theirs in pairs])
        print(f"{job:16}{ours:8.2f}{theirs:8.2f}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main()
