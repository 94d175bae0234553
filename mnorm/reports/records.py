"""Finds finished evaluations, and reads each as the scores of one model on one test set."""

import csv
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mnorm.cli.config_files import is_written_by_a_run
from mnorm.cli.settings import FREE_TO_CHANGE, dotted
from mnorm.errors import ConfigError
from mnorm.norms import NORMS
from mnorm.norms.inferred import InferredNorm
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import read_results

# What a test is made of. The protocol holds these, so they are no setting of the model that was tested.
OF_THE_TEST = (
    *(f"data.{key}" for key in ("ways", "shots", "queries", "target", "sources", "test_sources", "image_size")),
    *("data.test_episodes", "data.skip_broken", "data.eval_seed", "trainer.limit_test_batches"),
)
NO_SETTING = ("algorithm", "dataset", "seed_everything", *FREE_TO_CHANGE, *OF_THE_TEST)
# Where `mnorm test` changed one of these, the value in training is a setting.
OF_TRAINING = ("data.ways", "data.shots", "data.queries", "data.image_size", "model.inner_lr", "trainer.precision")
SAME_AS_UNSET: dict[str, tuple[Any, ...]] = {
    "model.query_mode": ("all",),
    "trainer.precision": (32, "32", "32-true"),
    "trainer.accumulate_grad_batches": (1,),
    "trainer.gradient_clip_algorithm": ("norm",),
}
OF_METANORM = ("model.kl_weight", "model.hypernet_lr")
NOT_OF_THE_TEST = ("ignored_files", "pretraining_saw_test_classes", "eval_batch_size", "left_out", "split_rule")


@dataclass(eq=False)
class Record:
    """One model's scores on one test set. A Meta-Dataset result is one record for each source.

    Attributes:
        scores: The accuracy on each episode or image of `ids`.
        settings: All that tells this model from another, but for its seed, by dotted key.
    """

    folder: Path
    results: dict[str, Any]
    source: str | None
    ids: tuple[int, ...]
    scores: np.ndarray
    settings: dict[str, Any]

    @property
    def protocol(self) -> dict[str, Any]:
        return dict(self.results["protocol"])

    @property
    def seed(self) -> int:
        return int(self.results["config"]["seed_everything"])

    @property
    def norm(self) -> str:
        return str(self.settings["model.norm"])

    @property
    def test_set(self) -> str:
        """Equal for two records only if they were scored on the very same episodes or images."""
        protocol = {key: value for key, value in self.protocol.items() if key not in NOT_OF_THE_TEST}
        return json.dumps([self.results["split"], protocol, self.source, hash(self.ids)], sort_keys=True)

    @property
    def val_accuracy(self) -> float | None:
        """On the validation split, with this record's own settings. A test with others has none."""
        if self.results["split"] == "val":
            return float(self.results["accuracy"])
        return None if self.results["trained_with"] else self.results["checkpoint"]["val_accuracy"]

    @property
    def support_size(self) -> int | None:
        """Images in a test episode's support set, where that is fixed."""
        protocol = self.protocol
        return protocol["ways"] * protocol["shots"] * len(protocol.get("sources", [0])) if "ways" in protocol else None

    @property
    def target_set_size(self) -> int | None:
        """Queries in a training episode, or images of each source in a batch where that was set."""
        protocol, settings = self.protocol, self.settings
        if "ways" in protocol:
            ways, queries = (settings.get(f"data.train_{key}", protocol[key]) for key in ("ways", "queries"))
            return int(ways * queries)
        if protocol["setting"] == "domains" and "data.batch_size" in settings:
            return int(settings["data.batch_size"] // len(protocol["sources"]))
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
        if (is_run or _is_ours(folder.results)) and (results := read_results(folder)) is not None:
            records += _records(folder, results)
        elif is_run:
            unfinished.append(folder.path)
    return records, unfinished


def _is_ours(results: Path) -> bool:
    """Other tools write files of that name too."""
    return results.is_file() and b'"query_dependence"' in results.read_bytes()


def _records(folder: RunFolder, results: dict[str, Any]) -> list[Record]:
    try:
        with folder.scores.open(encoding="utf-8-sig", newline="") as file:
            scores = {int(row["id"]): int(row["correct"]) / int(row["total"]) for row in csv.DictReader(file)}
        if len(scores) != results["n"] or not math.isclose(np.mean(list(scores.values())), results["accuracy"]):
            raise ValueError
        settings, ids = _settings(results), sorted(scores)
        sources = results.get("sources") or {None: {"first_id": ids[0], "n": len(ids)}}
        parts = {name: [i for i in ids if i >= own["first_id"]][: own["n"]] for name, own in sources.items()}
    except (FileNotFoundError, ValueError, KeyError, TypeError, ZeroDivisionError, csv.Error) as error:
        raise ConfigError(
            f"In {folder.path}, scores.csv is missing, or does not agree with results.json. Restore both as the run "
            "wrote them, or delete results.json and run it again."
        ) from error
    return [
        Record(folder.path, results, name, tuple(own), np.array([scores[number] for number in own]), settings)
        for name, own in parts.items()
    ]


def _settings(results: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in dotted(results["config"]).items() if value is not None}
    settings = {key: value for key, value in config.items() if key not in NO_SETTING}
    for key in OF_TRAINING:
        if key in results["trained_with"]:
            section, _, name = key.partition(".")
            settings.setdefault(f"{section}.train_{name}", results["trained_with"][key] or "default")
    if settings.get("data.train_queries") == "default":
        settings["data.train_queries"] = settings.get("data.train_shots", config["data.shots"])
    settings = {key: value for key, value in settings.items() if value not in SAME_AS_UNSET.get(key, ())}
    if results["extensions"]:  # it has followed another schedule than a run of that length
        settings["extended_at"] = [extension["step"] for extension in results["extensions"]]
    checkpoint = results["checkpoint"]
    if checkpoint["val_accuracy"] is None or checkpoint.get("of_unfinished_run"):  # not what a whole run chose
        settings["weights_of_step"] = checkpoint["step"]
    if not issubclass(NORMS.get(settings["model.norm"], InferredNorm), InferredNorm):
        settings = {key: value for key, value in settings.items() if key not in OF_METANORM}
    return settings
