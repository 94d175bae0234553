"""A grid's axes, and the cells that they span."""

import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mnorm.config.plugins import PLUGIN_KEYS, name_of
from mnorm.config.request import Request, as_text, is_plain, partial_norm_settings
from mnorm.config.settings import SECTIONS, flatten
from mnorm.errors import ConfigError, check_limit

TOP_KEYS = ("config", "algorithm", "dataset", "seed_everything", "save_minutes", "by_norm", *SECTIONS)
LONGEST_NAME = 120  # characters, well within any file system's limit

Settings = dict[str, Any]  # by dotted key. `tests` holds a grid of its own
Axes = dict[str, dict[str, Settings]]  # axis -> the label of each option -> what it sets


@dataclass(frozen=True)
class Cell:
    """One point of a grid.

    Attributes:
        name: Of its folder.
        config: The preset or file that it starts from.
        shared: What the sweep's file sets for all cells.
        fixed: What its axes and the caller set. These override `shared`, and are never searched.
        tests: The further tests of its checkpoint.
    """

    name: str
    config: Path | None
    shared: Settings
    fixed: Settings
    tests: list["Cell"] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return self.shared | self.fixed

    def request(self, trust: Iterable[str], beneath: Settings | None = None) -> Request:
        """`beneath` overrides only the config."""
        request = Request.of(self.config, {}, [], trust)
        for settings in (beneath or {}, self.shared, self.fixed):
            request.layers += request.with_only(settings).layers
        return request


def is_key(key: str) -> bool:
    return key.partition(".")[0] in TOP_KEYS


def read_settings(nested: dict[str, Any]) -> Settings:
    flat = flatten({key: value for key, value in nested.items() if key != "tests"})
    if unknown := [key for key in flat if not is_key(key)]:
        known = ", ".join([*TOP_KEYS, "extends", "grid", "tests", "search", "slurm"])
        raise ConfigError(f"{unknown[0]} is neither a setting nor an axis. Keys start with one of: {known}.")
    return flat | {key: value for key, value in nested.items() if key == "tests"}


def read_axes(grid: Any, section: str, base: Axes | None = None) -> Axes:
    """Named options join those of the same axis in `base`, and a list takes the place of that axis's values."""
    if not isinstance(grid, dict) or not grid:
        raise ConfigError(f"{section} must hold indented lines such as `data.shots: [1, 5]`.")
    axes, seen = dict(base or {}), set()
    for name, options in ((str(name), options) for name, options in grid.items()):
        if is_key(name) or (isinstance(options, list) and name in axes):
            for key, values in flatten({name: options}).items():
                if key in seen:
                    raise ConfigError(f"{key} is in {section} twice. Keep one.")
                seen.add(key)
                axis = find_axis(key, base or {}) or key
                axes[axis] = choose(axis, axes.get(axis, {}), values)
        elif isinstance(options, dict) and options and all(isinstance(o, dict | None) for o in options.values()):
            named = {as_text(label): read_settings(option or {}) for label, option in options.items()}
            axis = next((axis for axis in base or {} if _short(axis) == name), name)
            axes[axis] = axes.get(axis, {}) | named
        else:
            raise ConfigError(
                f"{name} in {section} is not a config key, such as model.norm, so it must name its options: "
                "indented lines such as `no_kl: {model.kl_weight: 0}`."
            )
    return axes


def find_axis(key: str, axes: Axes) -> str | None:
    """The axis that a flag names. `--model.norm` also names an axis `norm` whose options choose the norm."""
    named = (axis for axis, options in axes.items() if axis == _short(key) and _key_of(axis, options) == key)
    return key if key in axes else next(named, None)


def choose(axis: str, options: dict[str, Settings], values: Any) -> dict[str, Settings]:
    """The options that a list names. One that the axis lacks is a new value of the axis's key."""
    if not isinstance(values, list) or not values:
        raise ConfigError(f"The axis {axis} needs a list of one value or more, such as [1, 5], not {values!r}.")
    key, chosen = _key_of(axis, options), {}
    for value in values:
        label, settings = _option(key or axis, value)
        if key is None and label not in options:
            raise ConfigError(f"--{axis} takes one or a list of: {', '.join(options)}.")
        if label in chosen:
            raise ConfigError(f"The axis {axis} has a value twice. Keep one, or give its options names.")
        chosen[label] = options.get(label, settings) if is_plain(value) else settings
    return chosen


def expand(axes: Axes, shared: Settings, overrides: Settings) -> list[Cell]:
    """All cells with their tests, checked. A later axis changes faster, and overrides an earlier one."""
    count = math.prod(map(len, axes.values()))
    check_limit("The grid", count, "runs and tests in a sweep")
    cells: dict[str, Cell] = {}
    by_settings: dict[Hashable, Cell] = {}
    tests: dict[int, list[Cell]] = {}  # most cells share one grid of tests, which is expanded once
    set_by_axes = {key for options in axes.values() for settings in options.values() for key in settings}
    for name, fixed in points(axes):
        settings = shared | fixed | overrides
        if (grid := settings.get("tests")) is not None and id(grid) not in tests:
            tests[id(grid)] = expand(read_axes(grid, "tests"), {}, {})
        cell = make_cell(name, shared, fixed | overrides, tests.get(id(grid), []))
        check_limit("The grid", count := count + len(cell.tests), "runs and tests in a sweep")
        varying = {key: settings[key] for key in set_by_axes if key in settings}
        if (other := by_settings.setdefault(_hashable(varying), cell)) is not cell:
            raise ConfigError(
                f"{other.name} and {name} would be the same run. Drop one. To choose among an axis's values, give "
                "the axis as the flag."
            )
        if (other := cells.setdefault(name.casefold(), cell)) is not cell:
            raise ConfigError(f"{other.name} and {name} are one folder on some systems. Rename one.")
    return list(cells.values())


def points(axes: Axes) -> Iterator[tuple[str, Settings]]:
    """The folder name and the settings of each combination of options."""
    for labels in itertools.product(*axes.values()):
        choices = dict(zip(axes, labels, strict=True))
        fixed = {key: value for axis, label in choices.items() for key, value in axes[axis][label].items()}
        yield folder_name(choices), fixed


def make_cell(name: str, shared: Settings, fixed: Settings, tests: list[Cell]) -> Cell:
    def plain_keys(settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if key not in ("config", "tests")}

    return Cell(name, (shared | fixed).get("config"), plain_keys(shared), plain_keys(fixed), tests)


def folder_name(choices: dict[str, str]) -> str:
    """Sorted, so that reordering the axes finds the same folders."""
    pairs = sorted((_short(axis), axis, label) for axis, label in choices.items())
    name = ",".join(f"{quote(short, safe='')}={quote(label, safe='')}" for short, _, label in pairs)
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME - 9]}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _short(axis: str) -> str:
    return axis.rpartition(".")[2]


def _key_of(axis: str, options: dict[str, Settings]) -> str | None:
    """The setting that an axis varies: its own name, or the one that it is named after."""
    keys = (key for settings in options.values() for key in settings if _short(key) == axis)
    return axis if is_key(axis) else next(keys, None)


def _option(key: str, value: Any) -> tuple[str, Settings]:
    """The label of one value on an axis, and what it sets."""
    if key == "model.norm" and isinstance(value, functools.partial):
        options = "".join(f" {name}={as_text(option)}" for name, option in value.keywords.items())
        return name_of(key, value.func) + options, partial_norm_settings(value)
    return name_of(key, value) if key in PLUGIN_KEYS and not is_plain(value) else as_text(value), {key: value}


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else id(value)
