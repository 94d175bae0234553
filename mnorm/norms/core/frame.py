"""The side channel between a converted network and its norm layers.

A stock backbone hands one tensor down. What else a layer must know, and what else it yields, travels in a
frame that belongs to one network and lives for one call.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from mnorm.norms.core.domains import Domains
from mnorm.norms.core.moments import Moments


class Role(enum.Enum):
    """Which of the network's four calls is running. A module's `training` flag never stands for this."""

    PLAIN = enum.auto()
    SUPPORT = enum.auto()
    QUERY = enum.auto()
    DOMAINS = enum.auto()


class Output(NamedTuple):
    """What `support`, `query` and `domains` return.

    Attributes:
        features: The backbone's output.
        kl: () the KL term, summed over layers. Zero for a norm that has none.
        layer_kl: Its parts, by layer name.
        moments: The task's moments, by layer name, for `query` to use.
        size: The number of images.
    """

    features: Tensor
    kl: Tensor
    layer_kl: dict[str, Tensor]
    moments: dict[str, Moments]
    size: int


@dataclass
class Frame:
    """One call of a network: what its layers read, then what they write."""

    role: Role
    support: Output | None = None
    domains: Domains | None = None
    with_kl: bool = False
    branch: int = 0  # in a plain call of a domain-specific norm: the source domain whose branch is running
    moments: dict[str, Moments] = field(default_factory=dict)
    layer_kl: dict[str, Tensor] = field(default_factory=dict)
    visits: dict[str, int] = field(default_factory=dict)


Observer = Callable[["Context", Tensor, Moments], None]


class Context:
    """One layer's view of the running call."""

    def __init__(self, frame: Frame, layer: str, observer: Observer | None = None) -> None:
        self.layer = layer
        self._observer = observer
        # A layer that runs twice in one call sees two different inputs, so each visit has its own entry.
        self.visit = frame.visits[layer] = frame.visits.get(layer, 0) + 1
        self._key = layer if self.visit == 1 else f"{layer}#{self.visit}"
        self._frame = frame
        self.role = frame.role
        self.with_kl = frame.with_kl
        self.branch = frame.branch

    @property
    def support(self) -> Moments:
        """In a query call: the moments that this layer kept in the support call."""
        support = self._frame.support
        if support is None or self._key not in support.moments:
            raise ValueError(f"No support moments for {self._key}: pass what this network's support() returned.")
        return support.moments[self._key]

    @property
    def support_size(self) -> int:
        """In a query call: the number of support images."""
        assert self._frame.support is not None
        return self._frame.support.size

    @property
    def domains(self) -> Domains:
        """In a domains or support call: the examples' domains."""
        assert self._frame.domains is not None
        return self._frame.domains

    def keep(self, moments: Moments) -> Moments:
        """Hands moments on to the query call, and returns them."""
        self._frame.moments[self._key] = moments
        return moments

    def add_kl(self, kl: Tensor) -> None:
        """Reports this layer's KL term, a scalar."""
        self._frame.layer_kl[self._key] = kl

    def show(self, activations: Tensor, moments: Moments) -> None:
        """Lets an observer, if there is one, see the moments that these activations are about to get."""
        if self._observer is not None:
            self._observer(self, activations, moments)


class Channel:
    """The slot for the running call's frame, shared by a network and its layers."""

    def __init__(self) -> None:
        self.frame: Frame | None = None
        self.observer: Observer | None = None

    def context(self, layer: str) -> Context:
        if self.frame is None:
            raise RuntimeError(
                f"The norm layer {layer!r} ran outside a call of its network. Call the network that "
                "mnorm.convert returned, not its backbone, and leave activation checkpointing off."
            )
        return Context(self.frame, layer, self.observer)
