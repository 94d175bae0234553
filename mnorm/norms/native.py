"""The choice of no replacement: the backbone keeps its own norm layers, whatever they are."""

from mnorm.norms.core.base import Norm


class Native(Norm):
    """Never built as a layer. With it, `convert` only wraps a copy of the network, so that algorithms can call it."""
