"""gpt-oss's experts as its published checkpoints hold them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def draw_experts(folder: Path) -> dict[str, torch.Tensor]:
    """Draws codes and scales for the model's experts, and saves in their place what transformers decodes them to."""
    tensors = load_file(folder / "model.safetensors")
    coded: dict[str, torch.Tensor] = {}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors[name] = convert_moe_packed_tensors(blocks, scales)
        coded |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return coded


def save_codes(folder: Path, coded: dict[str, torch.Tensor]) -> None:
    floats = {name: it for name, it in load_file(folder / "model.safetensors").items() if f"{name}_blocks" not in coded}
    save_file(floats | coded, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
