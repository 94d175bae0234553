"""Scores an experiment's model on a split, and records what is needed to trust the score."""

import math
import os
import platform
import time
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch

import mnorm
from data_modules.batches import Split
from data_modules.settings.domains import DomainsDataModule
from mnorm.algorithms.probes.layers import describe_layers
from mnorm.analysis.accuracy import Evaluation
from mnorm.analysis.intervals import student_interval
from mnorm.errors import RunError
from mnorm.runs.checkpoint_files import RunRecord
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import add_callbacks
from mnorm.runs.mistakes import CollectPredictions, Mistakes
from mnorm.runs.results import Result, write_results
from mnorm.runs.tensorboard import RunLogger, quiet_writer_thread

LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "timm", "numpy", "pillow")


class Scored(NamedTuple):
    result: Result
    evaluation: Evaluation
    mistakes: Mistakes | None  # for fixed classes


def score(experiment: Experiment, split: Split, record: RunRecord, step: int) -> Scored:
    """`record` and `step` say where the model's present weights come from."""
    trainer, model, data = experiment.trainer, experiment.model, experiment.data
    add_callbacks(trainer, predictions := CollectPredictions())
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
        initial_val_accuracy=record.initial_accuracy,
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
    mistakes = Mistakes(predictions.rows, data) if predictions.rows and isinstance(data, DomainsDataModule) else None
    return Scored(result, evaluation, mistakes)


def save(experiment: Experiment, folder: RunFolder, scored: Scored) -> None:
    """Writes results.json last, since its presence says that the evaluation is finished."""
    result, evaluation, mistakes = scored
    if mistakes is not None:
        logger = None if experiment.config.trainer.get("logger") is False else RunLogger(folder.path, None)
        with quiet_writer_thread():
            mistakes.write(folder, result.split, result.step, logger and logger.experiment)
            if logger is not None:
                logger.finalize("success")
    write_results(folder, result, evaluation)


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
