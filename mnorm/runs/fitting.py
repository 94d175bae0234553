"""`mnorm.fit`: starts or resumes a run, trains, and tests the best checkpoint."""

import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mnorm.config.request import ConfigLike, PathLike, Request, as_path
from mnorm.config.seeds import seeded_globally
from mnorm.config.settings import Config
from mnorm.errors import RunError, Stopped
from mnorm.runs.checkpoint_files import RunRecord, SavedCheckpoint, check_resumable, load_weights, read_checkpoint
from mnorm.runs.destination import RUN_DIR_VARIABLE, Destination, new_folder
from mnorm.runs.experiment import Experiment
from mnorm.runs.finished import refuse_other_inputs
from mnorm.runs.folder import RunFolder
from mnorm.runs.history import open_record
from mnorm.runs.lightning_internals import add_callbacks, lightning_contained, restore_global_step
from mnorm.runs.results import Result
from mnorm.runs.resuming import prepare_run_dir, record_for
from mnorm.runs.saving import SaveCheckpoints
from mnorm.runs.scoring import save, score
from mnorm.runs.tensorboard import LogDataWait, LogFirstBatch, RunLogger, quiet_writer_thread
from mnorm.runs.user_callbacks import CheckModelsOwnParts
from mnorm.runs.workers import call_in_worker, needs_worker


def fit(
    config: ConfigLike = None,
    *,
    run_dir: PathLike | None = None,
    ckpt_path: PathLike | None = None,
    trust: str | Iterable[str] = (),
    flags: Sequence[str] = (),
    **settings: Any,
) -> Result:
    """Trains, then tests the checkpoint that validated best. Calling it again resumes the run, or returns its result.

    Args:
        config: A preset's name, a YAML file, or a list of them. Later ones override earlier ones.
        run_dir: The run's folder. By default a new one in lightning_logs.
        ckpt_path: A checkpoint to resume from, if not the last one in `run_dir`.
        trust: The modules from which a stored run may import its plug-ins.
        flags: Settings as on the command line, such as ["--data.shots", "5"]. They override all others.
        settings: The config's top-level keys: algorithm, dataset, seed_everything, save_minutes, model, data, trainer.

    Example:
        >>> result = fit("pacs_metanorm.yaml", run_dir="run", model={"norm": "frozen"}, data={"target": "sketch"})
        >>> result.accuracy, result.ci95
    """
    return run_fit(Request.of(config, settings, flags, trust), as_path(run_dir), as_path(ckpt_path))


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
    return Destination.of(as_path(run_dir), as_path(ckpt_path)).parse(request).config


@lightning_contained()
def run_fit(request: Request, run_dir: Path | None, ckpt_path: Path | None) -> Result:
    destination = Destination.of(run_dir, ckpt_path)
    parsed = destination.parse(request)
    if needs_worker(parsed.config):
        parsed.check()
        return call_in_worker(partial(run_fit, request, run_dir, ckpt_path))

    folder = destination.folder
    with seeded_globally(parsed.config.seed_everything):
        experiment = Experiment(parsed, folder.path if folder else None, trains=True)
        if parsed.config.trainer.get("fast_dev_run"):
            return _try_one_batch(experiment)
        destination.refuse_other_experiment(parsed)
        if (result := destination.finished_result(parsed.config)) is None:
            result = _run(experiment, folder, destination.checkpoint)
        else:
            if not refuse_other_inputs(experiment.data, parsed.config, result):
                experiment.print("Note: the data is not here, so it was not compared with this run's.")
            experiment.print("This run is finished. A higher --trainer.max_steps would extend it.")
    if result.initial_val_accuracy is not None and result.val_accuracy is not None:
        experiment.print(_gain(result.initial_val_accuracy, result.val_accuracy, result.step))
    path = shlex.quote(str(result.run_dir))
    experiment.print(result, f"The run is in {path}. For its curves: tensorboard --logdir {path}")
    return result


def _gain(before: float, after: float, step: int) -> str:
    if step == 0:
        return f"Training gained nothing on validation, so best.ckpt has the weights that it began with ({before:.2%})."
    return f"Training gained {100 * (after - before):.2f} points on validation, from {before:.2%} to {after:.2%}."


def _try_one_batch(experiment: Experiment) -> Result:
    experiment.prepare("fit", None)
    experiment.trainer.fit(experiment.model, experiment.data)
    result = score(experiment, "test", record_for(experiment, None), experiment.trainer.global_step).result
    experiment.print("fast_dev_run: training, validation and test all ran. Nothing was saved.")
    return result


def _run(experiment: Experiment, folder: RunFolder | None, checkpoint: SavedCheckpoint | None) -> Result:
    if checkpoint is not None:
        check_resumable(checkpoint)
    experiment.prepare("fit", checkpoint)
    record = open_record(experiment, checkpoint)
    with ExitStack() as stack:
        if folder is None:
            folder = new_folder(experiment)
            os.environ[RUN_DIR_VARIABLE] = str(folder.path)
            stack.callback(os.environ.pop, RUN_DIR_VARIABLE)
        if experiment.trainer.is_global_zero:
            stack.enter_context(folder.locked())
        prepare_run_dir(experiment, folder, checkpoint)
        try:
            with experiment.running(), quiet_writer_thread():
                _train(experiment, folder, record, checkpoint)
                return _test_best(experiment, folder, record)
        except Stopped as stopped:
            raise Stopped(stopped.status, stopped.step, folder.path) from None


def _train(experiment: Experiment, folder: RunFolder, record: RunRecord, checkpoint: SavedCheckpoint | None) -> None:
    trainer, model, data, config = experiment.trainer, experiment.model, experiment.data, experiment.config
    step = checkpoint.step if checkpoint else 0
    saver = SaveCheckpoints(folder, record, checkpoint, experiment.stop, 60 * (config.save_minutes or 0))
    add_callbacks(trainer, CheckModelsOwnParts(), LogFirstBatch(), saver, LogDataWait())
    if config.trainer.get("logger") is not False:
        trainer.loggers = [
            RunLogger(folder.path, step if step or record.initial_accuracy is not None else -1),
            *trainer.loggers,
        ]

    backbone = config.model["backbone"] or model.architecture
    weights = config.model.get("pretrained") or ("its own" if "." in backbone else "random")
    start = f"resumed at step {step}" if checkpoint else f"weights {weights}"
    device = f"{trainer.world_size} × {trainer.strategy.root_device.type}"
    experiment.print(f"Model: {config.algorithm}, {backbone}, {config.norm}; {start}; {device}")
    experiment.print(f"Run folder: {folder.path}")

    if checkpoint is None and config.model.get("pretrained") is not None:
        saver.validate_before_training(trainer)
    if checkpoint is not None and record.validation_due:
        restore_global_step(trainer, checkpoint.content)
        trainer.validate(model, data, verbose=False)
    trainer.fit(model, data, ckpt_path=checkpoint.path if checkpoint else None, weights_only=True)


def _test_best(experiment: Experiment, folder: RunFolder, record: RunRecord) -> Result:
    if not folder.best.exists():
        raise RunError("A callback ended the training before its first update, so there are no weights to test.")
    # A strategy that spawns its processes leaves this one's trainer at step 0.
    steps_trained = experiment.trainer.global_step or read_checkpoint(folder.last).step
    best = read_checkpoint(folder.best)
    record.best_step, record.best_accuracy = best.step, best.record.best_accuracy
    load_weights(experiment.model, best)
    record.initial_accuracy = best.record.initial_accuracy
    scored = score(experiment, "test", record, best.step)
    result = replace(scored.result, steps_trained=steps_trained)
    if experiment.trainer.is_global_zero:
        save(experiment, folder, scored._replace(result=result))
    if scored.mistakes is not None:
        experiment.print(scored.mistakes)
    return replace(result, run_dir=folder.path, checkpoint=folder.best)
