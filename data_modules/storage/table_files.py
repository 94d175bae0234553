"""Reads the header and the cells of a table as spreadsheets and labelling tools save it."""

import csv
import io
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

from data_modules.errors import DataError
from data_modules.limits import check_limit
from data_modules.storage.columns import header_score
from data_modules.storage.decoding import has_image_suffix
from data_modules.storage.files import read_text
from data_modules.storage.naming import ReadingOptions

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".xlsx", ".xlsm")
DELIMITERS = ",;\t|"  # Excel saves with semicolons wherever the decimal mark is a comma
TITLE_LINES = 50  # the most that may stand above the header
Lines = dict[int, list[str]]  # the cells of each line that is not blank, by its number


class Table(NamedTuple):
    """A text file, a workbook's sheet or a parquet file. Every row is as long as the header."""

    path: Path
    sheet: str
    header: list[str]
    rows: Lines

    def __str__(self) -> str:
        return f"{self.path} ({self.sheet})" if self.sheet else str(self.path)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def read_tables(path: Path, options: ReadingOptions, may_be_other: bool = False) -> list[Table]:
    """The file's table, or one for each sheet of a workbook that lists images.

    Args:
        may_be_other: Whether a file without any known name of a column holds something else, and gives no table.
    """
    if path.suffix.lower().startswith(".xls"):
        sheets = _sheets(path)
        names = [name for name, lines in sheets.items() if _header(lines, options)[0][0]]
        if not names and not may_be_other:
            names = [max(sheets, key=lambda name: len(sheets[name]))]
        return [_table(path, name if len(sheets) > 1 else "", sheets[name], options) for name in names]
    text = read_text(path).lstrip("\ufeff").rstrip("\x1a")
    if path.suffix.lower() == ".jsonl":
        return [_json_table(path, text)]
    start = text.splitlines()[:TITLE_LINES]
    headers = {delimiter: _header(_cells(path, start, delimiter), options) for delimiter in DELIMITERS}
    delimiter = max(headers, key=lambda own: headers[own][0])
    if may_be_other and not (headers[delimiter][0][0] and headers[delimiter][1]):
        return []
    lines = _cells(path, io.StringIO(text, newline=None), delimiter)
    table = _table(path, "", lines, options)
    if not options.literal:
        _check_quotes(path, lines, delimiter, len(table.header))
    return [table]


def _cells(path: Path, text: Iterable[str], delimiter: str) -> Lines:
    reader, lines, number = csv.reader(text, delimiter=delimiter, skipinitialspace=True), {}, 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                lines[number] = cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"Line {number} of {path} is not CSV ({error}). Check its quotes.") from error
    return lines


def _check_quotes(path: Path, lines: Lines, delimiter: str, columns: int) -> None:
    """A quote that is never closed swallows the rows below it. A note of several lines does not look like rows."""
    for number, cells in lines.items():
        for cell in cells:
            below = [line.split(delimiter) for line in cell.split("\n")[1:]]
            rows = [row for row in below if len(row) >= columns]
            if any(has_image_suffix(own.strip(' "')) for row in below if len(row) > 1 for own in row) or (
                rows and (len(rows) > 1 or (number == max(lines) and cell.endswith("\n")))
            ):
                raise DataError(f'Line {number} of {path} opens a quote (") that it does not close. Delete the quote.')


def _sheets(path: Path) -> dict[str, Lines]:
    import openpyxl  # slow to import

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other things that are not cells
            workbook = openpyxl.load_workbook(path, data_only=True)
    except (BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise DataError(f"{path} is not a workbook that can be read ({error}). Save it as .xlsx or CSV.") from error
    sheets = {}
    for sheet in workbook.worksheets:
        check_limit(path, sheet.max_row * sheet.max_column, "cells in a sheet", "Copy the table into a new workbook.")
        lines = {
            number: ["" if value is None else str(value) for value in values]
            for number, values in enumerate(sheet.iter_rows(min_row=1, min_col=1, values_only=True), 1)
        }
        for merged in sheet.merged_cells.ranges:  # a label that spans several rows belongs to each
            for number in range(merged.min_row, merged.max_row):
                lines[number + 1][merged.min_col - 1] = lines[number][merged.min_col - 1]
        sheets[sheet.title] = {number: cells for number, cells in lines.items() if any(map(str.strip, cells))}
    return sheets


def _json_table(path: Path, text: str) -> Table:
    try:
        records = {number: {**json.loads(line)} for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} must hold one JSON object on each line ({error}).") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = {n: ["" if own.get(key) is None else str(own[key]) for key in header] for n, own in records.items()}
    return Table(path, "", header, rows)


def _header(lines: Lines, options: ReadingOptions) -> tuple[tuple[int, int], int]:
    """(how well, and how wide, the likeliest header is; its line, or 0 if the first image has none above it)."""
    best = (0, 0), 0
    for number, cells in list(lines.items())[:TITLE_LINES]:
        width = sum(bool(cell.strip()) for cell in cells)
        if width > 1 and any(has_image_suffix(cell.strip()) for cell in cells) and not header_score(cells, options):
            return best if best[0][1] > 1 else ((1, width), 0)  # the rows have begun
        score = header_score(cells, options) if width > 1 else 0, width
        if score >= best[0] if score[0] else score > best[0]:
            best = score, number
    return best


def _table(path: Path, sheet: str, lines: Lines, options: ReadingOptions) -> Table:
    (_, width), first = _header(lines, options)
    if not first and width != 2:
        raise DataError(f"{path} has no line that names its columns. Add one above the rows, such as path,label.")
    header = [cell.strip() for cell in lines[first]] if first else ["path", "label"]
    table = Table(path, sheet, header, {})
    for number, cells in lines.items():
        cells = [cell.strip() for cell in cells]
        if number <= first or cells == header:  # joined files repeat their header
            continue
        if any(cells[len(header) :]):
            raise DataError(f"Line {number} of {table} has more cells than the header. Quote a name that has a comma.")
        table.rows[number] = (cells + [""] * len(header))[: len(header)]
    return table
