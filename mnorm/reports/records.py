"""Finds finished evaluations, and reads each as the scores of one model on one test set."""

import csv
import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from data_modules.protocol import Protocol
from mnorm.config.files import is_written_by_a_run
from mnorm.config.roles import Role, setting
from mnorm.errors import ConfigError
from mnorm.norms.core.factory import CHOICES
from mnorm.norms.inferred import InferredNorm
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import Result, read_results


@dataclass(eq=False)
class Record:
    """One model's scores on one test set. A Meta-Dataset result is one record for each source.

    Attributes:
        scores: The accuracy on each episode or image of `ids`.
        settings: The settings that distinguish this model from another, by dotted key. The seed is not among them.
        repeats: If this is the mean of several runs with one seed, those runs.
    """

    folder: Path
    result: Result
    source: str | None
    ids: tuple[int, ...]
    scores: np.ndarray
    settings: dict[str, Any]
    repeats: list["Record"] = field(default_factory=list)

    @property
    def protocol(self) -> Protocol:
        return self.result.protocol

    @property
    def seed(self) -> int:
        return self.result.config.seed_everything

    @property
    def norm(self) -> str:
        return str(self.settings["model.norm"])

    @property
    def test_set(self) -> str:
        """Equal for two records only if they were scored on the very same episodes or images."""
        return json.dumps([self.result.split, self.protocol.test_set(), self.source, hash(self.ids)], sort_keys=True)

    @property
    def val_accuracy(self) -> float | None:
        """The validation accuracy with this record's settings. None for a test that changed some."""
        if self.repeats:
            known = [repeat.val_accuracy for repeat in self.repeats if repeat.val_accuracy is not None]
            return fmean(known) if known else None
        if self.result.split == "val":
            return self.result.accuracy
        return None if self.result.trained_with else self.result.val_accuracy

    @property
    def support_size(self) -> int | None:
        """Images in a test episode's support set, where that is fixed."""
        ways, shots, sources = self.protocol.ways, self.protocol.shots, self.protocol.sources
        return ways * shots * len(sources or [0]) if ways and shots else None

    @property
    def target_set_size(self) -> int | None:
        """Queries in a training episode, or images of each source in a batch where that was set."""
        protocol, settings = self.protocol, self.settings
        if protocol.ways is not None:
            return settings.get("data.train_ways", protocol.ways) * settings.get("data.train_queries", protocol.queries)
        if protocol.setting == "domains" and protocol.sources and "data.batch_size" in settings:
            return int(settings["data.batch_size"] // len(protocol.sources))
        return None


def find_records(roots: Iterable[Path]) -> tuple[list[Record], list[Path]]:
    """The records at or below `roots`, and the runs there that have no result yet."""
    folders: dict[Path, RunFolder] = {}
    for root in roots:
        if not root.is_dir():
            raise ConfigError(f"{root} is not a folder. Give run folders, or folders above them.")
        for parent, children, _ in os.walk(root, followlinks=True):
            is_new = (real := Path(parent).resolve()) not in folders
            children[:] = sorted(name for name in children if is_new and not name.startswith((".", "__MACOSX")))
            folders.setdefault(real, RunFolder(Path(parent)))
    records, unfinished = [], []
    for folder in folders.values():
        is_run = is_written_by_a_run(folder.config)
        if (is_run or _is_written_by_mnorm(folder.results)) and (result := read_results(folder)) is not None:
            records += _records(folder, result)
        elif is_run:
            unfinished.append(folder.path)
    _name_weights_by_content(records)
    return records, unfinished


def _name_weights_by_content(records: list[Record]) -> None:
    """Copies of one file get one name, and different files of one name get the start of their hash."""
    files = [record for record in records if record.result.pretrained_sha256 and "model.pretrained" in record.settings]
    pairs = sorted({(record.settings["model.pretrained"], record.result.pretrained_sha256) for record in files})
    first_names = {digest: name for name, digest in reversed(pairs)}
    hashes_by_name = Counter(name for name, _ in pairs)
    for record in files:
        name = first_names[digest := record.result.pretrained_sha256]
        record.settings["model.pretrained"] = name if hashes_by_name[name] == 1 else f"{name}@{str(digest)[:8]}"


def _is_written_by_mnorm(results: Path) -> bool:
    """Other tools write files of that name too."""
    return results.is_file() and b'"query_dependence"' in results.read_bytes()


def _records(folder: RunFolder, result: Result) -> list[Record]:
    try:
        with folder.scores.open(encoding="utf-8-sig", newline="") as file:
            scores = {int(row["id"]): int(row["correct"]) / int(row["total"]) for row in csv.DictReader(file)}
        if len(scores) != result.n or not math.isclose(np.mean(list(scores.values())), result.accuracy):
            raise ValueError
        settings, ids = _settings(result), sorted(scores)
        whole: dict[Any, Any] = {None: {"first_id": ids[0], "n": len(ids)}}
        sources: dict[Any, Any] = result.sources or whole
        parts = {name: [i for i in ids if i >= own["first_id"]][: own["n"]] for name, own in sources.items()}
    except (FileNotFoundError, ValueError, KeyError, TypeError, ZeroDivisionError, csv.Error) as error:
        raise ConfigError(
            f"In {folder.path}, scores.csv is missing, or does not agree with results.json. Restore both as the run "
            "wrote them, or delete results.json and run it again."
        ) from error
    return [
        Record(folder.path, result, name, tuple(own), np.array([scores[number] for number in own]), dict(settings))
        for name, own in parts.items()
    ]


def _settings(result: Result) -> dict[str, Any]:
    """The settings that can make a row: those of the model and its training, and not those of the test set."""
    settings = {
        key: value
        for key, value in result.config.flat().items()
        if "." in key and value is not None and setting(key).role != Role.FREE and not setting(key).chooses_test_set
    }
    for key, value in result.trained_with.items():
        if setting(key).shapes_training:
            section, _, name = key.partition(".")
            settings.setdefault(f"{section}.train_{name}", value or "default")
    if settings.get("data.train_queries") == "default":
        settings["data.train_queries"] = settings.get("data.train_shots", result.config.data["shots"])
    if result.extensions:  # it has followed another schedule than a run of that length
        settings["extended_at"] = [extension["step"] for extension in result.extensions]
    if result.callbacks:
        settings["callbacks"] = [_callback_text(span) for span in result.callbacks]
    if result.val_accuracy is None or result.of_unfinished_run:  # not the weights that a finished run chose
        settings["weights_of_step"] = result.step
    has_kl = _may_have_kl(result.config.norm)
    used_anyway = ["model.hypernet_lr"] * (result.config.norm == "instcal")
    return {
        key: value
        for key, value in settings.items()
        if value not in setting(key).same_as_unset and (has_kl or key in used_anyway or not setting(key).needs_kl)
    }


def _callback_text(span: dict[str, Any]) -> str:
    start = f" from step {span['from_step']}" if span["from_step"] else ""
    end = "" if span["until_step"] is None else f" until step {span['until_step']}"
    return f"{span['name']}{start}{end}"


def _may_have_kl(norm: str) -> bool:
    """A report imports no plug-in, so it must assume that a user's norm has a KL term."""
    kind = CHOICES.get(norm)
    return kind is None or issubclass(kind, InferredNorm) or not kind.__module__.startswith("mnorm.norms.")
