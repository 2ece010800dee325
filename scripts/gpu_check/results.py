"""Checks that a GPU trains and replies as the CPU does, and resumes to the same bits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .jobs import LORA, QLORA, SEQUENCES, Ftc, Job
from .models import Experts, Llama, Recurrent
from .report import CheckError, Figures, Report

# Layers, width, inner width, heads, key heads, head size, vocabulary and length.
MODELS = {
    "dense": Llama(2, 512, 1408, 4, 2, 128, 4096, 700),
    "experts": Experts(2, 256, 192, 4, 2, 64, 4096, 700, experts=8, chosen=2),
    "recurrent": Recurrent(2, 256, 704, 2, 1, 128, 4096, 700),
}
SMALL_MODELS = {
    "dense": Llama(2, 64, 128, 2, 1, 32, 128, 40),
    "experts": Experts(1, 64, 64, 2, 1, 32, 128, 40, experts=4, chosen=2),
    "recurrent": Recurrent(2, 64, 64, 2, 1, 32, 128, 40),
}
# Records take these shares of the longest, so passes fall into several buckets, and return to some with fewer rows.
SHARES = (1, 0.5, 0.33, 0.14, 0.98, 0.49, 0.06, 0.05, 0.75, 1, 0.3, 0.15)
# With few words in the records and these rates, a run that learns nothing is off by many times the tolerance. At a
# higher rate, the recurrent model's own runs in f32 and bf16 drift apart.
WORDS = 16
RATES = {"dense": 0.01, "experts": 0.01, "recurrent": 0.002}
# The relative difference allowed in a step's loss and gradient norm.
TOLERANCES = {"F32": 2e-4, "Bf16": 3e-2}
METHODS = [
    ("dense", "f32 LoRA", "F32", LORA),
    ("dense", "f32 full training", "F32", "adapter: Full"),
    ("dense", "bf16 LoRA with dropout", "Bf16", "adapter: Lora(dropout: 0.1)"),
    ("dense", "bf16 QLoRA", "Bf16", QLORA),
    ("experts", "f32 LoRA", "F32", "adapter: Lora(experts: true)"),
    ("experts", "bf16 QLoRA", "Bf16", QLORA),
    ("recurrent", "f32 LoRA", "F32", LORA),
    ("recurrent", "bf16 QLoRA", "Bf16", QLORA),
]


@dataclass(frozen=True)
class Case:
    ftc: Ftc
    model: Llama
    rate: float
    folder: Path
    precision: str
    settings: str

    def job(self, name: str, device: str, ranks: int = 1) -> Job:
        if not self.folder.exists():
            self.model.write(self.folder / "model")
            lengths = [round(share * self.model.length) for share in SHARES]
            self.model.write_records(self.folder / "records.jsonl", lengths, WORDS)
        job, sharding = Job(self.ftc, self.folder, name), ", sharding: (strategy: Full)" if ranks > 1 else ""
        settings = f"precision: {self.precision}, {self.settings}{sharding}"
        train = f"epochs: 1, optimizer: AdamW(lr: {self.rate}, eps: 1e-3), micro_batch: {SEQUENCES // ranks}"
        job.compile(settings, train, f"device: {device}, ranks: {ranks}")
        return job

    def trains(self, ranks: int, figures: Figures) -> None:
        """With the plain kernels and with the fast variants, whichever a run would choose on this card."""

        def curve(job: Job, *flags: str) -> list[float]:
            return [step[key] for step in job.run("--overwrite", *flags) for key in ("loss", "grad_norm")]

        figures["cpu"], on_gpu = curve(self.job("cpu", "Cpu")), self.job("gpu", "Gpu", ranks)
        tolerance, differences = TOLERANCES[self.precision], []
        for kernels in ("plain", "fast") if self.precision == "Bf16" else ("best",):
            figures[kernels] = curve(on_gpu, "--kernels", kernels)
            own = [abs(gpu / cpu - 1) for cpu, gpu in zip(figures["cpu"], figures[kernels], strict=True)]
            print(f"  {kernels} kernels: loss and gradient norm differ by {max(own):.1e}; {tolerance:.0e} is allowed")
            differences += own
        figures["difference"] = max(differences)
        if not all(difference <= tolerance for difference in differences):
            raise CheckError("the GPU does not train as the CPU does")

    def replies(self, figures: Figures) -> None:
        prompt = " ".join(f"w{n * n % WORDS}" for n in range(self.model.length * 2 // 3))
        for device in ("Cpu", "Gpu"):
            plan = self.job("asked", device).plan
            figures[device.lower()] = self.ftc("generate", plan, "--base", "--prompt", prompt, "--max-tokens", "8")
        if figures["cpu"] != figures["gpu"] or not figures["cpu"].strip():
            raise CheckError(f"the CPU replies {figures['cpu']!r}, and the GPU {figures['gpu']!r}")

    def resumes(self, ranks: int, figures: Figures) -> None:
        whole, parts = self.job("whole", "Gpu", ranks), self.job("parts", "Gpu", ranks)
        figures["whole"] = [step["loss"] for step in whole.run("--overwrite")]
        parts.run("--overwrite", "--stop-after", "2")
        figures["resumed"] = [step["loss"] for step in parts.run("--resume")]
        adapters = {(job.output / "adapter/adapter_model.safetensors").read_bytes() for job in (whole, parts)}
        if figures["whole"] != figures["resumed"] or len(adapters) > 1:
            raise CheckError("a resumed run differs from an unbroken one")


def check_results(report: Report, ftc: Ftc, work: Path, small: bool, gpus: int) -> None:
    def case(kind: str, precision: str, settings: str) -> Case:
        return Case(ftc, (SMALL_MODELS if small else MODELS)[kind], RATES[kind], work / kind, precision, settings)

    checks: dict[str, Callable[[Figures], None]] = {}
    for kind, name, precision, settings in METHODS:
        checks[f"{kind}: {name}"] = partial(case(kind, precision, settings).trains, 1)
    for kind in MODELS:
        checks[f"{kind}: generate"] = case(kind, "F32", LORA).replies
        checks[f"{kind}: resume"] = partial(case(kind, "Bf16", QLORA).resumes, 1)
    if gpus > 1:
        checks["2 GPUs: f32 QLoRA"] = partial(case("dense", "F32", QLORA).trains, 2)
        checks["2 GPUs: resume"] = partial(case("dense", "Bf16", QLORA).resumes, 2)
    for name, check in checks.items():
        report.check(name, check)
