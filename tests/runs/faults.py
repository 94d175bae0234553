"""Callbacks that the tests hand to the command, to bring a fault at an exact moment."""

import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl


def fault(name, **arguments):
    flags = "".join(f" --trainer.callbacks.{key}={value}" for key, value in arguments.items())
    return f"--trainer.callbacks+=tests.runs.faults.{name}{flags}"


class Signal(pl.Callback):
    """Signals its own process in the update, validation or test that follows `step` finished updates."""

    def __init__(self, step: int, during: str = "train", name: str = "SIGTERM", rank: int = 0):
        self.moment, self.number = (step, during, rank), signal.Signals[name]

    def _at(self, trainer, step, during):
        if self.moment == (step, during, trainer.global_rank):
            os.kill(os.getpid(), self.number)

    def on_before_backward(self, trainer, *_):
        self._at(trainer, trainer.global_step, "train")

    def on_validation_batch_end(self, trainer, *_):
        self._at(trainer, trainer.global_step, "val")

    def on_test_batch_end(self, trainer, *_):
        self._at(trainer, trainer.global_step, "test")


class Crash(pl.Callback):
    """Ends the run with no chance to save, as a power cut would."""

    def __init__(self, step: int):
        self.step = step

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == self.step:
            raise SystemExit(9)


class Poison(pl.Callback):
    def __init__(self, step: int):
        self.step = step

    def on_before_optimizer_step(self, trainer, module, _):
        if trainer.global_step == self.step:
            next(module.parameters()).grad.fill_(float("nan"))


class Announce(pl.Callback):
    """Writes the file `started` at `step`, then pauses, so that a signal from outside finds the run there."""

    def __init__(self, step: int, pause: float = 0.0):
        self.step, self.pause = step, pause

    def on_before_backward(self, trainer, *_):
        if trainer.global_step >= self.step and not Path("started").exists():
            Path("started").touch()
            time.sleep(self.pause)


class OneGraph(pl.Callback):
    """Compiles the backbone, and fails if its graph breaks."""

    def setup(self, trainer, model, stage):
        if stage == "fit":
            model.network.backbone.compile(fullgraph=True, backend="aot_eager")
