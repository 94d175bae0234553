"""Format 1 to 2: the weights and the model's arguments."""

from typing import Any


def migrate_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of format 1 -> one whose state dicts, optimizer and `hyper_parameters` are of format 2."""
    return checkpoint
