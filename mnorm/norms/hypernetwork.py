"""MetaNorm's inference functions f_μ and f_σ (Du et al., ICLR 2021, Tables 9 and 10)."""

import torch
from torch import Tensor, nn

from mnorm.norms.core.operations import elu


class Hypernetwork(nn.Module):
    """Two hidden ELU layers, shared by the channels of a layer. Its output starts at zero.

    If `inputs` and `outputs` are None, both are set by the first input, or by a loaded state dict.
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

    def _materialize(self, size: int) -> None:
        self.last.out_features = size
        with torch.inference_mode(False), torch.no_grad():  # weights made in inference mode cannot be trained
            self.last(self.first(self.second.weight.new_zeros(1, size)))
            self._start_at_zero()

    def forward(self, maps: Tensor, per_example: bool) -> Tensor:
        """(B, C, inputs) -> (B, C, outputs), or its mean over the examples, (1, C, outputs)."""
        if self.inputs is None:
            self._materialize(maps.shape[-1])
        hidden = elu(self.second(elu(self.first(maps.to(self.first.weight.dtype).contiguous()))))
        if not per_example:
            hidden = hidden.mean(0, keepdim=True)  # the last layer is linear, so the mean may come first
        return self.last(hidden).to(maps.dtype)
