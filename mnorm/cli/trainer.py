"""Builds the Trainer: the user's settings, in the terms of a run that is counted in updates."""

import logging
import warnings
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar, Timer
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.utilities import disable_possible_user_warnings

from mnorm.errors import ConfigError, check_count, check_number
from mnorm.runs.checkpoint_files import WholeCheckpointIO
from mnorm.runs.progress import UpdatesBar
from mnorm.runs.stopping import StopRequest

_NO_EPOCHS = "A run has no epochs: set trainer.max_steps and trainer.val_check_interval, in updates."
UNUSABLE = {
    "max_epochs": _NO_EPOCHS,
    "min_epochs": _NO_EPOCHS,
    "limit_train_batches": _NO_EPOCHS,
    "overfit_batches": _NO_EPOCHS,
    "check_val_every_n_epoch": _NO_EPOCHS,
    "reload_dataloaders_every_n_epochs": _NO_EPOCHS,
    "sync_batchnorm": "It would pool the moments of different tasks, and it does not know mnorm's layers.",
    "enable_checkpointing": "The test needs the best checkpoint.",
    "barebones": "The test needs the best checkpoint.",
}


def check_trainer_settings(settings: dict[str, Any]) -> None:
    """`settings` holds the keys that differ from Lightning's defaults."""
    for key, reason in UNUSABLE.items():
        if key in settings:
            raise ConfigError(f"Leave out trainer.{key}. {reason}")
    for key in ("max_steps", "val_check_interval"):
        check_count(f"trainer.{key} (in updates)", settings.get(key))
    check_number("trainer.min_steps", settings.get("min_steps", 0), maximum=settings["max_steps"])
    check_count("trainer.accumulate_grad_batches", settings.get("accumulate_grad_batches", 1))
    check_count("trainer.log_every_n_steps", settings.get("log_every_n_steps", 1))
    check_number("trainer.gradient_clip_val", settings.get("gradient_clip_val", 0))
    for key in ("limit_val_batches", "limit_test_batches"):
        if settings.get(key) == 0:
            raise ConfigError(f"trainer.{key} cannot be 0: a run chooses a checkpoint and tests it. Try 1.")


def build_trainer(arguments: dict[str, Any]) -> tuple[pl.Trainer, StopRequest]:
    """A trainer that writes nothing yet, and the callback through which it is asked to stop."""
    max_time, logger = arguments["max_time"], arguments["logger"]
    callbacks, plugins = (
        _as_list(arguments["callbacks"]),
        [*_as_list(arguments["plugins"]), WholeCheckpointIO()],
    )
    if arguments["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(UpdatesBar())
    try:
        if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect() and not arguments["plugins"]:
            # Requeueing is the batch script's job. Lightning's would write and load checkpoints of its own.
            plugins.append(SLURMEnvironment(auto_requeue=False))
        stop = StopRequest(None if max_time is None else Timer(max_time).time_remaining())
        ours = {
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
        return pl.Trainer(**arguments | ours), stop
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"The trainer's settings do not fit: {error}") from error


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def quieten_lightning() -> None:
    """Its notes are about epochs, workers and products, and would bury what the run has to say."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # Lightning's own use of an old torch name
