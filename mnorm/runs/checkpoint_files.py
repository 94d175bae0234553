"""Reads and writes checkpoints: tensors and plain values only, and never half a file."""

import hashlib
import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from mnorm.errors import ConfigError
from mnorm.formats import CHECKPOINT_FORMAT, CHECKPOINT_FORMAT_KEY, check_format
from mnorm.runs.folder import atomic_write

RECORD_KEY = "mnorm_run"


@dataclass
class RunRecord:
    """What a checkpoint holds about its run, beside Lightning's own state.

    Attributes:
        config: The experiment, without the settings that belong to a machine.
        protocol: The data module's `protocol()`.
        best_step: The step of best.ckpt, and `best_accuracy` its validation accuracy.
        validation_due: Whether the run was stopped in the middle of this step's validation.
        seconds: Time spent training, over all starts.
        extensions: For each raise of max_steps, the step at which it came and the old and new value.
        origin: The hash of the checkpoint from elsewhere with which this run's folder began, if any.
    """

    config: dict[str, Any]
    protocol: dict[str, Any]
    best_step: int | None = None
    best_accuracy: float | None = None
    validation_due: bool = False
    seconds: float = 0.0
    extensions: list[dict[str, int]] = field(default_factory=list)
    origin: str | None = None


@dataclass
class SavedCheckpoint:
    """A checkpoint that `mnorm fit` wrote, checked and in memory."""

    path: Path
    content: dict[str, Any]
    record: RunRecord

    @property
    def step(self) -> int:
        return int(self.content["global_step"])

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def read_checkpoint(path: Path) -> SavedCheckpoint:
    if not path.is_file():
        raise ConfigError(f"There is no checkpoint at {path}. Give a file, such as <run>/checkpoints/best.ckpt.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums that it wrote
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise ConfigError(
            f"{path} is damaged, or is no checkpoint of tensors and plain values. Copy it again. A run whose "
            "last.ckpt is deleted goes on from its best.ckpt."
        ) from error

    foreign = ConfigError(f"{path} was not written by `mnorm fit`. Give a checkpoint from a run folder.")
    if not isinstance(content, dict) or CHECKPOINT_FORMAT_KEY not in content:
        raise foreign
    check_format(path, content[CHECKPOINT_FORMAT_KEY], CHECKPOINT_FORMAT)
    try:
        record = RunRecord(**content[RECORD_KEY])
        parts = [
            record.protocol,
            content["state_dict"],
            *(record.config[k] for k in ("model", "data", "trainer")),
        ]
        is_whole = all(isinstance(part, dict) for part in parts) and isinstance(content["global_step"], int)
        # jsonargparse imports whatever a mapping's class_path names, so a setting must not be a mapping.
        settings = [record.config["model"] | {"norm_options": None}, record.config["model"]["norm_options"] or {}]
        settings += [record.config["data"], record.config["trainer"]]
        is_whole = is_whole and all(_is_plain(value) for section in settings for value in section.values())
    except (KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise foreign
    return SavedCheckpoint(path, content, record)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, str | int | float | None)


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    atomic_write(path, buffer.getbuffer())


class WholeCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer may copy across file systems, and passes over a PermissionError in silence."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)
