"""What a form must answer, and the parts that several forms share."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from mnorm.norms.anchor import AnchoredNorm
from mnorm.norms.context import Context
from mnorm.norms.domains import Domains
from mnorm.norms.moments import Moments


class Inferred(NamedTuple):
    """The inferred moments, with ε. `sample` are the input's plain moments, if the form computed them on its way."""

    moments: Moments
    sample: Moments | None = None


class Form(nn.Module):
    """The hypernetworks of one layer. Activations are (B, C, H, W)."""

    is_channelwise: ClassVar[bool] = False
    """Whether it treats each channel alike and apart."""
    needs_running_moments_in_tasks: ClassVar[bool] = False
    """Whether it reads a support set in units of the running moments."""
    sums_kl = False
    """Whether its KL is a sum over channels and examples. Otherwise it is a mean."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()

    def infer_from_set(self, layer: AnchoredNorm, activations: Tensor) -> Inferred:
        """Eq. 6 and 7: one μ and σ for the whole set, (1, C, 1, 1)."""
        raise NotImplementedError

    def infer_from_each(self, layer: AnchoredNorm, activations: Tensor, anchor: Moments) -> Inferred:
        """Eq. 6 and 7 for each example alone: (B, C, 1, 1)."""
        raise NotImplementedError

    def infer_from_domains(self, activations: Tensor, anchor: Moments, each: Moments, domains: Domains) -> Moments:
        """p of Eq. 9 for each example: by default, the mean of what was inferred from the others of its domain."""
        return Moments(domains.mean_of_rest(each.mean), domains.mean_of_rest(each.var))

    def as_p(self, layer: AnchoredNorm, sample: Moments) -> Moments:
        """Sample moments as the p of the KL term, whose variance must be positive."""
        return sample.widen(layer.eps)

    def observe(self, layer: AnchoredNorm, activations: Tensor, anchor: Moments, context: Context) -> None:
        """Called for each batch that has no support set, before anything is inferred from it."""

    def prepare_to_load(self, layer: AnchoredNorm, state_dict: dict[str, Any], prefix: str) -> None:
        """Called before the form's weights are loaded from under `prefix`."""


def corrected(anchor: Moments, delta: Tensor, s: Tensor) -> Moments:
    """μ = μ₀ + σ₀·δ and σ = σ₀·exp(s)."""
    mean = anchor.mean.addcmul(anchor.var.sqrt(), delta)
    return Moments(mean, anchor.var * (2 * s).exp())


def zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
