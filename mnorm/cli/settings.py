"""Which settings make an experiment what it is, and which only say where and how fast it runs."""

from collections.abc import Collection
from typing import Any

from mnorm.errors import ConfigError

TRAINER_EXPERIMENT_KEYS = (
    "max_steps",
    "min_steps",
    "val_check_interval",
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_val_batches",
    "limit_test_batches",
)
DATA_MACHINE_KEYS = ("num_workers", "cache_dir")
PLACES = ("data.root", "data.lists")  # these may move: the data's fingerprint tells whether it changed


def experiment_of(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that a checkpoint carries. Nothing in it can name a class or a place to write."""
    trainer = {key: value for key, value in config["trainer"].items() if key in TRAINER_EXPERIMENT_KEYS}
    data = {key: value for key, value in config["data"].items() if key not in DATA_MACHINE_KEYS}
    top = {key: config.get(key) for key in ("algorithm", "dataset", "seed_everything", "model")}
    return top | {"data": data, "trainer": trainer}


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def refuse_changes(saved: dict[str, Any], config: dict[str, Any], allowed: Collection[str], advice: str) -> None:
    """Raises, showing each key in which `config` describes another experiment than `saved` does."""
    before, after = _flat(experiment_of(saved)), _flat(experiment_of(config))
    changes = [
        f"  {key}: {before.get(key)} -> {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key) and key not in (*allowed, *PLACES)
    ]
    if changes:
        raise ConfigError("\n".join([f"These settings differ from the saved run's. {advice}", *changes]))
