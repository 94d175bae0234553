"""Passes information between a converted network and its norm layers.

An ordinary backbone passes only activations from layer to layer. Everything else that a norm reads (its role, the
support set's moments) or writes (moments, KL terms) goes through a `CallState`, which lasts for one call of a network.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnorm.errors import ConfigError
from mnorm.norms.domains import Domains
from mnorm.norms.moments import Moments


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

    features: Any
    kl: Tensor
    layer_kl: dict[str, Tensor]
    moments: dict[str, Moments]
    size: int


JointKL = Callable[[list[Any], Domains], list[Tensor]]


@dataclass
class CallState:
    """The state of one call of a network. Layers write `moments` and the fields after it."""

    role: Role
    support: Output | None = None
    domains: Domains | None = None
    with_kl: bool = False
    branch: int = 0  # in a plain call of a domain-specific norm: the source domain whose branch is running
    size: int = 0  # the number of images, in all but a plain call
    is_whole: bool = True  # False if only a part of the network was called, so that the state is one layer's own
    parts: Sequence["CallState"] = ()  # in a joint call: each task's own state, in the order of the images
    ends_after: int | None = None  # in a joint call: how many of the layers that adapt are yet to run
    moments: dict[str, Moments] = field(default_factory=dict)
    layer_kl: dict[str, Tensor] = field(default_factory=dict)
    visits: dict[str, int] = field(default_factory=dict)
    joint_kl: dict[tuple[JointKL, object], dict[str, Any]] = field(default_factory=dict)  # by function and group

    def output(self, features: Any, device: torch.device) -> Output:
        """Ends the call, and computes the KL terms that were left until then."""
        for (function, _), inputs in self.joint_kl.items():
            assert self.domains is not None
            for key, kl in zip(inputs, function(list(inputs.values()), self.domains), strict=True):
                self.add_kl(key, kl)
        total = sum(self.layer_kl.values(), start=torch.zeros((), device=device))
        return Output(features, total, self.layer_kl, self.moments, self.size)

    def add_kl(self, key: str, kl: Tensor) -> None:
        self.layer_kl[key] = self.layer_kl[key] + kl if key in self.layer_kl else kl


Observer = Callable[["Context", Tensor, Moments], None]


class Context:
    """One layer's view of the current call. `Norm.moments` receives it.

    A part of the network that is called by itself makes a plain call. There is no state if the norm takes no plain
    calls, or if a layer runs again under activation checkpointing. Then the norm must ask its context nothing.

    Attributes:
        shape: The shape of the layer's input, before it was made (B, C, H, W).
    """

    def __init__(
        self, call: CallState | None, layer: str, observer: Observer | None = None, shape: tuple[int, ...] = ()
    ) -> None:
        self.layer = layer
        self.shape = shape
        self._observer = observer
        self._call_or_none = call
        # A layer that runs twice in one call sees two different inputs, so each visit has its own entry.
        visits = {} if call is None else call.visits
        self._visit = visits[layer] = visits.get(layer, 0) + 1
        self._key = layer if self._visit == 1 else f"{layer}#{self._visit}"

    def require_call(self, whole: bool = False) -> CallState:
        if self._call_or_none is None or (whole and not self._call_or_none.is_whole):
            raise RuntimeError(
                f"The norm layer {self.layer!r} ran outside a call of its network. Call the network that "
                "mnorm.convert returned, or cut out the part before converting it, and leave activation "
                "checkpointing off."
            )
        return self._call_or_none

    @property
    def is_plain(self) -> bool:
        return self._call_or_none is not None and self._call_or_none.role is Role.PLAIN

    @property
    def role(self) -> Role:
        return self.require_call().role

    @property
    def with_kl(self) -> bool:
        return self.require_call().with_kl

    @property
    def branch(self) -> int:
        return self.require_call().branch

    @property
    def visit(self) -> int:
        """How often this layer has run in the call, this time included."""
        self.require_call(whole=True)
        return self._visit

    @property
    def support(self) -> Moments:
        """In a query call: the moments that this layer kept in the support call."""
        support = self.require_call().support
        if support is None or self._key not in support.moments:
            raise ValueError(f"No support moments for {self._key}: pass what this network's support() returned.")
        return support.moments[self._key]

    @property
    def support_size(self) -> int:
        """In a support or query call: the number of support images."""
        call = self.require_call()
        return call.size if call.support is None else call.support.size

    @property
    def domains(self) -> Domains:
        """In a domains or support call: the examples' domains."""
        domains = self.require_call().domains
        assert domains is not None
        if self.shape and self.shape[0] != domains.ids.shape[0]:
            raise ConfigError(
                f"The layer {self.layer!r} gets {self.shape[0]} rows for {domains.ids.shape[0]} images, so the norm "
                "cannot tell each row's domain. Choose a norm that needs no domains, such as frozen, or "
                "leave out the KL term, with --model.kl_weight 0 or with_kl=False."
            )
        return domains

    def keep(self, moments: Moments) -> Moments:
        """Saves moments for the query call, which reads them as `support`. Returns them unchanged."""
        self.require_call().moments[self._key] = moments
        return moments

    def add_kl(self, kl: Tensor) -> None:
        """Adds a scalar to this layer's KL term."""
        self.require_call().add_kl(self._key, kl)

    def add_kl_jointly(self, function: JointKL, terms: Any, group: object) -> None:
        """When the call ends, `function` gets the `terms` of each layer of a `group`, and returns each one's scalar.

        On a GPU an operation on all layers' moments takes no longer than on one's.
        """
        _ = self.domains  # which checks that the rows are images
        self.require_call().joint_kl.setdefault((function, group), {})[self._key] = terms

    def show(self, activations: Tensor, moments: Moments) -> None:
        """Passes the activations and their moments to the network's observer, if it has one."""
        if self._observer is not None:
            self._observer(self, activations, moments)


class MomentsAreKept(Exception):
    """Ends a call that was made only for its moments."""


class CurrentCall:
    """Holds the state of the call that is running. A network and its norm layers share one of these."""

    def __init__(self, takes_plain_calls: bool = False) -> None:
        self.takes_plain_calls = takes_plain_calls
        self.call: CallState | None = None
        self.observer: Observer | None = None  # if set, each layer calls it with its activations and their moments

    def within(self, call: CallState, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`, with `call` as the current one."""
        outer, self.call = self.call, call
        try:
            return function(*args, **kwargs)
        finally:
            self.call = outer

    def for_each_part(self, layer: Callable[[Tensor], Tensor], activations: Tensor) -> Tensor:
        """In a joint call: runs a layer on each task's rows, with that task's state."""
        assert self.call is not None
        call, rows = self.call, len(activations) // self.call.size  # an image may have become several
        by_task = zip(call.parts, activations.split([rows * part.size for part in call.parts]), strict=True)
        outputs = [self.within(part, layer, of_task) for part, of_task in by_task]
        if call.ends_after is not None and not torch.compiler.is_compiling():  # a compiler would break its graph
            call.ends_after -= 1
            if call.ends_after == 0:
                raise MomentsAreKept
        return torch.cat(outputs)

    def context(self, layer: str, shape: tuple[int, ...] = ()) -> Context:
        call = self.call
        if call is None and self.takes_plain_calls and not _is_in_backward_pass():
            call = CallState(Role.PLAIN, is_whole=False)
        return Context(call, layer, self.observer, shape)


def _is_in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
