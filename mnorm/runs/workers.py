"""Calls a function in a new process, and brings back its result or its error."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import cloudpickle
from pytorch_lightning.plugins.environments import TorchElasticEnvironment

from mnorm.config.settings import Config
from mnorm.errors import ConfigError, RunError, Stopped, first_line
from mnorm.runs.process import is_own_process
from mnorm.runs.stopping import StopRequest
from mnorm.runs.trainer import slurm_started_ranks

Returned = TypeVar("Returned")


def needs_worker(config: Config) -> bool:
    """Lightning starts DDP ranks by running the main script again, which must not be a user's script or notebook."""
    devices = config.trainer.get("devices")
    has_one_device = devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)
    ranks_exist = TorchElasticEnvironment.detect() or slurm_started_ranks() or "LOCAL_RANK" in os.environ
    return not (has_one_device or ranks_exist or is_own_process())


def call_in_worker(job: Callable[[], Returned]) -> Returned:
    """SIGTERM and Ctrl-C are passed on to the worker, which saves before it ends."""
    try:
        pickled = cloudpickle.dumps(job)  # unlike pickle, it carries the classes that a script or notebook defines
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(
            f"A sweep or several devices need another process, and an object cannot be sent there "
            f"({first_line(error)}). Pass a class or function that builds it instead."
        ) from error
    stop = StopRequest()
    with TemporaryDirectory(prefix="mnorm") as folder, stop.listening():
        job_file, outcome_file = Path(folder, "job"), Path(folder, "outcome")
        job_file.write_bytes(pickled)
        status = _wait_for([sys.executable, "-m", "mnorm.runs.worker", str(job_file), str(outcome_file)], stop)
        outcome = pickle.loads(outcome_file.read_bytes()) if outcome_file.exists() else None
    if isinstance(outcome, Stopped):
        raise Stopped(stop.status or outcome.status, outcome.step, outcome.run_dir)
    if stop.status:
        raise Stopped(stop.status)
    if isinstance(outcome, Exception):
        raise outcome
    if outcome is None:
        cause = "It was killed, perhaps for lack of memory" if status == -9 else "Its message is above"
        raise RunError(f"The run's process ended with status {status}. {cause}.")
    return outcome


def _wait_for(command: list[str], stop: StopRequest) -> int:
    # The worker finds the modules that this process finds, and no others.
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    sys.stdout.flush()
    with subprocess.Popen(command, env=os.environ | paths) as process:
        while process.returncode is None and not stop.status:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        process.terminate()  # if it is still running: it saves, and the `with` waits for it
    return process.returncode
