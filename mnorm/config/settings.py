"""A run's settings as a type, and how two of them differ."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mnorm.config.roles import KeyRole, rules_for
from mnorm.errors import ConfigError

SECTIONS = ("model", "data", "trainer")
AUTO, FLOAT32 = "auto", "32-true"  # of trainer.precision


@dataclass(frozen=True, kw_only=True)
class Config:
    """All settings of a run, as plain values. A plug-in appears by its name.

    Attributes:
        preset: The preset that the run began with, and a hash of it. It is a note, and no setting.
        save_minutes: None in the config of a checkpoint or result, which leaves out the machine's settings.
        model: The arguments of the algorithm.
        data: The arguments of the data module.
        trainer: The arguments of Lightning's Trainer that differ from its defaults.
    """

    algorithm: str
    dataset: str
    preset: str | None = field(default=None, compare=False)
    seed_everything: int
    save_minutes: float | None = None
    model: dict[str, Any]
    data: dict[str, Any]
    trainer: dict[str, Any]

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "Config":
        return cls(
            algorithm=settings["algorithm"],
            dataset=settings["dataset"],
            preset=settings.get("preset"),
            seed_everything=settings["seed_everything"],
            save_minutes=settings.get("save_minutes"),
            **{section: dict(settings.get(section, {})) for section in SECTIONS},
        )

    def as_dict(self) -> dict[str, Any]:
        return {key: copy.deepcopy(value) for key, value in vars(self).items() if value is not None}

    def flat(self) -> dict[str, Any]:
        """The settings by dotted key, such as `data.shots`."""
        return flatten(replace(self, preset=None).as_dict())

    @property
    def norm(self) -> str:
        return str(self.model["norm"])

    @property
    def max_steps(self) -> int:
        return int(self.trainer["max_steps"])

    def stored(self) -> "Config":
        """The part that checkpoints and results hold: all but the machine's settings."""

        def kept(section: str) -> dict[str, Any]:
            values = getattr(self, section).items()
            return {key: value for key, value in values if rules_for(f"{section}.{key}").role is not KeyRole.MACHINE}

        return replace(self, save_minutes=None, model=kept("model"), data=kept("data"), trainer=kept("trainer"))

    def with_precision_of(self, started: "Config") -> "Config":
        """`auto` is settled once, as a run starts."""
        if self.trainer.get("precision", AUTO) != AUTO:
            return self
        took = {key: value for key, value in started.trainer.items() if key in ("precision", "float32_scores")}
        return replace(self, trainer=self.trainer | {"precision": FLOAT32} | took)

    def changes_from(self, saved: "Config") -> dict[str, tuple[Any, Any]]:
        """The old and new value of each setting that makes this another experiment than `saved`.

        Both must have been parsed, so that a key that is not stored has its default in each.
        """
        before, after = saved.stored().flat(), self.with_precision_of(saved).stored().flat()
        pairs = {key: (before.get(key), after.get(key)) for key in before | after}
        return {key: pair for key, pair in pairs.items() if not agree(*pair) and rules_for(key).role != KeyRole.FREE}

    def refuse_changes_from(self, saved: "Config", is_allowed: Callable[[str], bool], advice: str) -> None:
        changes = self.changes_from(saved).items()
        if lines := [f"  {key}: {old} -> {new}" for key, (old, new) in changes if not is_allowed(key)]:
            raise ConfigError("\n".join([f"These settings differ from the saved run's. {advice}", *lines]))

    def has_other_data_path(self, saved: "Config") -> bool:
        """Whether this config names data that exists at another path than the data of `saved`."""
        before = saved.flat()
        paths = {key: path for key, path in self.flat().items() if rules_for(key).is_data_path and path is not None}
        return any(path != before.get(key) and is_at_hand(path) for key, path in paths.items())


def is_plugin(name: Any) -> bool:
    """An import path such as `mine.MixNorm`, or the name of an object that has none, such as `<mine.Net 1a2b3c4d>`."""
    return isinstance(name, str) and "." in name


def agree(stored: Any, given: Any) -> bool:
    """Whether two values are equal. An object's name, `<path hash hash>`, is compared as far as it was stored."""
    is_object = isinstance(stored, str) and isinstance(given, str) and stored.startswith("<")
    return stored == given or (is_object and given.startswith(f"{stored[:-1]} "))


def is_at_hand(data_path: str) -> bool:
    from data_modules.storage.hub import is_hub_name  # it imports torch, which --help must not wait for

    return is_hub_name(data_path) or Path(data_path).exists()


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"data": {"shots": 5}}` -> `{"data.shots": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
