"""Several tasks' support or query calls in one pass through the backbone, where small batches would be slow.

Each norm layer takes the tasks one by one. So the result is that of separate calls, if the other layers keep the
images apart and in order, no layer runs twice, and none tracks running statistics.
"""

from contextlib import suppress

import torch
from torch import Tensor

from mnorm.norms.base import norm_layers
from mnorm.norms.context import CallState, MomentsAreKept, Output, Role
from mnorm.norms.domains import Domains
from mnorm.norms.network import NormalizedNetwork


def supports(network: NormalizedNetwork, sets: list[Tensor], with_kl: bool) -> list[Output]:
    """As `support` for each set of images, but without features: it ends at the last layer that adapts."""
    device, with_kl = sets[0].device, with_kl and network.training
    parts = [
        CallState(Role.SUPPORT, domains=Domains.one(len(images), device), with_kl=with_kl, size=len(images))
        for images in sets
    ]
    adapting = sum(layer.adapts for layer in norm_layers(network).values())
    with suppress(MomentsAreKept):
        _run(network, CallState(Role.SUPPORT, parts=parts, ends_after=adapting), sets)
    return [part.output(None, device) for part in parts]


def queries(network: NormalizedNetwork, sets: list[Tensor], tasks: list[Output], with_kl: bool) -> list[Output]:
    """As `query` for each set of images, with what `supports` returned."""
    parts = [
        CallState(Role.QUERY, support=support, with_kl=with_kl and network.training, size=len(images))
        for images, support in zip(sets, tasks, strict=True)
    ]
    features = _run(network, CallState(Role.QUERY, parts=parts), sets).split([part.size for part in parts])
    return [part.output(of_set, of_set.device) for part, of_set in zip(parts, features, strict=True)]


def _run(network: NormalizedNetwork, call: CallState, sets: list[Tensor]) -> Tensor:
    call.size = sum(map(len, sets))
    return network.conversion.current.within(call, network, torch.cat(sets))
