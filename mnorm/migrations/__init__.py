"""Brings stored files to the current format when they are read. No other module knows of earlier formats."""

from typing import Any

from mnorm.errors import ConfigError
from mnorm.migrations.data import migrate_data
from mnorm.migrations.runs import migrate_record, migrate_scores
from mnorm.migrations.weights import migrate_weights

FORMAT = 2  # of configs, sweeps, checkpoints, results and exports
CHECKPOINT_FORMAT_KEY = "mnorm_format_version"

Stored = dict[str, Any]


def is_format_1(what: object, version: Any) -> bool:
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ConfigError(f"{what} has format version {version!r}, and this mnorm reads up to {FORMAT}. Upgrade it.")
    return version == 1


def migrate_checkpoint(checkpoint: Stored, what: object = "The checkpoint") -> Stored:
    if not is_format_1(what, checkpoint.get(CHECKPOINT_FORMAT_KEY)):
        return checkpoint
    checkpoint = migrate_weights(checkpoint)
    if record := checkpoint.get("mnorm_run"):  # a user's own Trainer writes none
        migrate_record(checkpoint)
        _migrate_run(record["config"], record["protocol"])
    return checkpoint | {CHECKPOINT_FORMAT_KEY: FORMAT}


def migrate_results(results: Stored, what: object) -> Stored:
    if is_format_1(what, results["format_version"]):
        migrate_scores(results)
        _migrate_run(results["config"], results["protocol"])
    return results | {"format_version": FORMAT}


def _migrate_run(config: Stored, protocol: Stored | None) -> None:
    migrate_data(config, protocol)
