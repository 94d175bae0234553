"""Decodes a data set once, into a memory-mapped uint8 file."""

import errno
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from data_modules.errors import DataError, writing_to_cache
from data_modules.seeding import digest
from data_modules.storage.decoding import Preprocessing, pixel_limit
from data_modules.storage.index import ImageIndex

FORMAT_VERSION = 1  # part of the cache key, so changing it rebuilds every cache
CHUNK = 256  # the most images in memory at once while the cache is built


class ImageCache:
    """The preprocessed pixels of an index's images, in the same order.

    Attributes:
        broken: The error for each image that could not be decoded, by image number. Such an image is all zeros.
        fingerprint: A hash of the images' contents and their preprocessing.
    """

    def __init__(self, index: ImageIndex, preprocessing: Preprocessing, cache_dir: Path) -> None:
        self.shape = (len(index.names), preprocessing.size, preprocessing.size, preprocessing.channels)
        key = digest((FORMAT_VERSION, index.stamp, *astuple(preprocessing)))[:24]
        self.path = cache_dir / "images" / f"{key}.uint8"
        self._pixels: np.ndarray | None = None

        with writing_to_cache(cache_dir), FileLock(self.path.with_suffix(".lock")):
            record = self._read_record() or self._build(index, preprocessing)
        self.fingerprint: str = record["fingerprint"]
        self.broken = {int(number): str(reason) for number, reason in record["broken"].items()}

    def __getitem__(self, images: np.ndarray) -> Tensor:
        """(B,) numbers -> (B, C, H, W) uint8, with the channels last in memory."""
        if self._pixels is None:
            self._pixels = np.memmap(self.path, np.uint8, "r", shape=self.shape)
        return torch.from_numpy(np.asarray(self._pixels[images])).permute(0, 3, 1, 2)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pixels": None}  # a worker maps the file itself instead of receiving a copy

    def _read_record(self) -> dict[str, Any] | None:
        """The metadata of a complete cache, or None. It is written last, so an interrupted build has none."""
        try:
            record = json.loads(self.path.with_suffix(".json").read_text())
            return record if self.path.stat().st_size == np.prod(self.shape) else None
        except (FileNotFoundError, ValueError):
            return None

    def _build(self, index: ImageIndex, preprocessing: Preprocessing) -> dict[str, Any]:
        broken: dict[int, str] = {}
        failed_reads: list[bool] = []

        def decode(number: int) -> tuple[bytes, str]:
            try:
                with index.open(index.sources[number]) as image:
                    return preprocessing(image).tobytes(), index.identify(index.sources[number])
            except (MemoryError, DataError):
                raise  # not caused by this image, so it must not be recorded as broken
            except Exception as error:  # each of Pillow's decoders fails in its own way
                broken[number] = getattr(error, "strerror", None) or str(error)
                failed_reads.append(getattr(error, "errno", None) not in (None, errno.ENOENT))
                return bytes(int(np.prod(self.shape[1:]))), "broken"

        self.path.with_suffix(".json").unlink(missing_ok=True)
        hasher, partial, count = hashlib.sha256(), self.path.with_suffix(".partial"), self.shape[0]
        progress = tqdm(total=count, desc="Caching images", unit=" images", leave=False, mininterval=1)
        try:
            with (
                partial.open("wb") as file,
                ThreadPoolExecutor(torch.get_num_threads()) as pool,
                progress,
                pixel_limit(),
            ):
                map_images = pool.map if index.thread_safe else map
                for start in range(0, count, CHUNK):
                    for pixels, content in map_images(decode, range(start, min(start + CHUNK, count))):
                        file.write(pixels)
                        hasher.update(content.encode())
                        progress.update()
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        record = {
            "fingerprint": digest((hasher.hexdigest(), *astuple(preprocessing))),
            "broken": dict(sorted(broken.items())),
        }
        if not any(failed_reads):  # an I/O error may be temporary, so do not remember it
            self.path.with_suffix(".json").write_text(json.dumps(record))
        return record
