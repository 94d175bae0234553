"""Turns the rows of tables into images, named as in folders, so that both forms give the same splits."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from data_modules.errors import DataError, truncated_list
from data_modules.storage.archives import is_archive, unpacked
from data_modules.storage.decoding import has_image_suffix
from data_modules.storage.files import file_stamp
from data_modules.storage.folders import FolderScan, Parts, split_along, split_folders
from data_modules.storage.index import ImageFile
from data_modules.storage.masks import find_masks
from data_modules.storage.options import HELD_OUT, SKIP, SPLIT_NAMES, ReadingOptions, splits_among, stricter
from data_modules.storage.tables.columns import Row, Table, check_columns, plain_name
from data_modules.storage.tables.formats import is_table, read_tables

LABEL_STUDIO = re.compile(r"/data/(?:upload/\d+/|local-files/\?d=)")


class ImageFinder:
    """Finds the files that the tables in `folder` mean. With a `cache_dir`, a path may lead into an archive."""

    def __init__(self, folder: Path, options: ReadingOptions, cache_dir: Path | None = None) -> None:
        self.folder, self.options, self.cache_dir = folder, options, cache_dir
        self._unpacked = cache(unpacked)
        # For a file name: its images by an end of their folders, and by whether that end is all of them.
        self._by_ending: dict[str, dict[tuple[Parts, bool], list[tuple[Parts, str]]]] = {}

    def __call__(self, cell: str, table: Table, split: str = "") -> list[str]:
        """The file at this path from the table, or else the images in the folder that it may mean, or else from here.

        An image may be meant if its path and the cell end alike, with or without the extension.
        """
        text = cell.replace("\\", "/")
        # macOS writes an accent as a character of its own, and other systems do not.
        forms = dict.fromkeys((text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)))
        paths = [os.path.expanduser(form) for form in forms]
        if found := [path for form in paths if os.path.isfile(path := self._on_disk(table.path.parent / form))]:
            return found[:1]
        *folders, name = _key(unquote(LABEL_STUDIO.split(text)[-1])).split("/")
        if name not in self._by_name:  # Label Studio puts a hash before a name, and pandas .0 after a number
            name = name.partition("-")[2] if LABEL_STUDIO.search(text) else name.removesuffix(".0")
        matches = self._ending_alike(name, tuple(folders))
        # Kaggle numbers the images of train/ and of test/ alike.
        split = self.options.split_of(split or table.name) or "train"
        in_split = [path for parts, path in matches if split in map(self.options.split_of, parts)]
        from_here = [os.path.abspath(path) for path in paths if folders and os.path.isfile(path)]
        return in_split or [path for _, path in matches] or from_here[:1]

    def _ending_alike(self, name: str, folders: tuple[str, ...]) -> list[tuple[Parts, str]]:
        """The images of this name whose folders end with `folders`, or are an end of them."""
        if name not in self._by_ending:
            by_ending = self._by_ending[name] = defaultdict(list)
            for parts, path in self._by_name.get(name, ()):
                by_ending[parts, True].append((parts, path))
                for start in range(len(parts) + 1):
                    by_ending[parts[start:], False].append((parts, path))
        keys = [(folders, False), *((folders[start:], True) for start in range(1, len(folders) + 1))]
        return [image for key in keys for image in self._by_ending[name].get(key, ())]

    def _on_disk(self, path: Path) -> str:
        if self.cache_dir and (archive := next(filter(is_archive, path.parents), None)):
            path = self._unpacked(archive, self.cache_dir) / path.relative_to(archive)
        return os.path.abspath(path)

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[Parts, str]]]:
        images = defaultdict(list)
        found = list(FolderScan(options=self.options).walk(self.folder))
        masks = find_masks(found) if self.options.has_latest_rules else set()
        for parts, entry in (image for image in found if image[1].path not in masks):
            for name in (entry.name, PurePosixPath(entry.name).stem):
                images[_key(name)].append((tuple(map(_key, parts)), entry.path))
        as_numbers = {str(int(name)): image for name, image in images.items() if name.isdecimal()}  # Excel's 007 is 7
        return as_numbers | images


def _key(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def found_tables(files: list[Path], finder: ImageFinder) -> list[Table]:
    """Those among the `files` that name the images beside them, and are no predictions."""
    options, tables = finder.options, []
    for path in filter(is_table, files):
        is_other = path.suffix.lower() == ".json" or (path.suffix.lower() == ".txt" and not options.split_of(path.stem))
        if is_other or "submission" in path.name.lower():
            continue
        try:
            tables += _about_images(path, options, finder)
        except DataError as error:
            is_undecoded = isinstance(error.__cause__, UnicodeError)
            if is_undecoded and not read_tables(path, replace(options, encoding="latin-1"), may_be_other=True):
                continue  # it has no column of a known name
            raise DataError(f"{error} Or pass over it with --data.ignore '[{path.name}]'.") from error
    if tables:
        check_columns(tables, options.named_columns)
    return tables


def _about_images(path: Path, options: ReadingOptions, finder: ImageFinder) -> list[Table]:
    tables = []
    for table in read_tables(path, options, may_be_other=True):
        start = [*table.lines.values()][:20]
        found = [sum(bool(finder(cell, table)) for cell in cells) for cells in zip(*start, strict=False)]
        is_about_them = 2 * max(found, default=0) > len(start)  # which a list of the classes is not
        if is_about_them and {"probability", "prediction"}.isdisjoint(table.header) and "path" in table.columns:
            tables.append(table)
    return tables


def listed_files(tables: Sequence[Table], finder: ImageFinder, notes: list[str]) -> list[ImageFile]:
    """The labelled images of these tables. A split is marked by a column, or by the table's or the folder's name."""
    options = finder.options
    rows = labelled_rows([row for table in tables for row in table.rows()], options, notes)
    # `mnorm predict` puts an apostrophe before a label that a spreadsheet would take for a formula.
    rows = [row._replace(label=re.sub(r"^'(?=[=+@-])", "", row.label)) for row in rows]
    if not options.literal:
        _check_spellings(rows, options)
        rows = with_title_splits(rows, tables, options) if len({table.title for table in tables}) > 1 else rows
    rows = located(rows, finder, notes)
    if not options.literal and not any("split" in table.columns for table in tables):
        rows = _with_folder_splits(rows, options)
    return as_image_files(rows, options)


def labelled_rows(rows: list[Row], options: ReadingOptions, notes: list[str]) -> list[Row]:
    """The rows that have a label, with their splits understood. The others are counted."""
    # The Hub labels a whole test split -1 if it keeps the labels secret.
    labelling = {row.table for row in rows if row.label != "-1" or options.literal}
    labelled = [row for row in rows if row.label and row.table in labelling]
    if not labelled:
        tables = truncated_list(dict.fromkeys(row.table for row in rows), 3)
        raise DataError(f"{tables}: no image has a label. Fill in the label column, or give another table.")
    if len(labelled) < len(rows):
        first = next(row for row in rows if not row.label or row.table not in labelling)
        notes.append(f"Left out {len(rows) - len(labelled):,} rows without a label, the first in {first.place}.")
    labels = {} if options.literal else {row.label: row for row in labelled}
    for label, row in labels.items():
        parts = re.split(" *[|,;] *", label)
        if re.fullmatch(r"\[.*\]|\{.*\}|NA", label) or (len(parts) > 1 and labels.keys() >= {*parts}):
            problem = "a class, or a missing label. Empty the cell" if label == "NA" else "several. Give one"
            raise DataError(
                f"The label {label} in {row.place} may be {problem}, or take it as it is with --data.literal true."
            )
    return _with_known_splits(labelled, options)


def _with_known_splits(rows: list[Row], options: ReadingOptions) -> list[Row]:
    # Test, test and testing in one column are one name, whereas id_test beside test is another.
    cells = {row.split for row in rows} - {""}
    name_of = {cell: cell if options.given_split(cell) else SPLIT_NAMES.get(plain_name(cell), cell) for cell in cells}
    names = set(name_of.values())
    splits = splits_among(names, names, options, f"the split column of {rows[0].table}")
    filled = {(row.table, role) for row in rows for role in ("domain", "split") if getattr(row, role)}
    filled -= {(table, "domain") for table, _ in filled if table.has_guessed_domain}
    for row in rows:
        if empty := [role for role in ("domain", "split") if not getattr(row, role) and (row.table, role) in filled]:
            raise DataError(f"There is no {empty[0]} in {row.place}. Fill it in, or delete the line.")
        if row.split and name_of[row.split] not in splits:
            raise DataError(
                f"The split in {row.place} is {row.split!r}. Write train, val or test, or say which it means, such as "
                f"--data.split_names '{{\"{row.split}\": test}}'. For no splits: --data.columns '{{split: null}}'."
            )
    return [row._replace(split=row.split and splits[name_of[row.split]]) for row in rows]


def with_title_splits(rows: list[Row], tables: Sequence[Table], options: ReadingOptions) -> list[Row]:
    """The Hub calls every undivided file train, so a column that holds images out goes before that."""
    titles = {table: table.title for table in tables}
    splits = splits_among({*titles.values()}, {*titles.values()}, options, tables[0].path.parent)
    return [row._replace(split=stricter(row.split, splits.get(titles[row.table], ""))) for row in rows]


def _with_folder_splits(rows: list[Row], options: ReadingOptions) -> list[Row]:
    top = Path(os.path.commonpath([os.path.dirname(row.path) for row in rows]))
    # A folder that is named after its images' label is a class, even if that is called test.
    paths = [tuple(part for part in Path(row.path).parent.relative_to(top).parts if part != row.label) for row in rows]
    splits = split_folders(top, set(paths), options)
    marks = [split_along(parts, splits) for parts in paths]
    return [row._replace(split=stricter(row.split, mark)) for row, mark in zip(rows, marks, strict=True)]


def _check_spellings(rows: list[Row], options: ReadingOptions) -> None:
    """`Cat` beside `cat` may be a slip, which would make a class of its own."""
    seen: dict[tuple[str, str], Row] = {}
    for row in rows:
        for role, name in (("label", row.label), ("domain", row.domain))[: 1 if row.table.has_guessed_domain else 2]:
            typed = unicodedata.normalize("NFKC", name).rstrip(".,;") if options.has_latest_rules else name
            word = re.sub(r"(?<=[^\W\d])[ _-](?=\w)", " ", typed.casefold())
            first = seen.setdefault((role, word), row)
            if getattr(first, role) != name:
                raise DataError(
                    f"The {role} is {getattr(first, role)!r} in line {first.line} and {name!r} in {row.place}. Spell "
                    "them alike, or if they are meant to differ, pass --data.literal true."
                )


def located(rows: list[Row], finder: ImageFinder, notes: list[str]) -> list[Row]:
    """The rows with their files, each file once, in the order of the paths."""
    files: dict[Path, Row] = {}
    missing: list[Row] = []
    remarks: list[Row] = []  # such as a line of totals
    lists_file_names = 2 * sum(has_image_suffix(row.path) for row in rows) > len(rows)
    for row in rows:
        if len(found := finder(row.path, row.table, row.split)) > 1:
            raise DataError(f"{row.path} in {row.place} may be {truncated_list(found, 3)}. Give its folder too.")
        if not found:
            is_remark = not row.path or (lists_file_names and not re.search(r"\.\w+$|[/\\]|^\S*\d\S*$", row.path))
            (remarks if is_remark else missing).append(row)
        elif (first := files.setdefault(Path(found[0]), row))[3:] != row[3:]:
            raise DataError(f"Line {first.line} and {row.place} disagree about {row.path}. Delete one.")
    if missing := missing if files else missing or remarks:
        names = truncated_list((f"{row.path} (line {row.line})" for row in missing), 3)
        raise DataError(
            f"{missing[0].table} names {len(missing):,} files that do not exist: {names}. Give absolute paths, or "
            f"paths relative to {missing[0].table.path.parent}. If another column has them: "
            "--data.columns '{path: NAME}'."
        )
    if remarks:
        notes.append(f"Left out {len(remarks):,} rows that name no image, the first in {remarks[0].place}.")
    if repeats := len(rows) - len(remarks) - len(files):
        notes.append(f"Left out {repeats:,} rows that repeat another.")
    return [files[path]._replace(path=str(path), file_name=path.name) for path in sorted(files)]


def as_image_files(rows: Sequence[Row], options: ReadingOptions) -> list[ImageFile]:
    """A single training split counts as none: the Hub calls an undivided data set `train`."""
    is_divided = len({row.split for row in rows} - {SKIP}) > 1
    files, seen = [], Counter[str]()
    for row in rows:
        domain, label, file_name = (unicodedata.normalize("NFC", t) for t in (row.domain, row.label, row.file_name))
        split = row.split if is_divided or row.split == SKIP or (row.split in HELD_OUT and not options.literal) else ""
        name = "/".join(filter(None, (domain, label, split, file_name)))
        seen[name] += 1
        unique = name if seen[name] == 1 else f"{name} ({seen[name]})"
        files.append(ImageFile(domain, label, unique, row.path, file_stamp(os.stat(row.path)), split, row.group))
    return files


def with_marks(files: list[ImageFile], tables: Sequence[Table], finder: ImageFinder) -> list[ImageFile]:
    """Adds the splits, groups and sites that tables and lists such as meta/test.txt give to images with a class."""
    options, by_source = finder.options, {file.source: file for file in files}
    listed: dict[Table, set[str]] = defaultdict(set)
    for table in tables:
        classes: dict[tuple[str, str], str] = {}
        for row in _with_known_splits(table.rows(), options):
            found = finder(row.path, table, row.split)
            if len(found) > 1 and row.group and options.has_latest_rules:
                raise DataError(f"{row.path} in {row.place} may be {truncated_list(found, 3)}. Give its folder too.")
            if len(found) != 1 or (file := by_source.get(found[0])) is None:
                continue
            pairs = (("folder", file.class_name, row.label), ("label", row.label, file.class_name))
            if row.label not in ("", "-1") and any(classes.setdefault((kind, a), b) != b for kind, a, b in pairs):
                raise DataError(
                    f"The folders in {finder.folder} and the labels of {table} give different classes, as for "
                    f"{row.path}. Give the table itself, or pass over it with --data.ignore '[{table.path.name}]'."
                )
            file = file._replace(split=stricter(file.split, row.split), group=row.group or file.group)
            if options.has_latest_rules and row.domain and not file.domain:
                file = file._replace(domain=row.domain, name=f"{row.domain}/{file.name}")
            by_source[file.source] = file
            listed[table].add(file.source)

    lists = {table: options.split_of(table.sheet) or options.split_of(table.name) for table in listed}
    training = [table for table in lists if lists[table] == "train"]
    # A test list that repeats a whole training list, as PACS's do, names a domain and holds nothing out.
    held_out = [
        t for t in lists if lists[t] in HELD_OUT and not any(listed[t] >= listed[trained_on] for trained_on in training)
    ]
    for table in held_out and held_out + training:
        for source in listed[table]:
            by_source[source] = by_source[source]._replace(split=stricter(by_source[source].split, lists[table]))
    if held_out and training and not any(file.split == "train" for file in by_source.values()):
        raise DataError(
            f"Together, {truncated_list(held_out, 3)} hold out every image. Keep the lists of one split, and pass "
            "over the others with --data.ignore."
        )
    return list(by_source.values())
