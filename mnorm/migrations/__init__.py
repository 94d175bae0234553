"""Brings stored files to the current format when they are read. No other module knows of earlier formats."""

import re
from typing import Any

from mnorm.errors import ConfigError
from mnorm.migrations.data import migrate_data
from mnorm.migrations.runs import migrate_record, migrate_scores
from mnorm.migrations.weights import migrate_model, migrate_weights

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


def migrate_config(config: Stored, what: object) -> Stored:
    """A config or a sweep. One that was written by hand may name no format, and then may be of either."""
    if is_format_1(what, config.pop("format_version", 1)):
        _name_the_form(config)
        for axis in config["grid"].values() if isinstance(config.get("grid"), dict) else ():
            for option in axis.values() if isinstance(axis, dict) else ():
                if isinstance(option, dict):
                    _name_the_form(option)
    return config


def migrate_run_config(config: Stored, what: object) -> Stored:
    """The config.yaml of a started run, which also keeps its own way to read and split the data."""
    if is_format_1(what, config.pop("format_version", 1)):
        _migrate_run(config, None)
    return config


def _migrate_run(config: Stored, protocol: Stored | None) -> None:
    _name_the_form(config)
    migrate_model(config["model"], config["data"].get("batch_size"))
    migrate_data(config, protocol)


def _name_the_form(config: Stored) -> None:
    """Format 1 chose MetaNorm's gated form by an option, and MetaNorm for one's own episodes by a preset."""
    for key in ("extends", "config"):
        if isinstance(name := config.get(key), str) and re.fullmatch(r"folder_fewshot\w*_cosine(\.yaml)?", name):
            config[key] = name.replace("_cosine", "")
            _put(config, "model.norm", _take(config, "model.norm") or "metanorm")
    if (gated := _take(config, "model.norm_options.gated")) is not None:
        norm = _take(config, "model.norm") or "metanorm"
        _put(config, "model.norm", "metanorm_gated" if gated and norm == "metanorm" else norm)


def _take(settings: Stored, key: str) -> Any:
    """Removes a dotted key, however it is nested, and returns its value."""
    for name, value in settings.items():
        if name == key:
            return settings.pop(name)
        is_above = key.startswith(f"{name}.") and isinstance(value, dict)
        if is_above and (found := _take(value, key.removeprefix(f"{name}."))) is not None:
            return found
    return None


def _put(settings: Stored, key: str, value: Any) -> None:
    section, name = key.split(".")
    if isinstance(settings.get(section), dict):
        settings[section] = {name: value} | settings[section]
    else:
        settings[key] = value
