"""The name under which a user's class or object is stored. Objects that differ get different names."""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from pickle import PickleError
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

LIBRARIES = ("torch", "torchvision", "timm")
# An outline has only these of a library's layer. Its other attributes come and go, which would rename a stored network.
LAYER_ARGUMENTS = (
    *("kernel_size", "stride", "padding", "padding_mode", "dilation", "groups", "ceil_mode", "output_size"),
    *("p", "drop_prob", "eps", "momentum", "negative_slope", "mean", "std"),
)


def name_of_object(key: str, value: Any) -> str:
    """Its import path, or else its class with hashes of its outline and its state: `<mine.Net 1a2b3c4d 5e6f7a8b>`."""
    definition = value.func if isinstance(value, functools.partial) else value
    definition = definition if isinstance(definition, type) or inspect.isfunction(definition) else type(definition)
    module, name = definition.__module__, definition.__qualname__
    path = f"{script_name() if module == '__main__' else module}.{name}"
    if getattr(sys.modules.get(module), name, None) is value:
        return path
    if key == "dataset":  # the fingerprint of its images tells it apart
        return f"<{path}>"
    if key == "model.backbone":  # not its weights, since a test or a Classifier takes a newly built network
        with torch.random.fork_rng(devices=[]):
            network = value if isinstance(value, nn.Module) else value()
        outline, state = _layers(network), [*map(_arguments, _modules(network).values())]
    else:
        outline, state = [value, _captured(definition)], _state(value, ())
    return f"<{path} {_digest(outline)[:8]} {_digest(state)[:8]}>"


def trained_weights_digest(backbone: Any) -> str | None:
    """The hash of a network's weights. One whose batch norms have seen no data is a random start, and has none."""
    if not isinstance(backbone, nn.Module):
        return None
    weights = {name: value for name, value in backbone.state_dict().items() if not nn.parameter.is_lazy(value)}
    variances = [value for name, value in weights.items() if name.endswith("running_var")]
    if variances and all((variance == 1).all() for variance in variances):
        return None
    return state_digest(weights)


def state_digest(value: Any) -> str:
    """The hash of all that a value holds, which is the same in every process."""
    return _digest(_state(value, ()))


def _digest(description: Any) -> str:
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", repr(description)).encode()).hexdigest()


def _state(value: Any, above: tuple[int, ...]) -> Any:
    """All that a value holds, as nested lists that are the same in every process. `above` ends cycles."""

    def of(*parts: Any) -> list[Any]:
        return [_state(part, (*above, id(value))) for part in parts]

    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, torch.Tensor):
        numbers = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        return [value.shape, hashlib.sha256(numbers.view(torch.uint8).numpy().data).hexdigest()]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if id(value) in above or isinstance(value, ModuleType):
        return None
    if isinstance(value, Mapping):
        return of(*value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return of(*value) if isinstance(value, list | tuple) else sorted(of(*value), key=repr)
    if isinstance(value, CodeType):
        return of(value.co_code, value.co_consts, value.co_names)
    if hasattr(value, "__qualname__") and not inspect.ismethod(value) and "<" not in value.__qualname__:
        return value.__qualname__  # a class or function that can be imported
    if isinstance(value, type):
        return of(value.__bases__, {name: member for name, member in vars(value).items() if name != "_abc_impl"})
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return of(value.__code__, value.__defaults__, value.__kwdefaults__, used.nonlocals, used.globals)
    try:
        _, arguments, *rest = value.__reduce_ex__(4)  # what pickle would save
    except (TypeError, ValueError, RuntimeError, PickleError):
        return repr(value)
    return of(type(value), arguments, *(list(part) if isinstance(part, Iterator) else part for part in rest))


def script_name() -> str:
    """The name under which the running script can be imported later. A notebook has none."""
    main: Any = sys.modules["__main__"]
    name = main.__spec__.name if getattr(main, "__spec__", None) else Path(getattr(main, "__file__", "")).stem
    return name if all(part.isidentifier() for part in name.split(".")) else "__main__"


def _modules(network: Any) -> dict[str, nn.Module]:
    return dict(network.named_modules()) if isinstance(network, nn.Module) else {}


def _layers(network: Any) -> list[Any]:
    """Each layer's type, arguments and weight shapes."""
    layers = []
    for name, layer in _modules(network).items():
        is_from_library = type(layer).__module__.partition(".")[0] in LIBRARIES
        arguments = {k: v for k, v in _plain_attributes(layer).items() if k in LAYER_ARGUMENTS or not is_from_library}
        shapes = [list(w.shape) for w in layer.parameters(recurse=False) if not nn.parameter.is_lazy(w)]
        layers.append((name, type(layer).__name__, arguments, shapes))
    return layers


def _arguments(layer: nn.Module) -> list[Any]:
    """The constructor's arguments that a layer keeps, but for those at their default, and the functions it holds."""
    parameters, kept = inspect.signature(type(layer).__init__).parameters, _plain_attributes(layer)
    given = {name: value for name, value in kept.items() if name in parameters and value != parameters[name].default}
    # Not a function's surroundings, since those may hold the layer and its weights.
    functions = {
        name: _state(getattr(value, "__code__", value), ())
        for name, value in vars(layer).items()
        if inspect.isroutine(value) and name[0] != "_"
    }
    return [given, functions]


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
