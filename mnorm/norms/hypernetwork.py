"""MetaNorm's inference functions f_μ and f_σ (Du et al., ICLR 2021, Tables 9 and 10)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mnorm.norms.core.moments import at_least_float32

LOG2_E = math.log2(math.e)


class Hypernetwork(nn.Module):
    """Two hidden ELU layers, shared by the channels of a layer. Its output starts at zero.

    Sizes that are None both become that of the first input, or of a loaded state.
    """

    def __init__(self, inputs: int | None, hidden: int, outputs: int | None) -> None:
        super().__init__()
        self.first = nn.LazyLinear(hidden) if inputs is None else nn.Linear(inputs, hidden)
        self.second = nn.Linear(hidden, hidden)
        self.last = nn.LazyLinear(0) if outputs is None else nn.Linear(hidden, outputs)
        if outputs is not None:
            self._start_at_zero()

    @property
    def inputs(self) -> int | None:
        return None if isinstance(self.first.weight, nn.UninitializedParameter) else self.first.weight.shape[1]

    def _start_at_zero(self) -> None:
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def _take_size(self, size: int) -> None:
        self.last.out_features = size
        with torch.inference_mode(False), torch.no_grad():  # or the new weights could never be trained
            self.last(self.first(self.second.weight.new_zeros(1, size)))
            self._start_at_zero()

    def forward(self, maps: Tensor, per_example: bool) -> Tensor:
        """(B, C, inputs) -> (B, C, outputs), or its mean over the examples, (1, C, outputs)."""
        if self.inputs is None:
            self._take_size(maps.shape[-1])
        hidden = elu(self.second(elu(self.first(maps.to(self.first.weight.dtype).contiguous()))))
        if not per_example:
            hidden = hidden.mean(0, keepdim=True)  # the last layer is linear, so the mean may come first
        return self.last(hidden).to(maps.dtype)


def elu(values: Tensor) -> Tensor:
    """On a CPU, torch's ELU takes longer than all of a ResNet's convolutions, for its use of expm1. exp2 is quick."""
    if values.is_cpu and not torch.compiler.is_compiling():
        return _EluThroughExp.apply(values)
    return nn.functional.elu(values)


class _EluThroughExp(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        negative = at_least_float32(values.clamp(max=0))  # in bfloat16, exp(x) − 1 would lose every small x
        return negative.mul_(LOG2_E).exp2_().sub_(1).to(values.dtype).clamp_min_(values)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *context.saved_tensors)
