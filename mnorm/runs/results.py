"""results.json and scores.csv: a finished evaluation, with what is needed to trust it."""

import json
import os
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

import mnorm
from mnorm.algorithms import Algorithm
from mnorm.analysis.accuracy import Evaluation
from mnorm.analysis.intervals import student_interval
from mnorm.errors import ConfigError
from mnorm.formats import RESULTS_FORMAT, check_format
from mnorm.runs.checkpoint_files import RunRecord
from mnorm.runs.folder import RunFolder, atomic_write

LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "timm", "numpy", "pillow")
TRANSDUCTION = {True: "transductive (a prediction depends on the other test images)", False: "inductive"}


def collect_results(
    split: str, model: Algorithm, trainer: pl.Trainer, record: RunRecord, step: int, seconds: float
) -> dict[str, Any]:
    """Describes the evaluation that `model`, with the weights of `step`, has just finished."""
    assert model.evaluation is not None
    accuracy, device = model.evaluation.accuracy, trainer.strategy.root_device
    return {
        "format_version": RESULTS_FORMAT,
        "split": split,
        "accuracy": accuracy.mean,
        "ci95": accuracy.ci95,
        "interval": accuracy.interval,
        "n": accuracy.n,
        "unit": model.unit,
        "cross_entropy": model.evaluation.cross_entropy,
        "transductive": model.transductive,
        "query_dependence": model.dependence,
        "checkpoint": {
            "step": step,
            "val_accuracy": record.best_accuracy if step == record.best_step else None,
            "of_unfinished_run": False,
        },
        "protocol": record.protocol,
        "config": record.config,
        "trained_with": {},
        "extensions": record.extensions,
        "versions": {"mnorm": mnorm.__version__, "python": platform.python_version()}
        | {library: version(library) for library in LIBRARIES},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "devices": trainer.world_size,
            "machine": platform.machine(),
            "cpu_cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
        },
        "time": {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "training_seconds": round(record.seconds, 1),
            "evaluation_seconds": round(seconds, 1),
        },
    }


def source_results(evaluation: Evaluation, parts: dict[str, range]) -> dict[str, Any]:
    """The accuracy on each source, for a data set that has several."""
    sources = {}
    for name, ids in parts.items():
        if shares := [correct / total for number, correct, total, _ in evaluation.rows if number in ids]:
            accuracy = student_interval(shares)
            sources[name] = {"accuracy": accuracy.mean, "ci95": accuracy.ci95, "n": accuracy.n, "first_id": ids.start}
    return {"sources": sources} if sources else {}


def write_results(folder: RunFolder, results: dict[str, Any], evaluation: Evaluation) -> None:
    rows = [f"{number},{correct},{total},{loss:.6g}" for number, correct, total, loss in evaluation.rows]
    atomic_write(folder.scores, "\n".join(["id,correct,total,cross_entropy", *rows, ""]).encode())
    # Last, since its presence says that the evaluation is finished.
    atomic_write(folder.results, (json.dumps(results, indent=2) + "\n").encode())


def set_results_aside(folder: RunFolder) -> None:
    """Before an extension: results.json becomes results_<max_steps>.json, and scores.csv likewise."""
    if (results := read_results(folder)) is not None:
        for path in filter(Path.exists, (folder.results, folder.scores)):
            path.replace(path.with_stem(f"{path.stem}_{results['config']['trainer']['max_steps']}"))


def read_results(folder: RunFolder) -> dict[str, Any] | None:
    try:
        results = json.loads(folder.results.read_bytes())
        check_format(folder.results, results["format_version"], RESULTS_FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder.results} is damaged. Delete it, and the test will be run again.") from error
    return results


def describe_results(results: dict[str, Any]) -> list[str]:
    """A line for each source, if there are several, then the one line that says what was measured."""
    protocol, model = results["protocol"], results["config"]["model"]
    facts = [model["norm"], TRANSDUCTION[results["transductive"]]]
    if "ways" in protocol:
        facts.append(f"{protocol['ways']}-way {protocol['shots']}-shot")
    if model.get("query_mode", "all") != "all":
        facts.append(f"one {model['query_mode']} at a time")
    if "target" in protocol:
        facts.append(f"target {protocol['target']}" if results["split"] == "test" else "source domains")
    if protocol["pretraining_saw_test_classes"]:
        facts.append("pretrained weights may have seen the test classes")
    facts.append(f"weights of step {results['checkpoint']['step']}")
    title = {"val": "Validation", "test": "Test"}[results["split"]]
    return [
        *(f"  {name}: {_figure(source, 'episode')}" for name, source in results.get("sources", {}).items()),
        f"{title} accuracy: {_figure(results, results['unit'])}; {', '.join(facts)}",
    ]


def _figure(score: dict[str, Any], unit: str) -> str:
    margin = "(no interval" if score["ci95"] is None else f"± {score['ci95']:.2%} (95% confidence interval"
    return f"{score['accuracy']:.2%} {margin}, n = {score['n']} {unit}{'s' * (score['n'] != 1)})"
