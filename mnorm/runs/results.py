"""A finished evaluation, and its files: results.json and scores.csv."""

import csv
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.protocol import DISTINCT_IMAGE, Protocol
from mnorm.analysis.accuracy import Evaluation, Unit
from mnorm.analysis.classes import balanced_above_chance, balanced_accuracy, macro_f1
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.migrations import FORMAT, migrate_results
from mnorm.runs.folder import GROUP_COLUMN, SCORE_COLUMNS, RunFolder
from mnorm.runs.wording import in_words
from mnorm.text import as_csv
from mnorm.writing import set_aside, write_keeping

DIVERGED_CROSS_ENTROPY = 20  # guessing among a million classes gives 14
UNSTEADY_CROSS_ENTROPY = 7  # and among a thousand, 7
CHECKPOINT_FIELDS = ("step", "val_accuracy", "of_unfinished_run")  # results.json has them under `checkpoint`


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `fit`, `evaluate` and `sweep` return. docs/runs.md describes every field, as a key of results.json.

    Attributes:
        accuracy: A fraction of 1, over `n` episodes or images.
        ci95: Half the width of its 95% confidence interval. None for one episode.
        split: test, or val for a validation and for a run that has not been tested.
        run_dir: The folder with results.json, if the result was saved.
        checkpoint: The file of the weights that were scored.
        chance: The accuracy of always naming the largest class, or in episodes of guessing. None if unknown.
        balanced_accuracy: With fixed classes, the mean of their accuracies. `macro_f1` is that of their F1 scores.
        auroc: With fixed classes, the mean over them of the area under the ROC curve.
        by_group: If the images have patients or other groups, the scores in which each counts once: see `by_group`.
            All intervals are then over the groups.
        confidence: With fixed classes, how far the probabilities can be trusted: see `Answers.confidence`.
        last_val_cross_entropy: That of the run's latest validation, which may have come after these weights.
        last_train_cross_entropy: That of the update before it.
        step: The training step of those weights, and `val_accuracy` their validation accuracy if it was the best.
            That is the balanced one, if `model.choose_by` says so.
        initial_val_accuracy: From pretrained weights, the validation accuracy before the first update.
        steps_trained: The updates that the run took, if known. Fewer than max_steps if a callback stopped it.
        ranks: The number of ranks that trained it, if that changes the weights. Otherwise 1.
    """

    accuracy: float
    ci95: float | None
    n: int
    unit: Unit
    split: str
    run_dir: Path | None = None
    checkpoint: Path | None = None
    interval: tuple[float, float] | None = field(repr=False)
    chance: float | None = field(repr=False, default=None)
    balanced_accuracy: float | None = field(repr=False, default=None)
    balanced_interval: tuple[float, float] | None = field(repr=False, default=None)
    balanced_above_chance: bool | None = field(repr=False, default=None)
    macro_f1: float | None = field(repr=False, default=None)
    auroc: float | None = field(repr=False, default=None)
    by_group: dict[str, Any] = field(repr=False, default_factory=dict)
    confidence: dict[str, Any] = field(repr=False, default_factory=dict)
    cross_entropy: float = field(repr=False)
    last_val_cross_entropy: float | None = field(repr=False, default=None)
    last_train_cross_entropy: float | None = field(repr=False, default=None)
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
    ranks: int = field(repr=False, default=1)
    pretrained_sha256: str | None = field(repr=False, default=None)
    versions: dict[str, str] = field(repr=False)
    hardware: dict[str, Any] = field(repr=False)
    time: dict[str, Any] = field(repr=False)
    sources: dict[str, dict[str, Any]] = field(repr=False, default_factory=dict)
    layers: dict[str, dict[str, float]] = field(repr=False, default_factory=dict)

    @property
    def stopped_early(self) -> bool:
        return self.steps_trained is not None and self.steps_trained < self.config.max_steps

    @property
    def metric(self) -> str:
        """The name of the score by which the run chose its checkpoint."""
        return str(self.config.model.get("choose_by", "accuracy"))

    @property
    def largest_class_share(self) -> float | None:
        return self.chance if self.unit == "image" else None

    @property
    def accuracy_by_group(self) -> float | None:
        return None if self.group_unit is None else self.by_group["accuracy"]

    @property
    def group_unit(self) -> str | None:
        """Such as patient. None if the images have no groups, or only copies."""
        unit = self.by_group.get("unit")
        return None if unit == DISTINCT_IMAGE else unit

    @property
    def score(self) -> float:
        """The accuracy of the kind by which the run chose its checkpoint. Every choice among runs goes by it."""
        return self.balanced_accuracy or 0 if self.is_balanced else self.accuracy

    @property
    def is_balanced(self) -> bool:
        """Whether the `score` is the balanced accuracy."""
        return self.metric == "balanced_accuracy" and self.balanced_accuracy is not None

    @property
    def diverged(self) -> bool:
        """Whether the loss has exploded, in this evaluation or by the end of the run, and in training too."""
        in_training = self.last_train_cross_entropy
        return self.has_huge_loss and (in_training is None or in_training > UNSTEADY_CROSS_ENTROPY)

    @property
    def at_chance(self) -> bool:
        """Whether the plain accuracy's 95% interval reaches down to `chance`."""
        return self.chance is not None and (self.interval[0] if self.interval else self.accuracy) <= self.chance

    @property
    def failure(self) -> str | None:
        """Why the `score` should not be taken for that of a working model, if there is a reason."""
        if self.diverged:
            return "diverged"
        if self.is_balanced:
            return "not clearly better than a guess" if self.balanced_above_chance is False else None
        if self.chance is None or not self.at_chance:
            return None
        guess = "always naming the largest class" if self.unit == "image" else "chance"
        return f"{'no' if self.accuracy <= self.chance else 'not clearly'} better than {guess}"

    @property
    def worst_cross_entropy(self) -> float:
        return max(self.cross_entropy, self.last_val_cross_entropy or 0)

    @property
    def has_huge_loss(self) -> bool:
        return self.worst_cross_entropy > DIVERGED_CROSS_ENTROPY

    def __str__(self) -> str:
        return in_words(self)


def largest_share(labels: list[Any]) -> float | None:
    return max(Counter(labels).values()) / len(labels) if labels else None


def write_results(folder: RunFolder, result: Result, evaluation: Evaluation) -> None:
    header: Sequence[str] = SCORE_COLUMNS
    rows = [[number, correct, total, float(f"{loss:.6g}")] for number, correct, total, loss in evaluation.rows]
    if evaluation.groups is not None:
        header = [*header, GROUP_COLUMN]
        rows = [[*row, group] for row, group in zip(rows, evaluation.groups.tolist(), strict=True)]
    write_keeping(folder.scores, as_csv(header, rows, line_end="\n").encode(errors="backslashreplace"))

    # No path is stored, so that the folder can be moved.
    stored = {"format_version": FORMAT} | {key: value for key, value in vars(result).items() if key != "run_dir"}
    stored["checkpoint"] = {key: stored.pop(key) for key in CHECKPOINT_FIELDS}
    stored |= {"protocol": result.protocol.as_dict(), "config": result.config.as_dict()}
    stored |= {"diverged": result.diverged, "at_chance": result.at_chance, "failure": result.failure}
    stored["largest_class_share"] = result.largest_class_share
    if not result.sources:
        del stored["sources"]
    write_keeping(folder.results, (json.dumps(stored, indent=2) + "\n").encode())


def read_results(folder: RunFolder) -> Result | None:
    """None if the folder has no results.json, or another program's."""
    if not folder.is_own(folder.results):
        return None
    try:
        stored = migrate_results(json.loads(folder.results.read_bytes()), folder.results)
        values = stored | stored["checkpoint"]
        values |= {
            "run_dir": folder.path,
            "checkpoint": folder.best if folder.best.is_file() else None,
            "interval": stored["interval"] and tuple(stored["interval"]),
            "balanced_interval": tuple(stored.get("balanced_interval") or ()) or None,
            "protocol": Protocol.from_dict(stored["protocol"]),
            "config": Config.from_dict(stored["config"]),
        }
        result = Result(**{known.name: values[known.name] for known in fields(Result) if known.name in values})
        _check_types(result)
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{folder.results} is damaged. Delete it, and the test will be run again.") from error
    if None in (result.chance, result.balanced_accuracy, result.balanced_above_chance) and folder.is_own(
        folder.predictions
    ):
        with folder.predictions.open(encoding="utf-8", errors="replace", newline="") as file:
            pairs = [(row["label"], row["prediction"]) for row in csv.DictReader(file)]
        if pairs:
            labels, predictions = np.unique(pairs, return_inverse=True)[1].reshape(-1, 2).T
            result = replace(
                result,
                chance=largest_share(labels.tolist()),
                balanced_accuracy=balanced_accuracy(labels, labels == predictions),
                balanced_above_chance=balanced_above_chance(labels, labels == predictions),
                macro_f1=macro_f1(labels, predictions),
            )
    return result


def _check_types(result: Result) -> None:
    """Raises unless the values that sweeps and reports compute with are there, each with its type."""
    config, protocol = result.config, result.protocol
    counts = [result.hardware["devices"], protocol.preprocessing["size"], *(each["step"] for each in result.extensions)]
    values_by_type: dict[Any, list[Any]] = {
        int: [result.n, result.step, result.ranks, config.seed_everything, config.trainer["max_steps"], *counts],
        int | float | None: [result.val_accuracy, result.initial_val_accuracy, protocol.ways, protocol.shots],
        str: [config.algorithm, config.dataset, config.model["norm"], protocol.fingerprint, protocol.split_rule],
        int | None: [span[key] for span in result.callbacks for key in ("from_step", "until_step")],
        str | None: [result.pretrained_sha256, protocol.target, config.model.get("pretrained")],
        bool: [result.transductive],
        dict: [result.trained_with, *result.layers.values(), *result.sources.values()],
    }
    if not all(isinstance(value, kind) for kind, values in values_by_type.items() for value in values):
        raise TypeError
    str(result)  # which uses the rest


def archive_results(folder: RunFolder) -> None:
    """Before a run goes on: renames results.json to results_<max_steps>.json, and its other files likewise."""
    if (result := read_results(folder)) is not None:
        label = str(result.config.max_steps) if result.split == "test" else f"{result.config.max_steps}_val"
        for path in list(filter(folder.is_own, (folder.results, folder.mistakes, folder.predictions, folder.scores))):
            set_aside(path, label)
