"""What is left to do in each cell of a sweep. The run folders are the only record, so any command can go on."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from data_modules import DataError
from mnorm.config.files import read_run_config
from mnorm.config.parser import parse_test
from mnorm.config.plugins import PLUGIN_KEYS, name_of
from mnorm.config.request import Request, as_flags, is_plain
from mnorm.config.roles import KeyRole, rules_for
from mnorm.errors import ConfigError
from mnorm.runs.evaluating import run_evaluation
from mnorm.runs.fitting import run_fit
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import Result, archive_results, read_results
from mnorm.sweeps.folder import SweepFolder
from mnorm.sweeps.grid import Cell, Settings, folder_name
from mnorm.sweeps.search import Search
from mnorm.sweeps.steps import Note, Step
from mnorm.text import command_line

SELECTION_RULES = ("source_validation", "leave_one_out", "oracle")


class Run:
    """One run folder of a sweep: a cell of a plain grid, a trial, or a fold."""

    def __init__(self, cell: Cell, path: Path, home: SweepFolder) -> None:
        self.cell, self.folder, self.home = cell, RunFolder(path), home
        self.parsed, self.inherited = home.parse(cell, self.folder)
        self.config = config = self.parsed.config
        self.tests: list[Cell] = []
        for test in cell.tests:
            of_test = parse_test(self.parsed.request.with_only(test.fixed), config, path).config
            of_test.refuse_changes_from(config, self.parsed.may_change_at_test, "Move them from tests to grid.")
            if of_test.changes_from(config):  # the fit does the other
                self.tests.append(test)
        if (result := read_results(self.folder)) is not None:
            home.refuse_other_inputs(self.parsed, result)
        self._folds: list[Run] = []

    def result(self) -> Result | None:
        """None while the run is unfinished, or is to be extended."""
        result = read_results(self.folder)
        return result if result is not None and result.config.max_steps == self.config.max_steps else None

    def folds(self) -> list["Run"]:
        """Once the run is trained: the same run with each source as the target in turn. None reads the real target."""
        if not self._folds and (result := self.result()) is not None:
            sources = list(result.protocol.sources or ())
            if len(sources) < 2:
                raise ConfigError("--select leave_one_out needs two source domains or more. Use source_validation.")
            for source in sources:
                left_out = {"data.target": source, "data.sources": [other for other in sources if other != source]}
                cell = replace(self.cell, fixed=self.cell.fixed | left_out, tests=[])
                self._folds.append(Run(cell, self.folder.path / folder_name({"fold": source}), self.home))
        return self._folds

    def training(self) -> list[Step]:
        return [] if self.result() else [self._fit(test=False)]

    def testing(self) -> list[Step]:
        """The fit with its test, and after that the further tests."""
        if (result := self.result()) is None or result.split != "test":
            return [self._fit(test=True)]
        return [self._test(test) for test in self.tests if self._result_of(test) is None]

    def results(self) -> list[Result]:
        """Those of its test and of its further tests, as far as they are finished."""
        if (result := read_results(self.folder)) is None or result.split != "test":
            return []
        tests = filter(None, map(self._result_of, self.tests))
        return [result, *(replace(test, checkpoint=result.checkpoint) for test in tests)]

    def _fit(self, test: bool) -> Step:
        settings: Settings = {"config": self.cell.config} if self.cell.config else {}
        settings |= self.inherited | self.cell.settings | ({} if test else {"test": False})
        call = partial(run_fit, self.parsed.request, self.folder.path, None, test=test)
        return self._step("fit", self.folder, settings, call)

    def _test(self, test: Cell) -> Step:
        # A checkpoint brings the experiment's settings, but not those of the machine.
        settings = {k: v for k, v in self.config.flat().items() if rules_for(k).role in (KeyRole.MACHINE, KeyRole.FREE)}
        settings |= test.fixed
        request, folder = self.parsed.request.with_only(settings), self._test_folder(test)
        if trusted := sorted(request.plugins.trusted):
            settings = settings | {"trust": ",".join(trusted)}
        call = partial(_test_once, request, self.folder.best, folder.path)
        step = self._step("test", folder, settings | {"ckpt_path": self.folder.best}, call)
        return replace(step, prepare=partial(archive_results, folder))  # those from before an extension

    def _step(self, kind: Literal["fit", "test"], folder: RunFolder, settings: Settings, call: partial[Any]) -> Step:
        words = {key: _as_word(key, value) for key, value in (settings | {"run_dir": folder.path}).items()}
        command, trainer = command_line("mnorm", kind, *as_flags(words)), self.config.trainer
        return Step(kind, folder.path, command, call, trainer.get("devices", "auto"), trainer.get("num_nodes", 1))

    def _test_folder(self, test: Cell) -> RunFolder:
        return RunFolder(self.folder.path / "tests" / test.name)

    def _result_of(self, test: Cell) -> Result | None:
        of_test, of_run = read_results(self._test_folder(test)), read_results(self.folder)
        if of_test is None or of_run is None or of_test.config.max_steps != of_run.config.max_steps:
            return None
        saved = of_test.config.flat()
        return of_test if all(saved.get(key, value) == value for key, value in test.fixed.items()) else None


class Plan:
    """A cell's runs: one, or the trials of a search.

    Attributes:
        refusal: Why the cell cannot go on, if it cannot.
    """

    def __init__(self, index: int, cell: Cell, home: SweepFolder, select: str) -> None:
        self.index, self.cell, self.home, self.select = index, cell, home, select
        self.path, self.search = home.path / cell.name, home.sweep.search
        self.runs: list[Run] = []
        self.refusal: str | None = None
        self.steps()

    def steps(self) -> list[Step]:
        """Those that can run now. When there are none, the cell is done or refused."""
        if self.refusal is None:
            try:
                return self._search_steps(self.search) if self.search else self._plain_steps()
            except (ConfigError, DataError) as error:
                self.refusal = str(error)
        return []

    def results(self) -> list[Result]:
        if self.refusal is not None or (self.search and self.steps()):
            return []
        return [result for run in (self.chosen() if self.search else self.runs) for result in run.results()]

    def chosen(self) -> list[Run]:
        """The trials to test, once all have ended. Among equals the later one wins, as in a report."""
        scored = [(score, number) for number, run in enumerate(self.runs) if (score := self._score(run)) is not None]
        if not scored:
            raise ConfigError("Every trial has diverged. Lower the range of the learning rate.")
        return [self.runs[number] for _, number in (scored if self.select == "oracle" else [max(scored)])]

    def ended_trials(self) -> int:
        return sum(not self._validation_steps(run) for run in self.runs)

    def _plain_steps(self) -> list[Step]:
        if not self.runs:
            if (self.path / "trial=0").exists():
                raise ConfigError(f"{self.path} holds the trials of a search. Give another --sweep_dir.")
            self.runs.append(self._checked(Run(self.cell, self.path, self.home)))
        return [step for run in (*self.runs, *self._folds(self.runs[0])) for step in run.testing()]

    def _search_steps(self, search: Search) -> list[Step]:
        steps = [step for run in self.runs for step in self._validation_steps(run)]
        while len(self.runs) < search.trials and not (steps and search.needs_scores(len(self.runs))):
            self.runs.append(self._next_trial(search))
            steps += self._validation_steps(self.runs[-1])
        return steps or [step for run in self.chosen() for step in run.testing()]

    def _next_trial(self, search: Search) -> Run:
        number = len(self.runs)
        folder = RunFolder(self.path / f"trial={number}")
        if RunFolder(self.path).config.exists() or (self.path / f"trial={search.trials}").exists():
            raise ConfigError(f"{self.path} holds a plain run, or more than search.trials. Give another --sweep_dir.")
        config = (self.runs[0].parsed if self.runs else self.home.parse(self.cell, RunFolder(self.path))[0]).config
        space = search.space_for(config.algorithm, config.norm, fixed=self.cell.fixed)
        tried = [{key: run.cell.fixed[key] for key in space} for run in self.runs]
        scores = [self._score(run) if search.needs_scores(number) else None for run in self.runs]
        values = search.draw(space, config.seed_everything, number, list(zip(tried, scores, strict=True)))
        if folder.config.is_file():
            stored = read_run_config(folder.config).flat()
            started_with = {key: stored.get(key) for key in space}
            # An extension may have changed the scores that it was drawn from, and a started trial may be a repeat.
            if search.needs_scores(number) or started_with in tried or len(set(map(repr, tried))) < len(tried):
                values = started_with
        return self._checked(Run(replace(self.cell, fixed=self.cell.fixed | values), folder.path, self.home))

    def _checked(self, run: Run) -> Run:
        if self.select == "leave_one_out" and not run.parsed.components.data_module.has_fixed_classes:
            raise ConfigError("--select leave_one_out is for domain generalization. Use source_validation.")
        return run

    def _folds(self, run: Run) -> list[Run]:
        return run.folds() if self.select == "leave_one_out" else []

    def _has_diverged(self, trial: Run) -> bool:
        """Such a trial has been tried. Running it again would give the same."""
        return any(Note.read(run.folder.path).diverged for run in (trial, *self._folds(trial)))

    def _validation_steps(self, trial: Run) -> list[Step]:
        if self._has_diverged(trial):
            return []
        return trial.training() + [step for fold in self._folds(trial) for step in fold.testing()]

    def _score(self, trial: Run) -> float | None:
        """All that the search and the choice ever see of a trial. A fold's test is on a source domain."""
        if self._has_diverged(trial) or (result := trial.result()) is None:
            return None
        folds = [fold.score for run in self._folds(trial) if (fold := run.result())]
        return fmean(folds) if folds else result.val_accuracy


def _test_once(request: Request, checkpoint: Path, run_dir: Path) -> None:
    if read_results(RunFolder(run_dir)) is None:
        run_evaluation(request, checkpoint, "test", run_dir)


def _as_word(key: str, value: object) -> object:
    if key in PLUGIN_KEYS and not is_plain(value):
        return name_of(key, value)
    return str(value) if isinstance(value, Path) else value
