"""Keeps loader workers alive through Ctrl-C and SIGTERM, however Python starts processes.

A terminal or a scheduler signals every process. The workers must survive until the parent has saved a checkpoint.
"""

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader


def start_method() -> str:
    """Python's own, except that spawn replaces forkserver: the server dies of SIGTERM, and takes its workers along."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return "spawn" if method == "forkserver" else method


class SignalSafeLoader(DataLoader[Any]):
    """Starts its workers with both signals blocked, since a spawned one needs seconds to reach its first line."""

    def __iter__(self) -> Any:
        if sys.platform != "linux" or not self.num_workers:
            return super().__iter__()
        if start_method() == "spawn":
            resource_tracker.ensure_running()  # its start would unblock them
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_signals_in_worker(worker_id: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # elsewhere, Python cannot tell who sent a signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """The parent also stops its workers with SIGTERM, and would wait forever for a worker that ignored it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive():
        if (received := signal.sigtimedwait([signal.SIGTERM], 1)) and received.si_pid == parent.pid:
            break
    os._exit(0)
