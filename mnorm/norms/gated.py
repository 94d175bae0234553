"""The gated form of MetaNorm's hypernetworks: one small network for all of a layer's channels."""

import torch
from torch import Tensor, nn

from mnorm.norms.core.moments import Moments

VARIANCE_FLOOR = 0.01  # as a share of the stored variance. It keeps the logarithm of a flat map finite.
GATE_GAIN = 10  # under Adam the gates then learn ten times as fast as the weights beside them
LIMIT = 10  # on δ and s. Trained layers stay far inside it, and exp(2s) cannot overflow.


class GatedHypernetwork(nn.Module):
    """(δ, s) = gate·u + f(u), where u holds a sample's mean and log σ in all channels. Its output starts at zero.

    A gate of 1 normalizes its channel by the sample's own moments, as instance norm does, and a gate of 0 leaves
    it to f. So channels that carry style can be treated apart from those that carry content.
    """

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(2 * channels))
        self.first = nn.Linear(2 * channels, hidden)
        self.last = nn.Linear(hidden, 2 * channels)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, sample: Moments, stored: Moments) -> tuple[Tensor, ...]:
        """The moments of B samples, (B, C, 1, 1), and the stored ones, (1, C, 1, 1) -> δ and s, each (B, C, 1, 1)."""
        mean = (sample.mean - stored.mean) * stored.var.rsqrt()
        log_std = 0.5 * (sample.var / stored.var + VARIANCE_FLOOR).log()
        u = torch.cat([mean, log_std], 1).flatten(1)
        across = self.last(nn.functional.elu(self.first(u.to(self.gate.dtype))))
        output = torch.addcmul(across.to(u.dtype), self.gate, u, value=GATE_GAIN)
        return nn.functional.hardtanh(output, -LIMIT, LIMIT)[..., None, None].chunk(2, 1)
