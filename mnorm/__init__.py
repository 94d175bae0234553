"""Normalization as one switch, for few-shot learning and domain generalization."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mnorm.errors import ConfigError
    from mnorm.inference.classifier import Classifier
    from mnorm.norms import NormalizedNetwork, convert

__all__ = ["Classifier", "ConfigError", "NormalizedNetwork", "convert"]
__version__ = "0.1.0"

_HOMES = {
    "Classifier": "mnorm.inference.classifier",
    "ConfigError": "mnorm.errors",
    "NormalizedNetwork": "mnorm.norms",
    "convert": "mnorm.norms",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `mnorm --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'mnorm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
