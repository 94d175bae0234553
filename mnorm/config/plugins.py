"""A user's own norm, backbone, data set or algorithm: which objects fit, and when a module may be imported."""

import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from data_modules import DATASETS, DataModule
from mnorm.algorithms import ALGORITHMS, Algorithm
from mnorm.config.naming import name_of_object, script_name
from mnorm.config.settings import agree, is_plugin
from mnorm.errors import ConfigError, first_line
from mnorm.norms import CHOICES, Norm

# The keys that take a plug-in, and what each expects.
PLUGIN_KEYS = {
    "algorithm": "a subclass of mnorm.algorithms.Algorithm",
    "dataset": "a torch Dataset, a class or function that returns one, or a subclass of data_modules.DataModule",
    "model.norm": "a subclass of mnorm.norms.Norm",
    "model.backbone": "an nn.Module, or a class or function that returns one",
    "data.transform": "a function of one image, or an object such as torchvision's Compose([...])",
}
BUILT_IN: dict[str, Mapping[str, Any]] = {"algorithm": ALGORITHMS, "dataset": DATASETS, "model.norm": CHOICES}


class Plugins:
    """The objects that the user passed in, and the modules that may be imported.

    Args:
        trust: Modules, or packages, from which a stored file may import.
    """

    def __init__(self, trust: str | Iterable[str] = ()) -> None:
        names = [trust] if isinstance(trust, str) else trust
        names = [name.__name__ if isinstance(name, ModuleType) else name for name in names]
        self.trusted = {name.strip().removesuffix(".py") for group in names for name in group.split(",")}
        self._objects: dict[str, Any] = {}

    def add(self, key: str, value: Any) -> Any:
        """Takes a value that the user gave for `key`, and returns its name. To name a module is to trust it."""
        if value is not None and not isinstance(value, str):
            _check_kind(key, value, f"{key} is {_type_name(value)}, which")
            name = name_of(key, value)
            self._objects[name], value = value, name
        if is_plugin(value) and not value.startswith("<"):
            self.trusted.add(value.rpartition(".")[0])
        return value

    def load(self, key: str, name: Any) -> Any:
        """The class or object that `name` stands for. A built-in backbone stays a name."""
        if not is_plugin(name):
            return _built_in(key, name)
        name = next((given for given in self._objects if agree(name, given)), name)
        if name not in self._objects:
            self._objects[name] = self._import(key, name)
        _check_kind(key, self._objects[name], f"{key} is {name}, which")
        return self._objects[name]

    def _import(self, key: str, path: str) -> Any:
        if path.startswith("<"):
            raise ConfigError(
                f"This run's {key} is {path}, a Python object without an import path, so it was not stored. Pass it "
                "again in Python. To use the command, train with the import path of a class or function instead."
            )
        module_name, _, attribute = path.rpartition(".")
        if not all(part.isidentifier() for part in path.split(".")) or attribute == "py":
            raise ConfigError(f"{key} is {path!r}. {_choices(key)} For a class in mine.py, write mine.ClassName.")
        if module_name == "__main__" and not (self._is_trusted(module_name) and _main_defines(attribute)):
            return self._import_from_notebook(key, attribute)
        if not self._is_trusted(module_name):
            raise ConfigError(
                f"The stored {key} is {path}, and importing {module_name} would run its code. If you trust that "
                f'module, add --trust {module_name}, or in Python trust=["{module_name}"].'
            )
        module = _imported(module_name, key, path)
        if not hasattr(module, attribute):
            where = getattr(module, "__file__", module_name)
            raise ConfigError(f"{key} is {path}, but {where} defines no {attribute}. Check the name.")
        return getattr(module, attribute)

    def _import_from_notebook(self, key: str, attribute: str) -> Any:
        """A notebook's class may have been moved into a file since."""
        for name in sorted(self.trusted - {"__main__"}):
            if hasattr(module := _imported(name, key, f"__main__.{attribute}"), attribute):
                return getattr(module, attribute)
        raise ConfigError(
            f"The stored {key}, {attribute}, was defined in a notebook. Define it again and pass "
            'trust=["__main__"], or copy it into a file such as mine.py and add --trust mine.'
        )

    def _is_trusted(self, module: str) -> bool:
        names = {module, "__main__"} if module == script_name() else {module}
        return any(f"{name}.".startswith(f"{trusted}.") for name in names for trusted in self.trusted)


def _main_defines(attribute: str) -> bool:
    return hasattr(sys.modules["__main__"], attribute)


def _imported(module: str, key: str, path: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a user's file never hides a library
    importlib.invalidate_caches()  # the file may be newer than this process
    try:
        return importlib.import_module("__main__" if module == script_name() else module)
    except Exception as error:  # the user's code can fail in any way
        weights = f" For timm's weights, give --model.pretrained timm/{path} instead." * (key == "model.backbone")
        raise ConfigError(
            f"{key} is {path}, but {module} could not be imported ({type(error).__name__}: {first_line(error)}). "
            f"Put a working {module.replace('.', '/')}.py in the working directory, or install it.{weights}"
        ) from error


def name_of(key: str, value: Any) -> str:
    """A built-in's name, or else the name of a user's object."""
    for name, built_in in BUILT_IN.get(key, {}).items():
        if value is built_in:
            return name
    return name_of_object(key, value)


def _built_in(key: str, name: Any) -> Any:
    if key == "model.backbone":
        return name
    if not isinstance(name, str) or name not in BUILT_IN.get(key, ()):
        raise ConfigError(f"{key} is {name!r}, which is unknown. {_choices(key)} Or give an import path: mine.Name.")
    return BUILT_IN[key][name]


def _choices(key: str) -> str:
    if key in BUILT_IN:
        return f"Choose one of: {', '.join(BUILT_IN[key])}."
    if key == "data.transform":
        return "Give an import path such as mine.transform. The built-in augmentations are values of --data.augment."
    return "Give a name such as conv4 or resnet18, and its weights with --model.pretrained."


def _check_kind(key: str, value: Any, subject: str) -> None:
    if key == "dataset":
        fits = isinstance(value, Dataset) or (callable(value) and not isinstance(value, DataModule | nn.Module))
    elif key == "model.backbone":
        fits = callable(value)
    elif key == "data.transform":
        fits = callable(value) and not isinstance(value, type)
    else:
        fits = isinstance(value, type) and issubclass(value, Algorithm if key == "algorithm" else Norm)
    if not fits:
        raise ConfigError(f"{subject} does not fit. It must be {PLUGIN_KEYS[key]}. {_choices(key)}")


def _type_name(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"an object of type {type(value).__name__}"
