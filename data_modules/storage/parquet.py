"""Reads images from parquet files as the Hugging Face `datasets` library writes them."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.archives import Budget, unpacked
from data_modules.storage.files import nearest, normalize_name
from data_modules.storage.hashing import file_stamp
from data_modules.storage.index import FolderScan
from data_modules.storage.tables import TableRow, split_called

ROWS_AT_ONCE = 64
LABEL_COLUMNS = ("label", "labels", "class", "fine_label")
SHARD = re.compile(r"(.*)-\d+-of-(\d+)")
UNLABELLED = -1  # in a ClassLabel column


def is_parquet(path: str | Path) -> bool:
    return str(path).lower().endswith(".parquet")


def parquet_files(root: Path) -> list[Path]:
    """`root` itself, or the parquet files at or below it."""
    if root.is_dir():
        return [Path(entry) for _, entry in FolderScan(is_parquet).walk(root)]
    return [root] if is_parquet(root) and root.is_file() else []


def named_parquet_files(root: Path, name: str) -> list[Path]:
    """A benchmark's files: those of `root` itself, or of the nearest folder below it that has `name` in its own."""

    def find(folder: Path) -> list[Path]:
        is_named = normalize_name(name) in normalize_name(folder.name)
        is_at_top = folder == root and any(map(is_parquet, [*root.iterdir(), *root.glob("data/*")]))
        return [folder] if is_at_top or (is_named and parquet_files(folder)) else []

    found = nearest(root, name, find) if root.is_dir() else root
    return [] if found is None else parquet_files(found)


def read_parquet(files: list[Path], cache_dir: Path) -> list[TableRow]:
    """Writes each file's images into the cache once. The split is read from a file's or its folder's name."""
    if len(folders := {file.parent.parent if split_called(file.parent.name) else file.parent for file in files}) > 1:
        raise DataError(
            f"There are parquet files in several folders: {truncated_list(sorted(folders), 3)}. They may be versions "
            "of the same images. Set --data.root to one of them."
        )
    _check_shards(files)
    rows = [row for file in files for row in _rows(file, cache_dir)]
    if not rows:
        raise DataError(f"{truncated_list(files, 3)}: no image has a label. Give files that have some.")
    return rows


def _check_shards(files: list[Path]) -> None:
    """Part of a data set must not pass for the whole."""
    shards = Counter((file.parent, found[1], int(found[2])) for file in files if (found := SHARD.match(file.name)))
    for (folder, name, total), count in shards.items():
        if count < total:
            raise DataNotFound(f"{folder} has {count} of the {total} parquet files of {name}. Get the others.")


def _rows(file: Path, cache_dir: Path) -> Iterator[TableRow]:
    with _opened(file) as parquet:
        image, label = _columns(file, parquet.schema_arrow)
        features = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = features.get("info", {}).get("features", {})
        present = [name for name in (label, "domain", "image_path") if name in parquet.schema_arrow.names]
        table = parquet.read([f"{image}.path", *present]).to_pylist()
    folder = unpacked(file, cache_dir, _write_images)
    split = split_called(re.split(r"[-_.]", file.name)[0]) or split_called(file.parent.name)
    for number, row in enumerate(table):
        names = [_name(file, features, column, row.get(column, "")) for column in (label, "domain")]
        if names[0] is not None:
            source, path = folder / str(number), row.get("image_path") or (row[image] or {}).get("path")
            file_name = PurePosixPath((path or f"{file.stem}-{number}").replace("\\", "/")).name
            yield TableRow(str(source), file_stamp(os.stat(source)), file_name, names[0], names[1] or "", split)


def _name(file: Path, features: dict[str, Any], column: str, value: Any) -> str | None:
    """A ClassLabel is stored as a number, with the names in the file's metadata."""
    names = features.get(column, {}).get("names")
    if value is None or (names is not None and value == UNLABELLED):
        return None
    if not isinstance(value, int | str) or (names is not None and value not in range(len(names))):
        raise DataError(f"In {file}, {value!r} is not one {column}. Give each image a single name or class number.")
    return str(value if names is None else names[value])


def _columns(file: Path, schema: Any) -> tuple[str, str]:
    images = [field.name for field in schema if {"bytes", "path"} <= {part.name for part in _parts(field.type)}]
    labels = [name for name in LABEL_COLUMNS if name in schema.names]
    if not labels or not (len(images) == 1 or "image" in images):
        raise DataError(
            f"{file} has the columns {truncated_list(schema.names)}. It needs one column of images, as the datasets "
            "library writes it, and one called label. Rename them with that library."
        )
    return "image" if "image" in images else images[0], labels[0]


def _parts(kind: Any) -> list[Any]:
    return [kind.field(number) for number in range(kind.num_fields)]


def _write_images(file: Path, target: Path) -> None:
    target.mkdir()
    budget, number = Budget(file), 0
    with _opened(file) as parquet:
        image, _ = _columns(file, parquet.schema_arrow)
        for batch in parquet.iter_batches(ROWS_AT_ONCE, columns=[image]):
            for cell in batch.column(0).to_pylist():
                if cell is not None and cell["bytes"] is None:
                    raise DataError(
                        f"{file} holds only the path of {cell['path']}, not the image. Write it again with the images "
                        "embedded, as push_to_hub does, or give the images' folder."
                    )
                content = b"" if cell is None else cell["bytes"]  # an empty file is reported as a broken image
                budget.add(len(content))
                (target / str(number)).write_bytes(content)
                number += 1


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(file) as parquet:
            yield parquet
    except (pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise DataError(
            f"{file} cannot be read ({str(error).splitlines()[0]}). It may be an incomplete download, or a pointer "
            "that git left in its place. Download it again."
        ) from error
