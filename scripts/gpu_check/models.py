"""Writes models with random weights, and records for them."""

import json
import math
import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .report import CheckError

Shapes = dict[str, tuple[int, ...]]


def weights(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    length: int

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.length,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
        }

    def attention(self, layer: int) -> Shapes:
        queries, keys = (self.heads * self.head_size, self.width), (self.kv_heads * self.head_size, self.width)
        return weights("self_attn.", {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries[::-1]})

    def head_norms(self) -> Shapes:
        return weights("self_attn.", {"q_norm": (self.head_size,), "k_norm": (self.head_size,)})

    def mlp(self, prefix: str) -> Shapes:
        up = (self.inner, self.width)
        return weights(prefix, {"gate_proj": up, "up_proj": up, "down_proj": up[::-1]})

    def shapes(self) -> Shapes:
        table, norm = (self.vocabulary, self.width), (self.width,)
        shapes = weights("", {"model.embed_tokens": table, "model.norm": norm, "lm_head": table})
        norms = weights("", {"input_layernorm": norm, "post_attention_layernorm": norm})
        for layer in range(self.layers):
            parts = self.attention(layer) | self.mlp("mlp.") | norms
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
        return shapes

    def write(self, folder: Path) -> None:
        """Matrices are runs from one pool of random values, since drawing 8 billion would take minutes."""
        shapes, header, end = self.shapes(), {}, 0
        for name, shape in shapes.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * math.prod(shape)]}
            end += 2 * math.prod(shape)
        folder.mkdir(parents=True)
        if shutil.disk_usage(folder).free < 1.1 * end:
            raise CheckError(f"{folder} needs {1.1 * end / 1e9:.0f} GB of disk; give --work another folder")
        (folder / "config.json").write_text(json.dumps(self.config()))

        words = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(self.vocabulary)}, "unk_token": "w0"}
        tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": words}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

        def raw(values: torch.Tensor) -> memoryview:
            return memoryview(values.bfloat16().view(torch.uint8).numpy().tobytes())

        pool = raw(self.width**-0.5 * torch.randn(min(end, 2**25 + 35), generator=torch.Generator().manual_seed(0)))
        text, starts = json.dumps(header).encode(), random.Random(0)
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for shape in shapes.values():
                left = 2 * math.prod(shape)
                if len(shape) == 1:
                    left -= file.write(raw(torch.ones(shape)))
                while left:
                    left -= file.write(pool[2 * starts.randrange(len(pool) // 4) :][:left])

    def write_records(self, file: Path, lengths: list[int], words: int) -> None:
        """Of the first `words` tokens."""
        draw = random.Random(1)
        records = ({"input_ids": draw.choices(range(words), k=length)} for length in lengths)
        file.write_text("".join(json.dumps(record) + "\n" for record in records))


@dataclass(frozen=True)
class Experts(Llama):
    """Qwen3-MoE."""

    experts: int
    chosen: int

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": self.experts,
            "num_experts_per_tok": self.chosen,
            "moe_intermediate_size": self.inner,
            "norm_topk_prob": True,
        }

    def attention(self, layer: int) -> Shapes:
        return super().attention(layer) | self.head_norms()

    def mlp(self, prefix: str) -> Shapes:
        shapes = weights(prefix, {"gate": (self.experts, self.width)})
        for expert in range(self.experts):
            shapes |= super().mlp(f"{prefix}experts.{expert}.")
        return shapes


@dataclass(frozen=True)
class Recurrent(Llama):
    """Qwen 3.5, with the gated delta rule in every other layer."""

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            "layer_types": ["full_attention" if layer % 2 else "linear_attention" for layer in range(self.layers)],
            "linear_num_key_heads": self.kv_heads,
            "linear_num_value_heads": self.heads,
            "linear_key_head_dim": self.head_size,
            "linear_value_head_dim": self.head_size,
            "linear_conv_kernel_dim": 4,
            # A random head's output is often near 0, where its norm would magnify rounding errors past any tolerance.
            "rms_norm_eps": 0.1,
        }

    def attention(self, layer: int) -> Shapes:
        values, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        if layer % 2:
            with_gates = weights("self_attn.", {"q_proj": (2 * values, self.width)})
            return super().attention(layer) | self.head_norms() | with_gates
        rows = {"qkv": 2 * keys + values, "z": values, "a": self.heads, "b": self.heads}
        shapes: Shapes = {f"in_proj_{name}": (count, self.width) for name, count in rows.items()}
        shapes |= {"conv1d": (rows["qkv"], 1, 4), "norm": (self.head_size,), "out_proj": (self.width, values)}
        return weights("linear_attn.", shapes) | {f"linear_attn.{name}": (self.heads,) for name in ("A_log", "dt_bias")}
