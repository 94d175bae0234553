"""Joins tables and the folders beside them: which of the two gives the classes, and what the other adds."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from data_modules.errors import DataError, truncated_list
from data_modules.storage.folders import FolderScan, Found, Needs, add_tree
from data_modules.storage.groups import NAMED_GROUP
from data_modules.storage.index import ImageFile
from data_modules.storage.options import HELD_OUT, ReadingOptions
from data_modules.storage.tables.columns import Table
from data_modules.storage.tables.formats import given_tables, is_table
from data_modules.storage.tables.images import ImageFinder, found_tables, listed_files, with_marks

STORAGE_FOLDER = re.compile(  # images_001
    r"(images?|imgs?|photos?|scans?|files?|data|part|batch|chunk|shard|folder|fold|dis[ck]|archive|upload)[ _-]*\d+"
)
SPLIT_FILE = re.compile(r"((train|val|test|data|set)_?)*splits?\.(txt|csv|json|mat)|(val|test)\.(json|mat)")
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
    if labelling and _outrank_folders(labelling, as_folders_say(root, images, options), finder):
        scan.files = listed_files(labelling, finder, scan.notes)
        names = dict.fromkeys(table.path.relative_to(root) for table in labelling)
        scan.notes.append(f"The labels are those of {truncated_list(names)}.")
        listed = {file.source for file in scan.files}
        if unlisted := [entry.name for _, entry in images if entry.path not in listed]:
            names_shown = truncated_list(unlisted, 3)
            scan.notes.append(f"Left out {len(unlisted):,} images to which no table gives a label: {names_shown}.")
        marking = [table for table in tables if table not in labelling]
    else:
        add_tree(root, images, scan, needs)
        if options.has_latest_rules and not (labelling or options.levels or options.has_no("label")):
            _check_folders_are_classes(scan.files, tables, list(filter(is_table, scan.other_files)), finder)
        marking = tables
    scan.files = with_marks(scan.files, marking, finder)

    unread = [path for path in scan.other_files if SPLIT_FILE.fullmatch(path.name.lower())]
    if unread and not any(file.split in HELD_OUT for file in scan.files):
        raise DataError(
            f"{unread[0]} may hold images out, in a form that is not known. List them in a test.txt, one path in a "
            f"line, or pass over it with --data.ignore '[{unread[0].name}]'."
        )
    return tables


def _outrank_folders(tables: list[Table], by_folders: list[ImageFile], finder: ImageFinder) -> bool:
    """Folders that agree with the tables give the classes' names. Tables of only a few images do not overrule them."""
    if not by_folders or tables[0].name == "metadata":
        return True
    list_most_images = 2 * sum(len(table.lines) for table in tables) > len(by_folders)
    if not (finder.options.has_latest_rules and list_most_images):
        return False
    return not all(_folders_agree(by_folders, table, table.columns["label"], finder) for table in tables)


def _folders_agree(files: Sequence[ImageFile], table: Table, cells: Sequence[str], finder: ImageFinder) -> bool:
    """Whether a column divides the table's images just as their class folders do, under whatever names."""
    class_of = {file.source: file.class_name for file in files}
    pairs = set()
    for row, cell in zip(table.rows(), cells, strict=True):
        found = finder(row.path, table, row.split)
        if len(found) == 1 and found[0] in class_of and cell not in ("", "-1"):
            pairs.add((class_of[found[0]], cell))
    return len(pairs) == len(dict(pairs)) == len({cell for _, cell in pairs})


def _check_folders_are_classes(
    files: Sequence[ImageFile], tables: Sequence[Table], other_tables: Collection[Path], finder: ImageFinder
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
    are_numbered = len({re.sub(r"\d+", "0", name) for name in folders}) == 1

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
        if named_as_labels or are_numbered or are_groups or repeats_a_role:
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
