"""`mnorm.fit`: starts or resumes a run, trains, and tests the best checkpoint."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from data_modules.batches import Split
from mnorm.algorithms import DomainGeneralization, Pretraining
from mnorm.config.components import seeded_globally
from mnorm.config.files import PathLike
from mnorm.config.request import ConfigLike, Request, as_path
from mnorm.config.settings import Config
from mnorm.errors import ConfigError, RunError, Stopped
from mnorm.runs.checkpoints import RunRecord, SaveCheckpoints, SavedCheckpoint, load_weights, read_checkpoint
from mnorm.runs.curves import LogDataWait, LogFirstBatch, RunLogger
from mnorm.runs.evaluating import score
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import lightning_contained
from mnorm.runs.precision import has_bfloat16
from mnorm.runs.process import call_in_worker, needs_worker
from mnorm.runs.results import Result, archive_results
from mnorm.runs.resuming import RUN_DIR_VARIABLE, ResumePoint, adopt, open_record
from mnorm.text import command_line


def fit(
    config: ConfigLike = None,
    *,
    run_dir: PathLike | None = None,
    ckpt_path: PathLike | None = None,
    test: bool = True,
    trust: str | Iterable[str] = (),
    flags: Sequence[str] = (),
    **settings: Any,
) -> Result:
    """Trains, then tests the checkpoint that validated best. Calling it again resumes the run, or returns its result.

    Args:
        config: A preset's name, a YAML file, or a list of them. Later ones override earlier ones.
        run_dir: The run's folder. By default a new one in lightning_logs.
        ckpt_path: A checkpoint to resume from, if not the last one in `run_dir`.
        test: If false, the result is that on the validation split. A later call with the test finishes the run.
        trust: The modules from which a stored run may import its plug-ins.
        flags: Settings as on the command line, such as ["--data.shots", "5"]. They override all others.
        settings: The config's top-level keys: algorithm, dataset, seed_everything, save_minutes, model, data, trainer.

    Example:
        >>> result = fit("pacs_metanorm.yaml", run_dir="run", model={"norm": "frozen"}, data={"target": "sketch"})
        >>> result.accuracy, result.ci95
    """
    return run_fit(Request.of(config, settings, flags, trust), as_path(run_dir), as_path(ckpt_path), test)


def load_config(
    config: ConfigLike = None,
    *,
    run_dir: PathLike | None = None,
    ckpt_path: PathLike | None = None,
    trust: str | Iterable[str] = (),
    flags: Sequence[str] = (),
    **settings: Any,
) -> Config:
    """The settings that `fit` would use with these arguments, defaults included. It trains and writes nothing."""
    request = Request.of(config, settings, flags, trust)
    return ResumePoint.of(as_path(run_dir), as_path(ckpt_path)).parse(request).config


@lightning_contained()
def run_fit(request: Request, run_dir: Path | None, ckpt_path: Path | None, test: bool = True) -> Result:
    start = ResumePoint.of(run_dir, ckpt_path)
    parsed = start.parse(request)
    if needs_worker(parsed.config.trainer.get("devices")):
        parsed.check()
        return call_in_worker(partial(run_fit, request, run_dir, ckpt_path, test))

    split: Split = "test" if test else "val"
    with seeded_globally(parsed.config.seed_everything):
        experiment = Experiment(parsed, start.folder.path if start.folder else None, trains=True)
        if start.checkpoint is not None:
            experiment.use_images_of(start.checkpoint)
        if parsed.config.trainer.get("fast_dev_run"):
            return _try_one_batch(experiment, split)
        start.refuse_other_experiment(parsed)
        if parsed.kept:
            kept = ", ".join(f"{key}={value}" for key, value in parsed.kept.items())
            experiment.print(f"This run keeps the settings that it began with: {kept}")
        if (result := start.finished_result(experiment, test)) is None:
            result = _run(experiment, start.folder, start.checkpoint, split)
        else:
            experiment.print("This run is finished. A higher --trainer.max_steps would extend it.")
    if result.initial_val_accuracy is not None and result.val_accuracy is not None:
        experiment.print(_gain(result.initial_val_accuracy, result.val_accuracy, result.step))
    path = command_line(result.run_dir)
    experiment.print(result, f"The run is in {path}. For its curves: tensorboard --logdir {path}")
    if issubclass(parsed.components.algorithm, Pretraining):
        weights, backbone = command_line(result.checkpoint), parsed.config.model["backbone"] or "conv4"
        experiment.print(f"To start from its weights, add: --model.pretrained {weights} --model.backbone {backbone}")
    return result


def _gain(before: float, after: float, step: int) -> str:
    if step == 0:
        return f"Training did not improve the validation score ({before:.2%}), so best.ckpt holds the initial weights."
    return f"The validation score rose by {100 * (after - before):.2f} points, from {before:.2%} to {after:.2%}."


def _try_one_batch(experiment: Experiment, split: Split) -> Result:
    experiment.prepare("fit", None)
    with experiment.running():
        experiment.trainer.fit(experiment.model, experiment.data)
        record = RunRecord(experiment.config.stored(), experiment.data.protocol())
        result = score(experiment, split, record, experiment.trainer.global_step).result
    experiment.print("fast_dev_run: one batch of each stage ran. Nothing was saved.")
    return result


def _run(experiment: Experiment, folder: RunFolder | None, checkpoint: SavedCheckpoint | None, split: Split) -> Result:
    if folder is not None:
        folder.refuse_foreign_files(experiment.data.has_fixed_classes)
    experiment.prepare("fit", checkpoint)
    record = open_record(experiment, checkpoint)
    with ExitStack() as stack:
        if folder is None:
            if experiment.trainer.has_external_ranks:
                raise ConfigError("Processes that torchrun, SLURM or several nodes start need one --run_dir for all.")
            folder = RunFolder.create_in(experiment.default_dir)
            os.environ[RUN_DIR_VARIABLE] = str(folder.path)
            stack.callback(os.environ.pop, RUN_DIR_VARIABLE)
        if experiment.trainer.is_global_zero:
            stack.enter_context(folder.locked())
            folder.write_config(experiment.config)
            folder.write_images(experiment.data)
            archive_results(folder)
        if checkpoint is not None:
            adopt(experiment, folder, checkpoint, record)
        logger = stack.enter_context(experiment.logging_to(folder, checkpoint.step + 1 if checkpoint else 0))
        try:
            with experiment.running():
                _train(experiment, folder, record, checkpoint, logger)
                return _score_best(experiment, folder, record, split, logger)
        except Stopped as stopped:
            raise Stopped(stopped.status, stopped.step, folder.path) from None


def _train(
    experiment: Experiment,
    folder: RunFolder,
    record: RunRecord,
    checkpoint: SavedCheckpoint | None,
    logger: RunLogger | None,
) -> None:
    trainer, model, config = experiment.trainer, experiment.model, experiment.config
    step, pretrained = checkpoint.step if checkpoint else 0, config.model.get("pretrained")
    if logger is not None:
        trainer.loggers = [logger, *trainer.loggers]
        trainer.callbacks.append(LogFirstBatch(logger))
    every_seconds, validates_untrained = 60 * (config.save_minutes or 0), checkpoint is None and pretrained is not None
    saver = SaveCheckpoints(folder, record, step, experiment.stopping.reason, every_seconds, validates_untrained)
    trainer.callbacks += [saver, LogDataWait()]

    backbone = config.model["backbone"] or model.architecture
    weights = pretrained or ("from your backbone" if "." in backbone else "random")
    start = f"resumed at step {step}" if checkpoint else f"weights {weights}"
    device = f"{trainer.world_size} × {trainer.strategy.root_device.type}, {config.trainer['precision']}"
    experiment.print(f"Model: {config.algorithm}, {backbone}, {config.norm}; {start}; {device}")
    if isinstance(model, DomainGeneralization) and model.trained_head is not None:
        fate = "is kept" if model.keeps_head else "does not match this data's classes, so a new head is trained"
        experiment.print(f"The pretrained head ({len(model.trained_head.weight):,} classes) {fate}.")
    if config.trainer["precision"].startswith("bf16") and not has_bfloat16(trainer.strategy.root_device):
        experiment.print("Note: this device has no bfloat16 units. A new run with --trainer.precision auto is faster.")
    experiment.print(f"Run folder: {folder.path}")
    trainer.fit(model, experiment.data, ckpt_path=checkpoint.path if checkpoint else None, weights_only=True)


def _score_best(
    experiment: Experiment, folder: RunFolder, record: RunRecord, split: Split, logger: RunLogger | None
) -> Result:
    if not folder.best.exists():
        raise RunError("A callback ended the training before its first update, so there are no weights to test.")
    best, trainer = read_checkpoint(folder.best), experiment.trainer
    record.best_step, record.best_accuracy = best.step, best.record.best_accuracy
    load_weights(experiment.model, best)
    if split == "val":  # the curves end with the last step's validation
        trainer.loggers = []
    scored = score(experiment, split, record, best.step)
    scored.result = replace(
        scored.result, steps_trained=trainer.global_step, run_dir=folder.path, checkpoint=folder.best
    )
    if trainer.is_global_zero:
        scored.save(folder, logger)
    if scored.mistakes is not None:
        experiment.print(scored.mistakes)
    return scored.result
