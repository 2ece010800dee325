"""The TRL side of `trainers.py`: its defaults, but for recomputation, which is off as it is in ftc's plan."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

from jobs import ALPHA, RANK, RATE
from trainers import GROUP, JOBS, MAX_TOKENS


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    began = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        with Path("out/metrics.jsonl").open("a") as log:
            log.write(json.dumps({"loss": 0, "seconds": time.monotonic() - self.began}) + "\n")
        self.began = time.monotonic()


def has_early_full_stop(completions: list[Any], **_: Any) -> list[float]:
    return [float(bool(re.search(r"^.{0,120}\.", reply[0]["content"]))) for reply in completions]


def main(job: str, model: str, dtype: str, steps: str) -> None:
    settings = {
        "output_dir": "out",
        "model_init_kwargs": {"dtype": dtype},
        "bf16": dtype == "bfloat16",
        "use_cpu": True,
        "gradient_checkpointing": False,
        "max_steps": int(steps),
        "per_device_train_batch_size": JOBS[job][1] * (GROUP if job == "grpo" else 1),
        "learning_rate": RATE,
        "save_strategy": "no",
    }
    common = {
        "model": model,
        "train_dataset": datasets.Dataset.from_list(
            [json.loads(line) for line in Path("records.jsonl").read_text().splitlines()]
        ),
        "peft_config": peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
        "callbacks": [Clock()],
    }
    if job == "sft":
        trl.SFTTrainer(args=trl.SFTConfig(**settings, train_sampling_strategy="sequential"), **common).train()
    elif job == "dpo":
        trl.DPOTrainer(args=trl.DPOConfig(**settings, train_sampling_strategy="sequential"), **common).train()
    else:
        own = {"num_generations": GROUP, "max_completion_length": MAX_TOKENS, "shuffle_dataset": False}
        trl.GRPOTrainer(reward_funcs=has_early_full_stop, args=trl.GRPOConfig(**settings, **own), **common).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
