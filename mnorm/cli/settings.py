"""Which settings make an experiment what it is, and which only say where and how fast it runs."""

from collections.abc import Collection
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


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def refuse_changes(saved: dict[str, Any], config: dict[str, Any], allowed: Collection[str], advice: str) -> None:
    """Raises, showing each key in which `config` describes another experiment than `saved` does.

    Both must have been through the parser, so that a key which a release has added has its default in each.
    """
    before, after = _flat(experiment_of(saved)), _flat(experiment_of(config))
    changes = [
        f"  {key}: {before.get(key)} -> {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key) and key not in (*allowed, *FREE_TO_CHANGE)
    ]
    if changes:
        raise ConfigError("\n".join([f"These settings differ from the saved run's. {advice}", *changes]))
