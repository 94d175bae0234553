"""`mnorm.sweep`: hands what is left of a sweep to a launcher, until nothing is left."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mnorm.config.files import PathLike
from mnorm.config.request import as_path
from mnorm.errors import ConfigError, RunError, Stopped, check_choice
from mnorm.runs.process import StopRequest, is_one_device, launched_as_ranks
from mnorm.runs.results import Result
from mnorm.sweeps.definition import read_sweep
from mnorm.sweeps.folder import SweepFolder
from mnorm.sweeps.launchers import Launcher, choose_launcher
from mnorm.sweeps.plans import SELECTION_RULES, Plan
from mnorm.sweeps.status import counted, describe_job, show_status
from mnorm.sweeps.steps import Note, Step, is_locked, note_failure
from mnorm.text import command_line, show

ATTEMPTS = 3  # at a job that is cancelled or killed


def sweep(
    file: PathLike,
    *,
    sweep_dir: PathLike | None = None,
    index: int | None = None,
    dry_run: bool = False,
    launcher: str | None = None,
    jobs: int | None = None,
    select: str | None = None,
    trust: str | Iterable[str] = (),
    flags: Sequence[str] = (),
    **settings: Any,
) -> list[Result]:
    """Runs a grid of experiments. It skips those that are finished, and resumes those that were stopped.

    If a run fails, the others still run, and a `RunError` names the failures at the end.

    Args:
        file: A sweep file or a shipped sweep. With `grid=`, a config or a preset will do.
        sweep_dir: The folder for its runs. By default lightning_logs/<the file's name>.
        index: Run only this cell, counted from 0.
        dry_run: Print the cells and their states, and run nothing.
        launcher: local or slurm. Without one, the runs take turns in the terminal.
        jobs: How many jobs the launcher has under way at a time.
        select: Which trials of a search are tested: the best by source_validation or by leave_one_out, or all for
            the oracle.
        trust: The modules from which a config that a run wrote may import its plug-ins.
        flags: Settings as on the command line, such as ["--seed_everything", "[0,1]"].
        settings: `grid` and `tests` replace the file's, and `search` and `slurm` change the file's. A setting that
            names an axis chooses that axis's values, and any other is set in every run.

    Returns:
        The finished tests in the grid's order, each run followed by its further tests.

    Example:
        >>> results = sweep("generated_fewshot.yaml", grid={"model.norm": ["metabn", "metanorm"]})
    """
    trust = [trust] if isinstance(trust, str) else list(trust)
    check_choice("--select", rule := select or SELECTION_RULES[0], SELECTION_RULES)
    definition = read_sweep(file, settings, flags, trust)
    folder = as_path(sweep_dir) or Path("lightning_logs", definition.path.stem)
    home = SweepFolder(folder, definition, trust)
    if index is not None and not 0 <= index < len(home.cells):
        raise ConfigError(f"--index must be from 0 to {len(home.cells) - 1}, not {index}.")
    plans = [Plan(number, cell, home, rule) for number, cell in enumerate(home.cells) if index in (None, number)]
    refused = [f"{plan.cell.name}: {plan.refusal}" for plan in plans if plan.refusal]
    if len(refused) == len(plans):
        raise ConfigError(f"No run of {definition.path} can start. {refused[0]}")

    show_status(plans, folder)
    if home.inherited:
        kept = ", ".join(f"{key}={value}" for key, value in home.inherited.items())
        show(f"This sweep keeps the settings that it began with: {kept}.")
    if dry_run and refused:
        raise ConfigError(f"{len(refused)} run(s) cannot start. {refused[0]}")
    if not dry_run:
        if steps := [step for plan in plans for step in plan.steps()]:
            if launcher != "slurm":
                _refuse_ranks(steps)
            devices, slurm = [step.devices for step in steps], definition.sections["slurm"]
            Scheduler(plans, choose_launcher(launcher, jobs, folder / "logs", devices, slurm)).run()
        _finish(plans, folder, rule if select or definition.search else None)
    return [result for plan in plans for result in plan.results()]


def _refuse_ranks(steps: list[Step]) -> None:
    """Each copy of the command would take another cell, and Lightning would join the two as one run."""
    if launched_as_ranks() and any(not is_one_device(step.devices) or step.nodes != 1 for step in steps):
        raise ConfigError(
            "This sweep was started as several tasks, and its runs have several devices. Start it once, with "
            "--launcher slurm or in a job of one task."
        )


class Scheduler:
    """Keeps the launcher's jobs busy, with the earliest cells first."""

    def __init__(self, plans: list[Plan], launcher: Launcher) -> None:
        self.plans, self.launcher = list(plans), launcher
        self.attempts: Counter[str] = Counter()
        self.left_alone: set[Path] = set()  # failed, or in the hands of another sweep
        self.running = [step.folder for _, step in self._steps() if launcher.is_running(step.folder)]

    def run(self) -> None:
        stop = StopRequest()
        with stop.listening():
            try:
                while not stop.status and self._fill(stop):
                    while not stop.status and all(map(self.launcher.is_running, self.running)):
                        time.sleep(0.1)
                    self.running = [folder for folder in self.running if self.launcher.is_running(folder)]
            except BaseException:
                self.launcher.stop(self.running)
                raise
            if stop.status:
                self.launcher.stop(self.running)
                raise Stopped(stop.status)

    def _steps(self) -> Iterator[tuple[Plan, Step]]:
        for plan in list(self.plans):
            if not (steps := [step for step in plan.steps() if step.folder not in self.left_alone]):
                self.plans.remove(plan)
            yield from ((plan, step) for step in steps)

    def _fill(self, stop: StopRequest) -> bool:
        """Returns whether any job is under way."""
        for plan, step in self._steps():
            if len(self.running) >= self.launcher.jobs or stop.status:
                break
            if step.folder in self.running:
                continue
            if self.launcher.is_running(step.folder) or self._start(plan, step):
                self.running.append(step.folder)
            else:
                self.left_alone.add(step.folder)
        return bool(self.running)

    def _start(self, plan: Plan, step: Step) -> bool:
        attempts = self.attempts[step.command]
        if is_locked(step.folder):
            return False
        if attempts == ATTEMPTS and not Note.read(step.folder).failure:
            note_failure(step.folder, RunError(f"It was cancelled or killed {ATTEMPTS} times."))
        if attempts and Note.read(step.folder).failure:
            show(f"[{plan.index}] failed: {describe_job(step.folder)}", file=sys.stderr)
            return False
        self.attempts[step.command] += 1
        show(f"\n[{plan.index}] {'Again, since its job was cut short: ' if attempts else ''}{step.command}")
        if step.prepare is not None:
            step.prepare()
        self.launcher.start(step)
        if Note.read(step.folder).log:
            show(describe_job(step.folder))
        return True


def _finish(plans: list[Plan], folder: Path, rule: str | None) -> None:
    outcomes, failures = [], []
    for plan in plans:
        steps = plan.steps()
        causes = [plan.refusal] if plan.refusal else []
        for step in (step for step in steps if Note.read(step.folder).failure):
            part = os.path.relpath(step.folder, plan.path)
            causes.append(describe_job(step.folder) if part == "." else f"{part}: {describe_job(step.folder)}")
        outcomes.append("failed" if causes else "running elsewhere" if steps else "done")
        failures += [f"Failed: {plan.index} {plan.cell.name}: {cause}" for cause in causes]
    report = command_line("mnorm", "report", folder, *(["--select", rule] if rule else []))
    show(f"\n{counted(outcomes)}. For the tables: {report}")
    if failures:
        raise RunError("\n".join([f"{outcomes.count('failed')} of {len(plans)} cells failed.", *failures]))
