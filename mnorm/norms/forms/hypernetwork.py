"""f_μ and f_σ of the paper's Tables 9 and 10."""

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError
from mnorm.norms.forms.base import zeroed
from mnorm.norms.operations import elu


class Hypernetwork(nn.Module):
    """Two hidden ELU layers, shared by the channels of a norm layer: (B, C, inputs) -> (B, C, 1). It starts at zero.

    Without `inputs`, the first call or a loaded state dict sets their number.
    """

    def __init__(self, hidden: int, inputs: int | None = None) -> None:
        super().__init__()
        self.first = nn.LazyLinear(hidden) if inputs is None else nn.Linear(inputs, hidden)
        self.second = nn.Linear(hidden, hidden)
        self.last: nn.Linear = zeroed(nn.Linear(hidden, 1))

    def give_an_output_for_each_input(self) -> None:
        weight = self.second.weight
        self.last = nn.LazyLinear(0, device=weight.device, dtype=weight.dtype)

    def forward(self, inputs: Tensor, input_scale: float = 1.0) -> Tensor:
        self._take_size(inputs.shape[-1])
        # Scaling the weight is cheaper than scaling the inputs.
        weight = self.first.weight if input_scale == 1 else input_scale * self.first.weight
        hidden = elu(nn.functional.linear(inputs.to(weight.dtype).contiguous(), weight, self.first.bias))
        hidden = elu(self.second(hidden))
        return self.last(hidden).to(inputs.dtype)

    def _take_size(self, inputs: int) -> None:
        if isinstance(self.first.weight, nn.UninitializedParameter):
            with torch.inference_mode(False), torch.no_grad():  # weights made in inference mode cannot be trained
                hidden = self.first(self.second.weight.new_zeros(1, inputs))
                if isinstance(self.last, nn.LazyLinear):
                    self.last.out_features = inputs
                    self.last(hidden)
                    zeroed(self.last)
        if inputs != self.first.weight.shape[1]:
            raise ConfigError(
                "metanorm_direct is tied to the image size of its first input. Keep that size, or use metanorm."
            )
