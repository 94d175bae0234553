"""The one reader of weights: a name or a folder of timm's, a repository on the Hub, torchvision's, or a file."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError, first_line
from mnorm.migrations import migrate_state

TIMM_PREFIX, HUB_PREFIX = "timm/", "hf-hub:"
TORCHVISION = "torchvision"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "interpolation": "bilinear"}
MAX_NESTING = 3  # of the dicts around a state dict


class Weights(NamedTuple):
    """Weights, with all that came with them.

    Attributes:
        tensors: By their dotted keys, which may have any prefix.
        description: With the keys of timm's `pretrained_cfg`, such as mean, std, input_size and label_names. Most files
            have none.
        network: The whole network, if the source says how to build it.
    """

    tensors: dict[str, Tensor]
    description: dict[str, Any]
    network: nn.Module | None = None


def is_local(name: str) -> bool:
    """Whether the weights are a file or a folder on this machine."""
    return name != TORCHVISION and not name.startswith((TIMM_PREFIX, HUB_PREFIX))


def timm_address(name: str) -> str | None:
    """What `timm.create_model` takes for these weights. None for torchvision's and for a file."""
    if is_local(name):
        path = Path(name).expanduser()
        return f"local-dir:{path}" if path.is_dir() else None
    return None if name == TORCHVISION else name.removeprefix(TIMM_PREFIX)


def architecture_of(name: str) -> str | None:
    """The network that weights are for, if they say so. No weights are downloaded."""
    address = timm_address(name)
    if address is None or ":" not in address:
        return address and address.partition(".")[0]
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    place, _, location = address.partition(":")
    with _explaining_failure(name):
        return (load_model_config_from_path if place == "local-dir" else load_model_config_from_hf)(location)[1]


def read_weights(name: str, architecture: str, timm_options: Mapping[str, Any]) -> Weights:
    """Given an image size in `timm_options`, timm resamples a position embedding to it."""
    import timm  # slow to import, and only pretrained runs need it

    with _explaining_failure(name):
        if address := timm_address(name):
            network: Any = timm.create_model(address, pretrained=True, **timm_options)
            return Weights(dict(network.state_dict()), dict(network.pretrained_cfg), network)
        if name == TORCHVISION:
            return _torchvisions(architecture)
        path = Path(name).expanduser()
        if not path.is_file():
            raise FileNotFoundError("no such file")
        content = dict(timm.models.load_state_dict(str(path), weights_only=True))
    tensors = _flattened(content, MAX_NESTING)
    migrate_state(tensors)
    return Weights(tensors, _description_in(path, tensors))


def _description_in(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Of all files, only a checkpoint of mnorm says how its images are standardized and what its classes are."""
    if "standardize.mean" not in tensors:
        return {}
    description: dict[str, Any] = {key: tensors[f"standardize.{key}"].flatten().tolist() for key in ("mean", "std")}
    with suppress(KeyError, pickle.UnpicklingError, RuntimeError):  # its state dict alone
        spec = torch.load(path, "cpu", weights_only=True, mmap=True)["hyper_parameters"]["spec"]
        description["label_names"] = spec["classes"]
    return description


def _torchvisions(architecture: str) -> Weights:
    from torchvision.models import get_model_weights, list_models

    if "." in architecture:  # a user's backbone, which may be a function such as torchvision.models.resnet50
        function_name = architecture.rpartition(".")[2]
        architecture = function_name if function_name in list_models() else "resnet18"
    published = get_model_weights(architecture)["IMAGENET1K_V1"]
    transform = published.transforms()
    size = transform.crop_size[0]
    description = {
        "mean": transform.mean,
        "std": transform.std,
        "input_size": (3, size, size),
        "crop_pct": size / transform.resize_size[0],
        "interpolation": transform.interpolation.value,
    }
    return Weights(dict(published.get_state_dict(check_hash=True)), description)


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # hubs, torch and safetensors each raise their own types
        raise ConfigError(
            f"The weights {name!r} could not be loaded ({first_line(error)}). Give a timm name such as "
            "timm/resnet18.a1_in1k, a folder that timm saved, hf-hub:<repository>, torchvision, or a file that holds "
            "a state dict."
        ) from error


def _flattened(content: Mapping[str, Any], nesting: int) -> dict[str, Tensor]:
    """{"a": {"b": tensor}} -> {"a.b": tensor}. All that is not a tensor is left out."""
    tensors = {}
    for key, value in content.items():
        if isinstance(value, Tensor):
            tensors[str(key)] = value
        elif isinstance(value, Mapping) and nesting:
            tensors |= {f"{key}.{inner}": tensor for inner, tensor in _flattened(value, nesting - 1).items()}
    return tensors
