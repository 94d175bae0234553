"""The form of `metanorm`: the paper's hypernetworks read a pooled map, and give a bounded correction to the anchor."""

from typing import Any

from torch import Tensor

from mnorm.errors import ConfigError
from mnorm.norms.anchor import AnchoredNorm
from mnorm.norms.forms.base import Form, Inferred, corrected
from mnorm.norms.forms.hypernetwork import Hypernetwork
from mnorm.norms.moments import Moments
from mnorm.norms.operations import GRID, cell_means

LOG_FLOOR = 0.1  # keeps the logarithm of a flat cell finite


class PooledForm(Form):
    """A set's anchor is its own batch moments, as in `metabn`."""

    is_channelwise = True
    _was_trained_on_tasks = False

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__(channels, hidden)
        self.f_mu, self.f_sigma = Hypernetwork(hidden, GRID * GRID), Hypernetwork(hidden, GRID * GRID)

    def infer_from_set(self, layer: AnchoredNorm, activations: Tensor) -> Inferred:
        self._was_trained_on_tasks |= layer.training and layer.anchor.from_scratch
        # One pass over the activations gives both the cells and the anchor. The offset μ₀ − centre is zero up to
        # rounding, and is kept because it carries μ₀'s gradient.
        centre = activations.detach().mean((0, 2, 3), keepdim=True)
        cells = cell_means(activations, centre)
        offset = cells.whole_first.mean(0, keepdim=True)
        var = (cells.whole_second.mean(0, keepdim=True) - offset.square()).clamp(min=0)
        anchor = Moments(centre + offset[..., None], var[..., None]).widen(layer.eps)
        return Inferred(self._infer(anchor, *cells.shifted(offset), is_one_set=True))

    def infer_from_each(self, layer: AnchoredNorm, activations: Tensor, anchor: Moments) -> Inferred:
        if self._was_trained_on_tasks and not layer.anchor.has_tracked:
            raise ConfigError(
                "This metanorm network was trained from scratch on tasks alone, so it has no running statistics with "
                "which to normalize single images. Call support = net.support(images), then "
                "net.query(images, support), or train it with the norm option scope='example'."
            )
        centre = anchor.mean.detach()
        cells = cell_means(activations, centre)
        centred, squared = cells.first, cells.second
        if anchor.mean.requires_grad:
            centred, squared = cells.shifted((anchor.mean - centre)[..., 0])
        return Inferred(self._infer(anchor, centred, squared, is_one_set=False))

    def _infer(self, anchor: Moments, centred: Tensor, squared: Tensor, is_one_set: bool) -> Moments:
        """From a − μ₀ and its square, each averaged within the cells: (B, C, GRID²)."""

        def mean_over_set(values: Tensor) -> Tensor:
            return values.mean(0, keepdim=True) if is_one_set else values

        var = anchor.var.squeeze(-1)
        z, z_squared = centred * var.rsqrt(), squared / var
        delta = mean_over_set(self.f_mu(z)).tanh()  # Eq. 6
        spread = (z_squared - delta * (2 * z - delta)).clamp(min=0)  # the cells' means of (z − δ)²
        s = mean_over_set(self.f_sigma((spread + LOG_FLOOR).log())).tanh()  # Eq. 7
        return corrected(anchor, delta[..., None], s[..., None])

    def prepare_to_load(self, layer: AnchoredNorm, state_dict: dict[str, Any], prefix: str) -> None:
        last_weight = state_dict.get(f"{prefix}f_mu.last.weight")
        if last_weight is not None:
            self._was_trained_on_tasks = layer.anchor.from_scratch and bool(last_weight.any())  # it starts at zero
