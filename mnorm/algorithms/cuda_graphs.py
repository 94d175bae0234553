"""Replays a step's kernels as CUDA graphs. On a GPU, launching them one by one takes longer than running them.

A graph reads and writes fixed addresses, and its next replay overwrites its outputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch


@functools.cache
def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled. Its shapes and Python values must be the same at each step. A CPU only fuses it."""
    return torch.compile(function, mode="reduce-overhead", dynamic=False)


class KeepGraphsValid(pl.Callback):
    """Marks where a graph's outputs may be overwritten, and keeps the model's buffers at their addresses.

    A compiled norm replaces its buffers, since its backward pass may read the old ones. Afterwards the new values
    go back into the old tensors.
    """

    def on_train_batch_start(self, trainer: pl.Trainer, model: Any, batch: Any, index: int) -> None:
        if not model.cuda_graphs:
            return
        if index % trainer.accumulate_grad_batches == 0:  # accumulated gradients are outputs too
            torch.compiler.cudagraph_mark_step_begin()
        self._buffers = [(layer, *named) for layer in model.modules() for named in layer.named_buffers(recurse=False)]

    def on_after_backward(self, trainer: pl.Trainer, model: Any) -> None:
        for layer, name, buffer in self._buffers if model.cuda_graphs else ():
            if (new := getattr(layer, name)) is not buffer:
                setattr(layer, name, buffer.copy_(new))
