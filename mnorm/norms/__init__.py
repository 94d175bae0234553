"""The norms, and the conversion that puts them into a network. Imports torch only."""

from mnorm.norms import aliases  # noqa: F401
from mnorm.norms.core.base import Norm
from mnorm.norms.core.conversion import convert
from mnorm.norms.core.factory import CHOICES, NORMS, NormFactory, NormLike, option_names
from mnorm.norms.core.frame import Context, Output, Role
from mnorm.norms.core.moments import Moments, batch_moments, instance_moments, layer_moments
from mnorm.norms.core.network import NormalizedNetwork

__all__ = [
    "CHOICES",
    "NORMS",
    "Context",
    "Moments",
    "Norm",
    "NormFactory",
    "NormLike",
    "NormalizedNetwork",
    "Output",
    "Role",
    "batch_moments",
    "convert",
    "instance_moments",
    "layer_moments",
    "option_names",
]
