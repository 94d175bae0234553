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

from mnorm.errors import Stopped

SIGNALS = (signal.SIGINT, signal.SIGTERM)
OUT_OF_TIME = 124  # the exit status that timeout(1) uses


def max_over_ranks(trainer: pl.Trainer, *values: int) -> list[int]:
    """The maximum of each value over all ranks. Every rank must call it at the same point."""
    if trainer.world_size == 1:
        return list(values)
    mine = torch.tensor(values, dtype=torch.long, device=trainer.strategy.root_device)
    return trainer.strategy.reduce(mine, reduce_op="max").tolist()


class StopRequest(pl.Callback):
    """Records a request to stop. The run acts on it later, outside the signal handler.

    Lightning's handler runs a collective inside the signal, which can hang, and exits with status 0.
    """

    def __init__(self, time_limit: float | None = None) -> None:
        self._deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        self._signal = 0

    @property
    def status(self) -> int:
        """The exit status to stop with, or 0 to continue."""
        if self._signal:
            return 128 + self._signal
        return OUT_OF_TIME if time.monotonic() >= self._deadline else 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in SIGNALS}
        self._install(dict.fromkeys(SIGNALS, self._record_signal))
        try:
            yield
        finally:
            self._install(before)

    def _record_signal(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._signal = number

    @staticmethod
    def _install(handlers: dict[Any, Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _reinstall(self, *args: Any, **kwargs: Any) -> None:
        """Lightning installs its own handler just before each of the hooks below."""
        self._install(dict.fromkeys(SIGNALS, self._record_signal))

    on_sanity_check_start = on_train_start = on_validation_start = on_test_start = _reinstall

    def on_test_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if stop := max_over_ranks(trainer, self.status)[0]:
            raise Stopped(stop)
