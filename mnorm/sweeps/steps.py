"""One fit or test of a sweep: what its process does, and the note and lock that it leaves in its folder."""

import json
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from filelock import Timeout

from mnorm.errors import Diverged, RunError, Stopped
from mnorm.runs.folder import lock_file
from mnorm.runs.process import tune_process
from mnorm.writing import atomic_write

LOCK = ".sweep.lock"
NOTE = ".sweep.json"


@dataclass(frozen=True)
class Step:
    """A call that one job makes. Making it again resumes it, or does nothing if it is done.

    Attributes:
        command: The command that does the same, to print.
        devices: On each node, as `trainer.devices` gives them.
        prepare: What is done once before the job starts, since the job may have several ranks.
    """

    kind: Literal["fit", "test"]
    folder: Path
    command: str
    call: Callable[[], object]
    devices: Any
    nodes: int
    prepare: Callable[[], object] | None = None


@dataclass(frozen=True)
class Note:
    """What is known of the latest job in a folder. Only results.json says that its work is done.

    Attributes:
        launcher: local or slurm, if the job has a log of its own.
        job_id: SLURM's, or that of the process on `host`.
        slot: Which share of `host` the job has.
        log: The file, from the folder of the note.
    """

    launcher: str | None = None
    job_id: str | None = None
    host: str | None = None
    slot: int | None = None
    log: str | None = None
    failure: str | None = None
    diverged: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Note":
        try:
            return cls(**json.loads((folder / NOTE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    def write(self, folder: Path) -> None:
        atomic_write(folder / NOTE, json.dumps(asdict(self)).encode())


def note_failure(folder: Path, error: Exception) -> None:
    failure = str(error) or type(error).__name__
    with suppress(RunError):  # the disk may be full, or another rank may be writing the same
        replace(Note.read(folder), failure=failure, diverged=isinstance(error, Diverged)).write(folder)


def is_locked(folder: Path) -> bool:
    """Whether a process of any sweep is working in this folder."""
    try:
        with lock_file(folder / LOCK) if (folder / LOCK).exists() else nullcontext():
            return False
    except Timeout:
        return True


def run_step(step: Step) -> None:
    """Leaves the step alone if another sweep has it, so that several sweeps can share the work."""
    try:
        held = lock_file(step.folder / LOCK).acquire(timeout=2, blocking=True)  # `is_locked` takes it for a moment
    except Timeout:
        return
    with held:
        step.call()


class Job:
    """What submitit runs. Near SLURM's time limit, the run saves and the job returns to the queue.

    The step stays pickled, so that signals are handled before torch is imported, and a requeued job gets it unused.
    """

    def __init__(self, folder: Path, pickled_step: bytes) -> None:
        self.folder, self.pickled_step = folder, pickled_step

    def __call__(self) -> None:
        from submitit import JobEnvironment

        is_first_rank = JobEnvironment().global_rank == 0
        warnings: list[int] = []

        def stop(number: int, frame: object) -> None:
            os.write(2, b"The time limit is near, so the run saves and returns to the queue.\n")
            warnings.append(number)
            os.kill(os.getpid(), signal.SIGTERM)

        # While it trains, the run handles SIGTERM itself: it saves, and raises Stopped.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        requeue: Any = signal.signal(signal.SIGUSR2, stop)
        tune_process()
        try:
            step = pickle.loads(self.pickled_step)
            if is_first_rank:
                run_step(step)
            else:
                step.call()
        except (Stopped, SystemExit) as stopped:
            if not is_first_rank:
                return  # on a rank's bad exit, SLURM would kill the first, which is still saving
            print(stopped if isinstance(stopped, Stopped) else "Stopped.", flush=True)
            if warnings:
                requeue(warnings[0], None)
            elif isinstance(stopped, Stopped) and stopped.status != 128 + signal.SIGTERM:
                note_failure(self.folder, RunError(f"It reached trainer.max_time. {stopped}"))
            sys.exit(128 + signal.SIGTERM)
        except Exception as error:
            note_failure(self.folder, error)
            raise

    def checkpoint(self) -> Any:
        """submitit asks what to run after a requeue."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)
