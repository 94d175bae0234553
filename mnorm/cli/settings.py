"""Which settings make an experiment what it is, and which only say where and how fast it runs."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from mnorm.errors import ConfigError

# The trainer's other settings can name classes to import, or belong to one machine.
SAVED_TRAINER_KEYS = (
    "max_steps",
    "min_steps",
    "val_check_interval",
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_val_batches",
    "limit_test_batches",
    "accumulate_grad_batches",
    "log_every_n_steps",
)
FREE_TO_CHANGE = (
    "data.root",  # the data may move: its fingerprint tells whether it changed
    "data.lists",
    "data.num_workers",
    "trainer.log_every_n_steps",
)


def experiment_of(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that a checkpoint carries. Nothing in it can name a class or a place to write."""
    trainer = {key: value for key, value in config["trainer"].items() if key in SAVED_TRAINER_KEYS}
    data = {key: value for key, value in config["data"].items() if key != "cache_dir"}
    model = {key: value for key, value in config["model"].items() if key != "compile"}
    top = {key: config.get(key) for key in ("algorithm", "dataset", "seed_everything")}
    return top | {"model": model, "data": data, "trainer": trainer}


def dotted(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"data": {"shots": 5}}` -> `{"data.shots": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def changes(saved: dict[str, Any], config: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key in which `config` describes another experiment than `saved` does.

    Both must have been through the parser, so that a key which a release has added has its default in each.
    """
    before, after = dotted(experiment_of(saved)), dotted(experiment_of(config))
    pairs = {key: (before.get(key), after.get(key)) for key in before | after if key not in FREE_TO_CHANGE}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def names_other_files(saved: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether `config` has its data at another place, where there is something to compare."""
    places = [(saved["data"].get(key), config["data"].get(key)) for key in ("root", "lists")]
    return any(old != new and new is not None and Path(new).exists() for old, new in places)


def refuse_changes(saved: dict[str, Any], config: dict[str, Any], allowed: Collection[str], advice: str) -> None:
    lines = [f"  {key}: {old} -> {new}" for key, (old, new) in changes(saved, config).items() if key not in allowed]
    if lines:
        raise ConfigError("\n".join([f"These settings differ from the saved run's. {advice}", *lines]))
