"""Fits pretrained weights into a network, under whatever prefix they were saved."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from mnorm.backbones.weights import TORCHVISION, Weights, read_weights, timm_address
from mnorm.errors import ConfigError

RGB = 3
MOMENTUM_COPIES = ("encoder_k.", "momentum_encoder.")  # MoCo's second encoder, which is only an aid in training

ARCHITECTURE_KEY = "architecture"  # in a checkpoint

_checkpoint_to_load: ContextVar[Mapping[str, Any] | None] = ContextVar("checkpoint_to_load", default=None)


@contextmanager
def weights_from_checkpoint(checkpoint: Mapping[str, Any]) -> Iterator[None]:
    """Within this block a model needs no pretrained weights, for a caller that loads this checkpoint next."""
    token = _checkpoint_to_load.set(checkpoint)
    try:
        yield
    finally:
        _checkpoint_to_load.reset(token)


@contextmanager
def outside_a_run() -> Iterator[None]:
    """The commands that only use a network call it --architecture, so errors in this block advise that."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(str(error).replace("--model.backbone", "--architecture")) from error


def stored_architecture() -> str | None:
    """That of the checkpoint which is loaded next. The folder or repository that once gave it may be gone."""
    return (_checkpoint_to_load.get() or {}).get(ARCHITECTURE_KEY)


def is_file(pretrained: str) -> bool:
    return pretrained != TORCHVISION and timm_address(pretrained) is None


def weights_to_load(pretrained: str | None, architecture: str, timm_options: Mapping[str, Any]) -> Weights | None:
    """None for a random start, and where a checkpoint follows."""
    if pretrained is None or _checkpoint_to_load.get() is not None:
        return None
    return read_weights(pretrained, architecture, timm_options)


def load_pretrained(backbone: nn.Module, tensors: dict[str, Tensor], architecture: str, name: str) -> dict[str, Tensor]:
    """Loads every weight of `backbone`, or raises ConfigError.

    Returns what else the source has in its norm layers, as a checkpoint of mnorm may.
    """
    wanted, weights = backbone.state_dict(), find_weights(tensors, backbone, architecture, name)
    backbone.load_state_dict({key: weights.get(key, value) for key, value in wanted.items()})
    layers = tuple(key.removesuffix("running_mean") for key in weights if key.endswith(".running_mean"))
    extra = {key: value for key, value in weights.items() if key.startswith(layers) and key not in wanted}
    # However they began, these weights are now pretrained.
    return {key: value for key, value in extra.items() if not key.endswith(("num_batches_tracked", "from_scratch"))}


def load_norm_weights(network: nn.Module, weights: dict[str, Tensor] | None, pretrained: str | None) -> None:
    """Gives the norms the weights that `load_pretrained` returned, such as hypernetworks, if they all fit."""
    if not weights:
        return
    current = network.state_dict()
    if unfit := [key for key, value in weights.items() if key not in current or current[key].shape != value.shape]:
        warnings.warn(
            f"The weights {pretrained!r} were trained with another norm, or other norm options. That norm's own "
            f"weights, such as {unfit[0]}, are left out. To keep them, use the norm and options of that training.",
            stacklevel=1,
        )
    else:
        current.update(weights)
        network.load_state_dict(current)


def find_weights(tensors: dict[str, Tensor], backbone: nn.Module, architecture: str, source: str) -> dict[str, Tensor]:
    """The tensors under the prefix at which all of the backbone's are found, without that prefix."""
    wanted = {key: value for key, value in backbone.state_dict().items() if not key.endswith("num_batches_tracked")}
    first = next(iter(wanted), "")
    prefixes = ["", *(key.removesuffix(first) for key in tensors if key.endswith(f".{first}"))]
    groups = {p: {key.removeprefix(p): value for key, value in tensors.items() if key.startswith(p)} for p in prefixes}
    for weights in groups.values():
        _widen_stem(weights, wanted)
        _resample_positions(weights, backbone)
    mismatched = {prefix: _mismatched(weights, wanted, backbone) for prefix, weights in groups.items()}

    fitting = [prefix for prefix in prefixes if not mismatched[prefix]]
    if not fitting:
        nearest = min(mismatched.values(), key=len)
        raise ConfigError(
            f"The pretrained weights {source!r} do not fit {architecture}: {len(nearest)} tensors differ, "
            f"first {nearest[0]}. Set --model.backbone to the network that they belong to. Weights that were trained "
            "with a branch for each domain cannot be used."
        )
    chosen, *others = [prefix for prefix in fitting if not prefix.endswith(MOMENTUM_COPIES)] or fitting
    differing = [p for p in others if not all(torch.equal(groups[p][key], groups[chosen][key]) for key in wanted)]
    if chosen and differing:
        raise ConfigError(
            f"The pretrained weights {source!r} hold more than one {architecture}, under the prefixes "
            f"{', '.join([chosen, *differing])} Save only the tensors of one of them to a new file, and give that."
        )
    return groups[chosen]


def _widen_stem(weights: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    """Repeats the first convolution's colour filters over more channels, as timm does."""
    stem = next((key for key, value in wanted.items() if value.ndim == 4), None)
    if stem in weights and weights[stem].ndim == 4 and weights[stem].shape[1] == RGB < wanted[stem].shape[1]:
        from timm.models import adapt_input_conv

        weights[stem] = adapt_input_conv(wanted[stem].shape[1], weights[stem])


def _resample_positions(weights: dict[str, Tensor], backbone: Any) -> None:
    """Fits a ViT's position embedding to another image size, as timm does for weights that it loads by name."""
    given, wanted = weights.get("pos_embed"), getattr(backbone, "pos_embed", None)
    if given is None or wanted is None or not hasattr(backbone, "num_prefix_tokens") or given.shape == wanted.shape:
        return
    if given.ndim == 3 and given.shape[2] == wanted.shape[2]:
        from timm.layers import resample_abs_pos_embed

        grid = backbone.patch_embed.grid_size
        other_tokens = wanted.shape[1] - grid[0] * grid[1]
        weights["pos_embed"] = resample_abs_pos_embed(given, list(grid), num_prefix_tokens=other_tokens)


def _mismatched(weights: dict[str, Tensor], wanted: dict[str, Tensor], backbone: nn.Module) -> list[str]:
    differing = [key for key, value in wanted.items() if key not in weights or weights[key].shape != value.shape]
    # A norm layer where the backbone has no layer at all means a deeper network, such as a ResNet-34 for a ResNet-18.
    known = {f"{path}.running_mean".lstrip(".") for path, _ in backbone.named_modules(remove_duplicate=False)}
    return differing + [key for key in weights if key.endswith("running_mean") and key not in known]
