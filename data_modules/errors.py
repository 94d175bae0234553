"""Errors about the data, whose messages give the cause and the fix, and helpers for raising them."""

import errno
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
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some space there, or set" if is_full else "Set"
        raise DataError(
            f"The cache at {cache_dir} lacks this data, and writing to it failed ({error}). "
            f"{fix} --data.cache_dir to another folder that you can write to."
        ) from error


def check_at_least(minimum: int, **settings: int | None) -> None:
    """Raises a `DataError` for a setting below `minimum`. Settings that are None are skipped."""
    for key, value in settings.items():
        if value is not None and value < minimum:
            raise DataError(f"data.{key} must be at least {minimum}, not {value}.")


def check_at_most(maximum: int, **settings: int | None) -> None:
    for key, value in settings.items():
        if value is not None and value > maximum:
            raise DataError(f"data.{key} must be at most {maximum:,}, not {value:,}.")


def truncated_list(names: Iterable[object], limit: int = 6) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    if len(listed) <= limit + 1:  # the last name says more than "and 1 more"
        return ", ".join(listed)
    return f"{', '.join(listed[:limit])} and {len(listed) - limit:,} more"
