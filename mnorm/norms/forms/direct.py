"""The paper's form, `metanorm_direct`: f_μ and f_σ read a channel's flattened map, and give its μ and σ."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mnorm.norms.anchor import AnchoredNorm
from mnorm.norms.domains import Domains
from mnorm.norms.forms.base import Form, Inferred
from mnorm.norms.forms.hypernetwork import Hypernetwork
from mnorm.norms.moments import Moments
from mnorm.norms.operations import squared_distance

SIGMA_FLOOR = 0.1
# Under Adam, a layer with n inputs moves its output n times as fast as a weight. These two constants change nothing
# of what f_μ and f_σ can compute, but let them learn at the same rate as the rest of the network.
FULL_SPEED_INPUTS = 16
OUTPUT_SCALE = 0.1


class DirectForm(Form):
    """The maps are read in units of the anchor, so that a pretrained network starts as itself."""

    is_channelwise = True
    sums_kl = True
    per_position = False

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__(channels, hidden)
        self.f_mu, self.f_sigma = Hypernetwork(hidden), Hypernetwork(hidden)

    def infer_from_set(self, layer: AnchoredNorm, activations: Tensor) -> Inferred:
        def mean_over_set(values: Tensor) -> Tensor:
            return values.mean(0, keepdim=True)

        return Inferred(self._infer(activations, layer.stored_with_eps(), mean_over_set))

    def infer_from_each(self, layer: AnchoredNorm, activations: Tensor, anchor: Moments) -> Inferred:
        return Inferred(self._infer(activations, anchor, mean_over_set=lambda of_one_example: of_one_example))

    def infer_from_domains(self, activations: Tensor, anchor: Moments, each: Moments, domains: Domains) -> Moments:
        """μ_S and σ_S of Algorithm 2, where S is each example's domain in the batch."""
        if self.per_position:
            return super().infer_from_domains(activations, anchor, each, domains)

        def mean_over_domain(values: Tensor) -> Tensor:
            return domains.means(values)[domains.ids]

        return self._infer(activations, anchor, mean_over_domain, mu_of_each=_in_units(each.mean, anchor))

    def _infer(
        self,
        activations: Tensor,
        anchor: Moments,
        mean_over_set: Callable[[Tensor], Tensor],
        mu_of_each: Tensor | None = None,
    ) -> Moments:
        """`mu_of_each` is f_μ(a), if that is known already."""
        a = _in_units(activations, anchor)  # (B, C, H·W)
        if mu_of_each is None:
            mu_of_each = self._call(self.f_mu, a)
        mu = mean_over_set(mu_of_each)  # Eq. 6
        sigma = _positive(mean_over_set(self._call(self.f_sigma, squared_distance(a, mu))))  # Eq. 7

        size = activations.shape[2:] if self.per_position else (1, 1)
        mu, sigma = mu.unflatten(2, size), sigma.unflatten(2, size)
        return Moments(anchor.mean + anchor.var.sqrt() * mu, anchor.var * sigma.square())

    def _call(self, f: Hypernetwork, maps: Tensor) -> Tensor:
        if self.per_position:
            return f(maps)
        return OUTPUT_SCALE * f(maps, input_scale=min(math.sqrt(FULL_SPEED_INPUTS / maps.shape[-1]), 1))

    def infer_per_position(self) -> None:
        """Takes the other reading of the paper."""
        self.per_position, self.sums_kl = True, False
        for f in (self.f_mu, self.f_sigma):
            f.give_an_output_for_each_input()

    def prepare_to_load(self, layer: AnchoredNorm, state_dict: dict[str, Any], prefix: str) -> None:
        """Weights keep the reading that they were trained with."""
        if state_dict.pop(f"{prefix}per_position", False) and not self.per_position:
            self.infer_per_position()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.per_position:
            destination[f"{prefix}per_position"] = self.f_mu.second.weight.new_ones(())


def _in_units(values: Tensor, anchor: Moments) -> Tensor:
    """(B, C, H, W) -> (B, C, H·W)."""
    scale = anchor.var.rsqrt()
    return torch.addcmul(-anchor.mean * scale, values, scale).flatten(2).contiguous()  # as f_μ and f_σ read it


def _positive(output: Tensor) -> Tensor:
    """σ from f_σ's output. It is 1 where that is 0, and never below `SIGMA_FLOOR`."""
    return SIGMA_FLOOR + (1 - SIGMA_FLOOR) * softplus(output) / math.log(2)
