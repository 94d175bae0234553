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
from data_modules.storage.files import read_lines, read_text
from data_modules.storage.split_names import ReadingOptions

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".xlsx", ".xlsm")
DELIMITERS = ",;\t|"  # Excel saves with semicolons wherever the decimal mark is a comma
TITLE_LINES = 50  # the most that may stand above the header
Lines = dict[int, list[str]]  # the cells of each line that is not blank, by its number


class LabelTable(NamedTuple):
    """A text file, a workbook's sheet or a parquet file. Every row is as long as the header."""

    path: Path
    sheet: str
    header: list[str]
    rows: Lines

    def __str__(self) -> str:
        return f"{self.path} ({self.sheet})" if self.sheet else str(self.path)


class Header(NamedTuple):
    known_names: int
    width: int
    line: int  # 0 if there is none above the first image

    @property
    def rank(self) -> tuple[int, int]:
        return self.known_names, self.width


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def read_tables(path: Path, options: ReadingOptions, may_be_other: bool = False) -> list[LabelTable]:
    """The file's table, or one for each sheet of a workbook that lists images.

    Args:
        may_be_other: Whether a file whose columns have no known names holds something else, and gives no table.
    """
    if path.suffix.lower().startswith(".xls"):
        sheets = _sheets(path)
        names = [name for name, lines in sheets.items() if _header(lines, options).known_names]
        if not names and not may_be_other:
            names = [max(sheets, key=lambda name: len(sheets[name]))]
        return [_table(path, name if len(sheets) > 1 else "", sheets[name], options) for name in names]
    if path.suffix.lower() in (".jsonl", ".parquet"):
        return [_records_table(path)]
    text = read_text(path)
    start = text.splitlines()[:TITLE_LINES]
    headers = {delimiter: _header(_cells(path, start, delimiter), options) for delimiter in DELIMITERS}
    delimiter = max(headers, key=lambda own: headers[own].rank)
    if may_be_other and not headers[delimiter].known_names:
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

    def is_a_row(line: str) -> bool:
        cells = line.split(delimiter)
        has_image = len(cells) > 1 and any(has_image_suffix(cell.strip(' "')) for cell in cells)
        return has_image or len(cells) - line.count(f"{delimiter} ") >= columns  # prose has a space after a comma

    for number, cells in lines.items():
        if any(is_a_row(line) for cell in cells for line in cell.rstrip().split("\n")[1:]):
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


def _records_table(path: Path) -> LabelTable:
    """From JSON lines, or from a parquet file of paths, as in the Hub's metadata.jsonl and metadata.parquet."""
    import pyarrow.parquet  # slow to import

    try:
        if path.suffix.lower() == ".parquet":
            records = pyarrow.parquet.read_table(path).to_pylist()
        else:
            records = [{**json.loads(line)} for line in read_lines(path)]
    except (ValueError, TypeError, pyarrow.ArrowException) as error:
        raise DataError(f"{path} cannot be read as a table ({error}). Save it again, or as CSV.") from error
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = (["" if record.get(key) is None else str(record[key]) for key in header] for record in records)
    return LabelTable(path, "", header, dict(enumerate(rows, 1)))


def _header(lines: Lines, options: ReadingOptions) -> Header:
    """Of the lines above the first image: the one with the most known names of columns, or else the widest."""
    best = Header(0, 0, 0)
    for number, cells in list(lines.items())[:TITLE_LINES]:
        width = sum(bool(cell.strip()) for cell in cells)
        if any(has_image_suffix(cell.strip()) for cell in cells):
            return best if best.known_names or best.width >= width else Header(0, width, 0)
        best = max(best, Header(header_score(cells, options) if width > 1 else 0, width, number), key=lambda h: h.rank)
    return best


def _table(path: Path, sheet: str, lines: Lines, options: ReadingOptions) -> LabelTable:
    _, width, first = _header(lines, options)
    if not first and width not in (1, 2):
        raise DataError(f"{path} has no line that names its columns. Add one above the rows, such as path,label.")
    header = [cell.strip() for cell in lines[first]] if first else ["path", "label"][:width]
    table = LabelTable(path, sheet, header, {})
    for number, cells in lines.items():
        cells = [cell.strip() for cell in cells]
        if number <= first or cells == header:  # joined files repeat their header
            continue
        if any(cells[len(header) :]):
            raise DataError(f"Line {number} of {table} has more cells than the header. Quote a name that has a comma.")
        table.rows[number] = (cells + [""] * len(header))[: len(header)]
    return table
