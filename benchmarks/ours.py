"""mnorm as a contestant: the real `mnorm.fit`, watched by a callback."""

from contextlib import suppress
from tempfile import mkdtemp
from typing import Any

import pytorch_lightning as pl

import mnorm
from benchmarks.measuring import Machine, Stopwatch


class Finished(Exception):
    """Ends the run once it has been timed, so that nothing after it counts toward the peak memory."""


class Timing(pl.Callback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch


class TimeTraining(Timing):
    def on_train_batch_start(self, *args: Any) -> None:
        self.stopwatch.batch_arrived()

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self.stopwatch.step_ended()
        if trainer.global_step == trainer.max_steps - 1:  # the last step would validate
            raise Finished


class TimeTest(Timing):
    def on_test_start(self, *args: Any) -> None:
        self.stopwatch.restart()

    def on_test_end(self, *args: Any) -> None:
        self.stopwatch.step_ended()


def training(machine: Machine, flags: str, steps: int, warm_up: int) -> Stopwatch:
    return _fit(machine, f"{flags} --trainer.max_steps {warm_up + steps + 1}", TimeTraining, warm_up)


def whole_test(machine: Machine, flags: str) -> Stopwatch:
    """The test after one update, timed as a single step."""
    return _fit(machine, f"{flags} --trainer.max_steps 1", TimeTest, warm_up=0)


def _fit(machine: Machine, flags: str, timing: type[Timing], warm_up: int) -> Stopwatch:
    stopwatch, (config, *settings) = Stopwatch(machine.device, warm_up), flags.split()
    data = {} if "generated" in flags else {"root": machine.data}
    trainer = {"accelerator": machine.device, "callbacks": [timing(stopwatch)], "limit_val_batches": 1}
    with suppress(Finished):
        mnorm.fit(config, run_dir=mkdtemp(dir=machine.scratch), data=data, trainer=trainer, flags=settings)
    return stopwatch
