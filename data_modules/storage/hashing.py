"""Knows files by their content, without reading them again while they are unchanged."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from data_modules.seeding import digest


def file_hash(source: str | Path) -> str:
    with open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(stat: os.stat_result) -> tuple[int, ...]:
    """Changes when a file is edited or replaced, even by a tool that keeps its size and modification time."""
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def hash_of_files(files: Sequence[str | Path], stamp: str, cache_dir: Path) -> str:
    """One hash of the files' contents, in order. The cache remembers it under `stamp`, which changes when they do."""
    note = cache_dir / "hashes" / stamp[:24]
    with suppress(OSError, ValueError):
        remembered, repeated = note.read_text().split()  # twice, since a damaged hash can still look like one
        if remembered == repeated:
            return remembered
    content = digest(map(file_hash, tqdm(files, desc="Hashing", unit=" files", leave=False, delay=1)))
    with suppress(OSError):  # with a read-only cache, the files are hashed each time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{content} {content}")
    return content


def short_hash(content: bytes) -> int:
    """64 bits, as an int64: small enough that a checkpoint can hold one for each image."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
