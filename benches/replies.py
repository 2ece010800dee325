"""Times what sharing a prompt and batching replies save on SmolLM2-135M-Instruct, and one reply beside llama.cpp."""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from jobs import MODEL, RUNS, WARM_UP, ftc, measure, medians

TOKENS, REPLIES = 128, 32


def write_spec(folder: Path, model: Path, name: str, objective: str, records: list[object]) -> None:
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    source = json.dumps(str(model), ensure_ascii=False)
    spec = f'(model: (source: {source}), objective: {objective}, data: (source: "{name}.jsonl"), target: (device: Cpu))'
    (folder / f"{name}.ron").write_text(spec)


def without_stop_tokens(source: Path, model: Path) -> None:
    """So that every reply has all its tokens."""
    model.mkdir()
    for name in ("model.safetensors", "tokenizer.json"):
        (model / name).symlink_to(source / name)
    (model / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | {"eos_token_id": None})
    )


def write_gguf(model: Path, path: Path) -> None:
    """The same bf16 weights, for timing alone: there is no tokenizer, and queries and keys keep their order."""
    config, writer = json.loads((model / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names, data = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        (model / "model.safetensors").read_bytes(),
    )
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            bits = np.frombuffer(data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]], np.uint16)
            own = names.get_name(name, try_suffixes=(".weight",))
            if len(entry["shape"]) == 1:
                writer.add_tensor(own, (bits.astype(np.uint32) << 16).view(np.float32))
            else:
                writer.add_tensor(own, bits.reshape(entry["shape"]), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def report(label: str, sides: tuple[Callable[[], float], Callable[[], float]]) -> None:
    pairs = [(sides[0](), sides[1]()) for _ in range(RUNS)]
    figures = medians([(first, second, first / second) for first, second in pairs])
    print(f"{label:62}" + "".join(f"{figure:8.2f}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/versus replies", description=__doc__)
    parser.add_argument("--llama-bench", help="llama.cpp's program of that name")
    options, draw = parser.parse_args(), random.Random(1)
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Path(name) / "model"
        without_stop_tokens(Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])), model)
        os.environ.update(FTC_CACHE=str(folder / "cache"))

        def ids(count: int) -> list[int]:
            return [draw.randrange(49152) for _ in range(count)]

        def step(job: str) -> float:
            return measure([ftc(), "run", f"{job}.ron"], folder).step_seconds

        def generate(*arguments: str) -> float:
            began, command = time.monotonic(), [ftc(), "generate", "one.ron", "--base", *arguments]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return time.monotonic() - began

        def one(tokens: int = TOKENS) -> float:
            return generate("--prompt", "Reason 0 to sail is", "--max-tokens", str(tokens))

        def llama() -> float:
            threads = str(len(os.sched_getaffinity(0)))
            command = [options.llama_bench, "-m", folder / "model.gguf", "-p", "0", "-n", str(TOKENS), "-t", threads]
            return float(
                json.loads(subprocess.check_output([*command, "-r", "1", "-o", "json"], stderr=subprocess.DEVNULL))[0][
                    "avg_ts"
                ]
            )

        steps = range(WARM_UP + 1)
        ranked: list[object] = [
            {"query_ids": ids(384), "response_ids": [ids(32) for _ in range(4)], "scores": [0, 1, 2, 3]} for _ in steps
        ]
        write_spec(folder, model, "ranked", "Rrhf()", ranked)
        write_spec(folder, model, "one", "Sft", [{"input_ids": ids(512)} for _ in steps])
        prompts = ({"prompt": f"Reason {number} to sail is"} for number in range(REPLIES))
        (folder / "prompts.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
        report(
            "seconds of RRHF on 384 + 4 × 32 tokens, and of one record of 512",
            (lambda: step("ranked"), lambda: step("one")),
        )
        report(
            f"seconds of {REPLIES} replies of {TOKENS} tokens, and of one",
            (lambda: generate("--prompts", "prompts.jsonl"), one),
        )
        if options.llama_bench:
            write_gguf(model, folder / "model.gguf")
            report(
                "tokens/s of one reply, in ftc and in llama.cpp", (lambda: TOKENS / (one(TOKENS + 1) - one(1)), llama)
            )


if __name__ == "__main__":
    main()
