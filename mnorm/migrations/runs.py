"""Format 1 to 2: a run's record and its results."""

from typing import Any


def migrate_record(checkpoint: dict[str, Any]) -> None:
    """Changes the checkpoint's `mnorm_run` in place, but for its config and protocol."""


def migrate_scores(results: dict[str, Any]) -> None:
    """Changes the contents of results.json in place, but for its config and protocol."""
