"""Gets numbered batches to the model: over ranks, through loader workers and onto a GPU.

The number of ranks and workers does not change what is drawn.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

import cloudpickle
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities import move_data_to_device
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


class BatchSlice(NamedTuple):
    """The items of one update that one rank takes in one forward pass."""

    step: int
    items: range  # numbered across the whole run


class TrainingStream(IterableDataset[Any]):
    """One rank's batches for the updates `steps`, each split into `ranks` × `passes` equal parts."""

    def __init__(
        self, draw: Callable[[BatchSlice], Any], steps: range, batch_size: int, rank: int, ranks: int, passes: int
    ) -> None:
        self.draw = draw
        self.steps = steps
        self.batch_size = batch_size
        self.rank = rank
        self.ranks = ranks
        self.passes = passes

    def __getstate__(self) -> bytes:
        """For a spawned worker. Unlike pickle, cloudpickle carries a transform that is a lambda or from a notebook."""
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        first, stride = (0, 1) if worker is None else (worker.id, worker.num_workers)
        size = self.batch_size // (self.ranks * self.passes)
        # A DataLoader reads from its workers in turn, which puts their batches back in order.
        for position in range(self.steps.start * self.passes + first, self.steps.stop * self.passes, stride):
            start = (position * self.ranks + self.rank) * size
            yield self.draw(BatchSlice(position // self.passes, range(start, start + size)))


class EvaluationBatches(Dataset[Any]):
    """A fixed number of batches, each drawn from its number."""

    def __init__(self, draw: Callable[[int], Any], count: int) -> None:
        self.draw = draw
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Any:
        if not 0 <= number < self.count:
            raise IndexError(number)
        return self.draw(number)


def start_method() -> str:
    """Python's own, except that spawn replaces forkserver: the server dies of SIGTERM, and takes its workers along."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return "spawn" if method == "forkserver" else method


class SignalSafeLoader(DataLoader[Any]):
    """Its workers outlive Ctrl-C and SIGTERM, which reach every process, until the parent has saved a checkpoint.

    They start with both signals blocked, since a spawned one needs seconds to reach `ignore_signals_in_worker`.
    """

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


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_beside_compute(batch: Any, device: torch.device) -> Any:
    """Copies from pinned memory on a separate CUDA stream, so that the copy overlaps the work already queued."""
    compute, copy = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copy):
        moved = move_data_to_device(batch, device)
    compute.wait_stream(copy)
    # Without this, the next copy could reuse this memory while the step still reads it.
    apply_to_collection(moved, torch.Tensor, lambda tensor: tensor.record_stream(compute))
    return moved
