"""Reads the images that label tables list, and the splits that lists of file names give."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from data_modules.errors import DataError
from data_modules.storage.columns import Columns, choose_columns, no_column
from data_modules.storage.files import read_lines
from data_modules.storage.folders import split_along, split_folders
from data_modules.storage.index import ImageFile
from data_modules.storage.split_names import HELD_OUT, ReadingOptions, splits_among, stricter
from data_modules.storage.table_files import LabelTable, is_table, read_tables
from data_modules.storage.table_rows import (
    ImageFinder,
    ImageRow,
    as_image_files,
    check_spellings,
    located,
    rows_of,
    usable_rows,
)

Listing = tuple[LabelTable, Columns]


def given_tables(path: Path, options: ReadingOptions, roles: Sequence[str] = ("path", "label")) -> list[Listing]:
    """The tables in a file that the user names. They must have columns for the `roles`."""
    listings = []
    for table in read_tables(path, options):
        if not table.rows:
            continue
        columns = choose_columns(table, table.header, [*table.rows.values()], options)
        listings.append((table, columns))
    if not listings:
        raise DataError(f"{path} lists no images. Add a line of path and label for each.")
    if not (complete := [(table, columns) for table, columns in listings if {*roles} <= {*columns}]):
        table, columns = listings[0]
        raise no_column(next(role for role in roles if role not in columns), table, table.header)
    # A sheet of unlabelled images has its rows counted. One of notes has none.
    return [own for own in listings if own in complete or options.split_of(own[0].sheet)]


def found_tables(files: Sequence[Path], finder: ImageFinder) -> list[Listing]:
    """Those among the `files` that give the images beside them labels, splits or groups, and are no predictions."""
    listings = []
    for path in files:
        if not is_table(path) or path.suffix.lower() == ".txt" or "submission" in path.name.lower():
            continue
        try:
            for table in read_tables(path, finder.options, may_be_other=True):
                rows = [*table.rows.values()]
                if {"probability", "prediction"}.isdisjoint(table.header) and _names_images(rows[:20], path, finder):
                    listings.append((table, choose_columns(table, table.header, rows, finder.options, True)))
        except DataError as error:
            raise DataError(f"{error} Or pass over it with --data.ignore '[{path.name}]'.") from error
    return [(table, own) for table, own in listings if "path" in own and {"label", "split", "group"} & {*own}]


def _names_images(rows: Sequence[Sequence[str]], table: Path, finder: ImageFinder) -> bool:
    """Whether a column names a file in most rows, which a list of the classes, for one, does not."""
    return any(2 * sum(bool(finder(cell, table)) for cell in cells) > len(rows) for cells in zip(*rows, strict=True))


def listed_files(listings: Sequence[Listing], finder: ImageFinder, notes: list[str]) -> list[ImageFile]:
    """The labelled images of these tables. A split is marked by a column, or by the table's or the folder's name."""
    options = finder.options
    rows = usable_rows([row for listing in listings for row in rows_of(*listing, options)], options, notes)
    # `mnorm predict` puts an apostrophe before a label that a spreadsheet would take for a formula.
    rows = [row._replace(label=re.sub(r"^'(?=[=+@-])", "", row.label)) for row in rows]
    if options.literal:
        return as_image_files(located(rows, finder, notes), options, notes)
    check_spellings(rows)
    titles = {str(table): _title(table, options) for table, _ in listings}
    splits = splits_among({*titles.values()}, {*titles.values()}, options, finder.folder) if len(titles) > 1 else {}
    rows = [row._replace(split=stricter(row.split, splits.get(titles[str(row.table)], ""))) for row in rows]
    has_column = any("split" in columns for _, columns in listings)
    rows = located(rows, finder, notes)
    return as_image_files(rows if has_column else _with_folder_splits(rows, options), options, notes)


def _title(table: LabelTable, options: ReadingOptions) -> str:
    """The name that may mark a table's split: its sheet's, its file's, or its folder's, as in test/metadata.csv."""
    names = (table.sheet, table.path.stem, table.path.parent.name)
    return next(filter(options.split_of, names), table.sheet or table.path.stem)


def _with_folder_splits(rows: list[ImageRow], options: ReadingOptions) -> list[ImageRow]:
    top = Path(os.path.commonpath([os.path.dirname(row.path) for row in rows]))
    # A folder that is named after its images' label is a class, even if that is called test.
    paths = [tuple(part for part in Path(row.path).parent.relative_to(top).parts if part != row.label) for row in rows]
    splits = split_folders(top, set(paths), options)
    marks = [split_along(parts, splits) for parts in paths]
    return [row._replace(split=stricter(row.split, mark)) for row, mark in zip(rows, marks, strict=True)]


def with_table_marks(files: list[ImageFile], listings: Sequence[Listing], finder: ImageFinder) -> list[ImageFile]:
    """Adds the splits and groups that tables give to images in class folders. Their labels must not say otherwise."""
    by_source = {file.source: file for file in files}
    classes: dict[tuple[str, str, str], str] = {}
    for table, columns in listings:
        rows = [row._replace(label=row.label or " ") for row in rows_of(table, columns, finder.options)]
        title = finder.options.split_of(_title(table, finder.options)) if len(listings) > 1 else ""
        for row in usable_rows(rows, finder.options, []):
            found = finder(row.path, table.path, row.split or title)
            if len(found) != 1 or (file := by_source.get(str(found[0]))) is None:
                continue
            pairs = (("folder", file.class_name, row.label), ("label", row.label, file.class_name))
            if row.label.strip() and any(classes.setdefault((str(table), k, a), b) != b for k, a, b in pairs):
                raise DataError(
                    f"The folders in {finder.folder} and the labels of {table} give different classes, as for "
                    f"{row.path}. Give the table itself, or pass over it with --data.ignore '[{table.path.name}]'."
                )
            split = stricter(file.split, row.split, title if title in HELD_OUT else "")
            by_source[file.source] = file._replace(split=split, group=row.group or file.group)
    return list(by_source.values())


def with_listed_splits(files: list[ImageFile], lists: Sequence[Path], finder: ImageFinder) -> list[ImageFile]:
    """Marks the images that a list such as meta/test.txt names, unless a training list has them too."""
    options = finder.options
    lists = [path for path in lists if is_table(path) and path.suffix.lower() in (".txt", ".csv", ".tsv")]
    if not any(options.split_of(path.stem) in HELD_OUT for path in lists):
        return files
    marks = {}
    for split in ("test", "val", "train"):  # some test lists, such as PACS's, repeat the other two
        for path in (path for path in lists if options.split_of(path.stem) == split):
            for line in read_lines(path):
                cell = re.sub(r"\s+-?\d+$", "", re.split("[,;\t]", line)[0]).strip('"')
                if len(found := finder(cell, path, split)) == 1:
                    marks[str(found[0])] = split
    if not {marks.get(file.source) for file in files}.intersection(HELD_OUT):
        return files
    return [file._replace(split=file.split or marks.get(file.source, "")) for file in files]
