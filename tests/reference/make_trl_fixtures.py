"""Remakes the fixtures of GRPO and KTO with TRL's own trainers, on the model of the fixture `rrhf`."""

import json
import random
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODEL, START = FIXTURES / "rrhf/model", FIXTURES / "dpo/start"
SEED, RATE, RANK, ALPHA, EOS = 42, 0.3, 2, 8.0, 2
GROUP, PROMPTS, MAX_TOKENS, PATTERN, LENGTH = 4, 2, 12, r"w[1-3]\d w[1-3]\d", 5
WORD = 1 << 64


@dataclass(frozen=True)
class Draws:
    """The random numbers of `runtime/src/random.rs`, so that PyTorch samples the replies that ftc must."""

    key: int

    @staticmethod
    def named(purpose: str) -> "Draws":
        return Draws(SEED).fork(0, *purpose.encode())

    def fork(self, *indices: int) -> "Draws":
        key = self.key
        for index in indices:
            key = (key + (index + 1) * 0x9E3779B97F4A7C15) % WORD
            key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % WORD
            key = (key ^ key >> 27) * 0x94D049BB133111EB % WORD
            key ^= key >> 31
        return Draws(key)

    def unit(self, index: int) -> float:
        return (self.fork(index).key >> 40) / (1 << 24)


def words(draw: random.Random, most: int) -> str:
    return "".join(f" w{draw.randrange(3, 53)}" for _ in range(draw.randint(2, most)))


def load_tokenizer() -> Any:
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(MODEL / "tokenizer.json"),
        eos_token=f"w{EOS}",
        pad_token=f"w{EOS}",
        split_special_tokens=True,
    )


def load_network(is_new: bool) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if not is_new:
        return peft.PeftModel.from_pretrained(base, START, is_trainable=True)
    network = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    for name, weight in network.named_parameters():
        if "lora_A" in name:
            draws = Draws.named(name.removeprefix("base_model.model.").replace(".default", ""))
            units = torch.tensor([draws.unit(index) for index in range(weight.numel())])
            weight.data = (2 * units - 1).view_as(weight) * weight.shape[1] ** -0.5
    return network


def settings(steps: int, batch: int) -> dict[str, Any]:
    return {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1e9,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
    }


def write(name: str, objective: str, trainer: Any, records: list[Any], shape: tuple[int, list[int], bool]) -> None:
    """`shape` is the micro-batch, each step's tokens, and whether the adapter is new."""
    (micro_batch, tokens, is_new), folder = shape, FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    start = "" if is_new else ', init_from: "../dpo/start"'
    (folder / "job.ron").write_text(f"""// As TRL {trl.__version__} trains it.
Spec(
    model: (source: "../rrhf/model"),
    adapter: Lora(rank: {RANK}, alpha: {ALPHA}{start}),
    precision: F32,
    objective: {objective},
    data: (source: "records.jsonl", shuffle: false),
    train: (steps: {len(tokens)}, micro_batch: {micro_batch}, optimizer: Sgd(lr: {RATE}), schedule: Constant, clip: 0.0),
    target: (device: Cpu),
)
""")
    lines = [line for line in trainer.state.log_history if "grad_norm" in line]
    steps = [
        {"step": line["step"], "loss": line["loss"], "grad_norm": line["grad_norm"], "lr": RATE, "tokens": count}
        for line, count in zip(lines, tokens, strict=True)
    ]
    (folder / "expected.json").write_text(json.dumps({"steps": steps}, indent=2) + "\n")
    trainer.model.save_pretrained(trainer.args.output_dir, selected_adapters=["default"])
    shutil.move(Path(trainer.args.output_dir) / "adapter_model.safetensors", folder / "expected.safetensors")


def grpo(name: str, temperature: float, beta: float) -> None:
    draw, tokenizer, tokens = random.Random(1), load_tokenizer(), []
    records = [{"prompt": words(draw, 9)} for _ in range(3 * PROMPTS)]

    def reply(network: Any, prompt: list[int], draws: Draws) -> list[int]:
        ids = list(prompt)
        while len(ids) < len(prompt) + MAX_TOKENS and ids[-1] != EOS:
            sums = (network(torch.tensor([ids])).logits[0, -1].double() / temperature).softmax(0).cumsum(0)
            ids.append(int((sums <= draws.unit(len(ids))).sum()))
        return ids[len(prompt) :]

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        step, asked, replies = trainer.state.global_step + 1, tokenizer(prompts)["input_ids"], []
        for place, (text, ids) in enumerate(zip(prompts, asked, strict=True)):
            draws = Draws.named("group").fork(step, records.index({"prompt": text}), place % GROUP)
            with torch.no_grad():
                replies.append(reply(trainer.model, ids, draws))
        tokens.append(sum(map(len, asked + replies)))
        return {"prompt_ids": asked, "completion_ids": replies, "logprobs": None}

    def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        said = [[token for token in ids if token != EOS] for ids in completion_ids]
        matches = [bool(re.search(PATTERN, " ".join(f"w{token}" for token in ids))) for ids in said]
        return [it + 0.5 * (1 - abs(len(ids) - LENGTH) / MAX_TOKENS) for it, ids in zip(matches, said, strict=True)]

    own = {"num_generations": GROUP, "max_completion_length": MAX_TOKENS, "temperature": temperature, "beta": beta}
    config = trl.GRPOConfig(**settings(3, GROUP * PROMPTS), **own, shuffle_dataset=False)
    data, network = datasets.Dataset.from_list(records), load_network(beta > 0)
    trainer = trl.GRPOTrainer(network, rewards, config, data, processing_class=tokenizer, rollout_func=rollout)
    trainer.train()
    earned = f'[Matches(r"{PATTERN}"), Weighted(0.5, Length(target: {LENGTH}))]'
    objective = (
        f"Grpo(group: {GROUP}, max_tokens: {MAX_TOKENS}, temperature: {temperature}, beta: {beta}, rewards: {earned})"
    )
    write(name, objective, trainer, records, (PROMPTS, tokens, beta > 0))


def kto() -> None:
    """Each step has all the records, since TRL mismatches them within a batch and ftc within an epoch."""
    draw, tokenizer = random.Random(2), load_tokenizer()
    records = [{"prompt": words(draw, 9), "completion": words(draw, 7) + " ", "label": it % 3 > 0} for it in range(6)]
    config = trl.KTOConfig(**settings(4, len(records)), beta=0.4, desirable_weight=0.7, undesirable_weight=1.2)
    data = datasets.Dataset.from_list(records)
    trainer = trl.KTOTrainer(load_network(False), args=config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    if not any(line.get("kl", 0) > 0 for line in trainer.state.log_history):
        raise SystemExit("the divergence is never positive, so the fixture would not test it; draw other records")
    shuffled = list(trainer.train_dataset)
    tokens = sum(len(record["prompt_ids"]) + len(record["completion_ids"]) for record in shuffled)
    by_prompt = {tuple(tokenizer(record["prompt"])["input_ids"]): record for record in records}
    in_order = [by_prompt[tuple(record["prompt_ids"])] for record in shuffled]
    objective = "Kto(beta: 0.4, desirable_weight: 0.7, undesirable_weight: 1.2)"
    write("kto", objective, trainer, in_order, (len(records), [tokens] * 4, False))


if __name__ == "__main__":
    torch.set_num_threads(1)
    grpo("grpo", temperature=0.8, beta=0.0)
    grpo("grpo-kl", temperature=1.0, beta=2.0)
    kto()
