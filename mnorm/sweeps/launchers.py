"""Where a sweep's steps run: one by one in the terminal, side by side on this machine, or as SLURM jobs."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from data_modules import DataError
from mnorm.errors import ConfigError, RunError, check_choice, check_count, one_line
from mnorm.runs.process import call_in_worker, pickle_for_worker, worker_environment
from mnorm.sweeps.steps import Job, Note, Step, is_locked, note_failure, run_step
from mnorm.text import show

CORES_PER_JOB = 4  # unless --jobs says otherwise, or there are GPUs
FOR_SBATCH = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")  # how to reach SLURM, and the user's defaults
QUEUED_JOBS = 100  # well within the usual limit of a cluster
QUEUE_SECONDS = 5.0  # between two looks at the queue
SLURM_MINUTES = 240
REQUEUES = 100  # at the time limit. Each one continues the run
NO_TIME_LIMIT = 10**7  # minutes


class Launcher:
    """Runs each step in a new process, which frees all its memory, and whose crash does not end the sweep.

    This one waits for each step, and shows its output.

    Attributes:
        jobs: How many steps may be under way at a time.
    """

    jobs = 1

    def start(self, step: Step) -> None:
        if not is_locked(step.folder):
            Note().write(step.folder)
        try:
            call_in_worker(partial(run_step, step))
        except BrokenPipeError:
            raise  # nobody reads the output any more, which is no failure of this run
        except (ConfigError, DataError, RunError, OSError) as error:
            note_failure(step.folder, error)

    def is_running(self, folder: Path) -> bool:
        """Whether a job of this launcher has the folder. The command that started it may have been killed since."""
        return False

    def stop(self, folders: Sequence[Path]) -> None:
        """Called on Ctrl-C or SIGTERM, with the folders whose jobs are running."""


class LocalLauncher(Launcher):
    """Gives each job its own GPUs and its share of the cores. With more jobs than GPUs, they take turns in a circle."""

    def __init__(self, logs: Path, jobs: int | None, devices: Sequence[Any]) -> None:
        if os.name != "posix":
            raise ConfigError("--launcher local needs Linux or macOS. Start the sweep in several terminals instead.")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(number) for number in range(torch.cuda.device_count())]
        self.logs, self.gpus = logs, gpus[: torch.cuda.device_count()]
        # A run that names its devices, or takes all, has to see all.
        self.gpus_per_job = max(count if type(count) is int and count > 0 else len(self.gpus) for count in devices)
        self.cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.jobs = jobs or max(len(self.gpus) // self.gpus_per_job if self.gpus else self.cores // CORES_PER_JOB, 1)
        self._started: dict[Path, Any] = {}
        self._slots: dict[Path, int | None] = {}

    def start(self, step: Step) -> None:
        import submitit  # importing it configures logging

        taken = {slot for folder, slot in [*self._slots.items()] if self.is_running(folder)}
        slot = min(set(range(self.jobs + 1)) - taken)
        executor = submitit.LocalExecutor(self.logs, max_pickle_size_gb=1e6, python=_python(self.share_of(slot)))
        executor.update_parameters(timeout_min=NO_TIME_LIMIT, stderr_to_stdout=True)
        # The job inherits this mask. On Ctrl-C, submitit would kill it before it has saved; `stop` lets it save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        kept = {name: value for name, value in os.environ.items() if name.startswith(FOR_SBATCH)}
        try:
            # A job would take the variables of an allocation that the sweep itself runs in for its own options.
            with submitit.helpers.clean_env():
                os.environ.update(kept)
                job = executor.submit(Job(step.folder, pickle_for_worker(step)))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._started[step.folder], self._slots[step.folder] = job, slot
        _note_job(step.folder, job, launcher="local", host=socket.gethostname(), slot=slot)

    def share_of(self, slot: int) -> dict[str, str]:
        """The environment that confines a job to its part of the machine."""
        places = range(slot * self.gpus_per_job, (slot + 1) * self.gpus_per_job) if self.gpus else ()
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(self.gpus[place % len(self.gpus)] for place in places)),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(self.cores // self.jobs, 1)),
        }

    def is_running(self, folder: Path) -> bool:
        if folder in self._started and not self._started[folder].done():
            return True
        self._started.pop(folder, None)
        self._slots.pop(folder, None)
        note = Note.read(folder)
        if is_left_running := note.host == socket.gethostname() and is_locked(folder):
            self._slots[folder] = note.slot
        return is_left_running

    def stop(self, folders: Sequence[Path]) -> None:
        while folders := [folder for folder in folders if self.is_running(folder)]:
            for folder in folders:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(int(Note.read(folder).job_id or ""), signal.SIGTERM)
            time.sleep(1)


class SlurmLauncher(Launcher):
    """Submits a job for each step, with a task for each device. The jobs outlive the command that submitted them.

    Args:
        settings: sbatch's options, with _ for -, and `minutes` for the time limit and `setup` for lines of shell.
    """

    def __init__(self, logs: Path, jobs: int | None, devices: Sequence[Any], settings: Mapping[str, Any]) -> None:
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise ConfigError("--launcher slurm needs SLURM's commands, which are not here. Try --launcher local.")
        if "time" in settings:  # YAML reads 2:00:00 as 7200
            raise ConfigError("Give the time limit as slurm.minutes, not slurm.time.")
        for count in devices:
            check_count("Under SLURM, trainer.devices", count)
        self.logs, self.jobs = logs, jobs or QUEUED_JOBS
        self.options = {"job_name": f"mnorm-{logs.absolute().parent.name}", "requeue": True}
        self.options |= {key.replace("-", "_"): value for key, value in settings.items()}
        self.minutes, setup = self.options.pop("minutes", SLURM_MINUTES), self.options.pop("setup", None)
        self.setup = [setup] if isinstance(setup, str) else setup
        check_count("slurm.minutes", self.minutes, minimum=3)  # the warning comes up to 2 minutes early
        self._queue: set[str] = set()
        self._ids: dict[Path, str | None] = {}
        self._asked = -QUEUE_SECONDS

    def start(self, step: Step) -> None:
        import submitit

        executor = submitit.SlurmExecutor(self.logs, REQUEUES, max_pickle_size_gb=1e6, python=_python({}))
        executor.update_parameters(
            time=self.minutes,
            nodes=step.nodes,
            ntasks_per_node=step.devices,
            setup=self.setup,
            srun_args=["--kill-on-bad-exit"],
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters={key: value for key, value in self.options.items() if value not in (None, False)},
        )
        kept = {name: value for name, value in os.environ.items() if name.startswith(FOR_SBATCH)}
        try:
            # A job would take the variables of an allocation that the sweep itself runs in for its own options.
            with submitit.helpers.clean_env():
                os.environ.update(kept)
                job = executor.submit(Job(step.folder, pickle_for_worker(step)))
        except submitit.core.utils.FailedJobError as error:
            raise ConfigError(f"SLURM refused a job: {one_line(error)} Check the sweep's slurm settings.") from error
        self._queue.add(job.job_id)
        self._ids[step.folder] = job.job_id
        _note_job(step.folder, job, launcher="slurm")

    def is_running(self, folder: Path) -> bool:
        if time.monotonic() - self._asked >= QUEUE_SECONDS:
            with suppress(subprocess.CalledProcessError):  # a busy controller: nothing is known to have ended
                self._queue = slurm_queue()
            self._asked = time.monotonic()
        if folder not in self._ids:
            note = Note.read(folder)
            self._ids[folder] = note.job_id if note.launcher == "slurm" else None
        return self._ids[folder] in self._queue

    def stop(self, folders: Sequence[Path]) -> None:
        cancel = shlex.join(["scancel", "--name", str(self.options["job_name"])])
        if folders:
            show(f"{len(folders)} submitted job(s) keep going. To make them save and stop: {cancel}", file=sys.stderr)


def choose_launcher(
    name: str | None, jobs: int | None, logs: Path, devices: Sequence[Any], slurm: Mapping[str, Any]
) -> Launcher:
    """`devices` holds the `trainer.devices` of the sweep's runs."""
    if jobs is not None:
        check_count("--jobs", jobs)
    if name is None and jobs is None:
        return Launcher()
    check_choice("--launcher", name or "local", ("local", "slurm"))
    return SlurmLauncher(logs, jobs, devices, slurm) if name == "slurm" else LocalLauncher(logs, jobs, devices)


def slurm_queue() -> set[str]:
    """The ids of this user's waiting and running jobs. submitit asks sacct, which needs a cluster with accounting."""
    command = ["squeue", "--noheader", "--all", "--format=%i", f"--user={getpass.getuser()}"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def _python(variables: Mapping[str, str]) -> str:
    settings = [f"{name}={value}" for name, value in (worker_environment() | dict(variables)).items()]
    return shlex.join(["env", *settings, sys.executable])


def _note_job(folder: Path, job: Any, **facts: Any) -> None:
    log = (job.task(0) if job.num_tasks > 1 else job).paths.stdout
    Note(job_id=job.job_id, log=os.path.relpath(log, folder), **facts).write(folder)
