"""Writes files so that a crash or a full disk never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mnorm.errors import RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a `RunError`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Files saved earlier are intact. Free some space "
            "or fix the folder, then run the command again."
        ) from error


def atomic_write(path: Path, content: bytes | memoryview) -> None:
    """Replaces a file in one step: whatever happens, it is either the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")  # a rename is atomic only within one file system
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # a leftover may be a link, which opening would follow
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
