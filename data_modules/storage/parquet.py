"""Reads images from parquet files as the Hugging Face `datasets` library writes them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.archives import Budget, unpacked
from data_modules.storage.columns import choose_columns, no_column
from data_modules.storage.index import FolderScan
from data_modules.storage.split_names import ReadingOptions, splits_among, stricter
from data_modules.storage.table_files import LabelTable
from data_modules.storage.table_rows import ImageRow, rows_of, usable_rows

ROWS_AT_ONCE = 64
SHARD = re.compile(r"(.*)-\d+-of-(\d+)")
UNLABELLED = -1  # in a ClassLabel column


def is_parquet(path: str | Path) -> bool:
    return str(path).lower().endswith(".parquet")


def parquet_files(root: Path) -> list[Path]:
    """`root` itself, or the parquet files at or below it."""
    if root.is_dir():
        return [Path(entry) for _, entry in FolderScan(is_parquet).walk(root)]
    return [root] if is_parquet(root) and root.is_file() else []


def embeds_images(file: Path) -> bool:
    with _opened(file) as parquet:
        return bool(_image_columns(parquet.schema_arrow))


def check_whole(files: Iterable[str | Path], where: object) -> None:
    """The Hub converts only the first 5 GB of a larger data set, and says so by a folder's name."""
    if any(Path(file).parent.name.startswith("partial-") for file in files):
        raise DataError(
            f"{where} is the Hub's partial conversion, which holds only the first 5 GB and so may lack whole classes. "
            "Give the data set's own files, without @~parquet."
        )


def read_parquet(
    files: list[Path], cache_dir: Path, options: ReadingOptions | None = None, notes: list[str] | None = None
) -> list[ImageRow]:
    """The labelled images, which are written into the cache once. Rows that are left out are counted in `notes`."""
    options, notes = options or ReadingOptions(), [] if notes is None else notes
    if not options.literal:
        check_whole(files, files[0].parent)
    _check_shards(files)
    splits = _file_splits(files, options)
    rows = usable_rows([row for file in files for row in _rows(file, cache_dir, options)], options, notes)
    # The Hub calls every undivided file train, so a column of splits goes before that.
    return [row._replace(split=stricter(row.split, splits[row.table.path])) for row in rows]


def parquet_images(file: Path, cache_dir: Path) -> dict[str, str]:
    """For each row, the file in the cache that holds its image, and that image's name."""
    with _opened(file) as parquet:
        image = _image_column(file, parquet.schema_arrow)
        cells = parquet.read([f"{image}.path", *{"image_path"}.intersection(parquet.schema_arrow.names)]).to_pylist()
    folder = unpacked(file, cache_dir, _write_images)
    paths = (row.get("image_path") or (row[image] or {}).get("path") for row in cells)
    return {
        str(folder / str(number)): PurePosixPath((path or f"{file.stem}-{number}").replace("\\", "/")).name
        for number, path in enumerate(paths)
    }


def _check_shards(files: list[Path]) -> None:
    """Part of a data set must not pass for the whole."""
    shards = Counter((file.parent, found[1], int(found[2])) for file in files if (found := SHARD.match(file.name)))
    for (folder, name, total), count in shards.items():
        if count < total:
            raise DataNotFound(f"{folder} has {count} of the {total} parquet files of {name}. Get the others.")


def _file_splits(files: list[Path], options: ReadingOptions) -> dict[Path, str]:
    """The split that each file's name marks, or its folder's, as in test/0000.parquet."""
    names, folders = {}, set()
    for file in files:
        name = re.split(r"[-_.]", file.name)[0] if options.literal else re.sub(r"[-_.]?\d+(-of-.*)?$", "", file.stem)
        is_in_split_folder = bool(options.split_of(file.parent.name)) or (not name and len(files) > 1)
        names[file] = file.parent.name if is_in_split_folder and not options.split_of(name) else name
        folders.add(file.parent.parent if is_in_split_folder else file.parent)
    if len(folders) > 1:
        raise DataError(
            f"There are parquet files in several folders: {truncated_list(sorted(folders), 3)}. They may be versions "
            "of the same images. Give one of them."
        )
    if options.literal:
        return {file: options.split_of(name) for file, name in names.items()}
    splits = splits_among({*names.values()}, {*names.values()}, options, folders.pop())
    return {file: splits.get(name, "") for file, name in names.items()}


def _rows(file: Path, cache_dir: Path, options: ReadingOptions) -> list[ImageRow]:
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        _image_column(file, schema)
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        header = [field.name for field in schema if not re.search("struct|binary", str(field.type))]
        records = parquet.read(header).to_pylist()
    rows = {n: [_text(file, features, name, own[name]) for name in header] for n, own in enumerate(records, 1)}
    without = {"path": None, "split": None} if options.literal else {"path": None}
    columns = choose_columns(
        file, header, [*rows.values()], replace(options, columns=without | (options.columns or {}))
    )
    if rows and "label" not in columns and options.split_of(file.stem) in ("", "train"):
        raise no_column("label", file, header)
    images = parquet_images(file, cache_dir).items()
    listed = rows_of(LabelTable(file, "", header, rows), columns, options)
    return [row._replace(path=path, file_name=name) for row, (path, name) in zip(listed, images, strict=True)]


def _text(file: Path, features: dict[str, Any], column: str, value: Any) -> str:
    """A ClassLabel is stored as a number, with the names in the file's metadata."""
    names = feature.get("names") if isinstance(feature := features.get(column), dict) else None
    if value is None or (names is not None and value == UNLABELLED):
        return ""
    if names is not None and value not in range(len(names)):
        raise DataError(f"In {file}, {value!r} is not one of the {len(names)} names of {column}. Write it again.")
    return str(value if names is None else names[value])


def _image_columns(schema: Any) -> list[str]:
    parts = {field.name: {field.type.field(n).name for n in range(field.type.num_fields)} for field in schema}
    return [name for name in parts if {"bytes", "path"} <= parts[name]]


def _image_column(file: Path, schema: Any) -> str:
    images = _image_columns(schema)
    if not (len(images) == 1 or "image" in images):
        raise DataError(
            f"{file} has the columns {truncated_list(schema.names)}. It needs one column of images, as the datasets "
            "library writes it. Write it again with that library."
        )
    return "image" if "image" in images else images[0]


def _write_images(file: Path, target: Path) -> None:
    target.mkdir()
    budget, number = Budget(file), 0
    with _opened(file) as parquet:
        image = _image_column(file, parquet.schema_arrow)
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
