"""The callbacks that a user gives a run: those that cannot work, and how the others are named in its record."""

import inspect
from collections.abc import Iterable
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning import callbacks as shipped

from mnorm.algorithms import Algorithm
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import SavedCheckpoint

_COUNTS_EPOCHS = "It acts between epochs, and a run has none."
UNSUPPORTED: dict[type, str] = {
    shipped.StochasticWeightAveraging: f"{_COUNTS_EPOCHS} To average the weights, set --model.average_decay.",
    shipped.BackboneFinetuning: f"{_COUNTS_EPOCHS} For a slow backbone, set --model.lr below --model.head_lr.",
    shipped.GradientAccumulationScheduler: f"{_COUNTS_EPOCHS} Set --trainer.accumulate_grad_batches.",
    shipped.ModelPruning: f"{_COUNTS_EPOCHS} Prune the trained model in a Trainer of your own.",
    shipped.BatchSizeFinder: "It would change a setting that the run has recorded. Set --data.batch_size.",
    shipped.LearningRateFinder: "It would change a setting that the run has recorded. Sweep over model.lr.",
    shipped.BasePredictionWriter: "A run never calls it. Use `mnorm predict`.",
    shipped.OnExceptionCheckpoint: "It can make a new run start from another's file, and a run saves last.ckpt itself.",
}
# These leave the training as it is, so they do not make a run another experiment.
OBSERVERS = (
    *(shipped.ModelCheckpoint, shipped.ModelSummary, shipped.ProgressBar, shipped.SpikeDetection),
    *(shipped.DeviceStatsMonitor, shipped.LearningRateMonitor, shipped.ThroughputMonitor),
)


def refuse_unsupported(callbacks: Iterable[pl.Callback]) -> None:
    for callback in callbacks:
        for kind, reason in UNSUPPORTED.items():
            if isinstance(callback, kind):
                raise ConfigError(f"Leave out the callback {type(callback).__name__}. {reason}")


def refuse_misfits(callbacks: list[pl.Callback], model: Algorithm, resumed: SavedCheckpoint | None) -> None:
    """Refuses the callbacks that work elsewhere, but not with this model or checkpoint."""
    is_averaging = any(isinstance(callback, shipped.WeightAveraging) for callback in callbacks)
    if is_averaging and model.optimization.average_decay is not None:
        raise ConfigError("WeightAveraging and model.average_decay both average the weights. Leave out one of them.")
    if resumed is None:
        return
    if "current_model_state" in resumed.content and not is_averaging:
        raise ConfigError(
            f"{resumed.path} was trained with WeightAveraging, and without it training would continue from the "
            "average. Give that callback again."
        )
    if any(isinstance(callback, shipped.SpikeDetection) for callback in callbacks):
        raise ConfigError("Lightning cannot restore SpikeDetection from a checkpoint. Leave it out to resume.")


class CheckModelsOwnParts(pl.Callback):
    """An algorithm may bring callbacks and schedulers of its own, which are known only once it runs."""

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        refuse_unsupported(trainer.callbacks)  # type: ignore[attr-defined]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for config in trainer.lr_scheduler_configs:
            if config.interval == "epoch" and pl_module.automatic_optimization:
                raise ConfigError(
                    f"A run has no epochs, so {type(config.scheduler).__name__} would never step. In "
                    'configure_optimizers, return it as {"scheduler": scheduler, "interval": "step"}.'
                )


def names_of(callbacks: Iterable[pl.Callback]) -> list[str]:
    """Those that may change the training, such as `EarlyStopping(monitor=val/accuracy, patience=2)`."""
    return sorted({_name(callback) for callback in callbacks if not isinstance(callback, OBSERVERS)})


def _name(callback: pl.Callback) -> str:
    kind, arguments = type(callback), {}
    for name, parameter in inspect.signature(kind).parameters.items():
        value = getattr(callback, name, getattr(callback, f"_{name}", None))
        # The text arguments of a user's class are left out: they can be paths that differ by run, or secrets.
        is_kept = isinstance(value, int | float) or (isinstance(value, str) and kind.__name__ in shipped.__all__)
        if is_kept and value != parameter.default and name != "verbose":
            arguments[name] = value
    if isinstance(callback, shipped.WeightAveraging):  # its decay is kept only inside a function
        for function in filter(inspect.isfunction, vars(callback).get("_kwargs", {}).values()):
            arguments |= _captured_numbers(function)
    listed = ", ".join(f"{name}={value}" for name, value in arguments.items())
    return f"{kind.__name__}({listed})" if listed else kind.__name__


def _captured_numbers(function: Any) -> dict[str, Any]:
    captured = inspect.getclosurevars(inspect.unwrap(function)).nonlocals
    return {name: value for name, value in captured.items() if isinstance(value, int | float)}
