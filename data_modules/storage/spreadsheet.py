"""Reads a CSV file of path, label and optionally domain and split, as spreadsheets save it."""

import csv
import io
import os
import unicodedata
from pathlib import Path

from data_modules.errors import DataError, truncated_list
from data_modules.storage.files import normalize_name, read_text
from data_modules.storage.hashing import file_stamp
from data_modules.storage.index import ImageFile
from data_modules.storage.tables import TableRow, as_image_files, split_called

DELIMITERS = ",;\t"  # Excel saves with semicolons wherever the decimal mark is a comma
NEEDED = ("path", "label")
COLUMNS = (*NEEDED, "domain", "split")


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv" and path.is_file()


def read_csv(table: Path) -> list[ImageFile]:
    """Paths are absolute, or relative to the table's folder. Other columns are ignored."""
    rows: dict[Path, tuple[int, TableRow]] = {}
    missing = []
    for line, cells in _rows(table):
        if empty := [name for name, value in cells.items() if not value]:
            raise DataError(f"Line {line} of {table} has no {empty[0]}. Fill it in, or delete the line.")
        if (path := _file(table.parent, cells["path"])) is None:
            missing.append(f"{cells['path']} (line {line})")
            continue
        split = split_called(cells.get("split", ""))
        if "split" in cells and not split:
            raise DataError(f"Line {line} of {table} has the split {cells['split']!r}. Write train, val or test.")
        label = cells["label"].removeprefix("'") if cells["label"][1:2] in ("=", "+", "-", "@") else cells["label"]
        row = TableRow(str(path), file_stamp(path.stat()), path.name, label, cells.get("domain", ""), split)
        if (first := rows.setdefault(path, (line, row)))[1] != row:
            raise DataError(f"Lines {first[0]} and {line} of {table} disagree about {cells['path']}. Delete one.")
    if missing:
        raise DataError(
            f"{table} names {len(missing):,} files that do not exist: {truncated_list(missing, 3)}. Give each path "
            f"whole, or from {table.absolute().parent}."
        )
    if not rows:
        raise DataError(f"{table} lists no images. Add a line of path and label for each.")
    _check_spellings(table, list(rows.values()))
    return as_image_files([rows[path][1] for path in sorted(rows)])


def _file(folder: Path, text: str) -> Path | None:
    """macOS writes an accent as a character of its own, and other systems do not."""
    forms = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    paths = (Path(os.path.abspath(folder / os.path.expanduser(form.replace("\\", "/")))) for form in forms)
    return next(filter(Path.is_file, paths), None)


def _check_spellings(table: Path, rows: list[tuple[int, TableRow]]) -> None:
    """`Cat` beside `cat` may be a slip, which would make a class of its own."""
    seen: dict[tuple[str, str], tuple[int, str]] = {}
    for line, row in rows:
        for column in ("label", "domain"):
            name = unicodedata.normalize("NFC", getattr(row, column))
            first_line, first = seen.setdefault((column, name.casefold()), (line, name))
            if first != name:
                raise DataError(
                    f"{table} has the {column} {first!r} in line {first_line} and {name!r} in line {line}. Spell "
                    "them alike, or if they are meant to differ, make them differ by more than letter case."
                )


def _rows(table: Path) -> list[tuple[int, dict[str, str]]]:
    """Each line that is not blank, with its number. The delimiter is the one that gives the header its columns."""
    text = read_text(table)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
        except csv.Error as error:
            raise DataError(f"Line {reader.line_num} of {table} is not CSV ({error}). Save it again.") from error
        if lines and lines[0][1][0].startswith("sep="):  # a hint for Excel
            lines.pop(0)
        header = [normalize_name(name) for name in lines[0][1]] if lines else []
        if set(NEEDED) <= set(header):
            return [(line, _cells(table, line, header, cells)) for line, cells in lines[1:]]
    raise DataError(f"The first line of {table} must name its columns: path,label or path,label,domain. Add that line.")


def _cells(table: Path, line: int, header: list[str], cells: list[str]) -> dict[str, str]:
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise DataError(f"{table} has two columns called {twice[0]}. Rename one.")
    if any(map(str.strip, cells[len(header) :])):
        raise DataError(f"Line {line} of {table} has more cells than the header. Quote a name that has a comma.")
    padded = cells + [""] * len(header)
    return {name: padded[header.index(name)].strip() for name in COLUMNS if name in header}
