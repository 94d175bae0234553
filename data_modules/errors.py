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


def first_few(names: Iterable[object], limit: int) -> list[str]:
    """The first names, and then "and N more". In place of "and 1 more" stands that name."""
    listed = [str(name) for name in names]
    return listed if len(listed) <= limit + 1 else [*listed[:limit], f"and {len(listed) - limit:,} more"]


def truncated_list(names: Iterable[object], limit: int = 6) -> str:
    """`first_few` in one line."""
    listed = list(names)
    shown = first_few(listed, limit)
    return ", ".join(shown) if len(listed) <= limit + 1 else f"{', '.join(shown[:-1])} {shown[-1]}"
