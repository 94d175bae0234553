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
from data_modules.storage.folders import FolderScan
from data_modules.storage.options import ReadingOptions
from data_modules.storage.tables.columns import Row, Table, check_columns
from data_modules.storage.tables.formats import table_of_records
from data_modules.storage.tables.images import labelled_rows, with_title_splits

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
) -> list[Row]:
    """The labelled images, which are written into the cache once. Rows that are left out are counted in `notes`."""
    options, notes = options or ReadingOptions(), [] if notes is None else notes
    if not options.literal:
        check_whole(files, files[0].parent)
    shards = Counter((file.parent, found[1], int(found[2])) for file in files if (found := SHARD.match(file.name)))
    for (folder, name, total), count in shards.items():
        if count < total:
            raise DataNotFound(f"{folder} has {count} of the {total} parquet files of {name}. Get the others.")
    tables = [_table(file, options) for file in files]
    folders = {
        t.path.parents[1] if options.split_of(t.path.parent.name) or not t.name else t.path.parent for t in tables
    }
    if len(folders) > 1:
        raise DataError(
            f"There are parquet files in several folders: {truncated_list(sorted(folders), 3)}. They may be versions "
            "of the same images. Give one of them."
        )
    check_columns(tables, ["label", *options.named_columns.keys() - {"path"}])
    rows = [
        row._replace(path=path, file_name=name)
        for table in tables
        for row, (path, name) in zip(table.rows(), parquet_images(table.path, cache_dir).items(), strict=True)
    ]
    rows = labelled_rows(rows, options, notes)
    if not options.literal:
        return with_title_splits(rows, tables, options)
    names = {table: (re.split(r"[-_.]", table.path.name)[0], table.path.parent.name) for table in tables}
    return [row._replace(split=next(filter(None, map(options.split_of, names[row.table])), "")) for row in rows]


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


def _table(file: Path, options: ReadingOptions) -> Table:
    """The columns beside the images. A ClassLabel is stored as a number, with the names in the file's metadata."""
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        header = [field.name for field in schema if not re.search("struct|binary", str(field.type))]
        records = parquet.read(header).to_pylist()
    for column in header:
        if isinstance(feature := features.get(column), dict) and "names" in feature:
            names: dict[Any, Any] = {None: None, UNLABELLED: None, **dict(enumerate(feature["names"]))}
            if unknown := {record[column] for record in records} - names.keys():
                raise DataError(f"In {file}, {unknown.pop()!r} is not one of the names of {column}. Write it again.")
            for record in records:
                record[column] = names[record[column]]
    without = {"path": None, "split": None} if options.literal else {"path": None}
    return table_of_records(file, records, replace(options, columns=without | (options.columns or {})))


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
