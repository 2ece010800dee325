import json
import os
import shutil
from pathlib import Path

import ftc
import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
WORDS = ["<end>", "<user>", "<assistant>", "?", "hello", "bye", "ahoy", "matey", "fair", "winds"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }}<end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, with a tiny Llama in `model`."""
    shutil.copytree(REPOSITORY / "tests/fixtures/lora-gqa-sgd/model", tmp_path / "model")
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    tokenizer = {
        "added_tokens": [{"id": id, "content": word, **flags} for id, word in enumerate(WORDS[:3])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(WORDS)}, "unk_token": "?"},
    }
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FTC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


@pytest.fixture
def records():
    return [{"prompt": "hello", "completion": "ahoy matey"}, {"prompt": "bye", "completion": "fair winds"}]


@pytest.fixture
def spec(records):
    return ftc.Spec(
        model="model",
        data={"source": records, "eval_source": [{"prompt": "hello ?", "completion": "ahoy"}]},
        adapter=ftc.Lora(rank=4, train_also=["lm_head"]),
        precision="F32",
        train={"steps": 40, "micro_batch": 2, "optimizer": ftc.AdamW(lr=0.02, betas=(0.9, 0.95))},
        target={"device": "Cpu"},
    )


def pytest_configure():
    # MLflow reads this as it is imported.
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
