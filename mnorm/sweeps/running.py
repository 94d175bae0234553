"""`mnorm.sweep`: runs what is left of a grid, each fit and test in a process of its own."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import Timeout

from data_modules import DataError
from mnorm.config.request import PathLike, as_path
from mnorm.errors import ConfigError, RunError
from mnorm.runs.folder import lock_file
from mnorm.runs.printing import show
from mnorm.runs.results import Result
from mnorm.runs.workers import ForkServer, call_in_worker
from mnorm.sweeps.grid import read_sweep
from mnorm.sweeps.jobs import Job, release_of_sweep

NOT_FAILED = ("done", "running elsewhere")


def sweep(
    file: PathLike,
    *,
    sweep_dir: PathLike | None = None,
    index: int | None = None,
    dry_run: bool = False,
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
        trust: The modules from which a config that a run wrote may import its plug-ins.
        flags: Settings as on the command line, such as ["--seed_everything", "[0,1]"].
        settings: `grid` and `tests` replace the file's. A setting that names an axis chooses that axis's values,
            and any other is set in every run.

    Returns:
        The finished results in the grid's order, each run followed by its further tests.

    Example:
        >>> results = sweep("generated_fewshot.yaml", grid={"model.norm": ["metabn", "metanorm"]})
    """
    path, cells = read_sweep(file, settings, flags)
    folder = as_path(sweep_dir) or Path("lightning_logs", path.stem)
    if index is not None and not 0 <= index < len(cells):
        raise ConfigError(f"--index must be from 0 to {len(cells) - 1}, not {index}.")
    trusted = [trust] if isinstance(trust, str) else list(trust)
    release = release_of_sweep(cells, folder, trusted)
    compared: set[str] = set()
    numbers = range(len(cells)) if index is None else [index]
    jobs = [Job(number, cells[number], folder, trusted, release, compared) for number in numbers]
    refused = [job for job in jobs if job.refusal]
    if len(refused) == len(jobs):
        raise ConfigError(f"No run of {path} can start. {jobs[0].cell.name}: {jobs[0].refusal}")

    _print_plan(jobs, folder)
    if not dry_run:
        _run_all(jobs, folder)
    elif refused:
        raise ConfigError(f"{len(refused)} run(s) cannot start. {refused[0].cell.name}: {refused[0].refusal}")
    return [result for job in jobs for result in job.results()]


def _print_plan(jobs: list[Job], folder: Path) -> None:
    states = [job.state() for job in jobs]
    show(f"{len(jobs)} run(s) in {folder}: {_counted(states)}")
    for job, state in zip(jobs, states, strict=True):
        more = f": {job.refusal}" if job.refusal else f" + {len(job.tests)} test(s)" if job.tests else ""
        show(f"{job.index:4}  {state:7}  {job.cell.name}{more}")


def _counted(states: Iterable[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(states).items())


def _run_all(jobs: list[Job], folder: Path) -> None:
    with ForkServer() as server:
        outcomes = {job: job.refusal or _run(job, server) for job in jobs}
    counts = _counted(outcome if outcome in NOT_FAILED else "failed" for outcome in outcomes.values())
    show(f"\n{counts}. For the tables: mnorm report {shlex.quote(str(folder))}")
    if failed := [
        f"Failed: {job.index} {job.cell.name}: {why}" for job, why in outcomes.items() if why not in NOT_FAILED
    ]:
        raise RunError("\n".join([f"{len(failed)} of {len(jobs)} runs failed.", *failed]))


def _run(job: Job, server: ForkServer) -> str:
    """Returns `done`, `running elsewhere`, or why it failed."""
    lock = lock_file(job.folder.path / ".sweep.lock")  # so that several sweeps can share the work
    try:
        with lock:
            for step in job.steps():
                show(f"\n[{job.index}] {step.command}")
                call_in_worker(step.run, server)  # a process frees all its memory, and its crash ends no sweep
    except BrokenPipeError:
        raise  # nobody reads the output any more, which is no failure of this run
    except Timeout:
        return "running elsewhere"
    except (ConfigError, DataError, RunError, OSError) as error:
        show(f"[{job.index}] failed: {error}", file=sys.stderr)
        return str(error)
    return "done"
