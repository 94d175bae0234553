"""Finds data in folders and archives, tolerating different spellings and nesting."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from data_modules.errors import DataError, truncated_list
from data_modules.storage.archives import is_archive, unpacked

SEARCH_DEPTH = 4  # how many folders above its data a root may be


def absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def normalize_name(name: str) -> str:
    """A name without case, spaces, hyphens and underscores: `Real World` and `real_world` match."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())


def normalize_path(path: str) -> str:
    """An image's relative path, with normalized folder names and a lower-case file name."""
    folders, _, name = path.rpartition("/")
    return f"{normalize_name(folders)}/{unicodedata.normalize('NFC', name).casefold()}"


def is_system_file(name: str) -> bool:
    """Whether a file or folder is hidden, or was made by the operating system."""
    return name.startswith(".") or name.casefold() in ("__macosx", "thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted((entry for entry in found if not is_system_file(entry.name)), key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def child(folder: Path, name: str) -> Path | None:
    """The subfolder called `name`, in any spelling."""
    matches = [path for path in subfolders(folder) if normalize_name(path.name) == normalize_name(name)]
    if len(matches) > 1:
        raise DataError(
            f"{folder} has several folders for {name}: {truncated_list(p.name for p in matches)}. Keep one."
        )
    return matches[0] if matches else None


def _levels(root: Path) -> Iterator[list[Path]]:
    level = [root]
    for _ in range(SEARCH_DEPTH):
        yield level
        level = [path for folder in level for path in subfolders(folder) if os.access(path, os.R_OK | os.X_OK)]
    yield level


def nearest(root: Path, what: str, find: Callable[[Path], list[Path]]) -> Path | None:
    """The shallowest match of `find` at or below `root`. Two matches at that depth raise a `DataError`."""
    for level in _levels(root):
        found = list({path.resolve(): path for folder in level for path in find(folder)}.values())
        if len(found) > 1:
            # Prefer an unpacked folder to the archive beside it.
            found = [path for path in found if path.is_dir()] or found
        if len(found) > 1:
            raise DataError(f"Found {what} more than once: {truncated_list(found)}. Give the path of the one to use.")
        if found:
            return found[0]
    return None


def locate(root: Path, what: str, is_match: Callable[[Path], bool], archive_word: str, cache_dir: Path) -> Path | None:
    """The folder for which `is_match` holds: `root`, one below it, or one inside an archive.

    An archive below `root` is opened only if its name contains `archive_word`.
    """

    def find(folder: Path) -> list[Path]:
        if is_match(folder):
            return [folder]
        named = (Path(entry) for entry in entries(folder) if normalize_name(archive_word) in normalize_name(entry.name))
        # Also return matching folders beside an archive, so that `nearest` can prefer them.
        archives = [path for path in named if is_archive(path)]
        return archives + [path for path in subfolders(folder) if archives and is_match(path)]

    found = root if root.is_file() else nearest(root, what, find) if root.is_dir() else None
    if found is not None and found.is_file():
        return nearest(unpacked(found, cache_dir), what, lambda folder: [folder] if is_match(folder) else [])
    return found


def locate_named(root: Path, name: str, cache_dir: Path, not_beside: Sequence[str] = ()) -> Path | None:
    """The folder of this name at or below `root`, or the one in `<name>.zip` there.

    A match with a sibling named in `not_beside` belongs to another data set, and is skipped.
    """

    def is_match(folder: Path) -> bool:
        # Unzipping into a folder of the archive's name nests the real one inside it.
        is_innermost = normalize_name(folder.name) == normalize_name(name) and child(folder, name) is None
        return is_innermost and not any(child(folder.parent, other) for other in not_beside)

    return locate(root, name, is_match, f"{name}.", cache_dir)


def locate_file(root: Path, name: str, cache_dir: Path) -> Path | None:
    """The file of this name at or below `root`, which may be an archive."""
    folder = unpacked(root, cache_dir) if is_archive(root) else root
    if not folder.is_dir():
        return None
    return nearest(folder, name, lambda parent: [parent / name] if (parent / name).is_file() else [])


def listed_images(path: Path) -> dict[str, str]:
    """The images in a list of `<domain>/<class>/<file> <label>`, keyed by their normalized paths.

    The folder gives the class, so the label is not read.
    """
    names = (re.sub(r"\s+\d+$", "", line).replace("\\", "/") for line in read_lines(path))
    return {normalize_path("/".join(name.split("/")[-3:])): name for name in names}


def read_lines(path: Path) -> list[str]:
    """The lines of a list file that are not blank."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f'{path} is not UTF-8 text. Save it as UTF-8, which Excel calls "CSV UTF-8".') from error
