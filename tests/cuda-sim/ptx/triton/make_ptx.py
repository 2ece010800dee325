"""Compiles small Triton kernels to the PTX beside this file, which the interpreter's tests run.

Triton and NVRTC share no front end, so these kernels check the interpreter's fragment layouts against a reading of
the PTX ISA that is not this project's. Needs `triton`, and no GPU.
"""

# Triton is not installed where the types are checked.
# mypy: allow-untyped-decorators

import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, rows: int, columns: int, depth: int, TILE: tl.constexpr) -> None:
    """c = a b, all row-major. The depth and the columns are multiples of TILE."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    step = tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, TILE):
        left = tl.load(a + row * depth + start + step[None, :], mask=row < rows, other=0.0)
        right = tl.load(b + (start + step[:, None]) * columns + column)
        total = tl.dot(left, right, total)
    tl.store(c + row * columns + column, total, mask=row < rows)


@triton.jit
def attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, scale: float, TILE: tl.constexpr) -> None:
    """Causal attention for one head of TILE channels, with a running softmax."""
    step = tl.arange(0, TILE)
    query = tl.program_id(0) * TILE + step
    queries = tl.load(q + query[:, None] * TILE + step[None, :])
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        key = start + step
        tile = key[:, None] * TILE + step[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + tile))) * scale
        scores = tl.where(key[None, :] <= query[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.bfloat16), tl.load(v + tile), total * decay[:, None])
        peak = new_peak
    tl.store(out + query[:, None] * TILE + step[None, :], (total / mass[:, None]).to(tl.bfloat16))


def without_debug_information(ptx: str) -> str:
    code = re.split(r"^\s*\.(?:file|section)\b", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    lines = (" ".join(line.split("//")[0].split()) for line in code.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not re.match(r"\.loc\b|\$L__(tmp|func)", line))


def write(kernel: Any, signature: dict[str, str], multiples_of_16: list[str], architecture: int) -> None:
    """On sm_90, larger tiles make Triton use `wgmma`, with the 128-byte swizzle."""
    names, (tile, warps, suffix) = list(signature), (128, 8, "_sm90") if architecture == 90 else (32, 4, "")
    source = ASTSource(
        kernel,
        {**signature, "TILE": "constexpr"},
        constexprs={"TILE": tile},
        attrs={(names.index(name),): [["tt.divisibility", 16]] for name in multiples_of_16},
    )
    options = {"num_warps": warps, "num_stages": 3}
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    header = f"// Made by make_ptx.py with Triton {triton.__version__}.\n// shared: {compiled.metadata.shared}\n"
    path = Path(__file__).with_name(f"{compiled.name}{suffix}.ptx")
    path.write_text(header + without_debug_information(compiled.asm["ptx"]))


if __name__ == "__main__":
    sizes = {"rows": "i32", "columns": "i32", "depth": "i32"}
    write(matmul, {"a": "*fp16", "b": "*fp16", "c": "*fp32", **sizes}, ["a", "b", "c", "columns", "depth"], 80)
    heads = ["q", "k", "v", "out"]
    for architecture in (80, 90):
        write(attention, {**dict.fromkeys(heads, "*bf16"), "scale": "fp32"}, heads, architecture)
