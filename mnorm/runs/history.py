"""Keeps a run's record true across resumes: the weights that it began with, and the callbacks that it had."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from mnorm.backbones.pretrained import is_file
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import RunRecord, SavedCheckpoint
from mnorm.runs.experiment import Experiment
from mnorm.runs.resuming import record_for
from mnorm.runs.user_callbacks import names_of, refuse_misfits


def open_record(experiment: Experiment, checkpoint: SavedCheckpoint | None) -> RunRecord:
    """The record with which training starts or resumes."""
    config, step = experiment.config, checkpoint.step if checkpoint else 0
    is_extended = checkpoint is not None and checkpoint.record.config.max_steps != config.max_steps
    record = record_for(experiment, checkpoint)
    if checkpoint is None:
        record.pretrained_sha256 = pretrained_sha256(config)
    refuse_other_weights(config, record.pretrained_sha256)
    refuse_misfits([*experiment.callbacks, *experiment.model.configure_callbacks()], experiment.model, checkpoint)

    record.stop_requested = record.stop_requested and not is_extended
    last_step = config.trainer.get("min_steps", 0) if record.stop_requested else config.max_steps
    names = names_of(experiment.callbacks)
    if record.callbacks is None:  # a new run, or one from a release that did not record them
        record.callbacks = [_span(name, 0) for name in names]
    elif step < last_step:
        _record_changed_callbacks(experiment, record.callbacks, names, step)
    return record


def _span(name: str, step: int) -> dict[str, Any]:
    return {"name": name, "from_step": step, "until_step": None}


def _record_changed_callbacks(experiment: Experiment, spans: list[dict[str, Any]], names: list[str], step: int) -> None:
    running = {span["name"]: span for span in spans if span["until_step"] is None}
    for name, span in running.items():
        if name not in names:
            span["until_step"] = step
            experiment.print(f"Note: this run had the callback {name}, and resumes without it. Its result will say so.")
    spans += [_span(name, step) for name in names if name not in running]
    spans[:] = [span for span in spans if span["from_step"] != span["until_step"]]


def refuse_other_weights(config: Config, saved_sha256: str | None) -> None:
    """A run does not need its pretrained weights again, so a file that is gone is no obstacle."""
    if saved_sha256 is not None and pretrained_sha256(config) not in (None, saved_sha256):
        raise ConfigError(
            f"{config.model['pretrained']} holds other weights than this run began with. To continue the run, put "
            "the earlier file back or move this one away. For these weights, start a run in another folder."
        )


def pretrained_sha256(config: Config) -> str | None:
    """The hash of the file that `model.pretrained` names, if it names one that exists."""
    name = config.model.get("pretrained")
    if name is None or not is_file(name) or not (path := Path(name).expanduser()).is_file():
        return None
    status = path.stat()
    return _sha256(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=16)  # every cell of a sweep asks
def _sha256(path: Path, version_of_file: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
