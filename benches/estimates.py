#!/usr/bin/env python3
"""Sets the cost model's step times beside measured ones, for the plan that `Auto` picks and for its rivals."""

import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from jobs import WARM_UP, Job, ftc, measure

VOCABULARY = 49152
QLORA = Job("qlora", steps=WARM_UP + 2, recompute="Auto")
FULL = replace(QLORA, method="full")
SHARDED = replace(FULL, length=128, ranks=2, accumulate=2)

# Each group is one job: first as `Auto` plans it, then with other choices forced.
GROUPS = [
    {"qlora": QLORA, "  recompute: Layers": replace(QLORA, recompute="Layers")},
    {"qlora, 64 tokens": replace(QLORA, length=64)},
    {"lora, 2048 tokens": replace(QLORA, method="lora", length=2048)},
    {"full": FULL, "  recompute: Layers": replace(FULL, recompute="Layers")},
    {
        "full, 2 ranks of 2 x 128": SHARDED,
        **{f"  strategy: {name}": replace(SHARDED, strategy=name) for name in ["Replicate", "GradOp", "Full"]},
    },
]


def main() -> None:
    print(f"{'':26}{'strategy':>10}{'estimate s':>12}{'measured s':>12}{'ratio':>7}")
    for group in GROUPS:
        for name, job in group.items():
            with tempfile.TemporaryDirectory() as folder:
                job.write(Path(folder), VOCABULARY)
                summary = json.loads(subprocess.check_output([ftc(), "compile", "job.ron", "--json"], cwd=folder))
                measured = measure([ftc(), "run", "job.plan"], Path(folder)).step_seconds
            estimate, strategy = summary["estimated_step_seconds"], summary["sharding"]["strategy"]
            print(f"{name:26}{strategy:>10}{estimate:12.3f}{measured:12.3f}{estimate / measured:7.2f}", flush=True)


if __name__ == "__main__":
    main()
