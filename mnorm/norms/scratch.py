"""Whether a layer is trained from scratch. Running moments that are still (0, 1) have seen no data.

Training moves them, so the answer is saved in a buffer, `from_scratch`. It is a float, since weights get averaged.
"""

from typing import Any

import torch
from torch import Tensor

from mnorm.norms.base import Norm


def register_from_scratch(layer: Norm) -> bool:
    """Adds the buffer, and returns its value. A layer keeps that too, which spares it a read from the device."""
    is_from_scratch = _have_seen_no_data(layer.running_mean, layer.running_var)
    layer.register_buffer("from_scratch", torch.tensor(float(is_from_scratch)))
    return is_from_scratch


def complete_from_scratch(state_dict: dict[str, Any], prefix: str) -> None:
    """Adds the buffer to the state of a plain batch norm, in place."""
    mean, var = state_dict.get(f"{prefix}running_mean"), state_dict.get(f"{prefix}running_var")
    if mean is not None and var is not None:
        state_dict.setdefault(f"{prefix}from_scratch", var.new_tensor(float(_have_seen_no_data(mean, var))))


def _have_seen_no_data(mean: Tensor, var: Tensor) -> bool:
    return bool((mean == 0).all() and (var == 1).all())
