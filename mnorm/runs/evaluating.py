"""Scores a model on a split, and records what is needed to trust the score. `mnorm.evaluate` does so for a file."""

import math
import os
import platform
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

import mnorm
from data_modules.batches import Split
from mnorm.algorithms.measurements import describe_layers
from mnorm.analysis.accuracy import Evaluation, Scores
from mnorm.analysis.classes import Answers, Calibration, auroc
from mnorm.analysis.groups import by_group
from mnorm.analysis.intervals import student_interval
from mnorm.config.components import seeded_globally
from mnorm.config.files import PathLike
from mnorm.config.parser import parse_test
from mnorm.config.request import ConfigLike, Request, as_path
from mnorm.errors import ConfigError, Diverged, check_choice
from mnorm.runs.checkpoints import RunRecord, SavedCheckpoint, read_checkpoint
from mnorm.runs.curves import RunLogger
from mnorm.runs.data_check import suggesting_download
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import lightning_contained
from mnorm.runs.mistakes import ImageResult, Mistakes
from mnorm.runs.new_files import reads_otherwise, with_own_reading
from mnorm.runs.process import call_in_worker, needs_worker
from mnorm.runs.results import Result, largest_share, read_results, write_results

STAGES = {"test": "test", "val": "validate"}  # Lightning's name for each split's pass
LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "timm", "numpy", "pillow")


def evaluate(
    ckpt_path: PathLike | Result,
    split: Literal["test", "val"] = "test",
    *,
    config: ConfigLike = None,
    run_dir: PathLike | None = None,
    trust: str | Iterable[str] = (),
    flags: Sequence[str] = (),
    **settings: Any,
) -> Result:
    """Scores a checkpoint with its stored settings. It never changes the checkpoint's run.

    Args:
        ckpt_path: The checkpoint, or a result that has one.
        split: test or val.
        config: YAML files with settings to change.
        run_dir: A new folder for results.json and scores.csv. Without it nothing is written.
        trust: The modules from which the checkpoint may import its plug-ins.
        flags: Settings as on the command line. They override all others.
        settings: The config's top-level keys, with the settings that may differ from training.

    Example:
        >>> evaluate(result.checkpoint, data={"shots": 5, "eval_seed": 1}).accuracy
    """
    check_choice("split", split, STAGES)
    if (path := as_path(ckpt_path.checkpoint if isinstance(ckpt_path, Result) else ckpt_path)) is None:
        raise ConfigError("There are no weights to score. Give --ckpt_path <run>/checkpoints/best.ckpt.")
    return run_evaluation(Request.of(config, settings, flags, trust), path, split, as_path(run_dir))


@lightning_contained()
def run_evaluation(request: Request, ckpt_path: Path, split: Literal["test", "val"], run_dir: Path | None) -> Result:
    checkpoint = read_checkpoint(ckpt_path)
    parsed = parse_test(request, checkpoint.record.config, ckpt_path)
    saved = parsed.with_defaults(checkpoint.record.config, ckpt_path)
    advice = f"They must stay as in training. `mnorm {STAGES[split]}` needs no --config."
    parsed.config.refuse_changes_from(saved, parsed.may_change_at_test, advice)
    parsed = with_own_reading(parsed, saved, checkpoint.record.protocol)
    folder = None if run_dir is None else RunFolder(run_dir)
    if folder is not None:
        if folder.is_own(folder.config) or folder.is_own(folder.results):
            raise ConfigError(f"{folder.path} already holds a run or a result. Choose a new --run_dir for this one.")
        folder.refuse_foreign_files(parsed.components.data_module.has_fixed_classes)
    if needs_worker(parsed.config.trainer.get("devices")):
        parsed.check()
        return call_in_worker(partial(run_evaluation, request, ckpt_path, split, run_dir))

    with seeded_globally(parsed.config.seed_everything):
        experiment = Experiment(parsed, run_dir, trains=False)
        if not reads_otherwise(parsed.config, saved):
            experiment.use_images_of(checkpoint)
        _prepare(experiment, split, checkpoint)
        folder = folder if experiment.trainer.is_global_zero else None
        with folder.locked() if folder else nullcontext():
            with experiment.running():
                scored = score(experiment, split, checkpoint.record, checkpoint.step)
            changes = {key: in_training for key, (in_training, _) in parsed.config.changes_from(saved).items()}
            result = replace(scored.result, trained_with=changes, run_dir=run_dir, checkpoint=ckpt_path)
            scored.result = _with_end_of_run(result, RunFolder.of_checkpoint(ckpt_path))
            if folder is not None:
                with experiment.logging_to(folder) if scored.mistakes else nullcontext() as logger:
                    scored.save(folder, logger)
    experiment.print(*filter(None, [scored.mistakes]), scored.result)
    return scored.result


def _prepare(experiment: Experiment, split: Split, checkpoint: SavedCheckpoint) -> None:
    """Also refuses held-out images that the checkpoint was trained on, under whatever names."""
    data, saved = experiment.data, checkpoint.record.protocol
    if (state := checkpoint.content.get(type(data).__qualname__)) is not None:  # Lightning's key for a data module
        data.load_state_dict(state)
    if split == "test":
        with suggesting_download(experiment.parsed):
            data.use_checkpoint_classes(checkpoint.content["hyper_parameters"]["spec"], saved)
    experiment.prepare(STAGES[split], checkpoint)
    data.refuse_seen_images(split)
    if data.protocol().fingerprint != saved.fingerprint:
        experiment.print("Note: these images are not those of the checkpoint's run (other files, sources or size).")
        if state is None:
            experiment.print(
                "WARNING: this checkpoint does not list its training images, so it cannot be checked that the "
                "held-out ones are not among them."
            )


def _with_end_of_run(result: Result, run: RunFolder | None) -> Result:
    """best.ckpt does not know what came after it, such as a higher max_steps or a divergence. results.json does."""
    if run is None or (final := read_results(run)) is None:
        return replace(result, of_unfinished_run=run is not None)
    if final.step != result.step:
        return result
    config = replace(result.config, trainer=result.config.trainer | {"max_steps": final.config.max_steps})
    return replace(
        result,
        config=config,
        extensions=final.extensions,
        last_val_cross_entropy=final.last_val_cross_entropy,
        last_train_cross_entropy=final.last_train_cross_entropy,
    )


@dataclass
class Scored:
    result: Result
    evaluation: Evaluation
    mistakes: Mistakes | None  # for fixed classes

    def save(self, folder: RunFolder, logger: RunLogger | None) -> None:
        """Writes results.json last, since its presence says that the evaluation is finished."""
        if self.mistakes is not None:
            self.mistakes.write(folder, self.result.split, self.result.step, logger)
        if logger is not None:
            logger.save()
        write_results(folder, self.result, self.evaluation)


def score(experiment: Experiment, split: Split, record: RunRecord, step: int) -> Scored:
    """`record` and `step` say where the model's present weights come from."""
    trainer, model, data = experiment.trainer, experiment.model, experiment.data
    started = time.monotonic()
    (trainer.test if split == "test" else trainer.validate)(model, data, verbose=False)
    seconds, evaluation, device = time.monotonic() - started, model.evaluation, trainer.strategy.root_device
    answers = model.answers
    assert evaluation is not None
    if not math.isfinite(evaluation.cross_entropy):
        raise Diverged("The model's outputs are not finite, so it has no accuracy. Try --trainer.precision 32.")
    result = Result(
        accuracy=evaluation.accuracy.mean,
        ci95=evaluation.accuracy.ci95,
        interval=evaluation.accuracy.interval,
        n=evaluation.accuracy.n,
        unit=model.unit,
        split=split,
        chance=_chance(evaluation.scores),
        **{} if answers is None else _scores_of_classes(answers, model.calibration, data.group_unit),
        cross_entropy=evaluation.cross_entropy,
        last_val_cross_entropy=record.last_cross_entropy,
        last_train_cross_entropy=record.last_train_cross_entropy,
        transductive=model.transductive,
        query_dependence=model.dependence,
        step=step,
        val_accuracy=record.best_accuracy if step == record.best_step else None,
        initial_val_accuracy=record.initial_accuracy,
        protocol=replace(data.protocol(), pretraining_saw_test_classes=experiment.saw_test_classes),
        config=experiment.config.stored(),
        extensions=record.extensions,
        callbacks=record.callbacks,
        ranks=record.ranks or 1,
        pretrained_sha256=record.pretrained_sha256,
        versions={"mnorm": mnorm.__version__, "python": platform.python_version()}
        | {library: version(library) for library in LIBRARIES},
        hardware={
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "devices": trainer.world_size,
            "machine": platform.machine(),
            "cpu_cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
        },
        time={
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "training_seconds": round(record.seconds, 1),
            "evaluation_seconds": round(seconds, 1),
        },
        sources=_accuracy_by_source(evaluation, data.parts(split)),
        layers=describe_layers(model.to(device).eval(), data.evaluation_batches(split)),
    )
    if answers is None or answers.logits is None or not data.has_fixed_classes:
        return Scored(result, evaluation, None)
    best = answers.probabilities(model.calibration).max(1)
    columns = (answers.ids, answers.labels, best.indices, best.values)
    return Scored(result, evaluation, Mistakes(list(map(ImageResult, *(column.tolist() for column in columns))), data))


def _scores_of_classes(answers: Answers, calibration: Calibration | None, group_unit: str) -> dict[str, Any]:
    """The fields of `Result` that only fixed classes have."""
    probabilities = None if answers.logits is None else answers.probabilities(calibration)
    return {
        "balanced_accuracy": answers.balanced_accuracy,
        "balanced_interval": answers.balanced_interval,
        "balanced_above_chance": answers.balanced_above_chance,
        "macro_f1": answers.macro_f1,
        "auroc": None if probabilities is None else auroc(probabilities, answers.labels),
        "by_group": by_group(answers, probabilities, group_unit),
        "confidence": answers.confidence(calibration),
    }


def _chance(scores: Scores) -> float | None:
    """The accuracy of a guess in episodes, or of always naming the largest class."""
    if scores.labels is not None:
        return largest_share(scores.labels.tolist())
    return None if scores.ways is None else fmean(1 / ways for ways in scores.ways.tolist())


def _accuracy_by_source(evaluation: Evaluation, parts: dict[str, range]) -> dict[str, dict[str, Any]]:
    sources = {}
    for name, ids in parts.items():
        if shares := [correct / total for number, correct, total, _ in evaluation.rows if number in ids]:
            accuracy = student_interval(shares)
            sources[name] = {"accuracy": accuracy.mean, "ci95": accuracy.ci95, "n": accuracy.n, "first_id": ids.start}
    return sources
