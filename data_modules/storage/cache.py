"""Decodes a data set once, into a memory-mapped uint8 file."""

import errno
import hashlib
import json
import math
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from data_modules.errors import DataError, writing_to_cache
from data_modules.seeding import digest
from data_modules.storage.decoding import BrokenImage, Preprocessing, open_image, opened, pixel_limit
from data_modules.storage.files import file_stamp, hash_of_files, remembered, short_hash
from data_modules.storage.index import ImageIndex

FORMAT_VERSION = 2  # part of the cache key, so changing it rebuilds every cache
CHUNK = 256  # the most images in memory at once while the cache is built
CHUNK_BYTES = 2**28
Metadata = dict[str, np.ndarray]


class Decoded(NamedTuple):
    pixels: bytes
    content: str = ""
    error: BaseException | None = None


class ImageCache:
    """The preprocessed pixels of an index's images, in the same order. A damaged cache is built again.

    Attributes:
        broken: The error for each image that could not be decoded, by image number. Such an image is all zeros.
        hashes: (N, 2) int64. For each image a hash of its source, which holds at any image size, and one of its
            cached pixels, which holds in any lossless file format.
    """

    def __init__(self, index: ImageIndex, preprocessing: Preprocessing, cache_dir: Path) -> None:
        self.shape = (len(index.names), preprocessing.size, preprocessing.size, preprocessing.channels)
        self._settings = tuple(preprocessing.as_dict().values())
        files = _hash_of_image_files(index, cache_dir)
        decoder = ["all channels"] if index.open is open_image else []
        key = digest((FORMAT_VERSION, files or index.stamp, *self._settings, *decoder))[:24]
        self.path = cache_dir / "images" / f"{key}.uint8"
        self._pixels: np.ndarray | None = None

        if (metadata := self._read_metadata()) is None:  # reading needs no lock, so the cache may be read-only
            with writing_to_cache(cache_dir), FileLock(self.path.with_suffix(".lock")):
                metadata = self._read_metadata() or self._build(index, preprocessing, files)
        self._contents, self.hashes = metadata["contents"], metadata["hashes"]
        self.broken = {int(number): str(reason) for number, reason in json.loads(metadata["broken"].item()).items()}

    @property
    def fingerprint(self) -> str:
        """A hash of the images' contents and their preprocessing. Runs store it, so its formula must not change."""
        return self.fingerprint_without(self.broken)

    def fingerprint_without(self, skipped: Collection[int]) -> str:
        contents = (
            b"broken" if number in skipped else content for number, content in enumerate(self._contents.tolist())
        )
        return digest((hashlib.sha256(b"".join(contents)).hexdigest(), *self._settings))

    def __getitem__(self, images: np.ndarray) -> Tensor:
        """(B,) numbers -> (B, C, H, W) uint8, with the channels last in memory."""
        if self._pixels is None:
            self._pixels = np.memmap(self.path, np.uint8, "r", shape=self.shape)
        return torch.from_numpy(np.asarray(self._pixels[images])).permute(0, 3, 1, 2)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "shape": self.shape, "_pixels": None}  # all that a worker needs to map the file

    def _read_metadata(self) -> Metadata | None:
        """The metadata of a sound cache, or None. It is written last, so an interrupted build has none."""
        try:
            with self.path.with_suffix(".npz").open("rb") as file:
                metadata = dict(np.load(file))  # a zip file, which has checksums of its own
            return metadata if self._checksum() == str(metadata["checksum"]) else None
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            return None

    def _checksum(self) -> str:
        """The pixels are read for it only if the file has been touched since the last time."""

        def compute() -> str:
            checksum = 0
            with self.path.open("rb") as file:
                while block := file.read(2**20):
                    checksum = zlib.crc32(block, checksum)
            return str(checksum)

        stamp = digest((self.path, file_stamp(self.path.stat())))[:24]
        return remembered(self.path.parents[1] / "checksums" / stamp, compute)

    def _build(self, index: ImageIndex, preprocessing: Preprocessing, files: str | None) -> Metadata:
        for stale in (".npz", ".partial"):
            self.path.with_suffix(stale).unlink(missing_ok=True)
        if (size := math.prod(self.shape)) > (free := shutil.disk_usage(self.path.parent).free) > 0:
            raise DataError(
                f"{self.shape[0]:,} images of {preprocessing.size} px need {size / 1e9:,.1f} GB in {self.path.parent}, "
                f"which has {free / 1e9:,.1f} GB free. Lower --data.image_size, or set --data.cache_dir."
            )
        partial, checksum, images, hashes = self.path.with_suffix(".partial"), 0, [], []
        try:
            with partial.open("wb") as file:
                for image in _decode_all(index, preprocessing):
                    file.write(image.pixels)
                    checksum = zlib.crc32(image.pixels, checksum)
                    hashes.append((short_hash(image.content.encode()), short_hash(image.pixels)))
                    images.append(image._replace(pixels=b""))
                file.flush()
                os.fsync(file.fileno())
            if files and all(image.content for image in images) and digest(image.content for image in images) != files:
                raise DataError("Some images changed while they were read. Run this again once they are all in place.")
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        errors = {number: image.error for number, image in enumerate(images) if image.error is not None}
        reasons = {number: getattr(error, "strerror", None) or str(error) for number, error in errors.items()}
        metadata: dict[str, Any] = {
            "checksum": np.array(checksum),
            "contents": np.array([image.content.encode() for image in images]),
            "hashes": np.array(hashes, np.int64),
            "broken": np.array(json.dumps(reasons)),
        }
        # An I/O error may be temporary, so do not remember it.
        if all(getattr(error, "errno", None) in (None, errno.ENOENT) for error in errors.values()):
            np.savez(self.path.with_suffix(".npz"), **metadata)
        return metadata


def _hash_of_image_files(index: ImageIndex, cache_dir: Path) -> str | None:
    """Lets moved or copied files find their cache. None if the images are not plain files that can all be read."""
    if index.has_files:
        with suppress(OSError):
            return hash_of_files(index.sources, index.stamp, cache_dir)
    return None


def _decode_all(index: ImageIndex, preprocessing: Preprocessing) -> Iterator[Decoded]:
    blank = bytes(preprocessing.size**2 * preprocessing.channels)

    def decode(source: str) -> Decoded:
        content = ""
        try:
            with opened(index.open, source) as picture:
                content = index.identify(source)
                return Decoded(preprocessing(picture).tobytes(), content)
        except BrokenImage as error:
            return Decoded(blank, content, (error.__cause__ or error).with_traceback(None))

    chunk = max(1, min(CHUNK, CHUNK_BYTES // len(blank)))
    progress = tqdm(total=len(index.sources), desc="Caching images", unit=" images", leave=False, mininterval=1)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, progress, pixel_limit():
        map_images = pool.map if index.thread_safe else map
        for start in range(0, len(index.sources), chunk):
            for image in map_images(decode, index.sources[start : start + chunk]):
                yield image
                progress.update()
