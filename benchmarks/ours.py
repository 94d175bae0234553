"""mnorm as a contestant: the real `mnorm fit`, watched by a callback."""

from contextlib import suppress
from tempfile import mkdtemp
from typing import Any, ClassVar

import pytorch_lightning as pl

from benchmarks.measuring import Machine, Stopwatch
from mnorm.cli.main import main


class Finished(Exception):
    """Ends the run once it has been timed, so that nothing after it counts toward the peak memory."""


class Timing(pl.Callback):
    """The config names this class, so the stopwatch has to reach it as a class attribute."""

    stopwatch: ClassVar[Stopwatch]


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
    return _fit(machine, f"{flags} --trainer.max_steps 1 --trainer.limit_val_batches 1", TimeTest, warm_up=0)


def _fit(machine: Machine, flags: str, timing: type[Timing], warm_up: int) -> Stopwatch:
    Timing.stopwatch = Stopwatch(machine.device, warm_up)
    args = ["fit", *flags.split(), "--run_dir", mkdtemp(dir=machine.scratch), "--trainer.accelerator", machine.device]
    args += ["--trainer.callbacks+", f"{__name__}.{timing.__name__}"]
    if "generated" not in flags:
        args += ["--data.root", str(machine.data)]
    with suppress(Finished):
        if status := main(args):
            raise RuntimeError(f"mnorm {' '.join(args)} ended with status {status}.")
    return Timing.stopwatch
