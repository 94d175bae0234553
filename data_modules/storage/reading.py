"""The one reader of a user's images: for training, as examples, and to be labelled."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.archives import is_archive, unpacked
from data_modules.storage.decoding import has_image_suffix, is_image, open_image, open_picture
from data_modules.storage.files import JUNK, SYSTEM_FILES, absolute, file_stamp
from data_modules.storage.folders import FolderScan, Found, Needs, no_images
from data_modules.storage.groups import PEOPLE, unit_of, with_groups_by_site, with_groups_by_split, with_groups_in_paths
from data_modules.storage.hub import cached_copy, is_hub_name
from data_modules.storage.index import ImageFile, ImageIndex
from data_modules.storage.masks import find_masks
from data_modules.storage.options import HELD_OUT, SKIP, ReadingOptions
from data_modules.storage.parquet import embeds_images, is_parquet, parquet_images, read_parquet
from data_modules.storage.stored_index import StoredIndex, digest_of_listing
from data_modules.storage.tables.beside_folders import add_folder, add_table, as_folders_say, lists_beside
from data_modules.storage.tables.columns import INSTITUTIONS, Table, plain_name
from data_modules.storage.tables.formats import given_tables, is_table
from data_modules.storage.tables.images import (
    ImageFinder,
    as_image_files,
    located,
)
from data_modules.storage.torch_datasets import DatasetReader

__all__ = ["Needs", "ReadingOptions", "read_images"]

ROBOFLOW = re.compile(r"(.+)\.rf\.\w{16,}\.\w+")  # <photo>_jpg.rf.<hash>.jpg is one augmented version of a photo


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
    has_own_images = images and (needs == "images" or (parquets and as_folders_say(root, images, options)))
    parquets = [] if has_own_images else list(filter(embeds_images, parquets))
    if root == given and not images and not parquets and len(archives := list(filter(is_archive, others))) == 1:
        return read_images(archives[0], cache_dir, options, needs, stored)

    opener = open_picture if literal else open_image
    container = str(source) if parquets or root != given or is_hub_name(source) else ""
    folder = root if root.is_dir() else root.parent
    listing = ""
    if needs != "images" and not parquets:
        names = ("/".join((*parts, entry.name)) for parts, entry in images)
        lists = [] if root.is_dir() else lists_beside(root, options)
        listing = digest_of_listing(names, tables=[*filter(is_table, others), *lists])
    if stored is not None and stored.listing == listing and (index := stored.index_in(folder, opener)):
        return replace(index, container=container, listing=listing, folder=str(folder))

    if options.has_latest_rules and (masks := find_masks(images)):
        images = [(parts, entry) for parts, entry in images if entry.path not in masks]
        scan.notes.append(f"Left out {len(masks):,} masks of other images, such as {os.path.basename(min(masks))}.")
    tables: list[Table] = []
    if parquets:
        scan.other_files = []
    elif root.is_dir() and not images and (needs == "images" or not any(map(is_table, others))):
        raise no_images(root, scan)
    if needs == "images":
        scan.files = _unlabelled_files(root, images, parquets, scan, cache_dir)
    elif parquets:
        rows = read_parquet(parquets, cache_dir, options, scan.notes)
        scan.files, tables = as_image_files(rows, options), [rows[0].table]
    elif root.is_dir():
        tables = add_folder(root, images, scan, needs)
    else:
        tables = add_table(root, scan, cache_dir)

    if skipped := sum(file.split == SKIP for file in scan.files):
        scan.notes.append(f"Left out {skipped:,} images that a table puts in no labelled split.")
        scan.files = [file for file in scan.files if file.split != SKIP]
    if not scan.files:
        raise DataError(f"{source} has no images that are not marked as unlabelled or to be skipped. Give others.")
    has_groups = any(file.group for file in scan.files)
    if options.has_latest_rules and needs != "images" and not has_groups and not options.has_no("group"):
        scan.files = with_groups_in_paths(scan.files)
    if not literal and needs != "images":
        scan.files = _with_marks_in_names(scan.files, options)
    if options.has_latest_rules and needs != "images":
        _settle_groups(scan, tables, needs)
    return replace(scan.index(opener), container=container, listing=listing, folder=str(folder))


def _settle_groups(scan: FolderScan, tables: list[Table], needs: Needs) -> None:
    """Gives each group one name among all sites, and says how they were found."""
    options, columns = scan.options, {role: name for table in tables for role, name in table.column_names.items()}
    if "group" not in columns and not any(ROBOFLOW.fullmatch(file.name) for file in scan.files):
        scan.files = with_groups_by_split(scan.files, options.groups_span_domains)
    groups = {file.group for file in scan.files} - {""}
    unit = unit_of([columns["group"]] if "group" in columns else groups)

    site_column = columns.get("domain", "domain")
    is_guessed = any(table.has_guessed_domain for table in tables)
    are_hospitals = unit in PEOPLE and plain_name(site_column).startswith(INSTITUTIONS)
    scan.files, scan.question = with_groups_by_site(scan.files, options.groups_span_domains, are_hospitals)

    if is_guessed and needs != "domains":
        scan.files = [file._replace(domain="") for file in scan.files]
    elif is_guessed:
        scan.notes.append(f"The domains are those of the column {site_column}.")
    if any(file.domain for file in scan.files) and (siteless := [file for file in scan.files if not file.domain]):
        raise DataError(
            f"No table gives a {site_column} for {truncated_list((file.name for file in siteless), 3)}. Fill it in, or "
            "choose another column with --data.columns '{domain: NAME}'."
        )
    if named := {file.group for file in scan.files} - {""}:
        source = f"the column {columns['group']}" if "group" in columns else "their names or folders"
        by_site = ", with each site numbering its own" if named != groups else ""
        scan.notes.append(f"The images are of {len(named):,} {unit}s, by {source}{by_site}.")
        scan.group_unit = unit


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
