import json
import runpy
import sys

import mlflow
import pytest
from conftest import REPOSITORY


@pytest.fixture
def run_example(spec, folder, monkeypatch):
    def run(name):
        (folder / "job.ron").write_text(str(spec))
        monkeypatch.setattr(sys, "argv", [name, "job.ron"])
        runpy.run_path(str(REPOSITORY / "examples/python" / name), run_name="__main__")
        return [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]

    return run


def test_mlflow_gets_each_step_and_the_adapter(run_example, folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    lines = run_example("log_to_mlflow.py")
    client, run = mlflow.MlflowClient(), mlflow.last_active_run()
    history = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "loss")}
    assert history == pytest.approx({line["step"]: line["loss"] for line in lines if "loss" in line})
    assert run.data.metrics["eval_loss"] == pytest.approx(lines[-1]["eval_loss"])
    assert "adapter/adapter_config.json" in [file.path for file in client.list_artifacts(run.info.run_id, "adapter")]


def test_weights_and_biases_gets_the_losses(run_example, folder, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": "w", "CONFIG_DIR": "w"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    lines = run_example("log_to_wandb.py")
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(
        f"{lines[-1]['eval_loss']:.6f}"[:5].encode() in log.read_bytes() and key in log.read_bytes()
        for key in [b"eval_loss", b"grad_norm"]
    )
