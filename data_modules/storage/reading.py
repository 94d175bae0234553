"""The one reader of a user's images: for training, as examples, and to be labelled."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.archives import is_archive, unpacked
from data_modules.storage.decoding import has_image_suffix, is_image, open_image, open_picture
from data_modules.storage.files import JUNK, SYSTEM_FILES, absolute, file_stamp
from data_modules.storage.folders import Needs, add_tree, no_images
from data_modules.storage.hub import cached_copy, is_hub_name
from data_modules.storage.index import FolderScan, Found, ImageFile, ImageIndex
from data_modules.storage.label_tables import (
    found_tables,
    given_tables,
    listed_files,
    with_listed_splits,
    with_table_marks,
)
from data_modules.storage.parquet import embeds_images, is_parquet, parquet_images, read_parquet
from data_modules.storage.split_names import HELD_OUT, SKIP, ReadingOptions
from data_modules.storage.table_files import is_table
from data_modules.storage.table_rows import ImageFinder, as_image_files, located, rows_of
from data_modules.storage.torch_datasets import DatasetReader

__all__ = ["Needs", "ReadingOptions", "read_images"]

ROBOFLOW = re.compile(r"(.+)\.rf\.\w{16,}\.\w+")  # <photo>_jpg.rf.<hash>.jpg is one augmented version of a photo


def read_images(
    source: Any, cache_dir: Path, options: ReadingOptions | None = None, needs: Needs = "classes"
) -> ImageIndex:
    """Lists the images of a folder, an archive, a table, a data set on the Hub, or a torch Dataset.

    Args:
        cache_dir: Where archives, parquet files and downloads are unpacked.
        needs: `images` lists every image and reads no label. The others tell apart levels of folders that look alike:
            `domains` takes the outer of two for domains, and `episodes` does if they are too few to be classes.
    """
    if not isinstance(source, str | os.PathLike):
        return DatasetReader(source).index()
    options = options or ReadingOptions()
    given = cached_copy(str(source), cache_dir) if is_hub_name(source) else absolute(Path(source))
    if not given.exists():
        raise DataNotFound(f"{given} does not exist. Give the folder, archive or table of the images.")
    root = unpacked(given, cache_dir) if is_archive(given) else given
    literal = options.literal
    scan = FolderScan(has_image_suffix if literal else is_image, options, SYSTEM_FILES if literal else JUNK)
    images = list(scan.walk(root)) if root.is_dir() else []
    others = scan.other_files if root.is_dir() else [root]
    parquets = [path for path in others if is_parquet(path)]
    has_own_images = images and (needs == "images" or (parquets and _has_class_folders(root, images, options)))
    parquets = [] if has_own_images else list(filter(embeds_images, parquets))
    if root == given and not images and not parquets and len(archives := list(filter(is_archive, others))) == 1:
        return read_images(archives[0], cache_dir, options, needs)

    container = str(source) if parquets or root != given or is_hub_name(source) else ""
    if parquets:
        scan.other_files = []
        scan.files = _parquet_files(parquets, scan, cache_dir, needs)
    elif needs == "images":
        scan.files = _all_images(root, images, scan)
    elif root.is_dir():
        _add_folder(root, images, scan, needs)
    elif is_table(root):
        scan.files = listed_files(given_tables(root, options), ImageFinder(root.parent, options), scan.notes)
    else:
        raise DataError(f"{root} is not a folder, a zip or tar archive, or a table (CSV, TSV, .xlsx or parquet).")

    if not literal and needs != "images":
        scan.files = _with_marks_in_names(scan.files, options)
    return replace(scan.index(open_picture if literal else open_image), container=container)


def _parquet_files(parquets: list[Path], scan: FolderScan, cache_dir: Path, needs: Needs) -> list[ImageFile]:
    if needs != "images":
        return as_image_files(read_parquet(parquets, cache_dir, scan.options, scan.notes), scan.options, scan.notes)
    rows = ((file.stem, *image) for file in parquets for image in parquet_images(file, cache_dir).items())
    return [_unlabelled(path, f"{stem}/{Path(path).name}/{name}") for stem, path, name in rows]


def _has_class_folders(root: Path, images: list[Found], options: ReadingOptions) -> bool:
    """Whether the folders label the images, so that a table beside them is not needed for that."""
    with suppress(DataError):
        add_tree(root, images, FolderScan(options=replace(options, subfolders=options.subfolders or "own_class")))
        return True
    return False


def _add_folder(root: Path, images: list[Found], scan: FolderScan, needs: Needs) -> None:
    """Adds the images as the folders label them, or as the tables among them do."""
    if scan.options.literal:
        return add_tree(root, images, scan, needs)
    finder = ImageFinder(root, scan.options)
    listings = found_tables(scan.other_files, finder)
    tables = list(dict.fromkeys(table.path for table, _ in listings))
    labelling = [(table, columns) for table, columns in listings if "label" in columns]
    if labelling and (not _has_class_folders(root, images, scan.options) or tables[0].stem == "metadata"):
        scan.files = listed_files(labelling, finder, scan.notes)
        scan.notes.append(f"The labels are those of {truncated_list(path.relative_to(root) for path in tables)}.")
        if unlisted := len({entry.path for _, entry in images} - {file.source for file in scan.files}):
            scan.notes.append(f"Left out {unlisted:,} images to which no table gives a label.")
    else:
        add_tree(root, images, scan, needs)
        scan.files = with_table_marks(scan.files, listings, finder)
    scan.other_files = [path for path in scan.other_files if path not in tables]
    files = with_listed_splits(scan.files, scan.other_files, finder)
    scan.files = [file for file in files if file.split != SKIP]
    if len(scan.files) < len(files):
        scan.notes.append(f"Left out {len(files) - len(scan.files):,} images that a table puts in no labelled split.")


def _all_images(root: Path, images: list[Found], scan: FolderScan) -> list[ImageFile]:
    if root.is_dir():
        if not images:
            raise no_images(root, scan)
        return [ImageFile.at(entry, "", "", "/".join((*parts, entry.name))) for parts, entry in images]
    if not is_table(root):
        return [_unlabelled(str(root), root.name)]
    rows = [row for listing in given_tables(root, scan.options, ["path"]) for row in rows_of(*listing, scan.options)]
    rows = [row._replace(label="", domain="", split="", group="") for row in rows]
    return [
        _unlabelled(row.path, row.path) for row in located(rows, ImageFinder(root.parent, scan.options), scan.notes)
    ]


def _unlabelled(path: str, name: str) -> ImageFile:
    return ImageFile("", "", name, path, file_stamp(os.stat(path)))


def _with_marks_in_names(files: list[ImageFile], options: ReadingOptions) -> list[ImageFile]:
    """Adds what the files' own names say: a split, if all say one as test_001.jpg does, and Roboflow's source photo."""
    names = [file.name.rpartition("/")[2] for file in files]
    splits = [options.split_of(re.split(r"[\d.]", name)[0]) for name in names]
    if {"train"} < set(splits) <= {"train", *HELD_OUT} and not any(file.split for file in files):
        files = [file._replace(split=split) for file, split in zip(files, splits, strict=True)]
    # Within a class, since photos of different classes often have the same name.
    return [
        file._replace(group=file.group or f"{file.domain}/{file.class_name}/{version[1]}") if version else file
        for file, version in zip(files, map(ROBOFLOW.fullmatch, names), strict=True)
    ]
