"""The norms, and the conversion that puts them into a network. Imports torch only."""

from mnorm.norms.base import Norm
from mnorm.norms.conversion import convert
from mnorm.norms.factory import NORMS, NormFactory
from mnorm.norms.frame import Context, Output, Role
from mnorm.norms.moments import Moments, batch_moments, instance_moments, layer_moments
from mnorm.norms.network import NormalizedNetwork

__all__ = [
    "NORMS",
    "Context",
    "Moments",
    "Norm",
    "NormFactory",
    "NormalizedNetwork",
    "Output",
    "Role",
    "batch_moments",
    "convert",
    "instance_moments",
    "layer_moments",
]
