"""What is left to do in a cell of a sweep, judged from its folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytorch_lightning.utilities.seed import isolate_rng

from mnorm.cli.config_files import read_config
from mnorm.cli.evaluate import options_of_a_test
from mnorm.cli.experiment import check_config
from mnorm.cli.parsing import CommandLine, completed
from mnorm.cli.settings import FREE_TO_CHANGE, changes, dotted, experiment_of, names_other_files, refuse_changes
from mnorm.cli.sweep_files import Cell, as_flags
from mnorm.errors import ConfigError
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import read_results, set_results_aside

LEFT_TO_FIT = ("trainer.max_steps", "trainer.accumulate_grad_batches")  # which a run may change, within its rules


class Job:
    """A cell, its folder, and its checked config or else the reason why it was refused."""

    def __init__(self, index: int, cell: Cell, home: Path) -> None:
        self.index, self.cell = index, cell
        self.folder = RunFolder(home / cell.name)
        self.refusal: str | None = None
        try:
            self.config = _parsed(cell.settings)
            check_config(self.config)
            tested = [(test, _parsed(cell.settings | test.settings)) for test in cell.tests]
            for _, config in tested:
                refuse_changes(self.config, config, options_of_a_test(config), "Move them from tests to grid.")
            self.tests = [test for test, config in tested if changes(self.config, config)]  # fit does the others
            if self.folder.config.is_file():
                saved = completed(read_config(self.folder.config), self.folder.config)
                refuse_changes(saved, self.config, LEFT_TO_FIT, "Give another --sweep_dir.")
            self.state()
        except ConfigError as error:
            self.refusal = str(error)

    def state(self) -> str:
        if self.refusal is not None:
            return "refused"
        if self._results() is None:
            return "resume" if self.folder.config.exists() else "new"
        return "done" if all(map(self._is_tested, self.tests)) else "test"

    def commands(self) -> Iterator[list[str]]:
        """The arguments of each mnorm command still needed. Run one before asking for the next."""
        if self._results() is None:
            yield ["fit", *as_flags(self.cell.settings), f"--run_dir={self.folder.path}"]
        # The checkpoint brings the experiment, but not the machine.
        saved = dotted(experiment_of(self.config)).keys() - FREE_TO_CHANGE
        machine = {key: value for key, value in dotted(self.config).items() if key not in saved}
        for test in self.tests:
            if not self._is_tested(test):
                folder = self._test_folder(test)
                set_results_aside(folder)  # those from before an extension
                folder.scores.unlink(missing_ok=True)  # left by a kill between the two writes
                places = [f"--ckpt_path={self.folder.best}", f"--run_dir={folder.path}"]
                yield ["test", *as_flags(machine | test.settings), *places]

    def _results(self) -> dict[str, Any] | None:
        """None too if the run is to be extended, or if fit has to compare its data with that at another place."""
        results = read_results(self.folder)
        if results is None or names_other_files(results["config"], self.config):
            return None
        return results if _length(results["config"]) == _length(self.config) else None

    def _test_folder(self, test: Cell) -> RunFolder:
        return RunFolder(self.folder.path / "tests" / test.name)

    def _is_tested(self, test: Cell) -> bool:
        own, of_run = read_results(self._test_folder(test)), read_results(self.folder)
        if own is None or of_run is None or _length(own["config"]) != _length(of_run["config"]):
            return False
        saved = dotted(own["config"])
        return all(saved.get(key, value) == value for key, value in test.settings.items())


def _length(config: dict[str, Any]) -> int:
    return int(config["trainer"]["max_steps"])


def _parsed(settings: dict[str, Any]) -> dict[str, Any]:
    with isolate_rng(include_cuda=False):  # LightningCLI seeds as it parses
        return CommandLine("fit", as_flags(settings)).parse().as_dict()
