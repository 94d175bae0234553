"""A converted network, and the four ways to call it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError
from mnorm.norms.core.base import Norm
from mnorm.norms.core.domains import Domains
from mnorm.norms.core.factory import NormFactory
from mnorm.norms.core.frame import Frame, FrameSlot, Observer, Output, Role


class NormalizedNetwork(nn.Module):
    """A backbone whose norm layers can tell support, query and domain batches apart. Made by `mnorm.convert`.

    `support` returns a task's moments, and `query` takes them as an argument. The network stores nothing about a
    task. Images are (B, C, H, W). One network runs one call at a time: give each thread its own copy.
    """

    def __init__(self, backbone: nn.Module, norm: NormFactory) -> None:
        super().__init__()
        self.backbone = backbone
        self.norm = norm
        self.training = backbone.training
        self._frame_slot = FrameSlot()
        for name, layer in self.layers().items():
            layer.name, layer.frame_slot = name, self._frame_slot

    @property
    def transductive(self) -> bool:
        """Whether, at test, an image's output depends on the other test images."""
        return self.norm.kind.transductive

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

    def forward(self, images: Tensor) -> Tensor:
        """The backbone's output, for norms that need no support set."""
        self._check_needs_no_support()
        if not self.norm.kind.needs_domains:
            return self._run(images, Frame(Role.PLAIN)).features
        branches = range(self.norm.options["domains"])
        return torch.stack([self._run(images, Frame(Role.PLAIN, branch=b)).features for b in branches]).mean(0)

    def support(
        self,
        images: Tensor,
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
            inputs: Further keyword arguments of the backbone, here and in `query`.
        """
        if self.norm.kind.needs_domains:
            raise ConfigError(
                f"The norm {self.norm.name} does not work on few-shot tasks. Train it with net.domains(images, ids)."
            )
        if domain_ids is None:
            domains = Domains(torch.zeros(images.shape[0], dtype=torch.long, device=images.device), count=1)
        else:
            domains = _domains_of(images, domain_ids, domain_count)
        return self._run(images, Frame(Role.SUPPORT, domains=domains, with_kl=with_kl and self.training), **inputs)

    def query(self, images: Tensor, support: Output, *, with_kl: bool = True, **inputs: Any) -> Output:
        """Runs some of a task's queries, given what `support` returned. A loss takes both calls' `kl`."""
        return self._run(images, Frame(Role.QUERY, support=support, with_kl=with_kl and self.training), **inputs)

    def domains(
        self,
        images: Tensor,
        domain_ids: Tensor,
        meta_target: int | None = None,
        *,
        with_kl: bool = True,
        domain_count: int | None = None,
        across_ranks: bool = False,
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
        return self._run(images, Frame(Role.DOMAINS, domains=domains, with_kl=with_kl))

    def _run(self, images: Tensor, frame: Frame, **inputs: Any) -> Output:
        self._frame_slot.frame = frame
        try:
            features = self.backbone(images, **inputs)
        finally:
            self._frame_slot.frame = None
        kl = sum(frame.layer_kl.values(), start=torch.zeros((), device=images.device))
        return Output(features, kl, frame.layer_kl, frame.moments, images.shape[0])

    def _check_needs_no_support(self) -> None:
        if self.norm.kind.needs_support:
            raise ConfigError(
                f"The norm {self.norm.name} takes its moments from a support set. "
                "Call support = net.support(images), then net.query(images, support)."
            )


def _domains_of(images: Tensor, domain_ids: Tensor, count: int | None, **options: Any) -> Domains:
    if domain_ids.shape != images.shape[:1]:
        raise ValueError(f"domain_ids must have shape ({images.shape[0]},), not {tuple(domain_ids.shape)}.")
    ids = domain_ids.to(images.device, torch.long)
    return Domains(ids, int(ids.max()) + 1 if count is None else count, **options)
