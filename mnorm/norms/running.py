"""The base class of the norms that build on either `frozen` or `cbn`."""

from typing import Any, Literal

from torch import Tensor, nn

from mnorm.errors import check_choice
from mnorm.norms.core.base import Norm
from mnorm.norms.core.frame import Context
from mnorm.norms.core.moments import Moments

Base = Literal["frozen", "cbn"]


class RunningNorm(Norm):
    """The moments of `frozen` or `cbn`, for a subclass to build on. At test both are the running moments.

    Args:
        base: In training, `frozen` keeps pretrained running moments, and `cbn` takes the batch's. Running moments
            that are still (0, 1) have seen no data, so such a layer always trains as `cbn`.
    """

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen") -> None:
        super().__init__(batch_norm)
        check_choice("The norm option base", base, ("frozen", "cbn"))
        self.base = base
        self.from_scratch = self._has_seen_no_data()  # a bool, so that no step reads from the device

    @property
    def tracks_statistics(self) -> bool:  # type: ignore[override]
        return self.base == "cbn" or self.from_scratch

    @property
    def uses_batch(self) -> bool:
        """Whether the base moments are now the batch's."""
        return self.training and self.tracks_statistics

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return self.track(activations) if self.uses_batch else self.stored_moments()

    def _has_seen_no_data(self) -> bool:
        return bool((self.running_mean == 0).all() and (self.running_var == 1).all())

    # A resumed layer must know whether it began from scratch, and its state dict must keep BatchNorm2d's keys.
    # So a layer that falls back to `cbn` saves its count of n batches as −1 − n.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.from_scratch and self.base == "frozen":
            destination[f"{prefix}num_batches_tracked"] = -1 - self.num_batches_tracked

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self.num_batches_tracked < 0:
            self.from_scratch, self.num_batches_tracked = True, -1 - self.num_batches_tracked
        elif f"{prefix}running_mean" in state_dict:
            self.from_scratch = self._has_seen_no_data()
