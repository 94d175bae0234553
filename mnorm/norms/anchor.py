"""The anchor: the moments that MetaNorm starts from, and in whose units its hypernetworks work.

A pretrained layer's anchor is its running moments, which stay frozen. Everything else here serves layers that are
trained from scratch, which have to find their running moments as they go.
"""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor, nn

from mnorm.errors import check_choice
from mnorm.norms.base import Norm
from mnorm.norms.context import Context, Role
from mnorm.norms.moments import Moments, batch_moments
from mnorm.norms.scratch import complete_from_scratch, register_from_scratch

Scope = Literal["support", "example"]


@dataclass
class Anchor:
    """The rules for one layer's running moments. The tensors stay on the layer, under the names that torch gives them.

    Attributes:
        from_scratch: Whether the running moments had seen no data when the layer was converted.
        follows_support_sets: Whether support sets update the running moments of such a layer.
        has_inner_loop: Whether the algorithm takes gradient steps at test too, as MAML does.
        has_tracked: Whether the running moments have been updated at all.
    """

    from_scratch: bool
    follows_support_sets: bool = False
    has_inner_loop: bool = False
    has_tracked: bool = False

    def is_the_batch(self, layer: Norm) -> bool:
        """From scratch, running moments lag behind the weights. So training takes the batch's, as batch norm does.

        MAML is the exception: inner steps that were learned under the batch's moments fail under the running ones.
        """
        return layer.training and self.from_scratch and (layer.is_refreshing or not self.has_inner_loop)

    def of_examples(self, layer: Norm, activations: Tensor, context: Context) -> Moments:
        """The anchor where each example is normalized alone, with ε: (1, C, 1, 1)."""
        if not (layer.training and self.from_scratch):
            return layer.stored_with_eps()
        self.has_tracked = True
        if self.is_the_batch(layer):
            return layer.track(activations, context.require_call().domains).widen(layer.eps)  # over all ranks
        running = layer.stored_with_eps()
        layer.track(activations.detach())
        return running

    def track_support_set(self, layer: Norm, activations: Tensor, sample: Moments | None) -> None:
        """`sample` are the set's own moments. A form that follows support sets always has them."""
        if sample is not None and self.follows_support_sets and layer.training and self.from_scratch:
            layer.update_statistics(sample, count=activations.numel() // activations.shape[1])
            self.has_tracked = True


class AnchoredNorm(Norm):
    """`metabn` in a task and `frozen` otherwise, or from scratch `cbn`. MetaNorm starts as this, and corrects it.

    It also takes the place of the layers that the option `layers` leaves out.

    Args:
        scope: With `example`, it is `frozen` in a task too.
    """

    moments_hold_eps = True
    spans_ranks = True
    from_scratch: Tensor

    def __init__(self, batch_norm: nn.BatchNorm2d, scope: Scope, follows_support_sets: bool = False) -> None:
        super().__init__(batch_norm)
        check_choice("The norm option scope", scope, get_args(Scope))
        self.scope = scope
        self.anchor = Anchor(register_from_scratch(self), follows_support_sets)

    @property
    def tracks_statistics(self) -> bool:  # type: ignore[override]
        return self.anchor.from_scratch

    @property
    def adapts(self) -> bool:
        return self.scope == "support"

    def uses_support(self, context: Context) -> bool:
        return self.adapts and context.role in (Role.SUPPORT, Role.QUERY)

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if not self.uses_support(context):
            return self.anchor.of_examples(self, activations, context)
        if context.role is Role.QUERY:
            return context.support
        sample = batch_moments(activations)
        self.anchor.track_support_set(self, activations, sample)
        return context.keep(sample.widen(self.eps))

    def options_of_other_layers(self) -> dict[str, Any]:
        return {"scope": self.scope, "follows_support_sets": self.anchor.follows_support_sets}

    def prepare_for_inner_loop(self) -> None:
        self.anchor.has_inner_loop = True

    def is_channelwise(self) -> bool:
        return self.scope == "support" and not self.anchor.follows_support_sets

    def takes_packed_tasks(self) -> bool:
        return self.scope == "support"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        complete_from_scratch(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.anchor.from_scratch = bool(self.from_scratch)
        self.anchor.has_tracked = bool(self.num_batches_tracked)
        self.attach_handle()
