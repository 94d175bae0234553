"""Writes files so that nothing is lost: never half a file, and never over an input or a user's own file."""

import hashlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from mnorm.errors import ConfigError, RunError
from mnorm.text import show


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
    """Replaces a file in one step: whatever happens, it is either the earlier file or the new one."""
    partial = path.with_name(f".{path.name}.mnorm-partial")  # a rename is atomic only within one file system
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # a leftover may be a link, which opening would follow
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses for as long as another program, such as a virus scanner, has the file open."""
    for seconds in (0.1, 0.5, 2, 8) if sys.platform == "win32" else ():
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(seconds)
    partial.replace(path)


def set_aside(path: Path, label: str = "earlier") -> Path:
    """Renames a.csv to a_<label>.csv, or if that is taken to a_<label>_2.csv, and so on."""
    numbers = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    names = (path.with_stem(f"{path.stem}_{label}{number}") for number in numbers)
    with writing(path):
        return path.rename(next(name for name in names if not os.path.lexists(name)))


def write_keeping(path: Path, content: bytes) -> None:
    """Writes a file. One of that name with other contents is set aside, since it may hold a user's edits."""
    if path.is_file() and path.read_bytes() not in (b"", content):
        show(f"Note: the earlier {path} is kept as {set_aside(path).name}.", file=sys.stderr)
    atomic_write(path, content)


def check_output(path: Path, is_same_kind: Callable[[bytes], object], inputs: Iterable[object] = ()) -> None:
    """Refuses an output that would replace anything but the command's own earlier output. Call it before the work.

    Args:
        is_same_kind: Whether a file's contents look like what this command writes.
        inputs: What the command reads. Anything but a path is ignored.
    """
    if not path.exists():
        return
    paths = (Path(given).expanduser() for given in inputs if isinstance(given, str | os.PathLike))
    if any(os.path.exists(given) and path.samefile(given) for given in paths):
        problem = "is also an input"
    elif not path.is_file() or ((content := path.read_bytes()) and not is_same_kind(content)):
        problem = "was not written by this command"
    elif content and _written_hash(path) not in (None, _hash(content)):
        problem = "has been edited since mnorm wrote it"
    else:
        return
    raise ConfigError(f"{path} {problem}, so it is not replaced. Choose another name, or move that file away.")


def write_output(path: Path, content: bytes) -> None:
    """Writes a file that has passed `check_output`, and remembers its hash, by which an edit can be told later."""
    is_unedited = path.is_file() and _written_hash(path) == _hash(path.read_bytes())
    (atomic_write if is_unedited else write_keeping)(path, content)
    with suppress(RunError):  # without the hash, the next write sets this file aside
        atomic_write(_hash_file(path), _hash(content))


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _hash_file(path: Path) -> Path:
    cache = Path(os.environ.get("MNORM_CACHE_DIR") or platformdirs.user_cache_dir("mnorm")).expanduser()
    return cache / "outputs" / _hash(os.fsencode(path.parent.resolve() / path.name)).hex()


def _written_hash(path: Path) -> bytes | None:
    with suppress(OSError):
        return _hash_file(path).read_bytes()
    return None
