"""Finds finished evaluations, and reads each as the scores of one model on one test set."""

import csv
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from data_modules.protocol import Protocol
from mnorm.config.files import is_written_by_a_run
from mnorm.config.roles import KeyRole, rules_for
from mnorm.config.settings import is_plugin
from mnorm.errors import ConfigError
from mnorm.norms import CHOICES
from mnorm.runs.folder import GROUP_COLUMN, RunFolder
from mnorm.runs.results import Result, read_results

Settings = dict[str, Any]  # by dotted key
CELL = re.compile(r"[^=,]+=[^=,]*(,[^=,]+=[^=,]*)*")  # a sweep's folder, such as lr=0.001,norm=frozen
COPIES = "copies"


class Choice(NamedTuple):
    """How a run won a selection: with these settings and this score, among so many candidates."""

    settings: Settings
    score: float
    candidates: int


@dataclass(frozen=True, eq=False)
class Record:
    """One model's scores on one test set. A Meta-Dataset result is one record for each source.

    Attributes:
        scores: The accuracy on each episode or image of `ids`.
        groups: The patient or other group of each, if some images share one.
        settings: All that can tell this model from another on the same test set, but the seed.
        axes: Its place in a sweep, such as {"lr": "0.001", "norm": "no_kl", "trial": "3"}.
        options: Those of the axes that name a method, and are not simply one setting: {"norm": "no_kl"}.
    """

    folder: Path
    result: Result
    source: str | None
    ids: tuple[int, ...]
    scores: np.ndarray
    settings: Settings
    axes: dict[str, str]
    options: dict[str, str]
    choice: Choice | None = None
    groups: np.ndarray | None = None

    @property
    def protocol(self) -> Protocol:
        return self.result.protocol

    @property
    def seed(self) -> int:
        return self.result.config.seed_everything

    @property
    def norm(self) -> str:
        return self.result.config.norm

    @property
    def test_set(self) -> str:
        """Equal for two records only if they were scored on the very same episodes or images."""
        split: Any = self.result.split
        without_site_images = replace(self.protocol, site_images=None, site_of_one_class=None)  # those make a row
        return json.dumps([split, without_site_images.test_set(split), self.source, hash(self.ids)], sort_keys=True)

    @property
    def val_accuracy(self) -> float | None:
        """The validation score with this record's settings. None for a test that changed some."""
        if self.result.split == "val":
            score: float | None = getattr(self.result, self.result.metric)
            return score
        return None if self.result.trained_with else self.result.val_accuracy

    def predictions(self) -> np.ndarray | None:
        """(images, 2): the names of each image's class and of its predicted one. None unless the classes are fixed."""
        if not (path := RunFolder(self.folder).predictions).is_file():
            return None
        try:
            with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                rows = {int(row["id"]): (row["label"], row["prediction"]) for row in csv.DictReader(file)}
            return np.array([rows[number] for number in self.ids], dtype=str)
        except (KeyError, ValueError, TypeError, csv.Error) as error:
            raise ConfigError(f"{path} is not as the run wrote it. Restore it, or delete it.") from error


def find_records(roots: Iterable[Path]) -> tuple[list[Record], list[Path]]:
    """The records at or below `roots`, and the runs there that have no result."""
    folders: dict[Path, RunFolder] = {}
    for root in roots:
        if not root.is_dir():
            raise ConfigError(f"{root} is not a folder. Give run folders, or folders above them.")
        for parent, children, _ in os.walk(root, followlinks=True):
            is_new = (real := Path(parent).resolve()) not in folders
            children[:] = sorted(name for name in children if is_new and not name.startswith((".", "__MACOSX")))
            folders.setdefault(real, RunFolder(Path(parent)))
    results, unfinished = {}, []
    for folder in folders.values():
        if (result := read_results(folder)) is not None:
            results[folder.path] = result
        elif is_written_by_a_run(folder.config):
            unfinished.append(folder.path)
    weights = _names_of_weights(results.values())
    keys = {part for result in results.values() for key in result.config.flat() for part in key.split(".")}
    not_options = keys - {"norm"} | {"trial", "fold"}
    records = []
    for path, result in results.items():
        settings = _settings(result)
        if result.pretrained_sha256 in weights:
            settings["model.pretrained"] = weights[result.pretrained_sha256]
        axes = _sweep_axes(path.absolute())
        options = {axis: label for axis, label in axes.items() if axis not in not_options}
        by_source, groups = _read_scores(RunFolder(path), result)
        for source, scores in by_source.items():
            values = np.array(list(scores.values()))
            records.append(Record(path, result, source, tuple(scores), values, settings, axes, options, groups=groups))
    return records, unfinished


def as_validated(records: list[Record]) -> list[Record]:
    """Each tested run as if it had ended with its validation, if others did so on the same data, as in a search."""

    def data(record: Record) -> str:
        return json.dumps(record.protocol.test_set("val"), sort_keys=True)

    untested = {data(record): record for record in records if record.result.split == "val" and not record.source}

    def validated(record: Record) -> Record:
        score, other = record.val_accuracy, untested.get(data(record))
        if record.result.split == "val" or score is None or other is None:
            return record
        result = replace(record.result, split="val", accuracy=score, balanced_accuracy=score)
        return replace(record, result=result, ids=other.ids, scores=np.full(len(other.ids), score), groups=None)

    return list(map(validated, records))


def _read_scores(folder: RunFolder, result: Result) -> tuple[dict[str | None, dict[int, float]], np.ndarray | None]:
    """For each source, the accuracy on each episode or image by its id; and the images' groups.

    Only Meta-Dataset has sources other than None.
    """
    try:
        with folder.scores.open(encoding="utf-8-sig", newline="") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: int(row["id"]))
        scores = [(int(row["id"]), int(row["correct"]) / int(row["total"])) for row in rows]
        groups = np.array([row[GROUP_COLUMN] for row in rows]) if result.by_group else None
        if len(dict(scores)) != result.n or not math.isclose(np.mean(scores, axis=0)[1], result.accuracy):
            raise ValueError
        by_source: dict[str | None, dict[int, float]] = {
            name: dict([score for score in scores if score[0] >= source["first_id"]][: source["n"]])
            for name, source in result.sources.items()
        }
    except (FileNotFoundError, ValueError, KeyError, TypeError, ZeroDivisionError, csv.Error) as error:
        raise ConfigError(
            f"In {folder.path}, scores.csv is missing, or does not agree with results.json. Restore both as the run "
            "wrote them, or delete results.json and run it again."
        ) from error
    return by_source or {None: dict(scores)}, groups


def _settings(result: Result) -> Settings:
    """The settings that can make a row: those of the model and its training, and not those of the test set."""
    settings = {
        key: value
        for key, value in result.config.flat().items()
        if "." in key and (rules := rules_for(key)).role != KeyRole.FREE
        if not (rules.chooses_test_set or rules.shown_by_protocol)
    }
    for key, value in result.trained_with.items():
        section, _, name = key.partition(".")
        if rules_for(key).shapes_training and settings.get(f"{section}.train_{name}") is None:
            settings[f"{section}.train_{name}"] = value or "default"
    if settings.get("data.train_queries") == "default":  # as many as the shots
        settings["data.train_queries"] = settings.get("data.train_shots", result.config.data["shots"])

    if result.protocol.has_fixed_classes and is_plugin(result.config.algorithm):
        settings["algorithm"] = result.config.algorithm
    # An extended run has followed another schedule than a run of its length.
    settings["extended_at"] = [extension["step"] for extension in result.extensions] or None
    settings["callbacks"] = [_callback_text(span) for span in result.callbacks] or None
    settings["ranks"] = result.ranks if result.ranks > 1 else None
    settings[COPIES] = "kept apart" if result.protocol.copies else None
    if result.val_accuracy is None or result.of_unfinished_run:  # not the weights that a finished run chose
        settings["weights_of_step"] = result.step

    # A report imports no plug-in, so it takes every setting to matter for a user's norm.
    if (norm := CHOICES.get(result.config.norm)) is not None and norm.__module__.startswith("mnorm."):
        if not norm.has_kl:
            settings["model.kl_weight"] = None
        if not norm.hypernet_parts:
            settings["model.hypernet_lr"] = None
    return {key: value for key, value in settings.items() if value not in (None, *rules_for(key).same_as_unset)}


def _callback_text(span: dict[str, Any]) -> str:
    start = f" from step {span['from_step']}" if span["from_step"] else ""
    end = "" if span["until_step"] is None else f" until step {span['until_step']}"
    return f"{span['name']}{start}{end}"


def _names_of_weights(results: Iterable[Result]) -> dict[str | None, str]:
    """By hash. Copies of one file get one name, and different files of one name get the start of their hash."""
    files = {(str(r.config.model.get("pretrained")), r.pretrained_sha256) for r in results if r.pretrained_sha256}
    hashes_by_name = Counter(name for name, _ in files)
    return {
        digest: name if hashes_by_name[name] == 1 else f"{name}@{digest[:8]}"
        for name, digest in sorted(files, reverse=True)
    }


def _sweep_axes(folder: Path) -> dict[str, str]:
    """The labels in the names of a run's folders, as a sweep lays them out: <cell>/trial=N/tests/<further test>."""
    if folder.parent.name == "tests":
        folder = folder.parent.parent
    if not CELL.fullmatch(folder.name):
        return {}
    axes = {unquote(axis): unquote(text) for axis, text in (pair.split("=") for pair in folder.name.split(","))}
    return _sweep_axes(folder.parent) | axes if list(axes) in (["trial"], ["fold"]) else axes
