"""A converted network, and the four ways to call it."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from mnorm.errors import ConfigError
from mnorm.migrations import migrate_network_state
from mnorm.norms.base import Norm, norm_layers
from mnorm.norms.context import CallState, CurrentCall, Output, Role
from mnorm.norms.domains import Domains
from mnorm.norms.originals import complete_original_state
from mnorm.norms.registry import NormFactory


class Conversion(NamedTuple):
    """All that a converted network holds beside the original's own attributes."""

    norm: NormFactory
    current: CurrentCall
    added_keys: frozenset[str]  # those of its state dict that the original did not have


class NormalizedNetwork(nn.Module):
    """What `mnorm.convert` adds to a network: calls that tell support, query and domain batches apart.

    A converted network is an instance of a subclass of both the original's class and this one. Where the original has
    its own `layers`, `query` or other name from here, that stays, and `NormalizedNetwork.query(net, ...)` reaches ours.

    `support` returns a task's moments, and `query` takes them as an argument. The network stores nothing about a
    task. One network runs one call at a time: give each thread its own copy.
    """

    conversion: Conversion

    @property
    def backbone(self) -> nn.Module:
        """The network itself."""
        return self

    @property
    def transductive(self) -> bool:
        """Whether, at test, an image's output depends on the other test images."""
        return any(layer.transductive for layer in norm_layers(self).values())

    def layers(self) -> dict[str, Norm]:
        """The norm layers, by their names."""
        return norm_layers(self)

    def support(
        self,
        images: Any,
        domain_ids: Tensor | None = None,
        *,
        with_kl: bool = True,
        domain_count: int | None = None,
        **inputs: Any,
    ) -> Output:
        """Runs a task's support set, and returns its features and the task's moments.

        Args:
            images: The whole support set.
            domain_ids: (B,) the images' domains, if they come from several.
            with_kl: Whether to compute the KL term. In evaluation mode it never is.
            domain_count: The number of domains. Giving it saves reading `domain_ids` from the device.
            inputs: Further keyword arguments of `forward`, here and in `query` and `domains`.
        """
        if (norm := self.conversion.norm).kind.needs_domains:
            raise ConfigError(
                f"The norm {norm.name} does not work on few-shot tasks. Train it with net.domains(images, ids)."
            )
        if domain_ids is None:
            domains = Domains.one(*_size_and_device(images))
        else:
            domains = _domains_of(images, domain_ids, domain_count)
        return _run(self, CallState(Role.SUPPORT, domains=domains, with_kl=with_kl and self.training), images, inputs)

    def query(self, images: Any, support: Output, *, with_kl: bool = True, **inputs: Any) -> Output:
        """Runs some of a task's queries, given what `support` returned. A loss takes both calls' `kl`."""
        return _run(self, CallState(Role.QUERY, support=support, with_kl=with_kl and self.training), images, inputs)

    def domains(
        self,
        images: Any,
        domain_ids: Tensor,
        meta_target: int | Tensor | None = None,
        *,
        with_kl: bool = True,
        domain_count: int | None = None,
        across_ranks: bool = False,
        **inputs: Any,
    ) -> Output:
        """Runs a training batch from the source domains.

        Args:
            images: The batch.
            domain_ids: (B,) the images' domains, counted from 0.
            meta_target: The domain that plays the unseen one in this step, and so gets no KL.
            with_kl: Whether to compute the KL term.
            domain_count: The number of source domains. Giving it saves reading `domain_ids` from the device.
            across_ranks: Under DDP, let the norm see each domain's images on all ranks. Needs `domain_count`.
        """
        norm = self.conversion.norm
        _check_needs_no_support(norm)
        if norm.kind.needs_domains:
            domain_count = norm.options["domains"]
        if across_ranks and domain_count is None:
            raise ValueError("across_ranks needs domain_count, since a rank may hold only some of the domains.")
        domains = _domains_of(images, domain_ids, domain_count, meta_target=meta_target, across_ranks=across_ranks)
        if with_kl and norm.kind.has_kl and self.training and domains.are_all_alone():
            raise ConfigError(
                "The KL term compares an image with others of its domain, and this batch has no two images of one "
                "domain. Make the batch larger (data.batch_size), or go without the KL: with_kl=False, or "
                "--model.kl_weight 0."
            )
        return _run(self, CallState(Role.DOMAINS, domains=domains, with_kl=with_kl), images, inputs)

    @contextmanager
    def refreshing_statistics(self) -> Iterator[None]:
        """The running statistics become the mean over the calls in this block, which run as in training."""
        modes = {module: module.training for module in self.modules()}
        handles = [layer.handle for layer in norm_layers(self).values() if layer.handle is not None]
        momenta = {handle: handle.momentum for handle in handles}
        try:
            for handle in handles:
                handle.momentum = handle.count_at_reset = None
            self.train()
            with torch.no_grad():
                yield
        finally:
            for handle, momentum in momenta.items():
                handle.momentum = momentum
            for module, training in modes.items():
                module.training = training


def as_normalized(network: nn.Module, conversion: Conversion) -> NormalizedNetwork:
    """Changes the class of `network`, in place, to one that is also a `NormalizedNetwork`."""
    members = (vars(network), network._modules, network._parameters, network._buffers)
    public = (name for name in vars(NormalizedNetwork) if not name.startswith("_"))
    taken = frozenset(name for name in public if any(name in of_kind for of_kind in members))
    if not isinstance(network, NormalizedNetwork):
        object.__setattr__(network, "__class__", _subclass(type(network), taken))  # type: ignore[arg-type]
    vars(network)["conversion"] = conversion
    return network  # type: ignore[return-value]


@functools.cache
def _subclass(original: Any, taken: frozenset[str]) -> type:
    """The class of a converted network. `taken` are the names of ours that the original uses for its own members."""

    class Converted(original, NormalizedNetwork):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # A slice of a Sequential is built with type(self)(...), and is a plain one.
            object.__setattr__(self, "__class__", original)
            original.__init__(self, *args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _blank, (original, taken), self.__getstate__()  # pickle cannot find this class by its name

        def __prepare_scriptable__(self) -> None:
            raise ConfigError("torch.jit.script cannot compile a converted network. Use torch.export or jit.trace.")

        def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
            """Takes this network's state dict, or that of the network before conversion."""
            if migrate_network_state(state, prefix, self.state_dict().keys()):
                metadata = metadata | {"version": self._version}
            complete_original_state(state, prefix, self, self.conversion.norm, self.conversion.added_keys)
            super()._load_from_state_dict(state, prefix, metadata, *args)

    if inspect.isfunction(inspect.getattr_static(original, "forward")):
        Converted.forward = _with_call_state(original.forward)
    if hasattr(original, "__deepcopy__"):  # such as a GraphModule's, which returns the original's class
        Converted.__deepcopy__ = lambda self, memo: as_normalized(
            original.__deepcopy__(self, memo), copy.deepcopy(self.conversion, memo)
        )
    for name in taken:
        setattr(Converted, name, property(functools.partial(_member, name)))
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Converted, name, getattr(original, name))
    return Converted


def _blank(original: type, taken: frozenset[str]) -> Any:
    return object.__new__(_subclass(original, taken))


def _member(name: str, network: nn.Module) -> Any:
    return vars(network)[name] if name in vars(network) else nn.Module.__getattr__(network, name)


def _with_call_state(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The original's `forward`, with its signature. A call is plain unless `support` or the like has made it."""

    @functools.wraps(forward)
    def with_state(self: NormalizedNetwork, *args: Any, **kwargs: Any) -> Any:
        norm, current, _ = self.conversion
        if current.call is not None:
            return forward(self, *args, **kwargs)
        _check_needs_no_support(norm)
        if not norm.kind.needs_domains:
            return current.within(CallState(Role.PLAIN), forward, self, *args, **kwargs)
        calls = [CallState(Role.PLAIN, branch=branch) for branch in range(norm.options["domains"])]
        by_branch = [current.within(call, forward, self, *args, **kwargs) for call in calls]
        return tree_map(_mean_over_branches, *by_branch)

    return with_state


def _run(network: NormalizedNetwork, call: CallState, images: Any, inputs: dict[str, Any]) -> Output:
    call.size, device = _size_and_device(images)
    return call.output(network.conversion.current.within(call, network, images, **inputs), device)


def _mean_over_branches(*outputs: Any) -> Tensor | None:
    if outputs[0] is None:
        return None
    if not all(isinstance(o, Tensor) and o.is_floating_point() and o.shape == outputs[0].shape for o in outputs):
        raise ConfigError(
            "This norm averages the outputs of its branches, so they must be float tensors of fixed shapes. "
            "Convert only the part of the network that returns those, or use another norm."
        )
    return torch.stack(outputs).mean(0)


def _check_needs_no_support(norm: NormFactory) -> None:
    if norm.kind.needs_support:
        raise ConfigError(
            f"The norm {norm.name} takes its moments from a support set. "
            "Call support = net.support(images), then net.query(images, support)."
        )


def _size_and_device(images: Any) -> tuple[int, torch.device]:
    """Of a tensor, of a list of (C, H, W) images as detectors take, or else of the first tensor among the inputs."""
    first = images
    if not isinstance(first, Tensor):
        first = next((leaf for leaf in tree_leaves(images) if isinstance(leaf, Tensor)), None)
    if first is None:
        raise ConfigError(f"The images must be a tensor, or a list, tuple or dict of them, not {type(images)}.")
    return len(images) if isinstance(images, list | tuple) and first.ndim == 3 else first.shape[0], first.device


def _domains_of(images: Any, domain_ids: Tensor, count: int | None, **options: Any) -> Domains:
    size, device = _size_and_device(images)
    if domain_ids.shape != (size,):
        raise ValueError(f"domain_ids must have shape ({size},), not {tuple(domain_ids.shape)}.")
    ids = domain_ids.to(device, torch.long)
    return Domains(ids, int(ids.max()) + 1 if count is None else count, **options)
