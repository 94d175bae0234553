"""What the user asked for: presets, files, keyword arguments and flags, and the one merge of them all.

Every source becomes a list of flags, so a key in a file means what its flag means. The later flag wins.
"""

import functools
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mnorm
from mnorm.config.files import (
    PRESETS,
    TEXT_KEY,
    PathLike,
    find_config,
    is_written_by_a_run,
    read_value,
    read_with_bases,
)
from mnorm.config.plugins import PLUGIN_KEYS, Plugins
from mnorm.config.roles import KeyRole, rules_for
from mnorm.config.settings import SECTIONS, Config, flatten, is_plugin
from mnorm.errors import ConfigError, check_limit

ConfigLike = PathLike | Sequence[PathLike] | None

# The settings that are dicts. Their entries are merged one by one.
OPTIONS = ("model.norm_options", "data.dataset_options", "data.columns", "data.split_names")
# A preset's weights and images are for built-in parts, and must not silently replace those of the user's own.
FOR_BUILT_IN = {"model.pretrained": "model.backbone", "data.root": "dataset"}


class Assignment(NamedTuple):
    key: str
    value: Any
    source: str  # for messages


@dataclass
class Layer:
    """The settings from one source, by dotted key. They are a list, since Lightning's `callbacks+` may be repeated."""

    source: str
    settings: list[tuple[str, Any]]
    preset: str | None = None  # its file name, if it is a shipped preset

    @classmethod
    def stored(cls, config: Config, source: Path) -> "Layer":
        """The settings of a checkpoint or run folder. Without the machine's, they name no class but a plug-in."""
        settings = config.stored().as_dict()
        if "class_path" in repr(settings):  # jsonargparse would import it
            raise ConfigError(f"{source} names a class_path, which `mnorm fit` never stores. Do not use this file.")
        return cls(str(source), list(_dotted(settings)))


@dataclass
class Request:
    """The arguments of `fit` or `evaluate`, before they are parsed. Another process can run it.

    Attributes:
        trainer_objects: Callbacks, loggers and the like that were passed in Python. They are not stored.
    """

    plugins: Plugins
    layers: list[Layer] = field(default_factory=list)
    trainer_objects: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, config: ConfigLike, settings: Mapping[str, Any], flags: Sequence[str], trust: str | Iterable[str]
    ) -> "Request":
        if isinstance(config, Mapping | Config):
            raise ConfigError("config takes a preset or a file. Pass settings as keywords: fit(**settings).")
        request = cls(Plugins(trust))
        for name in [config] if isinstance(config, str | os.PathLike) else config or []:
            for path, written in read_with_bases(find_config(os.fspath(name))).items():
                # Import paths in a hand-written config are trusted. Those in a run's config.yaml need --trust.
                given = _dotted(written) if is_written_by_a_run(path) else request._named(_dotted(written))
                request.layers.append(
                    Layer(str(path), list(given), path.name if path.parent.samefile(PRESETS) else None)
                )
        request.layers.append(Layer("the keyword arguments", list(request._named(_dotted(settings)))))
        request.layers.append(Layer("the command line", list(request._named(read_flags(flags)))))
        return request

    def with_only(self, settings: Mapping[str, Any]) -> "Request":
        """A request with the same plug-ins and objects, and no settings but these."""
        return replace(self, layers=[Layer("the sweep", list(self._named(_dotted(settings))))])

    def _named(self, settings: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Keeps the Python objects among the settings, and yields plain values."""
        for key, value in settings:
            if key == "model.norm" and isinstance(value, functools.partial):
                yield from self._named(partial_norm_settings(value).items())
            elif key in PLUGIN_KEYS:
                yield key, self.plugins.add(key, value)
            elif is_plain(value := plain(value)):
                yield key, value
            elif key.startswith("trainer.") and rules_for(key).role is KeyRole.MACHINE:
                self.trainer_objects[key.removeprefix("trainer.")] = value
            else:
                raise ConfigError(f"{key} is stored with the run, so it takes numbers, text and lists, not {value!r}.")

    def latest(self) -> dict[str, Any]:
        """The last value given for each key, before any check."""
        return {key: value for layer in self.layers for key, value in layer.settings}

    def preset(self) -> str:
        """The presets' names, and a hash that changes when they or mnorm's defaults may have."""
        layers = [layer for layer in self.layers if layer.preset]
        digest = hashlib.sha256(repr([mnorm.__version__, *(layer.settings for layer in layers)]).encode()).hexdigest()
        return f"{layers[-1].preset if layers else 'none'} {digest[:8]}"

    def merge(self, norm: str, takes: Collection[str]) -> Iterator[Assignment]:
        """All assignments that apply, in order.

        Args:
            norm: The chosen norm. Settings for another norm are left out.
            takes: The keys of the chosen algorithm and data set. A preset's other keys are left out.
        """
        latest, for_norm = self.latest(), f"by_norm.{norm}."
        for layer in self.layers:
            own_norm = dict(layer.settings).get("model.norm", norm)
            shared = [(key, value) for key, value in layer.settings if not key.startswith("by_norm.")]
            if own_norm != norm:
                shared = [(key, value) for key, value in shared if argument_of(key) != "model.norm_options"]
            special = [(k.replace(for_norm, "model.", 1), v) for k, v in layer.settings if k.startswith(for_norm)]
            for key, value in [*shared, *special]:
                is_replaced = argument_of(key) not in takes or is_plugin(latest.get(FOR_BUILT_IN.get(key, "")))
                if not (layer.preset and is_replaced):
                    yield Assignment(key, value, layer.source)


def argument_of(key: str) -> str:
    """`trainer.callbacks.patience` and `trainer.callbacks+` -> `trainer.callbacks`."""
    return ".".join(key.split(".")[:2]).removesuffix("+")


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Like `flatten`, but each of the trainer's arguments stays whole, since it may describe a class."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not key.startswith("trainer."):
            yield from _dotted(value, f"{key}.")
        elif key in SECTIONS:
            raise ConfigError(
                f'{key} takes a dict of settings. In Python, pass a network as model={{"backbone": network}}, and a '
                "Dataset as dataset=."
            )
        elif key != "preset":  # a run's note of what it began with
            yield key, value


def read_flags(flags: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """`--key value` and `--key=value`. Most values stay text, until the parser knows their type."""
    if isinstance(flags, str):
        raise ConfigError(f"flags takes a list of words, such as {flags.split()}.")
    words = (as_text(plain(word)) for word in flags)
    for word in words:
        key, has_value, text = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not key:
            raise ConfigError(f"{word} is not a flag. Write a setting as --KEY VALUE, and quote a value with spaces.")
        if not has_value and (text := next(words, "--")).startswith("--"):
            raise ConfigError(f"--{key} has no value. Write it as --{key} VALUE; --help shows the flags.")
        has_no_type = key.startswith((*OPTIONS, "by_norm")) or text == "null" or text.startswith("{")
        is_list_of_names = text.startswith("[") and TEXT_KEY.fullmatch(key)
        yield from _dotted({key: read_value(text, key) if has_no_type or is_list_of_names else text})


def partial_norm_settings(norm: functools.partial[Any]) -> dict[str, Any]:
    if norm.args:
        raise ConfigError(f"The partial of the norm has the positional arguments {norm.args}. Give them as keywords.")
    return {"model.norm": norm.func} | flatten({"model.norm_options": plain(norm.keywords)})


def as_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def plain(value: Any) -> Any:
    """Paths, tuples, Enums and NumPy's numbers as the values that YAML would give."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, range):
        check_limit(str(value), len(value), "characters in a config")
    if isinstance(value, list | tuple | range | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value if isinstance(value, str | int) else value.name
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def as_text(value: Any) -> str:
    """A value as it is written after a flag."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{key}={as_text(value)}" for key, value in settings.items()]
