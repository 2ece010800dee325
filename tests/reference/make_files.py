"""Remakes formats/tests/fixtures: small files as PyTorch and transformers write them."""

import argparse
import shutil
from collections import OrderedDict
from pathlib import Path

import torch

FIXTURES = Path(__file__).resolve().parents[2] / "formats/tests/fixtures"


def write_pickles() -> None:
    whole = torch.arange(12.0).reshape(3, 4)
    tensors = OrderedDict(
        whole=whole,
        tied=whole,
        rows=whole[1:],
        parameter=torch.nn.Parameter(whole[2:, 1:]),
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


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    write_pickles()


if __name__ == "__main__":
    main()
