"""Builds the Trainer from the user's settings, for a run that counts updates and has no epochs."""

import inspect
import math
import os
import shutil
import sys
import time
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks as shipped
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm
from pytorch_lightning.plugins import environments

from mnorm.config.naming import state_digest
from mnorm.errors import ConfigError, Stopped, first_line, one_line
from mnorm.runs.checkpoints import CheckpointIO
from mnorm.runs.lightning_internals import RunTrainer, averaging_arguments, set_process_rank
from mnorm.runs.process import StopRequest, is_one_device, launched_as_ranks

OUT_OF_TIME = 124  # the exit status that timeout(1) uses
# With these, a result would not be what its config says.
MISLEADING_CALLBACKS = {
    "It acts between epochs, and a run has none. To average the weights, set --model.average_decay.": (
        *(shipped.StochasticWeightAveraging, shipped.BackboneFinetuning),
        *(shipped.GradientAccumulationScheduler, shipped.ModelPruning),
    ),
    "It would replace the settings or the weights that the run has recorded.": (
        *(shipped.BatchSizeFinder, shipped.LearningRateFinder, shipped.OnExceptionCheckpoint),
    ),
}
# These leave the training as it is, so they do not make a run another experiment.
OBSERVERS = (
    *(shipped.ModelCheckpoint, shipped.ModelSummary, shipped.ProgressBar, shipped.SpikeDetection),
    *(shipped.DeviceStatsMonitor, shipped.LearningRateMonitor, shipped.ThroughputMonitor),
)


def build_trainer(arguments: dict[str, Any]) -> tuple[RunTrainer, "Stopping"]:
    """Returns a trainer that has written nothing yet, and the callback that knows when to stop it."""
    callbacks = as_list(arguments["callbacks"])
    _refuse_misleading(callbacks)
    if arguments["enable_progress_bar"] is not False and not any(isinstance(c, shipped.ProgressBar) for c in callbacks):
        callbacks.append(UpdatesBar())
    _hide_unusable_gpus(arguments["accelerator"])
    # torch has open faults on Apple's GPUs, in channels-last backward passes.
    avoids_mps = arguments["accelerator"] == "auto" and MPSAccelerator.is_available()
    try:
        stopping = Stopping(arguments["max_time"])
        fixed = {
            "accelerator": "cpu" if avoids_mps else arguments["accelerator"],
            "callbacks": [*callbacks, stopping, RefuseEpochs()],
            "plugins": [*as_list(arguments["plugins"]), *_cluster(arguments), CheckpointIO()],
            "logger": False if arguments["logger"] in (None, True) else arguments["logger"],
            "max_time": None,
            "max_epochs": 1,
            "val_check_interval": arguments["val_check_interval"] * arguments["accumulate_grad_batches"],
            "check_val_every_n_epoch": None,
            "enable_checkpointing": any(isinstance(c, shipped.Checkpoint) for c in callbacks),
            "enable_model_summary": bool(arguments["enable_model_summary"]),
            "use_distributed_sampler": False,
            "inference_mode": False,
        }
        trainer = RunTrainer(**arguments | fixed)
    except ConfigError:
        raise
    except (ValueError, RuntimeError, TypeError, ImportError) as error:
        raise ConfigError(f"The trainer's settings do not fit: {one_line(error)}") from error
    if trainer.spawns_ranks:
        raise ConfigError("A run cannot use a strategy that spawns or forks its ranks. Give --trainer.strategy ddp.")
    # Lightning takes the launcher's count of processes, whatever the settings ask for.
    if trainer.world_size != (wanted := trainer.num_devices * trainer.num_nodes) and wanted > 1:
        raise ConfigError(
            f"trainer.num_nodes × trainer.devices is {wanted}, but {trainer.world_size} process(es) were started. "
            f"Start {trainer.num_devices} on each of {trainer.num_nodes} node(s), with SLURM's --nodes and "
            "--ntasks-per-node, or torchrun's --nnodes and --nproc-per-node."
        )
    set_process_rank(trainer.global_rank)
    return trainer, stopping


def _hide_unusable_gpus(accelerator: Any) -> None:
    """Lightning only counts the GPUs, and would fail later on one whose driver is too old for this torch."""
    try:
        if torch.cuda.is_available():
            torch.cuda.init()
        elif accelerator == "auto" and torch.version.cuda is None and shutil.which("nvidia-smi"):
            warnings.warn(
                f"This machine has an NVIDIA driver, but torch {torch.__version__} was built without CUDA, so this run "
                "uses the CPU. Install a CUDA build, as pytorch.org describes.",
                stacklevel=1,
            )
    except (RuntimeError, AssertionError) as error:
        problem = f"torch {torch.__version__} cannot use this machine's GPU ({first_line(error)})"
        fix = "Update the driver, or install a build of torch for the driver's CUDA version"
        if accelerator in ("gpu", "cuda"):
            raise ConfigError(f"{problem}. {fix}, or give --trainer.accelerator cpu.") from error
        if accelerator == "auto":
            warnings.warn(f"{problem}, so this run uses the CPU. {fix}.", stacklevel=1)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _cluster(arguments: dict[str, Any]) -> list[environments.ClusterEnvironment]:
    """Under SLURM, a task is a rank only if the settings ask for several devices and srun has started them."""
    is_given = any(isinstance(plugin, environments.ClusterEnvironment) for plugin in as_list(arguments["plugins"]))
    if is_given or environments.TorchElasticEnvironment.detect() or not environments.SLURMEnvironment.detect():
        return []
    if arguments["num_nodes"] == 1 and (is_one_device(arguments["devices"]) or not launched_as_ranks()):
        return [environments.LightningEnvironment()]
    if "SLURM_STEP_ID" not in os.environ:
        raise ConfigError("Several nodes need a process for each device. Put srun before the command.")
    # Requeueing is the batch script's job. Lightning's would write and load checkpoints of its own.
    return [environments.SLURMEnvironment(auto_requeue=False)]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


class Stopping(StopRequest, pl.Callback):
    """A signal ends a validation or test at once. In training, `SaveCheckpoints` asks for the `reason` and saves."""

    def __init__(self, max_time: Any) -> None:
        super().__init__()
        seconds = shipped.Timer(max_time).time_remaining()
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds

    def reason(self) -> int:
        """The exit status of a signal or of the time limit, or 0 to continue."""
        return self.status or (OUT_OF_TIME if time.monotonic() >= self._deadline else 0)

    def _listen_again(self, *args: Any, **kwargs: Any) -> None:
        """Lightning installs its own handler just before each of these hooks."""
        self.listen()

    on_train_start = on_validation_start = on_test_start = _listen_again

    def on_validation_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # The time limit waits for the save that follows, or a short limit might never get past a validation.
        if status := trainer.max_over_ranks(self.status)[0]:
            raise Stopped(status)

    def on_test_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if status := trainer.max_over_ranks(self.reason())[0]:
            raise Stopped(status)


class UpdatesBar(shipped.TQDMProgressBar):
    """Lightning's bar, over the whole run and on stderr. A log file gets few lines."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=5 if sys.stderr.isatty() else 100)

    def init_train_tqdm(self) -> Tqdm:
        passes = self.trainer.accumulate_grad_batches
        counts = {"initial": self.trainer.global_step * passes, "total": self.trainer.max_steps * passes}
        return Tqdm(desc="Training", disable=self.is_disabled, dynamic_ncols=True, smoothing=0, **counts)

    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=self.is_disabled or not sys.stderr.isatty(), dynamic_ncols=True, leave=False)

    init_sanity_tqdm = init_test_tqdm = init_validation_tqdm

    def on_train_epoch_start(self, *args: Any) -> None:
        """Lightning's would start the count again."""

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        with suppress(TypeError):  # raised if training has not begun
            self.train_progress_bar.close()

    def get_metrics(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
        """Without the logger's version number."""
        return dict(trainer.progress_bar_metrics)


class RefuseEpochs(pl.Callback):
    """An algorithm may bring callbacks and schedulers of its own, which are known only once it runs."""

    def on_train_start(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        _refuse_misleading(trainer.callbacks)
        for config in trainer.lr_scheduler_configs:
            if config.interval == "epoch" and pl_module.automatic_optimization:
                raise ConfigError(
                    f"A run has no epochs, so {type(config.scheduler).__name__} would never step. In "
                    'configure_optimizers, return it as {"scheduler": scheduler, "interval": "step"}.'
                )


def _refuse_misleading(callbacks: Iterable[pl.Callback]) -> None:
    for callback in callbacks:
        for reason, kinds in MISLEADING_CALLBACKS.items():
            if isinstance(callback, kinds):
                raise ConfigError(f"Leave out the callback {type(callback).__name__}. {reason}")


def callback_names(callbacks: Iterable[pl.Callback], recorded: Collection[str]) -> list[str]:
    """Those that may change the training, such as `EarlyStopping(monitor=val/accuracy, patience=2)`.

    A name that is `recorded` without its hash is compared as far as it was recorded.
    """
    names = [_name(callback) for callback in callbacks if not isinstance(callback, OBSERVERS)]
    return sorted({short if (short := name.partition(" #")[0]) in recorded else name for name in names})


def _name(callback: pl.Callback) -> str:
    """The class and its numbers. Its other arguments may be long or secret, so they appear as a hash."""
    kind = type(callback)
    is_lightnings = kind.__name__ in shipped.__all__
    shown: dict[str, Any] = {}
    hashed: dict[str, Any] = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name == "verbose":
            continue
        # An argument that is kept under another name is somewhere among the attributes.
        value = getattr(callback, name, getattr(callback, f"_{name}", None if is_lightnings else vars(callback)))
        if isinstance(value, int | float) or (isinstance(value, str) and is_lightnings):
            shown |= {name: value} if value != parameter.default else {}
        elif not (value is None and is_lightnings) and getattr(value, "__self__", None) is not callback:
            hashed[name] = value
    listed = ", ".join(f"{name}={value}" for name, value in (shown | averaging_arguments(callback)).items())
    text = f"{kind.__name__}({listed})" if listed else kind.__name__
    return f"{text} #{state_digest(hashed)[:8]}" if hashed else text
