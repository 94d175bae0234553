"""`mnorm sweep`: runs what is left of a grid, each command in a process of its own."""

import argparse
import shlex
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mnorm.cli.config_files import find_sweep
from mnorm.cli.parsing import StrictParser, user_path
from mnorm.cli.sweep_files import read_sweep
from mnorm.cli.sweep_jobs import Job
from mnorm.errors import ConfigError
from mnorm.runs.folder import writing
from mnorm.runs.stopping import OUT_OF_TIME, SIGNALS, Stopped, StopRequest

STOPS = (OUT_OF_TIME, *(128 + number for number in SIGNALS))  # a run that ends so was asked to, and has not failed


def sweep(args: list[str]) -> int:
    options, flags = _parse(args)
    path = find_sweep(options.file)
    home = options.sweep_dir or Path("lightning_logs", path.stem)
    cells = list(enumerate(read_sweep(path, flags)))
    if options.index is not None:
        if not 0 <= options.index < len(cells):
            raise ConfigError(f"--index must be from 0 to {len(cells) - 1}, not {options.index}.")
        cells = [cells[options.index]]
    jobs = [Job(index, cell, home) for index, cell in cells]
    if all(job.refusal for job in jobs):
        raise ConfigError(f"No run of {path} can start. {jobs[0].cell.name}: {jobs[0].refusal}")

    _show_plan(jobs, home)
    if options.dry_run:
        return 2 if any(job.refusal for job in jobs) else 0
    stop = StopRequest()
    try:
        with stop.listening():
            outcomes = {job: _run(job, stop) for job in jobs}
    except Stopped as stopped:
        print("The sweep is stopped. The same command goes on with it.", file=sys.stderr)
        return stopped.status

    failed = {job: outcome for job, outcome in outcomes.items() if outcome not in ("done", "running elsewhere")}
    counts = Counter("failed" if job in failed else outcome for job, outcome in outcomes.items())
    print(f"\n{_tally(counts)}. For the tables: mnorm report {shlex.quote(str(home))}", flush=True)
    for job, outcome in failed.items():
        print(f"Failed: {job.index} {job.cell.name}: {outcome}", file=sys.stderr)
    return 1 if failed else 0


def _parse(args: list[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = StrictParser(
        prog="mnorm sweep",
        description="Runs a grid of experiments. It skips what is done, and resumes what was cut.",
        epilog="Any other flag, such as --data.root PATH, is set in every run. One that names an axis chooses its "
        "values: --seed_everything 0, or --model.norm [cbn,tbn].",
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", help="A sweep file, or a shipped sweep's name: see `mnorm list`.")
    parser.add_argument("--sweep_dir", type=user_path, help="The home of its runs: lightning_logs/<sweep's name>.")
    parser.add_argument("--index", type=int, help="Run only this cell, counted from 0, as in a SLURM array.")
    parser.add_argument("--dry_run", action="store_true", help="Show the cells and their states, and run nothing.")
    given = dict.fromkeys(arg[2:].partition("=")[0] for arg in args if arg.startswith("--"))
    others = [key for key in given if key not in ("", "file", "sweep_dir", "index", "dry_run", "help")]
    if "run_dir" in others:
        raise ConfigError("A sweep has many run folders. Give their home as --sweep_dir.")
    for key in others:
        parser.add_argument(f"--{key}", dest=key, help=argparse.SUPPRESS)
    options = parser.parse_args(args)
    return options, {key: getattr(options, key) for key in others}


def _show_plan(jobs: list[Job], home: Path) -> None:
    states = [job.state() for job in jobs]
    print(f"{len(jobs)} run(s) in {home}: {_tally(Counter(states))}")
    for job, state in zip(jobs, states, strict=True):
        more = f": {job.refusal}" if job.refusal else f" (+ {len(job.tests)} tests)" if job.tests else ""
        print(f"{job.index:4}  {state:7}  {job.cell.name}{more}", flush=True)


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items())


def _run(job: Job, stop: StopRequest) -> str:
    """Returns `done`, `running elsewhere`, or why it failed."""
    if job.refusal is not None:
        return job.refusal
    with writing(job.folder.path):
        job.folder.path.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(job.folder.path / ".sweep.lock", blocking=False):  # so that sweeps side by side share the work
            for command in job.commands():
                print(f"\n[{job.index}] mnorm {shlex.join(command)}", flush=True)
                if status := _call(command, stop):
                    return f"mnorm {command[0]} ended with status {status}. Its message is above, under [{job.index}]."
    except Timeout:
        return "running elsewhere"
    return "done"


def _call(command: list[str], stop: StopRequest) -> int:
    """A process frees all its memory, and cannot take the sweep down with it."""
    if stop.reason:
        raise Stopped(stop.reason)
    with subprocess.Popen([sys.executable, "-m", "mnorm", *command]) as process:
        while process.returncode is None and not stop.reason:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        process.terminate()  # if it still runs: it saves, and is waited for
    if stop.reason or process.returncode in STOPS:
        raise Stopped(stop.reason or process.returncode)
    return process.returncode
