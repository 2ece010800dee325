"""A fine-tuning compiler and runtime: if it compiles, it trains.

>>> plan = ftc.Spec(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="train.jsonl").compile()
>>> plan.train()
>>> plan.generate("What is the capital of Peru?")
"""

import os
import sys

from . import _ftc
from ._errors import Error, JobWarning
from ._plan import Plan
from ._results import Evaluation, Event, Figures, Note, Outcome, Progress, Reply, Sample, Saved, Started, Step
from ._spec import Spec
from ._values import (
    AdamW,
    Answer,
    Choice,
    Classes,
    Cuda,
    Dpo,
    Fp4,
    Grpo,
    Hybrid,
    Kto,
    Length,
    Lora,
    Matches,
    Muon,
    Nf4,
    Orpo,
    Ratio,
    Rows,
    Rrhf,
    Sgd,
    Simpo,
    Source,
    Steps,
    Weighted,
)

__version__ = _ftc.VERSION
__all__ = [
    "AdamW",
    "Answer",
    "Choice",
    "Classes",
    "Cuda",
    "Dpo",
    "Error",
    "Evaluation",
    "Event",
    "Figures",
    "Fp4",
    "Grpo",
    "Hybrid",
    "JobWarning",
    "Kto",
    "Length",
    "Lora",
    "Matches",
    "Muon",
    "Nf4",
    "Note",
    "Orpo",
    "Outcome",
    "Plan",
    "Progress",
    "Ratio",
    "Reply",
    "Rows",
    "Rrhf",
    "Sample",
    "Saved",
    "Sgd",
    "Simpo",
    "Source",
    "Spec",
    "Started",
    "Step",
    "Steps",
    "Weighted",
]

# The plan's reserve for NCCL counts on these, and NCCL has no other way to be told.
for _name, _value in _ftc.prepare(sys.prefix):
    os.environ.setdefault(_name, _value)
