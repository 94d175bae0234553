"""A sweep's folder: which run folder each cell has, and what the started cells pass on to the others."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from data_modules import DataError
from mnorm.config.files import read_run_config
from mnorm.config.parser import ParsedConfig, parse, parse_resume
from mnorm.config.request import argument_of
from mnorm.config.roles import rules_for
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import Result
from mnorm.runs.resuming import refuse_other_inputs
from mnorm.sweeps.definition import Sweep
from mnorm.sweeps.grid import Cell, Settings

NORM_OPTIONS = "model.norm_options"
NORM_SETTINGS = (NORM_OPTIONS, "model.kl_weight", "model.hypernet_lr")  # never passed on to another norm


class SweepFolder:
    """Reads the folder once, as the sweep starts.

    Attributes:
        cells: The sweep's, each with the name of its folder here.
        inherited: All that `parse` has passed on so far.
    """

    def __init__(self, path: Path, sweep: Sweep, trust: Iterable[str]) -> None:
        self.path, self.sweep, self.trust = path, sweep, list(trust)
        self.inherited: Settings = {}
        self._compared: set[str] = set()
        self._searched = sweep.search.keys if sweep.search else set()
        names = {folder.name for folder in path.iterdir() if self._first_run(folder.name)} if path.is_dir() else set()
        self._started = sweep.cells_named(names)
        cells = {cell.name: cell for cell in sweep.cells}
        for name in sorted(names - cells.keys()):
            if cell := self._owner_of(name, [cell for cell in cells.values() if cell.name not in names]):
                cells[cell.name] = replace(cell, name=name)
                self._started.append(cells[cell.name])
        self.cells = list(cells.values())

    def parse(self, cell: Cell, folder: RunFolder) -> tuple[ParsedConfig, Settings]:
        """The run's config, and the settings that it inherits. A started run may differ only as a resume may."""
        parsed, inherited = parse(cell.request(self.trust)), {}
        saved = read_run_config(folder.config) if folder.config.is_file() else None
        if saved is None or saved.preset == parsed.config.preset:
            inherited = self._inherited(cell, parsed.config, saved)
            self.inherited |= inherited
            parsed = parse(cell.request(self.trust, inherited)) if inherited else parsed
        else:
            parsed = parse_resume(parsed.request, saved, folder.config)
        if saved is not None:
            saved = parsed.with_defaults(saved, folder.config)
            advice = "Give another --sweep_dir."
            parsed.config.refuse_changes_from(saved, lambda key: rules_for(key).may_change_on_resume, advice)
        parsed.check()
        return parsed, inherited

    def refuse_other_inputs(self, parsed: ParsedConfig, result: Result) -> None:
        """The same images are not read again for each finished run."""
        config, components = parsed.config, parsed.components
        named = (config.dataset, id(components.torch_dataset), config.data, config.model.get("pretrained"))
        given = (parsed.weights_digest(), config.trainer.get("callbacks"), parsed.request.trainer_objects)
        stored = (result.protocol, result.pretrained_sha256, result.callbacks)
        if (comparison := repr([components.data_module, named, given, stored])) not in self._compared:
            refuse_other_inputs(parsed, result)
            self._compared.add(comparison)

    def _first_run(self, name: str) -> RunFolder | None:
        folders = (RunFolder(self.path / name), RunFolder(self.path / name / "trial=0"))
        return next((folder for folder in folders if folder.config.is_file()), None)

    def _owner_of(self, name: str, cells: list[Cell]) -> Cell | None:
        """A new axis renames every cell. The one whose run a folder holds keeps that folder."""
        if (folder := self._first_run(name)) is None:
            return None
        for cell in cells:
            if set(name.split(",")) < set(cell.name.split(",")):
                with suppress(ConfigError, DataError):
                    saved = read_run_config(folder.config)
                    parsed = parse_resume(cell.request(self.trust), saved, folder.config)
                    changes = parsed.config.changes_from(parsed.with_defaults(saved, folder.config))
                    if changes.keys() <= {"trainer.max_steps", *self._searched} - cell.fixed.keys():
                        return cell
        return None

    @cached_property
    def _recipes(self) -> list[tuple[Cell, Settings, Settings]]:
        """Started cells whose preset has changed since: the settings that each keeps, and those of a new run."""
        recipes, seen = [], set()
        for cell in self._started:
            with suppress(ConfigError, DataError):  # the cell itself reports it
                if (folder := self._first_run(cell.name)) is None:
                    continue
                saved = read_run_config(folder.config)
                if (kind := (cell.config, saved.preset, saved.norm, frozenset(cell.fixed))) not in seen:
                    seen.add(kind)
                    request = cell.request(self.trust)
                    if saved.preset != request.preset():
                        kept = parse_resume(request, saved, folder.config).kept
                        kept = {key: value for key, value in kept.items() if key not in self._searched}
                        recipes.append((cell, kept, parse(request).config.flat()))
        return recipes

    def _inherited(self, cell: Cell, config: Config, saved: Config | None) -> Settings:
        """A sweep has one recipe: where two new cells would be alike, this one takes the value of a started one."""
        mine, inherited = config.flat(), {}
        for other, kept, theirs in sorted(self._recipes, key=lambda recipe: recipe[2]["model.norm"] == config.norm):
            for key, value in kept.items() if other.config == cell.config else ():
                reaches_norm = theirs["model.norm"] == config.norm or argument_of(key) not in NORM_SETTINGS
                is_unset = key not in cell.settings and (saved is None or saved.flat().get(key) == value)
                if reaches_norm and is_unset and mine.get(key) == theirs.get(key):
                    inherited[key] = value
        if any(argument_of(key) == NORM_OPTIONS for key in inherited):  # an option is removed by giving all anew
            options = {k: v for k, v in (mine | inherited).items() if argument_of(k) == NORM_OPTIONS and v is not None}
            others = {key: value for key, value in inherited.items() if argument_of(key) != NORM_OPTIONS}
            return others | {NORM_OPTIONS: None} | options
        return inherited
