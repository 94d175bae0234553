"""The process that a run lives in: its tuning, its signals, and a new one where the caller's will not do.

Run as a program, this module is that new process. It does not import torch, since the command imports it first.
"""

import ctypes
import io
import os
import pickle
import platform
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import cloudpickle

from mnorm.errors import ConfigError, RunError, Stopped, first_line
from mnorm.text import show

SIGNALS = (signal.SIGINT, signal.SIGTERM)
JOB_VARIABLE = "_MNORM_WORKER_JOB"  # the further ranks inherit it from the first
POLL_SECONDS = 0.1

Returned = TypeVar("Returned")
_is_claimed = False


def claim_process() -> None:
    """For the command and its workers, whose command line Lightning may run again to start further DDP ranks."""
    global _is_claimed
    _is_claimed = True
    tune_process()


def tune_process() -> None:
    """Allocator and OpenMP tuning. It lasts, so it is never applied to a user's own program."""
    tune_allocator()
    limit_spinning()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has an encoding without Greek letters
        sys.stdout.reconfigure(errors="backslashreplace")


def tune_allocator() -> None:
    """Makes glibc keep freed memory. By default it returns each large tensor's pages, and faults them in next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def limit_spinning() -> None:
    """Makes an idle OpenMP thread sleep soon, to free a shared core. OpenMP reads this as torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


class StopRequest:
    """Notes SIGTERM or Ctrl-C, for the run to act on where all its ranks can.

    Lightning's own handler runs a collective inside the signal, which can hang, and exits with status 0.

    Attributes:
        status: The exit status to stop with, or 0 to continue.
    """

    def __init__(self) -> None:
        self.status = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in SIGNALS}
        self.listen()
        try:
            yield
        finally:
            _install(before)

    def listen(self) -> None:
        _install(dict.fromkeys(SIGNALS, self._note))

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.status == 128 + number:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.status = 128 + number


def _install(handlers: dict[Any, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, handler)


def launched_as_ranks() -> bool:
    """Whether torchrun or srun has started several copies of this program."""
    is_shell = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")  # Lightning's sign of an interactive job
    is_from_srun = "SLURM_STEP_ID" in os.environ and not is_shell  # sbatch sets SLURM_NTASKS too, but not this
    return "TORCHELASTIC_RUN_ID" in os.environ or (is_from_srun and os.environ.get("SLURM_NTASKS", "1") != "1")


def is_launched_by_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") != "0" and not launched_as_ranks()


def is_one_device(devices: Any) -> bool:
    return devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)


def needs_worker(devices: Any) -> bool:
    """Lightning starts DDP ranks by running the main script again, which must not be a user's script or notebook."""
    return not (is_one_device(devices) or _is_claimed or "LOCAL_RANK" in os.environ or launched_as_ranks())


def pickle_for_worker(job: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))  # unlike pickle, it carries the classes that a script or notebook defines
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(
            f"A sweep or several devices need another process, and an object cannot be sent there "
            f"({first_line(error)}). Pass a class or function that builds it instead."
        ) from error


def worker_environment() -> dict[str, str]:
    """The variables with which another Python finds the modules that this one finds, and no others."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}


def call_in_worker(job: Callable[[], Returned]) -> Returned:
    """Calls `job` in a new process, and brings back its result or error. A signal makes that process save and stop."""
    pickled, environment = pickle_for_worker(job), os.environ | worker_environment()
    stop = StopRequest()
    with TemporaryDirectory(prefix="mnorm") as name, stop.listening():
        folder = Path(name)
        (folder / "job").write_bytes(pickled)
        sys.stdout.flush()
        with subprocess.Popen([sys.executable, "-m", __name__, name], env=environment) as worker:
            while worker.returncode is None:
                if stop.status:
                    (folder / "stop").touch()  # not terminate(), which on Windows kills at once
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(POLL_SECONDS)
        has_outcome = (folder / "outcome").exists()  # None is one too
        outcome: Any = pickle.loads((folder / "outcome").read_bytes()) if has_outcome else None
    if isinstance(outcome, Stopped):
        raise Stopped(stop.status or outcome.status, outcome.step, outcome.run_dir)
    if stop.status:
        raise Stopped(stop.status)
    if isinstance(outcome, Exception):
        raise outcome
    if not has_outcome:
        cause = "It was killed, perhaps for lack of memory" if worker.returncode == -9 else "Its message is above"
        raise RunError(f"The run's process ended with status {worker.returncode}. {cause}.")
    return outcome


def work(folder: Path) -> None:
    """The other end of `call_in_worker`. Under DDP, Lightning runs it again for each further rank."""
    claim_process()
    is_first_rank = os.environ.get(JOB_VARIABLE) != str(folder)
    os.environ[JOB_VARIABLE] = str(folder)
    if is_first_rank:
        threading.Thread(target=_terminate_once_there, args=[folder / "stop"], daemon=True).start()

    from data_modules import DataError

    try:
        outcome = pickle.loads((folder / "job").read_bytes())()
    except (ConfigError, DataError, RunError, OSError, Stopped) as error:
        if not is_first_rank and not isinstance(error, Stopped):
            show(f"mnorm: error: {error}", file=sys.stderr)
            sys.exit(1)
        outcome = error
    if is_first_rank:
        (folder / "outcome").write_bytes(pickle.dumps(outcome))


def _terminate_once_there(path: Path) -> None:
    while not path.exists():
        time.sleep(POLL_SECONDS)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    from mnorm.runs import process  # the copy that the job imports, which must know that the process is claimed

    try:
        process.work(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
