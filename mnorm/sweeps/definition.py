"""What a sweep is asked to do: its file, the sweeps that this extends, and the caller's keywords and flags."""

import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mnorm.config.files import SWEEPS, PathLike, find_config, find_sweep, presets, read_config, read_value
from mnorm.config.parser import parse
from mnorm.config.request import Request, plain
from mnorm.config.settings import flatten
from mnorm.errors import ConfigError, check_limit
from mnorm.sweeps import grid
from mnorm.sweeps.grid import Axes, Cell, Settings
from mnorm.sweeps.search import RANGES, Search


@dataclass
class Sweep:
    """A sweep's definition.

    Attributes:
        overrides: What the caller sets in every cell.
        known_axes: `axes`, and the options that the caller has left out.
        sections: `search` and `slurm`, as they are written.
    """

    path: Path
    axes: Axes = field(default_factory=dict)
    shared: Settings = field(default_factory=dict)
    overrides: Settings = field(default_factory=dict)
    known_axes: Axes = field(default_factory=dict)
    sections: dict[str, Any] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    search: Search | None = None

    def cells_named(self, names: Collection[str]) -> list[Cell]:
        """The cells that have these folder names, whether or not the caller has chosen them."""
        text = ",".join([*names, ""])
        axes = {
            axis: {label: fixed for label, fixed in options.items() if f"={quote(label, safe='')}," in text}
            for axis, options in self.known_axes.items()
        }
        named = [(name, fixed) for name, fixed in grid.points(axes) if name in names]
        others = [grid.make_cell(name, self.shared, fixed | self.overrides, []) for name, fixed in named]
        return list({cell.name: cell for cell in [*others, *self.cells] if cell.name in names}.values())


def read_sweep(file: PathLike, keywords: Settings, flags: Sequence[str], trust: Iterable[str] = ()) -> Sweep:
    """A keyword or flag that names an axis chooses its values, a list is a new axis, and any other sets all cells."""
    if not isinstance(file, str | os.PathLike):
        raise ConfigError(f"A sweep takes one file or preset, not {file!r}. To combine configs, use `extends` in one.")
    keywords = plain(keywords)
    grids = {key: keywords.pop(key) for key in ("grid", "tests") if key in keywords}
    sections = {key: keywords.pop(key) for key in ("search", "slurm") if key in keywords}
    given = flatten(keywords) | Request.of(None, {}, flags, ()).latest()
    if "run_dir" in given:
        raise ConfigError("A sweep has many run folders. Give the folder above them as --sweep_dir.")
    path, content = _open(os.fspath(file), may_be_config="grid" in grids)
    try:
        sweep = _read(path, content | grids, [path])
        if "grid" in grids:
            sweep.axes = grid.read_axes(grids["grid"], "grid")
        sweep.known_axes = dict(sweep.axes)
        sweep.sections = _merged(sweep.sections, sections)
        _apply(sweep, given, trust)
        if not isinstance(sweep.sections.setdefault("slurm", {}), Mapping):
            raise ConfigError("slurm must hold indented lines such as `partition: gpu`.")
        if not sweep.axes:
            raise ConfigError("grid must hold indented lines such as `data.shots: [1, 5]`.")
        sweep.cells = grid.expand(sweep.axes, sweep.shared, sweep.overrides)
        if sweep.sections.get("search") is not None:
            sweep.search = Search.read(sweep.sections["search"])
            check_limit("The search", len(sweep.cells) * sweep.search.trials, "runs and tests in a sweep")
    except ConfigError as error:
        raise ConfigError(f"In {path}: {error}") from error
    return sweep


def _open(name: str, may_be_config: bool) -> tuple[Path, Settings]:
    """If the caller brings the grid, the file may be a plain config, which every cell then starts from."""
    try:
        path = find_sweep(name)
    except ConfigError:
        if not may_be_config:
            raise
        path = find_config(name)
    content = read_config(path)
    if may_be_config and not content.keys() & {"grid", "config"} and not _base_sweep(path, content.get("extends")):
        return path, {"config": path}
    return path, content


def _read(path: Path, content: Settings, chain: list[Path]) -> Sweep:
    """`extends` names another sweep, or else the config. `chain` holds the files that led here."""
    sweep, extends = Sweep(path), content.pop("extends", None)
    if base := _base_sweep(path, extends):
        if any(map(base.samefile, chain)):
            raise ConfigError(f"{path} extends {extends}, which leads back to it. Remove one `extends`.")
        sweep = replace(_read(base, read_config(base), [*chain, base]), path=path)
    elif extends is not None:
        content |= {"extends" if "config" in content else "config": extends}  # both together are refused below
    sweep.sections = _merged(sweep.sections, {key: content.pop(key) for key in ("search", "slurm") if key in content})
    if "grid" in content:
        sweep.axes = grid.read_axes(content.pop("grid"), "grid", sweep.axes)
    sweep.shared |= grid.read_settings(content)
    _find_configs(sweep, path.parent)
    return sweep


def _base_sweep(path: Path, name: Any) -> Path | None:
    if name is None:
        return None
    beside = path.parent / Path(str(name)).expanduser()
    if beside.is_file() and not beside.samefile(path):
        return beside if read_config(beside).keys() & {"grid", "config", "search"} else None
    return presets(SWEEPS).get(Path(str(name)).with_suffix(".yaml").name)


def _find_configs(sweep: Sweep, folder: Path) -> None:
    """A name becomes the Path of the file in `folder`, or else of the one in the working directory or the preset."""

    @functools.cache
    def find(name: str) -> Path:
        beside = folder / name
        return beside if beside.is_file() and not beside.samefile(sweep.path) else find_config(name, sweep.path)

    options = (settings for options in sweep.axes.values() for settings in options.values())
    for settings in (sweep.shared, sweep.overrides, *options):
        if not isinstance(settings.get("config"), Path | None):
            settings["config"] = find(str(settings["config"]))


def _apply(sweep: Sweep, given: Settings, trust: Iterable[str]) -> None:
    lists = {}
    for key, value in given.items():
        section, _, name = key.partition(".")
        axis = grid.find_axis(key, sweep.axes)
        if isinstance(value, str) and (axis or section in ("search", "slurm") or value.startswith("[")):
            value = read_value(value, key)
        if section in ("search", "slurm"):
            inner, _, rest = name.partition(".")
            sweep.sections = _merged(sweep.sections, {section: {inner: {rest: value} if rest else value}})
        elif axis and (axis == key or axis not in given):
            sweep.axes[axis] = grid.choose(axis, sweep.axes[axis], value if isinstance(value, list) else [value])
        elif isinstance(value, list) and value:
            lists[key] = value
        else:
            sweep.overrides |= grid.read_settings({key: given[key]})
    _find_configs(sweep, Path())
    for key, values in lists.items():
        if key == "config" or (not _parses(sweep, key, values, trust) and _parses(sweep, key, values[0], trust)):
            sweep.axes[key] = grid.choose(key, {}, values)
        else:
            sweep.overrides |= grid.read_settings({key: values})
    _find_configs(sweep, Path())
    sweep.known_axes = {axis: sweep.known_axes.get(axis, {}) | options for axis, options in sweep.axes.items()}


def _parses(sweep: Sweep, key: str, value: Any, trust: Iterable[str]) -> bool:
    """Whether the first cell can take this value. It tells a setting that is a list from a list of settings."""
    name, fixed = next(grid.points(sweep.axes))
    try:
        parse(grid.make_cell(name, sweep.shared, fixed | sweep.overrides | {key: value}, []).request(trust)).check()
    except ConfigError:
        return False
    return True


def _merged(base: Any, changes: Any) -> Any:
    """Merges dicts key by key. A range, such as {log: [...]}, is replaced as a whole."""
    if not isinstance(base, Mapping) or not isinstance(changes, Mapping) or changes.keys() & RANGES:
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}
