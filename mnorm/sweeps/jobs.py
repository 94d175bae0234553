"""What is left to do in one cell of a sweep, judged from its folder."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from data_modules import DataError
from mnorm.config.parser import parse
from mnorm.config.plugins import PLUGIN_KEYS, name_of
from mnorm.config.request import Request, as_flags, is_plain
from mnorm.config.roles import Role, setting
from mnorm.config.superseded import release_of
from mnorm.errors import ConfigError
from mnorm.runs.destination import read_run_config
from mnorm.runs.evaluating import run_evaluation
from mnorm.runs.finished import refuse_other_inputs
from mnorm.runs.fitting import run_fit
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import Result, archive_results, read_results
from mnorm.sweeps.grid import Cell


class Step(NamedTuple):
    """A fit or a test: the command that does the same, to print, and the call."""

    command: str
    run: Callable[[], Result]


class Job:
    """A cell and its folder. `refusal` says why it cannot run, if it cannot.

    Args:
        release: From `release_of_sweep`.
        compared: Shared by a sweep's jobs, so that the same images are not read again for each finished run.
    """

    def __init__(
        self, index: int, cell: Cell, sweep_dir: Path, trust: Iterable[str], release: Path | None, compared: set[str]
    ) -> None:
        self.index, self.cell = index, cell
        self.folder = RunFolder(sweep_dir / cell.name)
        self.refusal: str | None = None
        try:
            self.parsed = parsed = parse(_request(cell.settings, trust, release))
            parsed.check()
            self.config = config = parsed.config
            requests = [(test, _request(cell.settings | test.settings, trust, release)) for test in cell.tests]
            tested = [(test, parse(request).config) for test, request in requests]
            for _, of_test in tested:
                of_test.refuse_changes_from(config, parsed.may_change_at_test, "Move them from tests to grid.")
            self.tests = [test for test, of_test in tested if of_test.changes_from(config)]  # fit does the others
            if self.folder.config.is_file():
                saved = parsed.with_defaults(read_run_config(self.folder), self.folder.config)
                advice = "Give another --sweep_dir."
                config.refuse_changes_from(saved, lambda key: setting(key).may_change_on_resume, advice)
            if (result := read_results(self.folder)) is not None:
                self._refuse_other_inputs(result, compared)
            self.state()
        except (ConfigError, DataError) as error:
            self.refusal = str(error)

    def _refuse_other_inputs(self, result: Result, compared: set[str]) -> None:
        config, components = self.config, self.parsed.components
        named = (config.dataset, id(components.torch_dataset), config.data, config.model.get("pretrained"))
        comparison = repr([components.data_module, named, result.protocol, result.pretrained_sha256])
        if comparison not in compared:
            refuse_other_inputs(components.build_data(config), config, result)
            compared.add(comparison)

    def state(self) -> str:
        if self.refusal is not None:
            return "refused"
        if not self._is_trained():
            return "resume" if self.folder.config.exists() else "new"
        return "done" if all(map(self._is_tested, self.tests)) else "test"

    def results(self) -> list[Result]:
        """Those of the run and of its further tests, as far as they are finished."""
        if self.refusal is not None or (result := read_results(self.folder)) is None:
            return []
        tests = [read_results(self._test_folder(test)) for test in self.tests if self._is_tested(test)]
        return [result, *(replace(test, checkpoint=result.checkpoint) for test in tests if test)]

    def steps(self) -> Iterator[Step]:
        """The fit and the tests that are still needed. Run each before asking for the next."""
        request = self.parsed.request
        if not self._is_trained():
            command = _command("fit", self.cell.settings | {"run_dir": str(self.folder.path)})
            yield Step(command, partial(run_fit, request, self.folder.path, None))
        # A checkpoint brings the experiment's settings, but not those of the machine.
        machine = {k: v for k, v in self.config.flat().items() if setting(k).role in (Role.MACHINE, Role.FREE)}
        for test in self.tests:
            if not self._is_tested(test):
                folder = self._test_folder(test)
                archive_results(folder)  # those from before an extension
                folder.scores.unlink(missing_ok=True)  # left by a kill between the two writes
                settings, paths = machine | test.settings, {"ckpt_path": self.folder.best, "run_dir": folder.path}
                of_test = replace(request, layers=[], flags=as_flags(settings))
                trust = {"trust": ",".join(sorted(request.plugins.trusted))} if request.plugins.trusted else {}
                command = _command("test", settings | trust | {key: str(path) for key, path in paths.items()})
                yield Step(command, partial(run_evaluation, of_test, self.folder.best, "test", folder.path))

    def _is_trained(self) -> bool:
        """Not if the run is to be extended."""
        result = read_results(self.folder)
        return result is not None and result.config.max_steps == self.config.max_steps

    def _test_folder(self, test: Cell) -> RunFolder:
        return RunFolder(self.folder.path / "tests" / test.name)

    def _is_tested(self, test: Cell) -> bool:
        of_test, of_run = read_results(self._test_folder(test)), read_results(self.folder)
        if of_test is None or of_run is None or of_test.config.max_steps != of_run.config.max_steps:
            return False
        saved = of_test.config.flat()
        return all(saved.get(key, value) == value for key, value in test.settings.items())


def release_of_sweep(cells: Iterable[Cell], sweep_dir: Path, trust: Iterable[str]) -> Path | None:
    """The earlier release that started this sweep, if its presets differ. The other cells then get the same recipe."""
    started = {path.name for path in sweep_dir.iterdir()} if sweep_dir.is_dir() else set()
    for cell in cells:
        if cell.name in started and (folder := RunFolder(sweep_dir / cell.name)).config.is_file():
            with suppress(ConfigError, DataError):  # the cell's own job reports it
                return release_of(read_run_config(folder), folder.config, parse(_request(cell.settings, trust, None)))
    return None


def _request(settings: dict[str, Any], trust: Iterable[str], release: Path | None) -> Request:
    """Plain values go as flags, since those from the command line are still text."""
    objects = {key: value for key, value in settings.items() if not is_plain(value)}
    flags = as_flags({key: value for key, value in settings.items() if key not in objects and key != "config"})
    request = Request.of(settings.get("config"), objects, flags, trust)
    return request if release is None else request.with_presets_of(release)


def _command(name: str, settings: dict[str, Any]) -> str:
    named = {key: name_of(key, value) for key, value in settings.items() if key in PLUGIN_KEYS and not is_plain(value)}
    return shlex.join(["mnorm", name, *as_flags(settings | named)])
