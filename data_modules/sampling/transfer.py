"""Copies a batch to a GPU while the step before it is still running there."""

from functools import cache
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities import move_data_to_device


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_beside_compute(batch: Any, device: torch.device) -> Any:
    """The host runs ahead of the GPU, so a copy from pinned memory on a stream of its own overlaps earlier work."""
    compute, copy = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copy):
        moved = move_data_to_device(batch, device)
    compute.wait_stream(copy)
    # Or the next copy could reuse this memory while the step still reads it.
    apply_to_collection(moved, torch.Tensor, lambda tensor: tensor.record_stream(compute))
    return moved
