"""Saves a model's projections in FP8, as DeepSeek-V3 and Devstral 2 are published."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

LARGEST = 448.0


def save(folder: Path, block: tuple[int, ...]) -> None:
    """An empty `block` gives each matrix one scale, and one for its activations."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        weight = tensors[name].float()
        height, width = block or weight.shape
        blocks = weight.reshape(weight.shape[0] // height, height, -1, width)
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / LARGEST
        tensors[name] = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].clone() if block else scales.reshape(()).bfloat16()
        if not block:
            tensors[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5).bfloat16()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if block else "static",
        "weight_block_size": list(block) or None,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
