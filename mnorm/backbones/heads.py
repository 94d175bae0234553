"""The last layer of a trained classifier, which a run keeps if it is for the run's own classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from data_modules.datasets.splits import find_name


class TrainedHead(NamedTuple):
    """A linear layer.

    Attributes:
        weight: (classes, features).
        bias: (classes,).
        classes: Their names, if the weights have them.
    """

    weight: Tensor
    bias: Tensor
    classes: Sequence[str] | None

    def for_classes(self, classes: Sequence[str]) -> dict[str, Tensor] | None:
        """The state of a head with these classes in this order, or None if this one has others.

        A head without names is taken to have its classes in sorted order, as torchvision's ImageFolder gives them.
        """
        names = sorted(classes) if self.classes is None else list(self.classes)
        rows = [find_name(name, names) for name in classes]
        if len(self.weight) != len(classes) or None in rows:
            return None
        return {"weight": self.weight[rows], "bias": self.bias[rows]}


def head_among(
    tensors: Mapping[str, Tensor],
    backbone: nn.Module,
    num_features: int,
    names: Sequence[str] | Mapping[Any, str] | None,
) -> TrainedHead | None:
    """The linear layer that takes the backbone's features and is no part of it, if there is just one."""
    of_backbone = tuple(f".{key}" for key, value in backbone.state_dict().items() if value.ndim == 2)
    keys = [
        key
        for key, tensor in tensors.items()
        if key.endswith("weight")
        and tensor.shape[1:] == (num_features,)
        and key.removesuffix("weight") + "bias" in tensors
        if not f".{key}".endswith(of_backbone) and not {"form", "hypernetwork"} & {*key.split(".")}
    ]
    if len(keys) != 1:
        return None
    return TrainedHead(tensors[keys[0]], tensors[keys[0].removesuffix("weight") + "bias"], names_in_order(names))


def names_in_order(names: Sequence[str] | Mapping[Any, str] | None) -> list[str] | None:
    """Takes a list, or the names by their outputs' numbers."""
    if isinstance(names, Mapping):
        return [str(names[key]) for key in sorted(names, key=int)]
    return [str(name) for name in names] if names else None
