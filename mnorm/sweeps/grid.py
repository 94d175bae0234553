"""Reads a sweep file, and expands its grid into cells."""

import functools
import hashlib
import itertools
import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mnorm.config.files import read_config, read_value, refuse_unquoted_names
from mnorm.config.plugins import PLUGIN_KEYS, name_of
from mnorm.config.presets import find_config, find_sweep
from mnorm.config.request import PathLike, as_text, is_plain, partial_norm_settings, plain
from mnorm.config.settings import SECTIONS, flatten
from mnorm.errors import ConfigError

TOP_KEYS = ("config", "algorithm", "dataset", "seed_everything", "save_minutes")
LONGEST_NAME = 120  # characters, well within any file system's limit
MOST_CELLS = 100_000  # runs and their further tests together

Settings = dict[str, Any]  # by dotted key. `tests` holds a grid of its own
Axes = dict[str, dict[str, Settings]]  # axis -> the label of each option -> what it sets


@dataclass
class Cell:
    """One point of a grid: the name of its folder, what it sets, and the further tests of its checkpoint."""

    name: str
    settings: Settings
    tests: list["Cell"] = field(default_factory=list)


def read_sweep(file: PathLike, keywords: Settings, flags: Sequence[str]) -> tuple[Path, list[Cell]]:
    """A keyword or flag that names an axis chooses that axis's values. Any other is set in every cell."""
    if not isinstance(file, str | os.PathLike):
        raise ConfigError(f"A sweep takes one file or preset, not {file!r}. To combine configs, use `extends` in one.")
    keywords = plain(keywords)
    grids = {key: keywords.pop(key) for key in ("grid", "tests") if key in keywords}
    path, content = _read(os.fspath(file), has_grid="grid" in grids)
    content |= grids
    texts = _flag_values(flags)
    given = flatten(keywords) | texts
    if "run_dir" in given:
        raise ConfigError("A sweep has many run folders. Give the folder above them as --sweep_dir.")
    try:
        axes = _axes(content.pop("grid", None), "grid")
        for key in given.keys() & axes.keys():
            axes[key] = _chosen(key, axes[key], read_value(texts[key]) if key in texts else given[key])
        overrides = _settings({key: value for key, value in given.items() if key not in axes})
        cells = _cells(axes, _settings(content), overrides)
        _add_tests(cells)
        find = functools.cache(functools.partial(_find_base, sweep=path, may_be_beside="config" not in overrides))
        for cell in cells:
            if (config := cell.settings.get("config")) is not None:
                cell.settings["config"] = str(path if config is path else find(str(config)))
    except ConfigError as error:
        raise ConfigError(f"In {path}: {error}") from error
    return path, cells


def _add_tests(cells: list[Cell]) -> None:
    grids: dict[int, tuple[Any, list[Cell]]] = {}  # most cells share one grid of tests, which is expanded once
    count = len(cells)
    for cell in cells:
        if (tests := cell.settings.pop("tests", None)) is not None:
            if id(tests) not in grids:
                grids[id(tests)] = tests, _cells(_axes(tests, "tests"), {}, {})
            cell.tests = grids[id(tests)][1]
            _check_cell_count(count := count + len(cell.tests))


def _check_cell_count(count: int) -> None:
    if count > MOST_CELLS:
        raise ConfigError(f"A sweep may have {MOST_CELLS:,} runs and tests, and this has more. Shorten its axes.")


def _find_base(name: str, sweep: Path, may_be_beside: bool) -> Path:
    beside = sweep.parent / name
    is_beside = may_be_beside and beside.is_file() and not beside.samefile(sweep)
    return beside if is_beside else find_config(name, exclude=sweep)


def _read(name: str, has_grid: bool) -> tuple[Path, Settings]:
    """If the caller brings the grid, the file may be a plain config, which every cell then starts from."""
    try:
        path = find_sweep(name)
    except ConfigError:
        if not has_grid:
            raise
        path = find_config(name)
    content = read_config(path)
    if has_grid and not content.keys() & {"grid", "config"}:
        return path, {"config": path}
    if "extends" in content and "config" not in content:
        content["config"] = content.pop("extends")
    return path, content


def _flag_values(flags: Sequence[str]) -> dict[str, str]:
    """["--a", "1", "--b=2"] -> {"a": "1", "b": "2"}."""
    values, words = {}, (as_text(plain(word)) for word in flags)
    for word in words:
        key, equals, value = word.removeprefix("--").partition("=")
        values[key] = value if equals else next(words, "--")
        if not word.startswith("--") or (not equals and values[key].startswith("--")):
            raise ConfigError(f"{word} is not a setting with its value, such as --data.root PATH.")
    return values


def _option(key: str, value: Any) -> tuple[str, Settings]:
    """The label of one value on an axis, and what it sets."""
    if key == "model.norm" and isinstance(value, functools.partial):
        options = "".join(f" {name}={as_text(option)}" for name, option in value.keywords.items())
        return name_of(key, value.func) + options, partial_norm_settings(value)
    return name_of(key, value) if key in PLUGIN_KEYS and not is_plain(value) else as_text(value), {key: value}


def _is_key(key: str) -> bool:
    return key in TOP_KEYS or key.partition(".")[0] in SECTIONS


def _settings(nested: dict[str, Any]) -> Settings:
    flat = flatten({key: value for key, value in nested.items() if key != "tests"})
    if unknown := [key for key in flat if not _is_key(key)]:
        known = ", ".join([*TOP_KEYS, *SECTIONS, "grid", "tests"])
        raise ConfigError(f"{unknown[0]} is neither a setting nor an axis. Keys start with one of: {known}.")
    refuse_unquoted_names(flat)
    return flat | {key: value for key, value in nested.items() if key == "tests"}


def _axes(grid: Any, section: str) -> Axes:
    if not isinstance(grid, dict) or not grid:
        raise ConfigError(f"{section} must hold indented lines such as `data.shots: [1, 5]`.")
    axes: Axes = {}
    for name, options in grid.items():
        if _is_key(str(name)):
            for key, values in flatten({name: options}).items():
                if key in axes:
                    raise ConfigError(f"{key} is in {section} twice. Keep one.")
                axes[key] = _options(key, values)
        elif isinstance(options, dict) and options and all(isinstance(o, dict | None) for o in options.values()):
            axes[str(name)] = {as_text(label): _settings(option or {}) for label, option in options.items()}
        else:
            raise ConfigError(
                f"{name} in {section} is not a config key, such as model.norm, so it must name its options: "
                "indented lines such as `no_kl: {model.kl_weight: 0}`."
            )
    return axes


def _options(key: str, values: Any) -> dict[str, Settings]:
    if not isinstance(values, list) or not values:
        raise ConfigError(f"The axis {key} needs a list of one value or more, such as [1, 5], not {values!r}.")
    for value in values:
        refuse_unquoted_names({key: value})
    options = dict(_option(key, value) for value in values)
    if len(options) < len(values):
        raise ConfigError(f"The axis {key} has a value twice. Keep one, or give its options names.")
    return options


def _chosen(key: str, options: dict[str, Settings], choice: Any) -> dict[str, Settings]:
    values = choice if isinstance(choice, list) else [choice]
    if _is_key(key):
        return _options(key, values)
    labels = [as_text(value) for value in values]
    if not labels or not set(labels) <= options.keys():
        raise ConfigError(f"--{key} takes one or a list of: {', '.join(options)}.")
    return {label: options[label] for label in labels}


def _cells(axes: Axes, shared: Settings, overrides: Settings) -> list[Cell]:
    """A later axis changes faster, and overrides an earlier one."""
    _check_cell_count(math.prod(map(len, axes.values())))
    cells: dict[str, Cell] = {}
    by_settings: dict[Hashable, Cell] = {}
    set_by_axes = {key for options in axes.values() for settings in options.values() for key in settings}
    for labels in itertools.product(*axes.values()):
        choices = dict(zip(axes, labels, strict=True))
        own = {key: value for axis, label in choices.items() for key, value in axes[axis][label].items()}
        cell = Cell(_folder_name(choices), shared | own | overrides)
        varying = {key: cell.settings[key] for key in set_by_axes if key in cell.settings}
        if (other := by_settings.setdefault(_hashable(varying), cell)) is not cell:
            raise ConfigError(
                f"{other.name} and {cell.name} would be the same run. Drop one. To choose among an axis's "
                "values, give the axis as the flag."
            )
        if same_name := cells.get(cell.name.casefold()):
            raise ConfigError(f"{same_name.name} and {cell.name} are one folder on some systems. Rename one.")
        cells[cell.name.casefold()] = cell
    return list(cells.values())


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else id(value)


def _folder_name(choices: dict[str, str]) -> str:
    """Sorted, so that reordering the axes finds the same folders."""
    pairs = sorted((axis.rpartition(".")[2], axis, label) for axis, label in choices.items())
    name = ",".join(f"{quote(short, safe='')}={quote(label, safe='')}" for short, _, label in pairs)
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME - 9]}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"
