"""Turns a table's rows into images, named as in folders, so that both forms give the same splits."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from data_modules.errors import DataError, truncated_list
from data_modules.storage.columns import Columns
from data_modules.storage.decoding import has_image_suffix
from data_modules.storage.files import file_stamp, normalize_name
from data_modules.storage.index import FolderScan, ImageFile
from data_modules.storage.split_names import HELD_OUT, ROLES, SKIP, SPLIT_NAMES, ReadingOptions, splits_among
from data_modules.storage.table_files import LabelTable

MISSING = re.compile(r"#(N/A|N/?[VDB]|[A-Z/0]+[!?])|n/a|<na>|NaN|NULL|\?+", re.IGNORECASE)  # as programs write a gap
NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})([.,]0+|(\.\d+)?[eE]\+\d\d)?")  # but not a code such as 007 or 1.10
LABEL_STUDIO = re.compile(r"/data/(?:upload/\d+/[0-9a-f]{8}-|local-files/\?d=)")


class ImageRow(NamedTuple):
    """One image of a table. `path` is its cell, until `located` replaces that by its file."""

    table: LabelTable
    line: int
    path: str
    label: str
    domain: str
    split: str
    group: str
    file_name: str = ""

    @property
    def place(self) -> str:
        return f"line {self.line} of {self.table}"


def rows_of(table: LabelTable, columns: Columns, options: ReadingOptions) -> list[ImageRow]:
    cells = {role: columns.get(role, [""] * len(table.rows)) for role in ROLES}
    if not options.literal:
        cells |= {role: _tidied(cells[role]) for role in ROLES if role != "path"}
    return [ImageRow(table, *row) for row in zip(table.rows, *cells.values(), strict=True)]


def _tidied(cells: list[str]) -> list[str]:
    """Without the differences that nobody sees or means: odd spaces, invisible characters, and 1.0 for 1."""

    def tidy(cell: str) -> str:
        text = " ".join(re.sub("[\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff\xad]", "", cell).split())
        number = NUMBER.fullmatch(unicodedata.normalize("NFKC", text))
        if number and (value := float(number[0].replace(",", "."))).is_integer():
            return str(int(value))
        return "" if MISSING.fullmatch(text) else unicodedata.normalize("NFC", text)

    tidied = {cell: tidy(cell) for cell in set(cells)}
    return [tidied[cell] for cell in cells]


def usable_rows(rows: list[ImageRow], options: ReadingOptions, notes: list[str]) -> list[ImageRow]:
    """The rows that have a label and are not to be skipped, with their splits understood. The others are counted."""
    labelled = [row for row in rows if row.label]
    if not labelled:
        tables = truncated_list(dict.fromkeys(str(row.table) for row in rows), 3)
        raise DataError(f"{tables}: no image has a label. Give a table that has some.")
    if len(labelled) < len(rows):
        first = next(row for row in rows if not row.label)
        notes.append(f"Left out {len(rows) - len(labelled):,} rows without a label, the first in {first.place}.")
    filled = {(str(row.table), role) for row in labelled for role in ("domain", "split") if getattr(row, role)}
    # Test, test and testing in one column are one name, whereas id_test beside test is another.
    name_of = {cell: SPLIT_NAMES.get(normalize_name(cell), cell) for cell in {row.split for row in labelled} - {""}}
    names = {cell if options.given_split(cell) else name for cell, name in name_of.items()}
    marked = splits_among(names, names, options, f"the split column of {labelled[0].table}")
    splits = {"": ""} | {cell: own for cell, name in name_of.items() if (own := marked.get(cell) or marked.get(name))}
    for row in labelled:
        if empty := [
            role for role in ("domain", "split") if not getattr(row, role) and (str(row.table), role) in filled
        ]:
            raise DataError(f"There is no {empty[0]} in {row.place}. Fill it in, or delete the line.")
        if row.split not in splits:
            raise DataError(
                f"The split in {row.place} is {row.split!r}. Write train, val or test, or say which it means, such as "
                f"--data.split_names '{{{row.split}: test}}'. For no splits: --data.columns '{{split: null}}'."
            )
        if not options.literal and re.fullmatch(r"\[.*\]|\{.*\}|NA", row.label):
            problem = "a class, or a missing label. Empty the cell" if row.label == "NA" else "several. Give one"
            raise DataError(
                f"The label {row.label} in {row.place} may be {problem}, or take it as it is with --data.literal true."
            )
    return [row._replace(split=splits[row.split]) for row in labelled]


def check_spellings(rows: Iterable[ImageRow]) -> None:
    """`Cat` beside `cat` may be a slip, which would make a class of its own."""
    seen: dict[tuple[str, str], ImageRow] = {}
    for row in rows:
        for role in ("label", "domain"):
            name = getattr(row, role)
            first = seen.setdefault((role, re.sub(r"(?<=[^\W\d])[ _-](?=\w)", " ", name.casefold())), row)
            if getattr(first, role) != name:
                raise DataError(
                    f"The {role} is {getattr(first, role)!r} in line {first.line} and {name!r} in {row.place}. Spell "
                    "them alike, or if they are meant to differ, pass --data.literal true."
                )


class ImageFinder:
    """Finds the files that the tables in `folder` mean."""

    def __init__(self, folder: Path, options: ReadingOptions) -> None:
        self.folder, self.options = folder, options

    def __call__(self, cell: str, table: Path, split: str = "") -> list[Path]:
        """The file at this path from the table, or else the images in the folder that it may mean, or else from here.

        An image may be meant if its path and the cell end alike, with or without the extension.
        """
        text = cell.replace("\\", "/")
        # macOS writes an accent as a character of its own, and other systems do not.
        forms = dict.fromkeys((text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)))
        paths = [os.path.expanduser(form) for form in forms]
        if found := [path for form in paths if os.path.isfile(path := os.path.abspath(table.parent / form))]:
            return [Path(found[0])]
        *folders, name = _key(unquote(LABEL_STUDIO.split(text)[-1])).split("/")
        matches = [
            (parts, path)
            for parts, path in self._by_name.get(name, ())
            if all(a == b for a, b in zip(reversed(parts), reversed(folders), strict=False))
        ]
        # Kaggle numbers the images of train/ and of test/ alike.
        in_split = [path for parts, path in matches if (split or "train") in map(self.options.split_of, parts)]
        from_here = [Path(os.path.abspath(path)) for path in paths if folders and os.path.isfile(path)]
        return in_split or [path for _, path in matches] or from_here[:1]

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[list[str], Path]]]:
        images = defaultdict(list)
        for parts, entry in FolderScan(options=self.options).walk(self.folder):
            for name in (entry.name, PurePosixPath(entry.name).stem):
                images[_key(name)].append(([_key(part) for part in parts], Path(entry)))
        return images


def _key(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def located(rows: list[ImageRow], finder: ImageFinder, notes: list[str]) -> list[ImageRow]:
    """The rows with their files, each file once, in the order of the paths."""
    files: dict[Path, ImageRow] = {}
    missing: list[ImageRow] = []
    remarks: list[ImageRow] = []  # such as a line of totals
    lists_file_names = 2 * sum(has_image_suffix(row.path) for row in rows) > len(rows)
    for row in rows:
        found = finder(row.path, row.table.path, finder.options.split_of(row.split or row.table.path.stem))
        if len(found) > 1:
            raise DataError(f"{row.path} in {row.place} may be {truncated_list(found, 3)}. Give its folder too.")
        if not found:
            is_remark = not row.path or (lists_file_names and not re.search(r"\.\w+$|[/\\]|^\S*\d\S*$", row.path))
            (remarks if is_remark else missing).append(row)
        elif (first := files.setdefault(found[0], row))[3:] != row[3:]:
            raise DataError(f"Line {first.line} and {row.place} disagree about {row.path}. Delete one.")
    if missing:
        names = truncated_list((f"{row.path} (line {row.line})" for row in missing), 3)
        raise DataError(
            f"{missing[0].table} names {len(missing):,} files that do not exist: {names}. Give each path whole, or "
            f"from {missing[0].table.path.parent}."
        )
    if not files:
        raise DataError(f"{rows[0].table} lists no images. Add a line of path and label for each.")
    if remarks:
        notes.append(f"Left out {len(remarks):,} rows that name no image, the first in {remarks[0].place}.")
    if repeats := len(rows) - len(remarks) - len(files):
        notes.append(f"Left out {repeats:,} rows that repeat another.")
    return [files[path]._replace(path=str(path), file_name=path.name) for path in sorted(files)]


def as_image_files(rows: Sequence[ImageRow], options: ReadingOptions, notes: list[str]) -> list[ImageFile]:
    """A single training split counts as none: the Hub calls an undivided data set `train`."""
    if skipped := sum(row.split == SKIP for row in rows):
        notes.append(f"Left out {skipped:,} rows that belong to no labelled split.")
    rows = [row for row in rows if row.split != SKIP]
    if not rows:
        raise DataError("All rows are marked as unlabelled or to be skipped. Give others.")
    is_divided = len({row.split for row in rows}) > 1
    files, seen = [], Counter[str]()
    for row in rows:
        domain, label, file_name = (unicodedata.normalize("NFC", t) for t in (row.domain, row.label, row.file_name))
        split = row.split if is_divided or (row.split in HELD_OUT and not options.literal) else ""
        name = "/".join(filter(None, (domain, label, split, file_name)))
        seen[name] += 1
        unique = name if seen[name] == 1 else f"{name} ({seen[name]})"
        files.append(ImageFile(domain, label, unique, row.path, file_stamp(os.stat(row.path)), split, row.group))
    return files
