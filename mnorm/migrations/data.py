"""Format 1 to 2: the data's settings."""

from typing import Any


def migrate_data(config: dict[str, Any], protocol: dict[str, Any] | None) -> None:
    """Changes a run's config and protocol in place. A run's config.yaml comes without a protocol."""
