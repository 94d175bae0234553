"""The form of `metanorm_gated`: one hypernetwork reads the moments of all channels, and corrects the anchor."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, hardtanh

from mnorm.norms.anchor import AnchoredNorm
from mnorm.norms.forms.base import Form, Inferred, corrected, zeroed
from mnorm.norms.moments import Moments, batch_moments, instance_moments, per_channel

VARIANCE_FLOOR = 0.01  # keeps the logarithm of a flat map finite. It is a share of the running variance
GATE_GAIN = 10  # under Adam the gates then learn ten times as fast as the weights beside them
CORRECTION_LIMIT = 10  # on δ and s. Trained layers stay far inside it, and exp(2s) cannot overflow


class GatedForm(Form):
    """(δ, s) = gate·u + f(u), where u holds a sample's mean and log σ in all channels. Both start at zero.

    A gate of 1 normalizes its channel by the sample's own moments, as instance norm does, and a gate of 0 leaves
    it to f. So channels that carry style can be treated apart from those that carry content.
    """

    needs_running_moments_in_tasks = True

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__(channels, hidden)
        self.gate = nn.Parameter(torch.zeros(2 * channels))
        self.first = nn.Linear(2 * channels, hidden)
        self.last = zeroed(nn.Linear(hidden, 2 * channels))

    def infer_from_set(self, layer: AnchoredNorm, activations: Tensor) -> Inferred:
        sample = batch_moments(activations)
        delta, s = self._correction(layer.stop_gradient(sample), unit=layer.stored_with_eps())
        return Inferred(corrected(sample.widen(layer.eps), delta, s), sample)

    def infer_from_each(self, layer: AnchoredNorm, activations: Tensor, anchor: Moments) -> Inferred:
        instance = layer.stop_gradient(instance_moments(activations.detach()))
        delta, s = self._correction(instance, unit=layer.stop_gradient(anchor))
        return Inferred(corrected(anchor, delta, s), instance)

    def as_p(self, layer: AnchoredNorm, sample: Moments) -> Moments:
        """With the floor of u, so that a flat channel cannot rule the KL."""
        mean, var = sample.widen(layer.eps)
        return Moments(mean, var.add(per_channel(layer.running_var), alpha=VARIANCE_FLOOR))

    def _correction(self, sample: Moments, unit: Moments) -> tuple[Tensor, Tensor]:
        """The moments of B samples, (B, C, 1, 1), and their unit, (1, C, 1, 1) -> δ and s, each (B, C, 1, 1).

        T tasks that are packed into T·C channels count as T samples.
        """
        u = in_units(sample, unit, channels=len(self.gate) // 2)
        across_channels = self.last(elu(self.first(u.to(self.gate.dtype)))).to(u.dtype)
        delta, s = as_correction(torch.addcmul(across_channels, self.gate, u, value=GATE_GAIN))
        return delta.reshape(sample.mean.shape), s.reshape(sample.mean.shape)


def in_units(sample: Moments, unit: Moments, channels: int) -> Tensor:
    """u: (μ − μ₀)/σ₀ of all channels, then log(σ/σ₀). (B, C, 1, 1) -> (B, 2C)."""
    mean = (sample.mean - unit.mean) * unit.var.rsqrt()
    log_std = 0.5 * (sample.var / unit.var + VARIANCE_FLOOR).log()
    return torch.cat([mean.reshape(-1, channels), log_std.reshape(-1, channels)], dim=1)


def as_correction(values: Tensor) -> tuple[Tensor, ...]:
    """(B, 2C) -> δ and s, each (B, C, 1, 1)."""
    return hardtanh(values, -CORRECTION_LIMIT, CORRECTION_LIMIT)[..., None, None].chunk(2, dim=1)
