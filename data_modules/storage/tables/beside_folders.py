"""Joins tables and the folders beside them: which of the two gives the classes, and what the other adds."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

from data_modules.errors import DataError, truncated_list
from data_modules.storage.folders import FolderScan, Found, Needs, add_tree
from data_modules.storage.groups import NAMED_GROUP
from data_modules.storage.index import ImageFile
from data_modules.storage.options import HELD_OUT, ReadingOptions, Subfolders
from data_modules.storage.tables.columns import Table
from data_modules.storage.tables.formats import given_tables, is_table
from data_modules.storage.tables.images import ImageFinder, found_tables, listed_files, with_marks

STORAGE_FOLDER = re.compile(  # images_001
    r"(images?|imgs?|photos?|scans?|files?|data|part|batch|chunk|shard|folder|fold|dis[ck]|archive|upload)[ _-]*\d+"
)
SPLIT_FILE = re.compile(r"((train|val|test|data|set)_?)*splits?\.(txt|csv|json|mat)|(val|test)\.(json|mat)")
MOSTLY = 0.9  # of the images. A table that agrees so far with the folders only corrects them
LABEL_WORDS = re.compile("label|class|categor|diagnos|finding")


def as_folders_say(root: Path, images: list[Found], options: ReadingOptions) -> list[ImageFile]:
    """The images with the classes of their folders. Empty if the folders give none."""
    scan = FolderScan(options=replace(options, subfolders=options.subfolders or "own_class"))
    with suppress(DataError):
        add_tree(root, images, scan)
    return scan.files


def add_table(path: Path, scan: FolderScan, cache_dir: Path) -> list[Table]:
    """Adds the images of a table that the user named."""
    options = scan.options
    tables = given_tables(path, options, "path", "label", *options.named_columns)
    finder = ImageFinder(path.parent, options, cache_dir)
    scan.files = listed_files(tables, finder, scan.notes)
    if not any(file.split for file in scan.files):
        without_columns = ImageFinder(path.parent, replace(options, columns=None), cache_dir)
        scan.files = with_marks(scan.files, found_tables(lists_beside(path, options), without_columns), finder)
    return tables


def lists_beside(table: Path, options: ReadingOptions) -> list[Path]:
    """Such as test_list.txt."""
    lists = sorted(table.parent.glob("*.txt")) if options.has_latest_rules else []
    return [path for path in lists if path != table and is_table(path) and options.split_of(path.stem)]


def add_folder(root: Path, images: list[Found], scan: FolderScan, needs: Needs) -> list[Table]:
    """Adds the images as the tables among them label them, or else as their folders do. Returns those tables."""
    options = scan.options
    if options.literal:
        add_tree(root, images, scan, needs)
        return []
    finder = ImageFinder(root, options)
    tables = found_tables(scan.other_files, finder)
    used = {table.path for table in tables}
    scan.other_files = [path for path in scan.other_files if path not in used]

    labelling = [table for table in tables if "label" in table.columns]
    by_folders = _nearest_reading(root, images, labelling, finder, needs) if labelling else None
    if by_folders is not None and _outrank_folders(labelling, by_folders, finder):
        of_folders = {file.source: file for file in by_folders.files if options.has_latest_rules}
        listed = listed_files(labelling, finder, scan.notes)
        scan.files = [_with_place_of(of_folders.get(file.source), file, options) for file in listed]
        names = dict.fromkeys(table.path.relative_to(root) for table in labelling)
        scan.notes.append(f"The labels are those of {truncated_list(names)}.")
        sources = {file.source for file in listed}
        if unlisted := [entry.name for _, entry in images if entry.path not in sources]:
            names_shown = truncated_list(unlisted, 3)
            scan.notes.append(f"Left out {len(unlisted):,} images to which no table gives a label: {names_shown}.")
        marking = [table for table in tables if table not in labelling]
    elif by_folders is not None and options.has_latest_rules and by_folders.agreement >= MOSTLY:
        scan.notes += by_folders.notes
        scan.files, marking = _corrected(by_folders, scan.notes), tables
    else:
        add_tree(root, images, scan, needs)
        if options.has_latest_rules and not (labelling or options.levels or options.has_no("label")):
            _check_folders_are_classes(scan.files, tables, list(filter(is_table, scan.other_files)), finder)
        marking = tables
    scan.files = with_marks(scan.files, marking, finder)

    unread = [path for path in scan.other_files if SPLIT_FILE.fullmatch(path.name.lower())]
    if unread and not any(file.split in HELD_OUT for file in scan.files):
        raise DataError(
            f"{unread[0]} may list held-out images, but its format is not known. List them in a test.txt, one path "
            f"per line, or skip the file with --data.ignore '[{unread[0].name}]'."
        )
    return tables


class FolderReading(NamedTuple):
    """One way to read the folders, beside the labels that the tables give to the images' paths."""

    files: list[ImageFile]
    labels: dict[str, str]
    notes: Sequence[str] = ()

    @property
    def pairs(self) -> Counter[tuple[str, str]]:
        """How many images have each class folder and label."""
        return Counter((file.class_name, self.labels[file.source]) for file in self.files if file.source in self.labels)

    @property
    def agreement(self) -> float:
        """The share of the images that the folders and the labels put together alike, under whatever names."""
        if not (pairs := self.pairs):
            return float(bool(self.files))
        rarest_first = pairs.most_common()[::-1]
        largest_by_folder = {folder: count for (folder, _), count in rarest_first}
        largest_by_label = {label: count for (_, label), count in rarest_first}
        return min(sum(largest_by_folder.values()), sum(largest_by_label.values())) / pairs.total()


def _nearest_reading(
    root: Path, images: list[Found], tables: list[Table], finder: ImageFinder, needs: Needs
) -> FolderReading:
    """Where the folders can be read in several ways, the tables' labels tell which."""
    options = finder.options
    labels: dict[str, str] = {}
    for table in tables:
        labels |= _by_source(table, table.columns["label"], finder)
    if not options.has_latest_rules:
        return FolderReading(as_folders_say(root, images, options), labels)
    readings = []
    for subfolders in (options.subfolders,) if options.subfolders or options.levels else (None, *get_args(Subfolders)):
        scan = FolderScan(options=replace(options, subfolders=subfolders))
        with suppress(DataError):
            add_tree(root, images, scan, needs)
        readings.append(FolderReading(scan.files, labels, scan.notes))
    return max(readings, key=lambda reading: reading.agreement)


def _outrank_folders(tables: list[Table], by_folders: FolderReading, finder: ImageFinder) -> bool:
    """Whether the folders only store the images. A table of a few images cannot show that, nor a column such as y."""
    files = by_folders.files
    if not files or tables[0].name == "metadata":
        return True
    if (
        not finder.options.has_latest_rules
        or by_folders.agreement >= MOSTLY
        or 2 * len(by_folders.labels) <= len(files)
    ):
        return False
    column = tables[0].column_names.get("label", "label")  # without a name, each class has a column
    is_plainly_the_label = "label" in finder.options.named_columns or LABEL_WORDS.search(column.casefold())
    return bool(is_plainly_the_label) or _are_numbered({file.class_name for file in files})


def _with_place_of(in_folders: ImageFile | None, file: ImageFile, options: ReadingOptions) -> ImageFile:
    """A table's image, with the domain and the group of its folders if the user has said what those are."""
    if in_folders is None or not (options.levels or options.subfolders):
        return file
    return file._replace(domain=file.domain or in_folders.domain, group=file.group or in_folders.group)


def _corrected(reading: FolderReading, notes: list[str]) -> list[ImageFile]:
    """The images of class folders, where the few that a table labels otherwise have its label."""
    label_of_folder = {folder: label for (folder, label), _ in reading.pairs.most_common()[::-1]}
    folder_of_label = {
        label: folder for (folder, label), _ in reading.pairs.most_common()[::-1] if label_of_folder[folder] == label
    }
    files = []
    for file in reading.files:
        label = reading.labels.get(file.source)
        files.append(file if label is None else file._replace(class_name=folder_of_label.get(label, label)))
    if moved := [new.name for new, old in zip(files, reading.files, strict=True) if new != old]:
        notes.append(
            f"A table gives {len(moved):,} images another class than their folder: {truncated_list(moved, 3)}."
        )
    return files


def _by_source(table: Table, cells: Sequence[str], finder: ImageFinder) -> dict[str, str]:
    """A column's cells, by the paths of their images."""
    found = (finder(row.path, table, row.split) for row in table.rows())
    return {
        paths[0]: cell for paths, cell in zip(found, cells, strict=True) if len(paths) == 1 and cell not in ("", "-1")
    }


def _folders_agree(files: list[ImageFile], table: Table, cells: Sequence[str], finder: ImageFinder) -> bool:
    return FolderReading(files, _by_source(table, cells, finder)).agreement == 1


def _are_numbered(folders: Collection[str]) -> bool:
    return len({re.sub(r"\d+", "0", name) for name in folders}) == 1


def _check_folders_are_classes(
    files: list[ImageFile], tables: Sequence[Table], other_tables: Collection[Path], finder: ImageFinder
) -> None:
    """Asks where the folders may only store the images, and no table has a column that is known as the label.

    Args:
        tables: Those that name the images.
        other_tables: Those that do not.
    """
    folders = sorted({file.class_name for file in files})
    way_out = "If the folders are the classes, say so: --data.levels '[class]', or '[domain, class]'."
    are_storage = all(STORAGE_FOLDER.fullmatch(name.casefold()) for name in folders)
    are_groups = all(NAMED_GROUP.search(name.casefold()) for name in folders)

    for table in tables:
        spare = table.spare_columns
        repeats_a_role = any(
            _folders_agree(files, table, table.columns[role], finder)
            for role in table.columns.keys() & {"group", "domain"}
        )
        if not spare or (
            not are_storage and any(_folders_agree(files, table, cells, finder) for cells in spare.values())
        ):
            continue
        named_as_labels = [name for name in spare if LABEL_WORDS.search(name.casefold())]
        if named_as_labels or _are_numbered(folders) or are_groups or repeats_a_role:
            raise DataError(
                f"The classes in {finder.folder} may be the folders {truncated_list(folders, 3)}, or a column of "
                f"{table}: {truncated_list(spare)}. Choose the column with --data.columns "
                f"'{{label: {[*named_as_labels, *spare][0]}}}'. {way_out}"
            )
    if are_storage or (are_groups and other_tables):
        raise DataError(
            f"In {finder.folder}, the folders {truncated_list(folders, 3)} do not look like classes, and no table "
            f"there has a column of file names and one of labels. Add a table of path and label. {way_out}"
        )
