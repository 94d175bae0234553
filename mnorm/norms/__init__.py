"""The norms, and the conversion that puts them into a network. Imports torch only."""

from mnorm.norms.base import Norm, norm_layers
from mnorm.norms.context import Context, Output, Role
from mnorm.norms.conversion import convert
from mnorm.norms.moments import Moments, batch_moments, instance_moments, layer_moments
from mnorm.norms.network import NormalizedNetwork
from mnorm.norms.registry import CHOICES, NORMS, NormFactory, NormLike, option_names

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
    "norm_layers",
    "option_names",
]
