"""Errors about the data, whose messages give the cause and the fix, and helpers for raising them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class DataError(ValueError):
    """The data, or a data setting, cannot be used."""


class DataNotFound(DataError):
    """The data set was not found under `data.root`."""


@contextmanager
def writing_to_cache(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Writing to the cache at {cache_dir} failed ({error}). Free some space there, or set --data.cache_dir."
        ) from error


def check_at_least(minimum: int, **settings: int | None) -> None:
    """Raises a `DataError` for a setting below `minimum`. Settings that are None are skipped."""
    for key, value in settings.items():
        if value is not None and value < minimum:
            raise DataError(f"data.{key} must be at least {minimum}, not {value}.")


def truncated_list(names: Iterable[object], limit: int = 6) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
