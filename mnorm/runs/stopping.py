"""Turns SIGTERM, Ctrl-C and a time limit into a stop at a point where all ranks can save."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch

SIGNALS = (signal.SIGINT, signal.SIGTERM)
OUT_OF_TIME = 124  # the status with which timeout(1) ends


class Stopped(Exception):
    """The run was asked to stop, and did. `status` is the exit status that says why."""

    def __init__(self, status: int, saved_step: int | None = None) -> None:
        super().__init__(status, saved_step)
        self.status = status
        self.saved_step = saved_step


def largest_on_any_rank(trainer: pl.Trainer, *values: int) -> list[int]:
    """How ranks agree. Every rank must call it at the same point."""
    if trainer.world_size == 1:
        return list(values)
    mine = torch.tensor(values, dtype=torch.long, device=trainer.strategy.root_device)
    return trainer.strategy.reduce(mine, reduce_op="max").tolist()


class StopRequest(pl.Callback):
    """Notes a wish to stop, and does nothing else inside a signal handler.

    Lightning's handler runs a collective inside the signal, which can hang, and exits with status 0.
    """

    def __init__(self, time_limit: float | None = None) -> None:
        self._deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        self._signal = 0

    @property
    def reason(self) -> int:
        """The exit status to stop with, or 0 to go on."""
        if self._signal:
            return 128 + self._signal
        return OUT_OF_TIME if time.monotonic() >= self._deadline else 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in SIGNALS}
        self._install(dict.fromkeys(SIGNALS, self._note))
        try:
            yield
        finally:
            self._install(before)

    def _note(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._signal = number

    @staticmethod
    def _install(handlers: dict[Any, Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _take_over(self, *args: Any, **kwargs: Any) -> None:
        """Lightning installs its own handler just before each of the hooks below."""
        self._install(dict.fromkeys(SIGNALS, self._note))

    on_sanity_check_start = on_train_start = on_validation_start = on_test_start = _take_over

    def on_test_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if stop := largest_on_any_rank(trainer, self.reason)[0]:
            raise Stopped(stop)
