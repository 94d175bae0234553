"""Names the images of a table as they would be named in folders, so that both forms give the same splits."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from data_modules.storage.files import normalize_name
from data_modules.storage.index import ImageFile
from data_modules.storage.layouts import SPLIT_NAMES


class TableRow(NamedTuple):
    """One image of a CSV or parquet file. `source` is its path on disk, and `stamp` changes when it does."""

    source: str
    stamp: object
    file_name: str
    label: str
    domain: str
    split: str


def split_called(name: str) -> str:
    """train, val or test, or nothing if the name means none of them."""
    return SPLIT_NAMES.get(normalize_name(name), "")


def as_image_files(rows: Sequence[TableRow]) -> list[ImageFile]:
    """A single split counts as none: the Hub calls an undivided data set `train`."""
    is_divided = len({row.split for row in rows}) > 1
    files, seen = [], Counter[str]()
    for row in rows:
        domain, label, file_name = (unicodedata.normalize("NFC", t) for t in (row.domain, row.label, row.file_name))
        split = row.split if is_divided else ""
        name = "/".join(filter(None, (domain, label, split, file_name)))
        seen[name] += 1
        unique = name if seen[name] == 1 else f"{name} ({seen[name]})"
        files.append(ImageFile(domain, label, unique, row.source, row.stamp, split))
    return files
