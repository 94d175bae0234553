"""Finds a benchmark's folders and lists under a root, however they are spelled, nested or packed."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from data_modules.errors import DataError
from data_modules.storage.archives import is_archive, unpacked
from data_modules.storage.files import child, entries, nearest, normalize_name, normalize_path, read_lines, subfolders
from data_modules.storage.options import LITERAL
from data_modules.storage.parquet import check_whole, is_parquet, parquet_files, read_parquet
from data_modules.storage.tables.columns import Row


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


def named_parquet_files(root: Path, name: str) -> list[Path]:
    """A benchmark's files: those of `root` itself, or of the nearest folder below it that has `name` in its own."""

    def find(folder: Path) -> list[Path]:
        is_named = normalize_name(name) in normalize_name(folder.name)
        is_at_top = folder == root and any(map(is_parquet, [*root.iterdir(), *root.glob("data/*")]))
        return [folder] if is_at_top or (is_named and parquet_files(folder)) else []

    found = nearest(root, name, find) if root.is_dir() else root
    return [] if found is None else parquet_files(found)


def parquet_rows(files: list[Path], cache_dir: Path) -> list[Row]:
    """A benchmark's images from the Hub, whose files' splits are not the benchmark's."""
    if not files:
        raise DataError("This data set has no parquet files. Set --data.root to another copy.")
    check_whole(files, files[0].parent)
    return [row._replace(split="") for row in read_parquet(files, cache_dir, LITERAL)]
