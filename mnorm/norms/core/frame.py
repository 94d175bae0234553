"""Passes information between a converted network and its norm layers.

An ordinary backbone passes only activations from layer to layer. Everything else that a norm reads (its role, the
support set's moments) or writes (moments, KL terms) goes through a frame, which lasts for one call of one network.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from mnorm.norms.core.domains import Domains
from mnorm.norms.core.moments import Moments


class Role(enum.Enum):
    """Which of the network's four calls is running. It is independent of a module's `training` flag."""

    PLAIN = enum.auto()
    SUPPORT = enum.auto()
    QUERY = enum.auto()
    DOMAINS = enum.auto()


class Output(NamedTuple):
    """What `support`, `query` and `domains` return.

    Attributes:
        features: The backbone's output.
        kl: () the KL term, summed over layers. Zero for a norm that has none.
        layer_kl: The KL term of each layer, by layer name.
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
    """The state of one call of a network. Layers read the first five fields, and write the last three."""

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
    """One layer's view of the current frame. `Norm.moments` receives it."""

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
        """Saves moments for the query call, which reads them as `support`. Returns them unchanged."""
        self._frame.moments[self._key] = moments
        return moments

    def add_kl(self, kl: Tensor) -> None:
        """Adds a scalar to this layer's KL term."""
        terms = self._frame.layer_kl
        terms[self._key] = terms[self._key] + kl if self._key in terms else kl

    def show(self, activations: Tensor, moments: Moments) -> None:
        """Passes the activations and their moments to the network's observer, if it has one."""
        if self._observer is not None:
            self._observer(self, activations, moments)


class FrameSlot:
    """Holds the frame of the current call. A network and its norm layers share one slot."""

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
