"""results.json and scores.csv: a finished evaluation, with what is needed to trust it."""

import json
import os
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import pytorch_lightning as pl
import torch

import mnorm
from mnorm.algorithms import Algorithm
from mnorm.analysis.accuracy import Evaluation
from mnorm.errors import ConfigError
from mnorm.formats import RESULTS_FORMAT, check_format
from mnorm.runs.checkpoint_files import RunRecord
from mnorm.runs.folder import RunFolder, write_whole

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
        },
        "protocol": record.protocol,
        "config": record.config,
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


def write_results(folder: RunFolder, results: dict[str, Any], evaluation: Evaluation) -> None:
    rows = [f"{number},{correct},{total},{loss:.6g}" for number, correct, total, loss in evaluation.rows]
    write_whole(folder.scores, "\n".join(["id,correct,total,cross_entropy", *rows, ""]).encode())
    # Last, since its presence says that the evaluation is finished.
    write_whole(folder.results, (json.dumps(results, indent=2) + "\n").encode())


def read_results(folder: RunFolder) -> dict[str, Any] | None:
    try:
        results = json.loads(folder.results.read_bytes())
        check_format(folder.results, results["format_version"], RESULTS_FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder.results} is damaged. Delete it, and the test will be run again.") from error
    return results


def result_line(results: dict[str, Any]) -> str:
    protocol, n, ci95 = results["protocol"], results["n"], results["ci95"]
    title = {"val": "Validation", "test": "Test"}[results["split"]]
    margin = "(no interval" if ci95 is None else f"± {ci95:.2%} (95% confidence interval"
    facts = [results["config"]["model"]["norm"], TRANSDUCTION[results["transductive"]]]
    if "ways" in protocol:
        facts.append(f"{protocol['ways']}-way {protocol['shots']}-shot")
    if (mode := results["config"]["model"].get("query_mode", "all")) != "all":
        facts.append(f"one {mode} at a time")
    if "target" in protocol:
        facts.append(f"target {protocol['target']}" if results["split"] == "test" else "source domains")
    facts.append(f"weights of step {results['checkpoint']['step']}")
    count = f"n = {n} {results['unit']}{'s' * (n != 1)}"
    return f"{title} accuracy: {results['accuracy']:.2%} {margin}, {count}); {', '.join(facts)}"
