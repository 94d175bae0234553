"""The fast path of `elu` in core/operations.py."""

import math
from typing import Any

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)


def elu(values: Tensor) -> Tensor | None:
    """On a CPU, torch's ELU uses expm1, and takes longer than all of a ResNet's convolutions. This one uses exp2."""
    return _EluThroughExp.apply(values) if values.is_cpu and not torch.compiler.is_compiling() else None


class _EluThroughExp(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        # In bfloat16, exp(x) − 1 would round every small x to zero.
        negative = values.clamp(max=0).to(torch.promote_types(values.dtype, torch.float32))
        return negative.mul_(LOG2_E).exp2_().sub_(1).to(values.dtype).clamp_min_(values)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *context.saved_tensors)
