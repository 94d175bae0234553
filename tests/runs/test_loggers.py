"""The experiment trackers' own packages, offline."""

import json
from pathlib import Path

import pytest

from tests.command import DOMAINS, results

pytestmark = pytest.mark.slow
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    **{f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    for part in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{part}_DIR", str(tmp_path / "wandb_home"))


def fit_with(mnorm, name, **arguments):
    logger = json.dumps({"class_path": name, "init_args": arguments}, separators=(",", ":"))
    mnorm("fit", DOMAINS, "--model.lr 0.02 --run_dir run --trainer.logger", logger)


def test_mlflow_gets_the_settings_and_the_scores(mnorm, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    fit_with(mnorm, "MLFlowLogger", experiment_name="glyphs", tracking_uri="sqlite:///mlflow.db")
    (run,) = mlflow.search_runs(experiment_names=["glyphs"], output_format="list")
    assert {"model.lr": "0.02", "model.norm": "metanorm", "data.target": "paint"}.items() <= run.data.params.items()
    assert run.data.metrics["test/accuracy"] == pytest.approx(results("run")["accuracy"])
    assert run.info.status == "FINISHED"


def test_wandb_gets_the_settings_and_the_scores(mnorm):
    import wandb

    try:
        fit_with(mnorm, "WandbLogger", project="glyphs", offline=True)
        settings, accuracy = dict(wandb.run.config), wandb.run.summary["test/accuracy"]
    finally:
        wandb.teardown()
    assert {"model.lr": 0.02, "model.norm": "metanorm", "data.target": "paint"}.items() <= settings.items()
    assert accuracy == pytest.approx(results("run")["accuracy"])
    assert b"model.norm_options.hidden" in next(Path("wandb").rglob("run-*.wandb")).read_bytes()
