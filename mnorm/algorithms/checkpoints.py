"""Stamps a model's checkpoints with their format version, and loads them safely."""

from typing import Any, Self

import pytorch_lightning as pl
import torch
from torch import nn

from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.errors import ConfigError
from mnorm.formats import CHECKPOINT_FORMAT, CHECKPOINT_FORMAT_KEY, check_format
from mnorm.norms import Norm, NormalizedNetwork
from mnorm.norms.core.batch_norms import is_batch_norm
from mnorm.norms.core.factory import UnknownNameError

ALL_KINDS_CONVERTED = "all_batch_norms_converted"  # a key of the state dict, if the backbone has other kinds too


class CheckpointedModule(pl.LightningModule):
    """A LightningModule whose checkpoints have mnorm's format."""

    network: NormalizedNetwork

    def _keep_other_batch_norms(self, original: nn.Module) -> None:
        """Version 0.1.0 converted only BatchNorm2d. Keeps the other kinds, to put them back for its checkpoints."""
        converted = dict(self.network.backbone.named_modules(remove_duplicate=False))
        self._other_batch_norms = {
            name: layer
            for name, layer in original.named_modules(remove_duplicate=False)
            if is_batch_norm(layer) and not isinstance(layer, nn.BatchNorm2d) and isinstance(converted.get(name), Norm)
        }
        if self._other_batch_norms:
            self.register_buffer(ALL_KINDS_CONVERTED, torch.ones(()))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        has_network = any(key.startswith(f"{prefix}network.") for key in state_dict)
        if has_network and hasattr(self, ALL_KINDS_CONVERTED) and prefix + ALL_KINDS_CONVERTED not in state_dict:
            delattr(self, ALL_KINDS_CONVERTED)
            for name, layer in self._other_batch_norms.items():
                norm: Any = self.network.backbone.get_submodule(name)
                self.network.backbone.set_submodule(name, layer.to(norm.running_var).train(norm.training))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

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
