"""Reads single images from TFRecord files by offset. Only the offsets are cached, never the pixels."""

import struct
import uuid
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from data_modules.errors import DataError, writing_to_cache
from data_modules.seeding import digest
from data_modules.storage.files import file_stamp, short_hash

HEADER = struct.Struct("<QI")  # a record is its length and that length's CRC, the payload, and the payload's CRC
FOOTER_SIZE = 4
INDEX_VERSION = 2  # part of the cache key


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
        """Where each record starts."""
        return np.memmap(self._index_path, np.int64, "r")[: self.count]

    def content_hash(self) -> int:
        """A hash of the records' own checksums, which tells files apart without reading their images."""
        return int(np.memmap(self._index_path, np.int64, "r")[self.count])

    @cached_property
    def _index_path(self) -> Path:
        """A file of the offsets, the content hash, and a checksum of both. It is written if it is not sound."""
        stat = self.path.stat()
        key = digest((INDEX_VERSION, self.path.resolve(), self.count, file_stamp(stat)))[:24]
        saved = self.cache_dir / "offsets" / f"{key}.int64"
        if not saved.is_file() or (content := saved.read_bytes()) != _with_checksum(content[:-8]):
            content = _with_checksum(self._scan(stat.st_size).tobytes())
            with writing_to_cache(self.cache_dir):
                saved.parent.mkdir(parents=True, exist_ok=True)
                partial = saved.with_suffix(f".{uuid.uuid4().hex}")
                partial.write_bytes(content)
                partial.replace(saved)
        return saved

    def _scan(self, size: int) -> np.ndarray:
        offsets, offset, checksums = [], 0, bytearray()
        with self.path.open("rb") as file:
            while len(header := file.read(HEADER.size)) == HEADER.size:
                offsets.append(offset)
                offset += HEADER.size + HEADER.unpack(header)[0] + FOOTER_SIZE
                if offset > size:
                    break
                file.seek(offset - FOOTER_SIZE)
                checksums += header + file.read(FOOTER_SIZE)
        if offset != size:
            raise self.damaged("it ends in the middle of a record")
        if len(offsets) != self.count:
            raise self.damaged(f"it has {len(offsets):,} records, and dataset_spec.json says {self.count:,}")
        return np.array([*offsets, short_hash(bytes(checksums))], dtype=np.int64)

    def damaged(self, reason: str) -> DataError:
        return DataError(f"{self.path} is damaged: {reason}. Copy it again, or convert this source again.")


def _with_checksum(content: bytes) -> bytes:
    return content + struct.pack("<q", short_hash(content))


def _fields(message: bytes, number: int) -> list[Any]:
    fields: Any = UnknownFieldSet(Empty.FromString(message))  # protobuf's way to read a message without its schema
    return [field.data for field in fields if field.field_number == number]


def _image_of(example: bytes) -> bytes:
    """A tf.Example's features (1) are entries (1) of a name (1) and a feature (2): a list (1) of bytes (1)."""
    features = {_fields(entry, 1)[0]: _fields(entry, 2)[0] for entry in _fields(_fields(example, 1)[0], 1)}
    return bytes(_fields(_fields(features[b"image"], 1)[0], 1)[0])
