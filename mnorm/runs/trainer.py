"""Builds the Trainer from the user's settings, for a run that counts updates and has no epochs."""

import os
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar, Timer
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from mnorm.errors import ConfigError, one_line
from mnorm.runs.checkpoint_files import AtomicCheckpointIO
from mnorm.runs.progress import UpdatesBar
from mnorm.runs.stopping import StopRequest
from mnorm.runs.user_callbacks import refuse_unsupported


def build_trainer(arguments: dict[str, Any]) -> tuple[pl.Trainer, StopRequest]:
    """Returns a trainer that has written nothing yet, and the callback that notes a request to stop it."""
    max_time, logger = arguments["max_time"], arguments["logger"]
    callbacks = as_list(arguments["callbacks"])
    refuse_unsupported(callbacks)
    plugins = [*as_list(arguments["plugins"]), AtomicCheckpointIO()]
    if arguments["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(UpdatesBar())
    try:
        has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
        if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect() and not has_environment:
            # Requeueing is the batch script's job. Lightning's would write and load checkpoints of its own.
            is_alone = not slurm_started_ranks() and arguments["num_nodes"] == 1
            plugins.append(LightningEnvironment() if is_alone else SLURMEnvironment(auto_requeue=False))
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
        trainer = pl.Trainer(**arguments | fixed)
    except (ValueError, RuntimeError, TypeError, ImportError) as error:
        raise ConfigError(f"The trainer's settings do not fit: {one_line(error)}") from error
    _refuse_other_process_count(trainer)
    return trainer, stop


def slurm_started_ranks() -> bool:
    """A job of one task has to start the processes for its further devices itself."""
    return SLURMEnvironment.detect() and os.environ["SLURM_NTASKS"] != "1"


def _refuse_other_process_count(trainer: pl.Trainer) -> None:
    """Lightning takes the launcher's count of processes, whatever the settings ask for."""
    if trainer.world_size != (wanted := trainer.num_devices * trainer.num_nodes) and wanted > 1:
        raise ConfigError(
            f"trainer.num_nodes × trainer.devices is {wanted}, but {trainer.world_size} process(es) were started. "
            f"Start {trainer.num_devices} on each of {trainer.num_nodes} node(s), with SLURM's --nodes and "
            "--ntasks-per-node, or torchrun's --nnodes and --nproc-per-node."
        )


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
