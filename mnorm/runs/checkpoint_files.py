"""Reads and writes checkpoints, which hold only tensors and plain values."""

import hashlib
import io
import zipfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO
from torch import nn

from data_modules.protocol import Protocol
from data_modules.storage.decoding import Preprocessing
from mnorm.config.request import is_plain
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.migrations import CHECKPOINT_FORMAT_KEY, migrate_checkpoint
from mnorm.writing import atomic_write

RECORD_KEY = "mnorm_run"


@dataclass
class RunRecord:
    """What a checkpoint holds about its run, beside Lightning's own state.

    Attributes:
        config: The experiment, without the settings that belong to a machine.
        best_step: The step of best.ckpt, and `best_accuracy` its validation accuracy.
        validation_due: Whether the run was stopped in the middle of this step's validation.
        seconds: Time spent training, summed over resumes.
        extensions: For each increase of max_steps: the step at which it came, and the old and new value.
        origin: If this run's folder began with a checkpoint from elsewhere, that checkpoint's hash.
        stop_requested: Whether a callback has asked to end the training before max_steps.
        callbacks: The user's callbacks that may change the training, each with the steps for which it was there.
        pretrained_sha256: The hash of the file of weights that the run began with.
        initial_accuracy: From pretrained weights, the validation accuracy before the first update.
    """

    config: Config
    protocol: Protocol
    best_step: int | None = None
    best_accuracy: float | None = None
    validation_due: bool = False
    seconds: float = 0.0
    extensions: list[dict[str, int]] = field(default_factory=list)
    origin: str | None = None
    stop_requested: bool = False
    callbacks: list[dict[str, Any]] | None = None
    pretrained_sha256: str | None = None
    initial_accuracy: float | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunRecord":
        config, protocol = Config.from_dict(stored["config"]), Protocol.from_dict(stored["protocol"])
        return replace(cls(**stored), config=config, protocol=protocol)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"config": self.config.as_dict(), "protocol": self.protocol.as_dict()}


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
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise ConfigError(
            f"{path} is damaged, or holds more than tensors and plain values. Copy it again.{_without_a_copy(path)}"
        ) from error

    foreign = ConfigError(f"{path} was not written by `mnorm fit`. Give a checkpoint from a run folder.")
    if not isinstance(content, dict) or CHECKPOINT_FORMAT_KEY not in content:
        raise foreign
    try:
        content = migrate_checkpoint(content, path)
        record = RunRecord.from_dict(content[RECORD_KEY])
        spec = content["hyper_parameters"]["spec"]
        Preprocessing(**spec["preprocessing"])
        is_valid = (
            isinstance(content["state_dict"], dict)
            and isinstance(content["global_step"], int)
            and spec.keys() >= {"setting", "classes", "sources", "ways"}
            and is_plain(record.config.as_dict())
            and bool(record.config.norm and record.config.max_steps)
        )
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise foreign
    return SavedCheckpoint(path, content, record)


def _without_a_copy(damaged: Path) -> str:
    last, best = damaged.with_name("last.ckpt"), damaged.with_name("best.ckpt")
    if damaged == last and best.is_file():
        return " A run whose last.ckpt is deleted resumes from its best.ckpt."
    if damaged == best and last.is_file():
        return (
            f" If there is no copy, use {last}, which has the latest weights. To resume the run, delete best.ckpt: "
            "the best is then chosen from here on."
        )
    return " If there is no copy, delete it and train again."


def check_resumable(checkpoint: SavedCheckpoint) -> None:
    """A checkpoint that was stripped to its weights can still be tested and used."""
    if missing := {"optimizer_states", "lr_schedulers", "loops", "callbacks", "epoch"} - checkpoint.content.keys():
        raise ConfigError(
            f"{checkpoint.path} has no {', '.join(sorted(missing))}, so training cannot resume from it. Give a "
            "checkpoint as the run wrote it."
        )


def load_weights(model: nn.Module, checkpoint: SavedCheckpoint) -> None:
    try:
        model.load_state_dict(checkpoint.content["state_dict"])
    except RuntimeError as error:
        raise ConfigError(
            f"The weights in {checkpoint.path} do not fit the network for these settings. Keep the data.image_size "
            "and data.ways of its training, and the layers of any plug-in as they were."
        ) from error


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    atomic_write(path, buffer.getbuffer())


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer may copy across file systems, and silently ignores a PermissionError.

    Attributes:
        reserved: The files that callbacks may neither replace nor remove.
    """

    reserved: tuple[Path, ...] = ()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self._refuse_reserved(Path(path))
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path)).content

    def remove_checkpoint(self, path: Any) -> None:
        self._refuse_reserved(Path(path))
        super().remove_checkpoint(path)

    def is_reserved(self, path: Path) -> bool:
        # Some file systems ignore case.
        return any(str(path.resolve()).casefold() == str(own.resolve()).casefold() for own in self.reserved)

    def _refuse_reserved(self, path: Path) -> None:
        if self.is_reserved(path):
            raise ConfigError(f"A callback would replace {path}, which is the run's own. Give it another file name.")
