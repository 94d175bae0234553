"""A checkpoint to give to others: the model and its record, without the state of its training or any local path."""

import io
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch

from mnorm.algorithms.optimization import TRAINED_KEY
from mnorm.backbones.weights import is_local
from mnorm.runs.checkpoints import RECORD_KEY, read_checkpoint
from mnorm.runs.resuming import TRAINING_STATE
from mnorm.writing import write_output

SHARED_KEY = "mnorm_shared"
AVERAGING_STATE = {TRAINED_KEY, "current_model_state", "averaging_state"}  # ours, and that of Lightning's callback


def save_for_sharing(checkpoint: Path, output: Path) -> None:
    content = read_checkpoint(checkpoint).content
    shared = {key: value for key, value in content.items() if key not in TRAINING_STATE | AVERAGING_STATE}
    for key in (RECORD_KEY, "hyper_parameters"):
        shared[key] = _without_paths(shared[key])
    shared[RECORD_KEY]["protocol"].pop("skipped_images", None)  # a file's name may name a patient
    torch.save(shared | {SHARED_KEY: True}, buffer := io.BytesIO())
    write_output(output, buffer.getvalue())


def _without_paths(value: Any, key: str = "") -> Any:
    """Of each path, only its last part stays."""
    if isinstance(value, dict):
        return {name: _without_paths(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_paths(inner) for inner in value]
    if not isinstance(value, str):
        return value
    is_absolute = PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
    return PureWindowsPath(value).name if is_absolute or (key == "pretrained" and is_local(value)) else value
