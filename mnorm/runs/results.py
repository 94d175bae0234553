"""A finished evaluation, and its files: results.json and scores.csv."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_modules.protocol import Protocol
from mnorm.analysis.accuracy import Evaluation, Unit
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.migrations import FORMAT, migrate_results
from mnorm.runs.folder import RunFolder
from mnorm.writing import atomic_write

TRANSDUCTION = {True: "transductive (a prediction depends on the other test images)", False: "inductive"}
_CHECKPOINT_FIELDS = ("step", "val_accuracy", "of_unfinished_run")  # results.json has them under `checkpoint`


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `fit`, `evaluate` and `sweep` return. docs/runs.md describes every field, as a key of results.json.

    Attributes:
        accuracy: A fraction of 1, over `n` episodes or images.
        ci95: Half the width of its 95% confidence interval. None for one episode.
        run_dir: The folder with results.json, if the result was saved.
        checkpoint: The file of the weights that were scored.
        step: The training step of those weights, and `val_accuracy` their validation accuracy if it was the best.
        steps_trained: The updates that the run took, if known. Fewer than max_steps if a callback stopped it.
        initial_val_accuracy: From pretrained weights, the validation accuracy before the first update.
    """

    accuracy: float
    ci95: float | None
    n: int
    unit: Unit
    split: str
    run_dir: Path | None = None
    checkpoint: Path | None = None
    interval: tuple[float, float] | None = field(repr=False)
    cross_entropy: float = field(repr=False)
    transductive: bool = field(repr=False)
    query_dependence: float = field(repr=False)
    step: int = field(repr=False)
    val_accuracy: float | None = field(repr=False)
    initial_val_accuracy: float | None = field(repr=False, default=None)
    of_unfinished_run: bool = field(repr=False, default=False)
    protocol: Protocol = field(repr=False)
    config: Config = field(repr=False)
    trained_with: dict[str, Any] = field(repr=False, default_factory=dict)
    extensions: list[dict[str, int]] = field(repr=False)
    steps_trained: int | None = field(repr=False, default=None)
    callbacks: list[dict[str, Any]] = field(repr=False, default_factory=list)
    pretrained_sha256: str | None = field(repr=False, default=None)
    versions: dict[str, str] = field(repr=False)
    hardware: dict[str, Any] = field(repr=False)
    time: dict[str, Any] = field(repr=False)
    sources: dict[str, dict[str, Any]] = field(repr=False, default_factory=dict)
    layers: dict[str, dict[str, float]] = field(repr=False, default_factory=dict)

    @property
    def stopped_early(self) -> bool:
        return self.steps_trained is not None and self.steps_trained < self.config.max_steps

    def __str__(self) -> str:
        """A line for each source, if there are several, then one line that says what was measured."""
        protocol, query_mode = self.protocol, self.config.model.get("query_mode", "all")
        facts = [self.config.norm, TRANSDUCTION[self.transductive]]
        if protocol.ways is not None:
            facts.append(f"{protocol.ways}-way {protocol.shots}-shot")
        if query_mode != "all":
            facts.append(f"one {query_mode} at a time")
        if protocol.target is not None:
            facts.append(f"target {protocol.target}" if self.split == "test" else "source domains")
        elif protocol.setting == "domains":
            sources = ", ".join(protocol.sources or ())
            facts.append(f"within the training domains {sources}, not an unseen one" if sources else "held-out images")
        if protocol.pretraining_saw_test_classes:
            facts.append("pretrained weights may have seen the test classes")
        if self.stopped_early:
            facts.append(f"stopped early, after {self.steps_trained} of {self.config.max_steps} steps")
        facts.append(f"weights of step {self.step}")
        lines = [f"  {name}: {_accuracy_text(source, 'episode')}" for name, source in self.sources.items()]
        title = {"val": "Validation", "test": "Test"}[self.split]
        return "\n".join([*lines, f"{title} accuracy: {_accuracy_text(vars(self), self.unit)}; {', '.join(facts)}"])


def _accuracy_text(score: dict[str, Any], unit: str) -> str:
    margin = "(no interval" if score["ci95"] is None else f"± {score['ci95']:.2%} (95% confidence interval"
    return f"{score['accuracy']:.2%} {margin}, n = {score['n']} {unit}{'s' * (score['n'] != 1)})"


def write_results(folder: RunFolder, result: Result, evaluation: Evaluation) -> None:
    rows = [f"{number},{correct},{total},{loss:.6g}" for number, correct, total, loss in evaluation.rows]
    atomic_write(folder.scores, "\n".join(["id,correct,total,cross_entropy", *rows, ""]).encode())

    # No path is stored, so that the folder can be moved.
    stored = {"format_version": FORMAT} | {k: v for k, v in vars(result).items() if k != "run_dir"}
    stored["checkpoint"] = {key: stored.pop(key) for key in _CHECKPOINT_FIELDS}
    stored |= {"protocol": result.protocol.as_dict(), "config": result.config.as_dict()}
    if not result.sources:
        del stored["sources"]
    atomic_write(folder.results, (json.dumps(stored, indent=2) + "\n").encode())


def read_results(folder: RunFolder) -> Result | None:
    try:
        stored = migrate_results(json.loads(folder.results.read_bytes()), folder.results)
        values = {key: value for key, value in (stored | stored["checkpoint"]).items() if key in Result.__annotations__}
        values |= {
            "run_dir": folder.path,
            "checkpoint": folder.best if folder.best.is_file() else None,
            "interval": stored["interval"] and tuple(stored["interval"]),
            "protocol": Protocol.from_dict(stored["protocol"]),
            "config": Config.from_dict(stored["config"]),
        }
        return _checked(Result(**values))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{folder.results} is damaged. Delete it, and the test will be run again.") from error


def _checked(result: Result) -> Result:
    """Raises unless the values that sweeps and reports compute with are there, each with its type."""
    config, protocol = result.config, result.protocol
    values_by_type: dict[Any, list[Any]] = {
        int | float: [result.accuracy, result.n, result.step, config.seed_everything, config.trainer["max_steps"]],
        int | float | None: [
            *(result.val_accuracy, result.initial_val_accuracy, result.steps_trained),
            *(protocol.ways, protocol.shots),
        ],
        int | None: [protocol.test_images_trained_on],
        int: [result.hardware["devices"], protocol.preprocessing["size"], *(e["step"] for e in result.extensions)],
        str: [config.algorithm, config.dataset, config.model["norm"], protocol.fingerprint, protocol.split_rule],
        str | None: [
            result.pretrained_sha256,
            protocol.split_fingerprint,
            protocol.target,
            config.model.get("pretrained"),
        ],
        bool: [result.transductive],
        dict: [result.trained_with, *result.layers.values(), *result.sources.values()],
    }
    if not all(isinstance(value, kind) for kind, values in values_by_type.items() for value in values):
        raise TypeError
    if not all(span.keys() >= {"name", "from_step", "until_step"} for span in result.callbacks):
        raise KeyError
    str(result)  # which uses the rest
    return result


def archive_results(folder: RunFolder) -> None:
    """Before a run is extended: renames results.json to results_<max_steps>.json, and its other files likewise."""
    if (result := read_results(folder)) is not None:
        for path in filter(Path.exists, (folder.results, folder.scores, folder.predictions, folder.mistakes)):
            path.replace(path.with_stem(f"{path.stem}_{result.config.max_steps}"))
