"""A converted network, and the four ways to call it."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from mnorm.errors import ConfigError
from mnorm.norms.core.base import Norm
from mnorm.norms.core.domains import Domains
from mnorm.norms.core.factory import NormFactory
from mnorm.norms.core.frame import Frame, FrameSlot, Observer, Output, Role
from mnorm.norms.core.original_state import converted_state, is_of_original
from mnorm.norms.core.refreshing import RefreshHandle

REFRESH_HANDLE = "_refresh_handle"


class NormalizedNetwork(nn.Module):
    """A backbone whose norm layers can tell support, query and domain batches apart. Made by `mnorm.convert`.

    `support` returns a task's moments, and `query` takes them as an argument. The network stores nothing about a
    task. One network runs one call at a time: give each thread its own copy. An attribute that it does not have,
    such as `fc`, is the backbone's.
    """

    original_keys: Collection[str] | None = None  # of the state dict before conversion
    added_keys: Collection[str] = ()  # of the backbone's state dict, those that the original did not have

    def __init__(self, backbone: nn.Module, norm: NormFactory, original_keys: Collection[str] | None = None) -> None:
        super().__init__()
        self.norm = norm
        self._frame_slot = FrameSlot()
        self.backbone = backbone
        for name, layer in self.layers().items():
            layer.name, layer.frame_slot = name, self._frame_slot
        if original_keys is not None:
            self.original_keys = set(original_keys)
            self.added_keys = {key for key in backbone.state_dict() if key not in original_keys}
        self.training = backbone.training
        self._add_refresh_handle()

    def _add_refresh_handle(self) -> None:
        if REFRESH_HANDLE in self._modules or not any(layer.tracks_statistics for layer in self.layers().values()):
            return
        refusal = (
            f"update_bn calls net(images), which does not update the statistics of the norm {self.norm.name}. Make the "
            "calls of training on your batches inside `with net.refreshing_statistics():`."
        )
        takes_plain_calls = not (self.norm.kind.needs_support or self.norm.kind.needs_domains)
        handle = RefreshHandle(self._frame_slot, None if takes_plain_calls else refusal)
        self.add_module(REFRESH_HANDLE, handle.train(self.training))

    def add_module(self, name: str, module: nn.Module | None) -> None:
        # convert_sync_batchnorm would swap the handle for a real layer, which adds keys to the state dict.
        if name != REFRESH_HANDLE or isinstance(module, RefreshHandle):
            super().add_module(name, module)

    def __getattr__(self, name: str) -> Any:
        if not self._is_backbones(name):
            return super().__getattr__(name)
        value = getattr(self.backbone, name)
        if not inspect.ismethod(value):
            return value
        # A method such as timm's forward_features runs norm layers, so it is a plain call.
        is_one_call = not (self.norm.kind.needs_support or self.norm.kind.needs_domains)
        return functools.partial(self._within, None, value) if is_one_call else value

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_backbones(name):
            setattr(self.backbone, name, value)  # or `net.fc = ...` would add a layer that never runs
        else:
            super().__setattr__(name, value)

    def _is_backbones(self, name: str) -> bool:
        own = vars(self)
        if name.startswith("_") or name in own or hasattr(type(self), name):
            return False
        if any(name in own.get(members, ()) for members in ("_modules", "_parameters", "_buffers")):
            return False
        return "backbone" in own.get("_modules", ()) and hasattr(self.backbone, name)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Takes this network's state dict, or that of the network before conversion."""
        if is_of_original(state_dict, self):
            state_dict = converted_state(state_dict, self)
        keys = super().load_state_dict(state_dict, strict, assign)
        self._add_refresh_handle()  # a norm that is loaded as from scratch starts to track statistics
        return keys

    @property
    def transductive(self) -> bool:
        """Whether, at test, an image's output depends on the other test images."""
        return any(layer.transductive for layer in self.layers().values())

    def layers(self) -> dict[str, Norm]:
        """The norm layers, by their names in the backbone."""
        return {name: layer for name, layer in self.backbone.named_modules() if isinstance(layer, Norm)}

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """Within this block, each layer calls `observer` with its activations and their moments, ε included."""
        self._frame_slot.observer = observer
        try:
            yield
        finally:
            self._frame_slot.observer = None

    @contextmanager
    def refreshing_statistics(self) -> Iterator[None]:
        """The running statistics become the mean over the calls in this block, which run as in training."""
        modes = {module: module.training for module in self.modules()}
        self._frame_slot.counts_before_refresh = {}
        try:
            self.train()
            with torch.no_grad():
                yield
        finally:
            self._frame_slot.counts_before_refresh = None
            for module, training in modes.items():
                module.training = training

    def forward(self, images: Any = ..., *args: Any, _frame: Frame | None = None, **inputs: Any) -> Any:
        """The backbone's output for these arguments, for norms that need no support set."""
        args = args if images is ... else (images, *args)
        if _frame is not None:
            return self._within(_frame, self.backbone, *args, **inputs)
        self._check_needs_no_support()
        if not self.norm.kind.needs_domains:
            return self._within(None, self.backbone, *args, **inputs)
        frames = [Frame(Role.PLAIN, branch=branch) for branch in range(self.norm.options["domains"])]
        outputs = [self._within(frame, self.backbone, *args, **inputs) for frame in frames]
        return tree_map(self._mean_over_branches, *outputs)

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
            inputs: Further keyword arguments of the backbone, here and in `query` and `domains`.
        """
        if self.norm.kind.needs_domains:
            raise ConfigError(
                f"The norm {self.norm.name} does not work on few-shot tasks. Train it with net.domains(images, ids)."
            )
        if domain_ids is None:
            size, device = _size_and_device(images)
            domains = Domains(torch.zeros(size, dtype=torch.long, device=device), count=1)
        else:
            domains = _domains_of(images, domain_ids, domain_count)
        return self._run(images, Frame(Role.SUPPORT, domains=domains, with_kl=with_kl and self.training), **inputs)

    def query(self, images: Any, support: Output, *, with_kl: bool = True, **inputs: Any) -> Output:
        """Runs some of a task's queries, given what `support` returned. A loss takes both calls' `kl`."""
        return self._run(images, Frame(Role.QUERY, support=support, with_kl=with_kl and self.training), **inputs)

    def domains(
        self,
        images: Any,
        domain_ids: Tensor,
        meta_target: int | None = None,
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
            across_ranks: Under DDP, let the KL see each domain's images on all ranks. Needs `domain_count`.
        """
        self._check_needs_no_support()
        if self.norm.kind.needs_domains:
            domain_count = self.norm.options["domains"]
        if across_ranks and domain_count is None:
            raise ValueError("across_ranks needs domain_count, since a rank may hold only some of the domains.")
        domains = _domains_of(images, domain_ids, domain_count, meta_target=meta_target, across_ranks=across_ranks)
        return self._run(images, Frame(Role.DOMAINS, domains=domains, with_kl=with_kl), **inputs)

    def _run(self, images: Any, frame: Frame, **inputs: Any) -> Output:
        frame.size, device = _size_and_device(images)
        # Through forward, since that is where a library such as higher puts in the current weights.
        features = self.forward(images, _frame=frame, **inputs)
        kl = sum(frame.layer_kl.values(), start=torch.zeros((), device=device))
        return Output(features, kl, frame.layer_kl, frame.moments, frame.size)

    def _within(self, frame: Frame | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` with `frame` in the slot. None stands for the frame of a plain call."""
        self._frame_slot.frame = Frame(Role.PLAIN) if frame is None else frame
        try:
            return function(*args, **kwargs)
        finally:
            self._frame_slot.frame = None

    def _mean_over_branches(self, *outputs: Any) -> Tensor | None:
        if outputs[0] is None:
            return None
        if not all(isinstance(o, Tensor) and o.is_floating_point() and o.shape == outputs[0].shape for o in outputs):
            raise ConfigError(
                f"The norm {self.norm.name} averages the outputs of its branches, so they must be float tensors of "
                "fixed shapes. Convert only the part of the network that returns those, or use another norm."
            )
        return torch.stack(outputs).mean(0)

    def _check_needs_no_support(self) -> None:
        if self.norm.kind.needs_support:
            raise ConfigError(
                f"The norm {self.norm.name} takes its moments from a support set. "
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
