"""Lets `copy.deepcopy` copy any network."""

from typing import Any

from torch import Tensor, nn

Memo = dict[int, Any]  # of copy.deepcopy: what takes the place of each object, by its id


def memo_for(network: nn.Module) -> Memo:
    """Pruning and weight_norm leave computed tensors among a layer's attributes, which deepcopy refuses to copy."""
    attributes = [value for module in network.modules() for value in vars(module).values()]
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return {id(tensor): tensor.detach().clone() for tensor in computed}
