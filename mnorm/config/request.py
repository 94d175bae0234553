"""What the user asked for: config files, keyword arguments and flags, as layers of which the later override."""

import argparse
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from mnorm.config.files import is_written_by_a_run, read_value
from mnorm.config.plugins import PLUGIN_KEYS, Plugins
from mnorm.config.presets import PRESETS, as_released, find_config, read_with_bases
from mnorm.config.roles import Role, setting
from mnorm.config.settings import SECTIONS, Config, flatten
from mnorm.config.yaml_limits import MOST_CHARACTERS
from mnorm.errors import ConfigError

PathLike = str | os.PathLike[str]
ConfigLike = PathLike | Sequence[PathLike] | None


@dataclass
class Layer:
    """The settings from one source. `source` names it in messages.

    `preset` is the shipped preset that the user named, if this layer is that preset or one of its bases.
    """

    source: str
    settings: dict[str, Any]
    is_config_file: bool = False
    preset: str | None = None

    @classmethod
    def stored(cls, config: Config, source: Path) -> "Layer":
        """The settings of a checkpoint or run folder. Without the machine's, they name no class but a plug-in."""
        settings = config.stored().as_dict()
        if "class_path" in repr(settings):  # jsonargparse would import it
            raise ConfigError(f"{source} names a class_path, which `mnorm fit` never stores. Do not use this file.")
        return cls(str(source), settings)


@dataclass
class Request:
    """The arguments of `fit` or `evaluate`, before they are parsed. Another process can run it.

    Attributes:
        flags: Settings as on the command line. They override all layers.
        trainer_objects: Callbacks, loggers and the like that were passed in Python. They are not stored.
        backbone_flag: The value of --model.backbone among the flags.
    """

    plugins: Plugins
    layers: list[Layer] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    trainer_objects: dict[str, Any] = field(default_factory=dict)
    backbone_flag: str | None = None

    @classmethod
    def of(
        cls, config: ConfigLike, settings: Mapping[str, Any], flags: Sequence[str], trust: str | Iterable[str]
    ) -> "Request":
        request = cls(Plugins(trust))
        if isinstance(config, Mapping | Config):
            raise ConfigError("config takes a preset or a file. Pass settings as keywords: fit(**settings).")
        for name in [config] if isinstance(config, str | os.PathLike) else config or []:
            request._add_file(find_config(os.fspath(name)))
        request._add_keywords(settings)
        request._add_flags(flags)
        return request

    @property
    def has_config_file(self) -> bool:
        return any(layer.is_config_file for layer in self.layers)

    def has_flag(self, key: str) -> bool:
        return any(flag.partition("=")[0] == f"--{key}" for flag in self.flags)

    def with_presets_of(self, release: Path) -> "Request":
        """The same request, with the recipes that its presets had in an earlier release."""
        layers = []
        for preset, own in groupby(self.layers, lambda layer: layer.preset):
            if preset is not None and (path := as_released(preset, release)):
                layers += [Layer(str(file), keys, True, preset) for file, keys in read_with_bases(path).items()]
            else:
                layers += own
        return replace(self, layers=layers)

    def _add_file(self, path: Path) -> None:
        files = read_with_bases(path)
        shipped = [source for source in files if source.parent.samefile(PRESETS)]
        for source, settings in files.items():
            # A file that a user writes is that user's own word. One that a run wrote needs `trust`.
            if not is_written_by_a_run(source):
                for key, value in flatten(settings).items():
                    if key in PLUGIN_KEYS and isinstance(value, str):
                        self.plugins.add(key, value)
            preset = shipped[-1].name if source in shipped else None
            self.layers.append(Layer(str(source), settings, is_config_file=True, preset=preset))

    def _add_keywords(self, keywords: Mapping[str, Any]) -> None:
        for section in SECTIONS:
            if not isinstance(keywords.get(section, {}), Mapping):
                raise ConfigError(
                    f'{section}= takes a dict of settings. Pass a network as model={{"backbone": network}}, and a '
                    "Dataset as dataset=."
                )
        given = {key: value for key, value in keywords.items() if key not in SECTIONS}
        given |= {f"{section}.{key}": value for section in SECTIONS for key, value in keywords.get(section, {}).items()}
        # As flags, so that they join the preset's options and do not replace them.
        self.flags += as_flags(_take_norm_options(given))

        settings = {}
        for key, value in given.items():
            if key in PLUGIN_KEYS:
                settings[key] = self.plugins.add(key, value)
            elif is_plain(value := plain(value)):
                settings[key] = value
            elif key.startswith("trainer.") and setting(key).role is Role.MACHINE:
                self.trainer_objects[key.removeprefix("trainer.")] = value
            else:
                raise ConfigError(f"{key} is stored with the run, so it takes numbers, text and lists, not {value!r}.")
        self.layers.append(Layer("the keyword arguments", settings))

    def _add_flags(self, flags: Sequence[str]) -> None:
        """The algorithm and the data set are read first, since they decide which other flags there are."""
        if isinstance(flags, str):
            raise ConfigError(f"flags takes a list of words, such as {flags.split()}.")
        flags = [as_text(plain(word)) for word in flags]
        for key in PLUGIN_KEYS:
            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument(f"--{key}", dest="name", nargs="?", const="")
            found, others = parser.parse_known_args(flags)
            self.plugins.add(key, found.name)
            if key == "model.backbone":
                self.backbone_flag = found.name
            if found.name is not None and key in ("algorithm", "dataset"):
                self.layers.append(Layer("the command line", {key: found.name}))
                flags = others
        self.flags += flags


def _take_norm_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes the norm's options from `settings`, those of a partial too, and returns them by dotted key."""
    options = {}
    if isinstance(norm := settings.get("model.norm"), functools.partial):
        options = partial_norm_settings(norm)
        settings["model.norm"] = options.pop("model.norm")
    for key in [key for key in settings if key.startswith("model.norm_options")]:
        if key != "model.norm_options" or isinstance(settings[key], Mapping):
            options |= flatten({key: plain(settings.pop(key))})
    for key, value in options.items():
        if not isinstance(value, str | int | float) or (isinstance(value, str) and not _stays_text(value)):
            raise ConfigError(
                f"{key} is {value!r}. Options are stored as YAML, so each must be a number, a bool, or text that YAML "
                "does not read as something else. Make any other value a default in your class."
            )
    return options


def partial_norm_settings(norm: functools.partial[Any]) -> dict[str, Any]:
    if norm.args:
        raise ConfigError(f"The partial of the norm has the positional arguments {norm.args}. Give them as keywords.")
    return {"model.norm": norm.func} | flatten({"model.norm_options": plain(norm.keywords)})


def _stays_text(text: str) -> bool:
    return bool(text) and read_value(text) == text


def as_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def plain(value: Any) -> Any:
    """Paths, tuples, Enums and NumPy's numbers as the values that YAML would give."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, range) and len(value) > MOST_CHARACTERS:
        raise ConfigError(f"{value} has too many values for a setting or an axis. Give fewer.")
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
