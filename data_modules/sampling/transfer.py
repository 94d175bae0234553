"""Copies a batch to a GPU while the previous step is still running."""

from functools import cache
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities import move_data_to_device


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_beside_compute(batch: Any, device: torch.device) -> Any:
    """Copies from pinned memory on a separate CUDA stream, so that the copy overlaps the work already queued."""
    compute, copy = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copy):
        moved = move_data_to_device(batch, device)
    compute.wait_stream(copy)
    # Without this, the next copy could reuse this memory while the step still reads it.
    apply_to_collection(moved, torch.Tensor, lambda tensor: tensor.record_stream(compute))
    return moved
