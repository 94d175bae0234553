"""Imports torch and Lightning once, and forks a worker for each job of a sweep.

multiprocessing's own fork server would import the user's main script again in each worker.
"""

import gc
import importlib
import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

SERVE = "--serve"
PRELOADED = ("mnorm.sweeps.running", "timm", "torch._dynamo", "torch.utils.tensorboard")


def next_job(descriptor: int) -> list[str]:
    """Returns a job's arguments in each forked worker. The server stays here, and sends back each one's status."""
    connection = Connection(descriptor)
    # Ctrl-C reaches the sweep too, which passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a look for GPUs must not start CUDA, which a fork cannot use
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each worker's garbage collections walk through all that was imported
    with suppress(EOFError, ConnectionError):  # the sweep has ended
        while True:
            arguments = connection.recv()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until it can be passed on
            if (worker := os.fork()) == 0:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                connection.close()
                signal.signal(signal.SIGINT, signal.default_int_handler)
                return arguments
            connection.send(_wait_for(worker))
    os._exit(0)


def _wait_for(worker: int) -> int:
    signal.signal(signal.SIGTERM, lambda number, frame: os.kill(worker, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)  # its id stays its own until the handler is gone
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
