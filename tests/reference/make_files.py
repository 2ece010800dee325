"""Remakes formats/tests/fixtures: small files as PyTorch and transformers write them."""

import argparse
import io
import json
import shutil
import tempfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers

FIXTURES = Path(__file__).resolve().parents[2] / "formats/tests/fixtures"
CORPUS = [
    "The tide turns at the mouth of the river, and the boats turn with it.",
    "There are 1200 herring in the net; that's more than the other three nets held together.",
    "A café on the quay sells tea,  toast   and rope to those who wait there in the rain.",
] * 4
TEXTS = [
    "The boats wait in the rain.",
    "  two  spaces,\ta tab\n\nand lines ",
    "THAT'S 120012 cafe\u0301s: 魚 🐟",
    "tea</s> then<s>rope<|endoftext|> net <extra> <sep>the[TOOL]a+b",
]
BYTE_LEVEL = {"vocab.json": "vocab.json", "merges.txt": "merges.txt"}
PIECES = {"tokenizer.model": "bpe.model"}


def write_pickles() -> None:
    whole = torch.arange(12.0).reshape(3, 4)
    # Attributes change the function that a pickle names to rebuild a tensor.
    marked_tensor, marked_parameter = whole[0], torch.nn.Parameter(whole[1])
    vars(marked_tensor).update(is_split=True, scale=0.5)
    vars(marked_parameter).update(_is_hf_initialized=True, group=("a", None))
    tensors = OrderedDict(
        whole=whole,
        tied=whole,
        rows=whole[1:],
        parameter=torch.nn.Parameter(whole[2:, 1:]),
        marked_tensor=marked_tensor,
        marked_parameter=marked_parameter,
        half=torch.arange(5, dtype=torch.float16),
        brain=torch.tensor(7, dtype=torch.bfloat16),
        mask=torch.ones(2, dtype=torch.bool),
    )
    # As `Module.state_dict` has it.
    vars(tensors)["_metadata"] = OrderedDict({"": {"version": 1}})
    torch.save(tensors, FIXTURES / "torch-zip.bin")
    torch.save(tensors, FIXTURES / "torch-legacy.bin", _use_new_zipfile_serialization=False)
    torch.save(tensors, FIXTURES / "torch-protocol-4.bin", pickle_protocol=4)
    torch.save({"transposed": whole.T}, FIXTURES / "torch-strided.bin")
    torch.save({"settings": argparse.Namespace(rank=1)}, FIXTURES / "torch-object.bin")
    torch.save({"model": {"whole": whole}}, FIXTURES / "torch-nested.bin")


def write_vocabularies() -> None:
    merger = tokenizers.ByteLevelBPETokenizer()
    merger.train_from_iterator(CORPUS, 330, special_tokens=["<|endoftext|>", "</s>"], show_progress=False)
    merger.save_model(str(FIXTURES))
    symbols = {"control_symbols": ["[TOOL]"], "user_defined_symbols": ["<sep>", "a+b"]}
    as_llama = {"vocab_size": 340, "byte_fallback": True, "remove_extra_whitespaces": False, **symbols}
    for kind, settings in (("bpe", as_llama), ("unigram", {"vocab_size": 48})):
        model = io.BytesIO()
        options = {"model_type": kind, "normalization_rule_name": "identity", "minloglevel": 2, **settings}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
        (FIXTURES / f"{kind}.model").write_bytes(model.getvalue())


def tokenizer_case(name: str, model_type: str, files: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """Each of `files` is the name of a fixture, or JSON."""
    files = {**files, "config.json": {"model_type": model_type}}
    if settings:
        files["tokenizer_config.json"] = settings
    with tempfile.TemporaryDirectory() as folder:
        for file, content in files.items():
            data = (FIXTURES / content).read_bytes() if isinstance(content, str) else json.dumps(content).encode()
            (Path(folder) / file).write_bytes(data)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = [tokenizer(text)["input_ids"] for text in TEXTS]
    decoded = tokenizer.decode(encoded, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    samples = list(zip(TEXTS, encoded, decoded, strict=True))
    return {"name": name, "files": files, "eos": tokenizer.eos_token_id, "samples": samples}


def write_tokenizer_cases() -> None:
    end = {"content": "</s>", "lstrip": False, "rstrip": False, "normalized": True, "single_word": False}
    opt = {**BYTE_LEVEL, "special_tokens_map.json": dict.fromkeys(["bos_token", "eos_token", "unk_token"], end)}
    listed = {"340": {"content": "<extra>", "lstrip": True, "normalized": False, "special": False}}
    llama = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    cases = [
        tokenizer_case("gpt2", "gpt2", BYTE_LEVEL),
        tokenizer_case("opt", "opt", opt, add_bos_token=True),
        tokenizer_case("gptj", "gptj", {**BYTE_LEVEL, "added_tokens.json": {"<extra>": 330}}, add_prefix_space=True),
        tokenizer_case("neox", "gpt_neox", BYTE_LEVEL, additional_special_tokens=["<sep>"]),
        tokenizer_case("qwen2", "qwen2", BYTE_LEVEL, tokenizer_class="Qwen2Tokenizer"),
        tokenizer_case("llama", "llama", PIECES, **llama),
        tokenizer_case("llama-legacy", "llama", PIECES, **llama, legacy=True, added_tokens_decoder=listed),
        tokenizer_case("llama-no-prefix", "llama", PIECES, **llama, add_prefix_space=False),
        tokenizer_case("llama-early", "llama", PIECES, tokenizer_class="LLaMATokenizer"),
        tokenizer_case("mistral", "mistral", PIECES, **llama, legacy=False, added_tokens_decoder=listed),
        tokenizer_case("unigram", "llama", {"tokenizer.model": "unigram.model"}),
    ]
    lines = ",\n".join(json.dumps(case, ensure_ascii=False, separators=(",", ":")) for case in cases)
    (FIXTURES / "tokenizers.json").write_text(f"[\n{lines}\n]\n")


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    write_pickles()
    write_vocabularies()
    write_tokenizer_cases()


if __name__ == "__main__":
    main()
