"""Builds the Trainer from the user's settings, for a run that counts updates and has no epochs."""

from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar, Timer
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import AtomicCheckpointIO
from mnorm.runs.progress import UpdatesBar
from mnorm.runs.stopping import StopRequest


def build_trainer(arguments: dict[str, Any]) -> tuple[pl.Trainer, StopRequest]:
    """Returns a trainer that has written nothing yet, and the callback that notes a request to stop it."""
    max_time, logger = arguments["max_time"], arguments["logger"]
    callbacks = _as_list(arguments["callbacks"])
    plugins = [*_as_list(arguments["plugins"]), AtomicCheckpointIO()]
    if arguments["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(UpdatesBar())
    try:
        if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect() and not arguments["plugins"]:
            # Requeueing is the batch script's job. Lightning's would write and load checkpoints of its own.
            plugins.append(SLURMEnvironment(auto_requeue=False))
        stop = StopRequest(None if max_time is None else Timer(max_time).time_remaining())
        fixed = {
            "callbacks": [*callbacks, stop],
            "plugins": plugins,
            "logger": False if logger in (None, True) else logger,
            "max_time": None,
            "max_epochs": 1,
            "val_check_interval": arguments["val_check_interval"] * arguments["accumulate_grad_batches"],
            "check_val_every_n_epoch": None,
            "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
            "enable_model_summary": bool(arguments["enable_model_summary"]),
            "use_distributed_sampler": False,
            "inference_mode": False,
        }
        return pl.Trainer(**arguments | fixed), stop
    except (ValueError, RuntimeError, TypeError) as error:
        raise ConfigError(f"The trainer's settings do not fit: {error}") from error


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
