"""Unpacks an archive once into the cache, and refuses one that would fill the disk."""

import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from data_modules.errors import DataError, writing_to_cache
from data_modules.limits import check_limit
from data_modules.seeding import digest
from data_modules.storage.files import file_stamp, hash_of_files

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ALWAYS_ALLOWED = 100 * 10**6  # bytes
DISK_BLOCK = 4096  # what even an empty file or folder is taken to cost


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def unpacked(archive: Path, cache_dir: Path, unpack: Callable[[Path, Path], None] | None = None) -> Path:
    """The archive's contents. They are unpacked again if some were removed, as from a scratch disk.

    For a file of another kind, `unpack` writes its contents into a new folder.
    """
    if unpack is None and not is_archive(archive):
        raise DataError(f"{archive} is neither a folder nor an archive ({', '.join(ARCHIVE_SUFFIXES)}).")
    stamp = digest((archive.resolve(), file_stamp(archive.stat())))
    target = cache_dir / "unpacked" / hash_of_files([archive], stamp, cache_dir)[:24]
    if _is_complete(target):  # needs no lock, so the cache may be read-only
        return target
    with writing_to_cache(cache_dir), FileLock(target.with_suffix(".lock")):
        if not _is_complete(target):
            for stale in [*target.parent.glob(f"{target.name}.partial*"), *filter(Path.exists, [target])]:
                shutil.rmtree(stale)
            with tempfile.TemporaryDirectory(prefix=f"{target.name}.partial", dir=target.parent) as partial:
                (unpack or _unpack)(archive, contents := Path(partial, "contents"))
                target.with_suffix(".size").write_text(_size_of(contents))
                contents.rename(target)
    return target


def _size_of(folder: Path) -> str:
    sizes = [os.lstat(os.path.join(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names]
    return f"{len(sizes)} files, {sum(sizes)} bytes"


def _is_complete(target: Path) -> bool:
    try:
        return target.is_dir() and target.with_suffix(".size").read_text() == _size_of(target)
    except (OSError, ValueError):
        return False


class Budget:
    """Adds up an archive's members before they are written."""

    def __init__(self, archive: Path) -> None:
        self.archive = archive
        self.packed_bytes = max(archive.stat().st_size, 1)
        self.files = self.bytes = 0

    def add(self, size: int) -> None:
        self.files += 1
        self.bytes += max(size, DISK_BLOCK)
        check_limit(self.archive, self.files, "files in a folder tree or an archive", "Give a part of the data.")
        if self.bytes > ALWAYS_ALLOWED:
            fix = "That is unlike an archive of images. If you trust it, unpack it yourself, and give the folder."
            check_limit(f"Unpacked, {self.archive}", self.bytes / self.packed_bytes, "times the archive's size", fix)

    def tar_filter(self, member: tarfile.TarInfo, target: str) -> tarfile.TarInfo:
        self.add(member.size)
        return tarfile.data_filter(member, target)


def _unpack(archive: Path, target: Path) -> None:
    target.mkdir()
    budget = Budget(archive)
    try:
        # Both calls keep every member inside the target, and write no more of it than its declared size.
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:
                for member in zipped.infolist():
                    member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
                    budget.add(member.file_size)
                zipped.extractall(target, zipped.infolist())
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(target, filter=budget.tar_filter)
    except UnicodeDecodeError as error:
        raise DataError(f"The names in {archive} are not UTF-8. Unpack it yourself, and give the folder.") from error
    except tarfile.FilterError as error:
        raise DataError(f"{archive} reaches outside its own folder ({error}). Get a clean copy.") from error
    except RuntimeError as error:  # a password, or a compression method that Python lacks
        raise DataError(f"{archive} cannot be unpacked ({error}). Unpack it yourself, and give the folder.") from error
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError) as error:
        reason = str(error).splitlines()[0]
        raise DataError(
            f"{archive} cannot be unpacked ({reason}). It may be an incomplete download, or a web page saved "
            "under an archive's name. Download it again."
        ) from error
