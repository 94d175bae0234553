"""Puts an algorithm's norm into its backbone."""

import torch
from torch import nn

from data_modules.batches import DataSpec
from mnorm.backbones.inputs import Standardize
from mnorm.errors import ConfigError
from mnorm.norms import NormalizedNetwork, NormFactory, convert


def build_network(
    backbone: nn.Module, standardize: Standardize, norm: NormFactory, spec: DataSpec
) -> NormalizedNetwork:
    """Converts `backbone` to `norm`, sized for the data's images and source domains, and in training mode."""
    options = {"domains": len(spec["sources"])} if norm.kind.needs_domains else {}
    if options.keys() & norm.options.keys():
        raise ConfigError("Leave out the norm option domains: it is set to the data's number of source domains.")
    # A norm that draws initial weights must not change the draws of the layers built after it.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        network = convert(backbone, norm, **options)
        if any(map(nn.parameter.is_lazy, network.parameters())):  # they take their size from the first image
            channels, size = spec["preprocessing"]["channels"], spec["preprocessing"]["size"]
            image = standardize(torch.zeros(1, channels, size, size))
            network.eval()
            call = network.forward if norm.kind.needs_domains else network.support
            call(image)
    return network.train()
