"""Lets torch's `update_bn` refresh the running statistics of a converted network."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from mnorm.errors import ConfigError
from mnorm.norms.core.frame import FrameSlot


class RefreshHandle(_BatchNorm):
    """Stands for all of a network's norm layers before `update_bn`. It holds no state and never runs.

    `update_bn` looks for torch's batch norms, and sets their momentum to None while it passes over the data. The norm
    layers are not of that class, or `convert_sync_batchnorm` and the like would turn them back into batch norm.

    Args:
        refusal: If plain calls do not update this norm's statistics, the message that says so.
    """

    def __init__(self, frame_slot: FrameSlot, refusal: str | None) -> None:
        super().__init__(0, affine=False, track_running_stats=False)
        self.frame_slot = frame_slot
        self.refusal = refusal
        # Code that loops over batch norms expects tensors here. They are plain attributes, and so are never saved.
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            delattr(self, name)
            setattr(self, name, torch.zeros(0))

    def reset_running_stats(self) -> None:
        """Leaves the statistics, since the first batch replaces those of each layer that tracks any."""
        if refusal := getattr(self, "refusal", None):  # torch's constructor calls this too
            raise ConfigError(refusal)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)  # type: ignore[arg-type]
        if name == "momentum" and "frame_slot" in vars(self):
            self.frame_slot.counts_before_refresh = {} if value is None else None

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        """There is nothing to load, though torch's would ask for a count of batches."""

    def extra_repr(self) -> str:
        return ""
