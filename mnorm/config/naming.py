"""The name under which a user's class or object is stored."""

import functools
import hashlib
import inspect
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

LIBRARIES = ("torch", "torchvision", "timm")
# Only these are read from a library's layer. Its other attributes come and go, which would rename a stored network.
LAYER_ARGUMENTS = (
    *("kernel_size", "stride", "padding", "padding_mode", "dilation", "groups", "ceil_mode", "output_size"),
    *("p", "drop_prob", "eps", "momentum", "negative_slope", "mean", "std"),
)


def name_of_object(key: str, value: Any) -> str:
    """Its import path, or else a description such as `<mine.Net 1a2b3c4d>`, whose hash tells variants apart."""
    definition = value.func if isinstance(value, functools.partial) else value
    definition = definition if isinstance(definition, type) or inspect.isfunction(definition) else type(definition)
    module, name = definition.__module__, definition.__qualname__
    path = f"{script_name() if module == '__main__' else module}.{name}"
    if getattr(sys.modules.get(module), name, None) is value:
        return path
    if key == "dataset":  # the fingerprint of its images tells it apart
        return f"<{path}>"
    details = _layers(value) if key == "model.backbone" else [value, _captured(definition)]
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(details))
    return f"<{path} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"


def script_name() -> str:
    """The name under which the running script can be imported later. A notebook has none."""
    main: Any = sys.modules["__main__"]
    name = main.__spec__.name if getattr(main, "__spec__", None) else Path(getattr(main, "__file__", "")).stem
    return name if all(part.isidentifier() for part in name.split(".")) else "__main__"


def _layers(backbone: Any) -> list[Any]:
    """Each layer's type, arguments and weight shapes."""
    with torch.random.fork_rng(devices=[]):
        network = backbone if isinstance(backbone, nn.Module) else backbone()
    layers = []
    for name, layer in network.named_modules() if isinstance(network, nn.Module) else ():
        is_from_library = type(layer).__module__.partition(".")[0] in LIBRARIES
        arguments = {k: v for k, v in _plain_attributes(layer).items() if k in LAYER_ARGUMENTS or not is_from_library}
        shapes = [list(w.shape) for w in layer.parameters(recurse=False) if not nn.parameter.is_lazy(w)]
        layers.append((name, type(layer).__name__, arguments, shapes))
    return layers


def _captured(definition: Any) -> list[Any]:
    """The values that a function, or a class made inside a function, has taken from its surroundings."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    cells = [cell for member in members if inspect.isfunction(member) for cell in member.__closure__ or ()]
    return [_plain_attributes(definition), *(cell.cell_contents for cell in cells)]


def _plain_attributes(owner: Any) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, str | int | float)

    public = {name: value for name, value in vars(owner).items() if name[0] != "_" and name != "training"}
    return {name: value for name, value in sorted(public.items()) if is_plain(value)}
