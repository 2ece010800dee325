"""Records of text with several responses, for a model whose token `i` is the word `wi`."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from objectives import Objective, Rrhf


@dataclass
class Ranked:
    prompt: list[int]
    # Best first, each with its EOS.
    responses: list[list[int]]
    at_start: list[Any]

    def log_probs(self, network: Any) -> list[Any]:
        def of(response: list[int]) -> Any:
            logits = network(input_ids=torch.tensor([self.prompt + response])).logits[0, len(self.prompt) - 1 : -1]
            return logits.log_softmax(-1)[range(len(response)), response]

        return [of(response) for response in self.responses]

    def tokens(self) -> int:
        return sum(len(self.prompt) + len(response) for response in self.responses)


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    model = {"type": "WordLevel", "unk_token": "w0", "vocab": {f"w{id}": id for id in range(vocabulary)}}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer) + "\n")


def write_records(path: Path, count: int, objective: Objective, network: Any, draw: random.Random) -> list[Ranked]:
    records, lines = [], []
    for _ in range(count):
        lengths = [draw.randint(2, 7) for _ in range(4 if isinstance(objective, Rrhf) else 3)]
        ids = [[draw.randrange(3, network.config.vocab_size) for _ in range(length)] for length in lengths]
        prompt, *responses = ("".join(f" w{id}" for id in part) for part in ids)
        if isinstance(objective, Rrhf):
            lines.append({"prompt": prompt, "responses": responses, "scores": [3, 2, 1]})
        else:
            lines.append({"prompt": prompt, "chosen": responses[0], "rejected": responses[1]})
        record = Ranked(ids[0], [[*response, network.config.eos_token_id] for response in ids[1:]], [])
        record.at_start = [tokens.detach() for tokens in record.log_probs(network)]
        records.append(record)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return records


def mean_loss(objective: Objective, network: Any, records: list[Ranked]) -> Any:
    return sum(objective.of(record.log_probs(network), record.at_start) for record in records) / len(records)
