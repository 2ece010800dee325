"""The quickstart from Python, through to a file for llama.cpp. It writes into the current folder."""

import json
from pathlib import Path

import ftc

with (Path(__file__).parent.parent / "data/train.jsonl").open() as lines:
    records = [json.loads(line) for line in lines]

plan = ftc.Spec(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    data=records,
    quantize=ftc.Nf4(),
    adapter=ftc.Lora(rank=16, alpha=32),
    train={"micro_batch": 2, "optimizer": ftc.AdamW(lr=1.5e-3), "warmup": ftc.Steps(2)},
).compile()
print(plan.summary())
plan.train()
print(plan.generate("Why is the sky blue?"))
plan.merge("captain.gguf", gguf="q8_0")
