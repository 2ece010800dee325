"""The PyTorch side of `versus.py`, at its fastest: compiled, with no trainer or recomputation, SDPA and fused AdamW."""

import json
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from jobs import ALPHA, RANK, RATE, Job

# Each has about 100M parameters.
SIZES = {"vocab_size": 16384, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
RANDOM_MODELS = {
    "mixtral": {"num_hidden_layers": 6, "intermediate_size": 1024, "num_local_experts": 8},
    "jamba": {"num_hidden_layers": 8, "intermediate_size": 1280, "num_experts": 8, "use_mamba_kernels": False},
}


def create(family: str, folder: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **RANDOM_MODELS[family])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def load(job: Job) -> Any:
    dtype = getattr(torch, job.peer_dtype)
    four_bit = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    quantized = {"quantization_config": four_bit} if job.method == "qlora" else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, device_map="cpu", **quantized)
    if job.method == "full":
        return base
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, lora_dropout=job.dropout, target_modules="all-linear")
    adapted = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        parameter.data = parameter.data.to(dtype)
    return adapted


def train() -> None:
    job = pickle.loads(Path("job.pickle").read_bytes())
    network = torch.compile(load(job).train(), disable=not job.peer_compiles)
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    adamw = torch.optim.AdamW(trainable, RATE, weight_decay=0, fused=True)
    for record in Path("records.jsonl").read_text().splitlines():
        began, tokens = time.monotonic(), torch.tensor([json.loads(record)["input_ids"]])
        loss = network(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1)
        adamw.step()
        adamw.zero_grad()
        with Path("out/metrics.jsonl").open("a") as log:
            log.write(json.dumps({"loss": loss.item(), "seconds": time.monotonic() - began}) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "create":
        create(*sys.argv[2:])
    else:
        train()
