"""Scores an experiment's model on a split, and records what is needed to trust the score."""

import math
import os
import platform
import time
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import pytorch_lightning as pl
import torch

import mnorm
from data_modules.batches import Split
from mnorm.algorithms.probes.layers import describe_layers
from mnorm.analysis.accuracy import Evaluation
from mnorm.analysis.intervals import student_interval
from mnorm.errors import RunError
from mnorm.runs.checkpoint_files import RunRecord
from mnorm.runs.experiment import Experiment
from mnorm.runs.results import Result

LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "timm", "numpy", "pillow")


def score(experiment: Experiment, split: Split, record: RunRecord, step: int) -> tuple[Result, Evaluation]:
    """`record` and `step` say where the model's present weights come from."""
    trainer, model, data = experiment.trainer, experiment.model, experiment.data
    started = time.monotonic()
    (trainer.test if split == "test" else trainer.validate)(model, data, verbose=False)
    seconds, evaluation = time.monotonic() - started, model.evaluation
    assert evaluation is not None
    if not math.isfinite(evaluation.cross_entropy):
        raise RunError("The model's outputs are not finite, so it has no accuracy. Try --trainer.precision 32.")
    result = Result(
        accuracy=evaluation.accuracy.mean,
        ci95=evaluation.accuracy.ci95,
        interval=evaluation.accuracy.interval,
        n=evaluation.accuracy.n,
        unit=model.unit,
        split=split,
        cross_entropy=evaluation.cross_entropy,
        transductive=model.transductive,
        query_dependence=model.dependence,
        step=step,
        val_accuracy=record.best_accuracy if step == record.best_step else None,
        protocol=replace(data.protocol(), pretraining_saw_test_classes=experiment.saw_test_classes),
        config=experiment.config.stored(),
        extensions=record.extensions,
        callbacks=record.callbacks or [],
        pretrained_sha256=record.pretrained_sha256,
        versions={"mnorm": mnorm.__version__, "python": platform.python_version()}
        | {library: version(library) for library in LIBRARIES},
        hardware=_hardware(trainer),
        time={
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "training_seconds": round(record.seconds, 1),
            "evaluation_seconds": round(seconds, 1),
        },
        sources=_accuracy_by_source(evaluation, data.parts(split)),
        layers=describe_layers(model.to(trainer.strategy.root_device).eval(), data.evaluation_batches(split)),
    )
    return result, evaluation


def _hardware(trainer: pl.Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "devices": trainer.world_size,
        "machine": platform.machine(),
        "cpu_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }


def _accuracy_by_source(evaluation: Evaluation, parts: dict[str, range]) -> dict[str, dict[str, Any]]:
    sources = {}
    for name, ids in parts.items():
        if shares := [correct / total for number, correct, total, _ in evaluation.rows if number in ids]:
            accuracy = student_interval(shares)
            sources[name] = {"accuracy": accuracy.mean, "ci95": accuracy.ci95, "n": accuracy.n, "first_id": ids.start}
    return sources
