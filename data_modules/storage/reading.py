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
from data_modules.storage.folders import FolderScan, Found, Needs, add_tree, no_images
from data_modules.storage.hub import cached_copy, is_hub_name
from data_modules.storage.index import ImageFile, ImageIndex
from data_modules.storage.options import HELD_OUT, SKIP, ReadingOptions
from data_modules.storage.parquet import embeds_images, is_parquet, parquet_images, read_parquet
from data_modules.storage.stored_index import StoredIndex, digest_of_listing
from data_modules.storage.tables.formats import given_tables, is_table
from data_modules.storage.tables.images import (
    ImageFinder,
    as_image_files,
    found_tables,
    listed_files,
    located,
    with_marks,
)
from data_modules.storage.torch_datasets import DatasetReader

__all__ = ["Needs", "ReadingOptions", "read_images"]

ROBOFLOW = re.compile(r"(.+)\.rf\.\w{16,}\.\w+")  # <photo>_jpg.rf.<hash>.jpg is one augmented version of a photo
SPLIT_FILE = re.compile(r"((train|val|test|data|set)_?)*splits?\.(txt|csv|json|mat)|(val|test)\.(json|mat)")


def read_images(
    source: Any,
    cache_dir: Path,
    options: ReadingOptions | None = None,
    needs: Needs = "classes",
    stored: StoredIndex | None = None,
) -> ImageIndex:
    """Lists the images of a folder, an archive, a table, a data set on the Hub, or a torch Dataset.

    Args:
        cache_dir: Where archives, parquet files and downloads are unpacked.
        needs: `images` lists every image and reads no label. The others tell apart levels of folders that look alike:
            `domains` takes the outer of two for domains, and `episodes` does if they are too few to be classes.
        stored: What a run made of its files. If these are the same ones, they are not interpreted again.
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
        return read_images(archives[0], cache_dir, options, needs, stored)

    opener = open_picture if literal else open_image
    container = str(source) if parquets or root != given or is_hub_name(source) else ""
    folder = root if root.is_dir() else root.parent
    listing = ""
    if needs != "images" and not parquets:
        names = ("/".join((*parts, entry.name)) for parts, entry in images)
        listing = digest_of_listing(names, tables=filter(is_table, others))
    if stored is not None and stored.listing == listing and (index := stored.index_in(folder, opener)):
        return replace(index, container=container, listing=listing, folder=str(folder))

    if parquets:
        scan.other_files = []
    elif root.is_dir() and not images and (needs == "images" or not any(map(is_table, others))):
        raise no_images(root, scan)
    if needs == "images":
        scan.files = _unlabelled_files(root, images, parquets, scan, cache_dir)
    elif parquets:
        scan.files = as_image_files(read_parquet(parquets, cache_dir, options, scan.notes), options)
    elif root.is_dir():
        _add_folder(root, images, scan, needs)
    else:
        tables = given_tables(root, options, "path", "label", *options.named_columns)
        scan.files = listed_files(tables, ImageFinder(root.parent, options, cache_dir), scan.notes)

    if skipped := sum(file.split == SKIP for file in scan.files):
        scan.notes.append(f"Left out {skipped:,} images that a table puts in no labelled split.")
        scan.files = [file for file in scan.files if file.split != SKIP]
    if not scan.files:
        raise DataError(f"{source} has no images that are not marked as unlabelled or to be skipped. Give others.")
    if not literal and needs != "images":
        scan.files = _with_marks_in_names(scan.files, options)
    return replace(scan.index(opener), container=container, listing=listing, folder=str(folder))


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
    tables = found_tables(scan.other_files, finder)
    labelling = [table for table in tables if "label" in table.columns]
    if labelling and (labelling[0].name == "metadata" or not _has_class_folders(root, images, scan.options)):
        scan.files = listed_files(labelling, finder, scan.notes)
        names = dict.fromkeys(table.path.relative_to(root) for table in labelling)
        scan.notes.append(f"The labels are those of {truncated_list(names)}.")
        listed = {file.source for file in scan.files}
        if unlisted := [entry.name for _, entry in images if entry.path not in listed]:
            names_shown = truncated_list(unlisted, 3)
            scan.notes.append(f"Left out {len(unlisted):,} images to which no table gives a label: {names_shown}.")
    else:
        add_tree(root, images, scan, needs)
        labelling = []
    scan.files = with_marks(scan.files, [table for table in tables if table not in labelling], finder)
    used = {table.path for table in tables}
    scan.other_files = [path for path in scan.other_files if path not in used]
    unread = [path for path in scan.other_files if SPLIT_FILE.fullmatch(path.name.lower())]
    if unread and not any(file.split in HELD_OUT for file in scan.files):
        raise DataError(
            f"{unread[0]} may hold images out, in a form that is not known. List them in a test.txt, one path in a "
            f"line, or pass over it with --data.ignore '[{unread[0].name}]'."
        )


def _unlabelled_files(
    root: Path, images: list[Found], parquets: list[Path], scan: FolderScan, cache_dir: Path
) -> list[ImageFile]:
    if images:
        return [ImageFile.at(entry, "", "", "/".join((*parts, entry.name))) for parts, entry in images]
    if parquets:
        embedded = ((file.stem, *image) for file in parquets for image in parquet_images(file, cache_dir).items())
        names = {path: f"{stem}/{Path(path).name}/{name}" for stem, path, name in embedded}
    elif is_table(root):
        tables = given_tables(root, scan.options, "path")
        rows = [row._replace(label="", domain="", split="", group="") for table in tables for row in table.rows()]
        finder = ImageFinder(root.parent, scan.options, cache_dir)
        names = {row.path: row.path for row in located(rows, finder, scan.notes)}
    else:
        names = {str(root): root.name}
    return [ImageFile("", "", name, path, file_stamp(os.stat(path))) for path, name in names.items()]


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
