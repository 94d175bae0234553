"""Stamps a model's checkpoints with their format version, and loads them safely."""

from typing import Any, Self

import pytorch_lightning as pl

from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.errors import ConfigError
from mnorm.formats import CHECKPOINT_FORMAT, CHECKPOINT_FORMAT_KEY, check_format
from mnorm.norms.core.factory import UnknownNameError


class CheckpointedModule(pl.LightningModule):
    """A LightningModule whose checkpoints have mnorm's format."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_FORMAT_KEY] = CHECKPOINT_FORMAT

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format("The checkpoint", checkpoint.get(CHECKPOINT_FORMAT_KEY), CHECKPOINT_FORMAT)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Like Lightning's, but reads only tensors and plain values, and neither downloads nor imports anything.

        If the model was trained with your own norm or backbone, pass it again as `norm=` or `backbone=`.
        """
        kwargs.setdefault("weights_only", True)
        try:
            with weights_from_checkpoint():
                return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        except UnknownNameError as error:
            if error.argument in kwargs:  # the caller gave that name, not the checkpoint
                raise
            raise ConfigError(
                f"This checkpoint was trained with the {error.argument} {error.name}, which is not built in. Loading "
                f"a checkpoint never imports code, so import it yourself and pass it: "
                f"{cls.__name__}.load_from_checkpoint(path, {error.argument}=...)."
            ) from None
