"""Reads single images from TFRecord files by offset. Only the offsets are cached, never the pixels."""

import os
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from data_modules.errors import DataError
from data_modules.seeding import digest

HEADER = struct.Struct("<QI")  # a record is its length and that length's CRC, the payload, and the payload's CRC
FOOTER_SIZE = 4


class RecordFile:
    """One class's file, which should hold `count` records."""

    def __init__(self, path: Path, count: int, cache_dir: Path) -> None:
        self.path = path
        self.count = count
        self.cache_dir = cache_dir

    def read(self, numbers: Iterable[int]) -> list[bytes]:
        """The encoded images of these records."""
        offsets, images = self.offsets(), []
        with self.path.open("rb") as file:
            for number in numbers:
                file.seek(offsets[number])
                length, _ = HEADER.unpack(file.read(HEADER.size))
                try:
                    images.append(_image_of(file.read(length)))
                except (DecodeError, LookupError, TypeError) as error:
                    raise self.damaged(f"record {number} holds no image") from error
        return images

    def offsets(self) -> np.ndarray:
        """Where each record starts. The record headers are scanned on first use, and the result is cached."""
        stat = self.path.stat()
        key = digest((self.path.resolve(), self.count, stat.st_size, stat.st_mtime_ns))[:24]
        saved = self.cache_dir / "offsets" / f"{key}.int64"
        if not saved.is_file() or saved.stat().st_size != 8 * self.count:
            offsets = self._scan(stat.st_size)
            saved.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=saved.parent, delete=False) as partial:
                partial.write(offsets.tobytes())
            os.replace(partial.name, saved)
        return np.memmap(saved, np.int64, "r")

    def _scan(self, size: int) -> np.ndarray:
        offsets, offset = [], 0
        with self.path.open("rb") as file:
            while offset + HEADER.size <= size:
                offsets.append(offset)
                file.seek(offset)
                offset += HEADER.size + HEADER.unpack(file.read(HEADER.size))[0] + FOOTER_SIZE
        if offset != size:
            raise self.damaged("it ends in the middle of a record")
        if len(offsets) != self.count:
            raise self.damaged(f"it has {len(offsets):,} records, and dataset_spec.json says {self.count:,}")
        return np.array(offsets, dtype=np.int64)

    def damaged(self, reason: str) -> DataError:
        return DataError(f"{self.path} is damaged: {reason}. Copy it again, or convert this source again.")


def _fields(message: bytes, number: int) -> list[Any]:
    fields: Any = UnknownFieldSet(Empty.FromString(message))  # protobuf's way to read a message without its schema
    return [field.data for field in fields if field.field_number == number]


def _image_of(example: bytes) -> bytes:
    """A tf.Example's features (1) are entries (1) of a name (1) and a feature (2): a list (1) of bytes (1)."""
    features = {_fields(entry, 1)[0]: _fields(entry, 2)[0] for entry in _fields(_fields(example, 1)[0], 1)}
    return bytes(_fields(_fields(features[b"image"], 1)[0], 1)[0])
