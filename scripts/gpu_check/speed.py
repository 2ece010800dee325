"""Measures speed and memory, beside PyTorch's."""

import json
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .jobs import LORA, LORA_RANK, QLORA, SEQUENCES, Ftc, Job
from .models import Experts, Llama
from .report import CheckError, Figures, Report
from .results import SMALL_MODELS

GIB = 2**30
LLAMA_8B = Llama(32, 4096, 14336, 32, 8, 128, 128256, 2048)
# A sixth of Qwen3-30B-A3B's layers. All would take 61 GB of disk.
QWEN3_EXPERTS = Experts(8, 2048, 768, 32, 4, 128, 151936, 2048, experts=128, chosen=8)


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Collects samples of the GPU memory that other processes have taken since the start."""
    samples: list[int] = []
    if not torch.cuda.is_available():
        yield samples
        return
    before, done = torch.cuda.mem_get_info(0)[0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(before - torch.cuda.mem_get_info(0)[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


@dataclass(frozen=True)
class Timing:
    model: Llama
    steps: int
    device: torch.device

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def gemm(self, figures: Figures) -> None:
        """FLOP/s, sustained for long enough that the card's power limit has its say."""
        size = 2 * self.model.width
        a, b = torch.randn(2, size, size, device=self.device, dtype=torch.bfloat16)
        rates: list[float] = []
        began = self.now()
        while len(rates) < 2 or self.now() < began + 2:
            start = self.now()
            for _ in range(20):
                torch.mm(a, b.T)
            rates.append(20 * 2 * size**3 / (self.now() - start))
        figures["flops"] = statistics.median(rates[len(rates) // 2 :])
        print(f"  torch multiplies large matrices on {self.device} at {figures['flops'] / 1e12:.3g} TFLOP/s")

    def record(self, seconds: list[float], figures: Figures) -> None:
        """Leaves out the first steps, which load code and record graphs."""
        figures["tokens_per_second"] = SEQUENCES * self.model.length / statistics.median(seconds[len(seconds) // 3 :])
        print(f"  {figures['tokens_per_second']:,.0f} tokens/s at {SEQUENCES} x {self.model.length}")

    def ftc(self, job: Job, settings: str, figures: Figures) -> None:
        if not job.folder.exists():
            self.model.write(job.folder / "model")
            lengths = [self.model.length] * SEQUENCES * self.steps
            self.model.write_records(job.folder / "records.jsonl", lengths, self.model.vocabulary)
        budget = ""
        if self.device.type == "cuda":
            # This process's own context takes some of the card.
            torch.cuda.empty_cache()
            budget = f', memory: "{torch.cuda.mem_get_info(0)[0] >> 20}MiB"'
        planned = job.compile(settings, f"epochs: 1, micro_batch: {SEQUENCES}", f"device: Gpu, ranks: 1{budget}")
        with watching_memory() as samples:
            self.record([step["seconds"] for step in job.run("--overwrite")], figures)
        figures.update(planned_bytes=planned, bytes=max(samples, default=None))
        real = f"{max(samples) / GIB:.2f} GiB" if samples else "not measured, as torch sees no GPU"
        print(f"  memory: planned {planned / GIB:.2f} GiB, real {real}")

        job.run("--overwrite", "--stop-after", "2", "--profile")
        kernels = figures["kernels"] = json.loads((job.output / "profile.json").read_text())["ops"]
        total = sum(kernel["seconds"] for kernel in kernels.values())
        print(f"  {'kernel':<34}{'launches':>9}{'ms a step':>11}{'share':>8}")
        for name, kernel in sorted(kernels.items(), key=lambda item: -item[1]["seconds"]):
            print(
                f"  {name:<34}{kernel['launches']:>9}{1e3 * kernel['seconds']:>11.2f}{kernel['seconds'] / total:>8.1%}"
            )
        if max(samples, default=0) > planned:
            raise CheckError("the run took more memory than its plan said; is another program using the GPU?")

    def pytorch(self, figures: Figures) -> None:
        """As `transformers.Trainer` would run it with `bf16=True`, recomputing only if it must."""
        import peft
        import transformers

        torch.set_default_dtype(torch.bfloat16)
        with self.device:
            config = transformers.LlamaConfig(**self.model.config(), use_cache=False, attn_implementation="sdpa")
            base: Any = transformers.LlamaForCausalLM(config)
        torch.set_default_dtype(torch.float32)
        lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(base, lora).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0.0, fused=True)

        def step() -> float:
            ids = torch.randint(self.model.vocabulary, (SEQUENCES, self.model.length), device=self.device)
            start = self.now()
            optimizer.zero_grad()
            with torch.autocast(self.device.type, torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            return self.now() - start

        for recomputes in (False, True):
            if recomputes:
                base.gradient_checkpointing_enable({"use_reentrant": False})
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            try:
                self.record([step() for _ in range(self.steps)], figures)
            except torch.cuda.OutOfMemoryError:
                continue
            peak = torch.cuda.max_memory_reserved() if self.device.type == "cuda" else None
            figures.update(torch=torch.__version__, recomputes=recomputes, bytes=peak)
            memory = f", {peak / GIB:.2f} GiB beside its context" if peak else ""
            print(f"  torch {torch.__version__}, {'with' if recomputes else 'no'} recomputation{memory}")
            return
        raise CheckError("PyTorch runs out of memory, even with recomputation")


def check_speed(report: Report, ftc: Ftc, work: Path, small: bool) -> None:
    models = (SMALL_MODELS["dense"], SMALL_MODELS["experts"]) if small else (LLAMA_8B, QWEN3_EXPERTS)
    device = torch.device("cuda" if torch.cuda.is_available() or not small else "cpu")
    dense, experts = (Timing(model, 4 if small else 12, device) for model in models)
    job = Job(ftc, work / "timed", "job")
    report.check("speed: matrix products", dense.gemm)
    report.check("speed: ftc QLoRA", partial(dense.ftc, job, QLORA))
    report.check("speed: ftc LoRA", partial(dense.ftc, job, LORA))
    shutil.rmtree(job.folder, ignore_errors=True)
    report.check("speed: ftc QLoRA with experts", partial(experts.ftc, job, QLORA))
    report.check("speed: PyTorch LoRA", dense.pytorch)
