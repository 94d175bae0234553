"""Reads the header and the cells of a table as spreadsheets and labelling tools save it."""

import csv
import io
import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from data_modules.errors import DataError
from data_modules.limits import check_limit
from data_modules.storage.decoding import has_image_suffix
from data_modules.storage.files import read_text
from data_modules.storage.options import RULES_VERSION, ReadingOptions
from data_modules.storage.tables.columns import Lines, Table, check_columns, known_names

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".xlsm")
DELIMITERS = ",;\t|"  # Excel saves with semicolons wherever the decimal mark is a comma
TITLE_LINES = 50  # the most that may stand above the header


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def given_tables(path: Path, options: ReadingOptions, *roles: str) -> list[Table]:
    """The tables in a file that the user names. They must have columns for the `roles`."""
    if not is_table(path):
        raise DataError(f"{path} is not a folder, a zip or tar archive, or a table (CSV, TSV, .xlsx or parquet).")
    if not (tables := read_tables(path, options)):
        raise DataError(f"{path} lists no images. Add a line of path and label for each.")
    # A sheet of unlabelled images has its rows counted. One of notes has none.
    tables = [table for table in tables if table.columns.keys() >= {*roles} or options.split_of(table.sheet)] or tables[
        :1
    ]
    check_columns(tables, roles)
    return tables


def read_tables(path: Path, options: ReadingOptions, may_be_other: bool = False) -> list[Table]:
    """The file's table, or one for each sheet of a workbook, unless they are empty.

    Args:
        may_be_other: Whether a file whose columns have no known names holds something else, and gives no table.
    """
    if path.suffix.lower() in (".json", ".jsonl", ".parquet"):
        tables = [table_of_records(path, _records(path, options), options)]
    else:
        sheets = _sheets(path) if path.suffix.lower().startswith(".xls") else {"": _csv_lines(path, options)}
        names = [name for name, lines in sheets.items() if _header(lines, options).known_names]
        if not names and (not may_be_other or options.split_of(path.stem)):
            names = [max(sheets, key=lambda name: len(sheets[name]))]
        tables = [_table(path, name if len(sheets) > 1 else "", sheets[name], options) for name in names]
    return [table for table in tables if table.lines]


def table_of_records(path: Path, records: Sequence[dict[str, Any]], options: ReadingOptions) -> Table:
    header = list(dict.fromkeys(key for record in records for key in record))
    lines = (["" if record.get(key) is None else str(record[key]) for key in header] for record in records)
    return Table(path, header, dict(enumerate(lines, 1)), options)


def _records(path: Path, options: ReadingOptions) -> list[dict[str, Any]]:
    """As in the Hub's metadata.jsonl and metadata.parquet, and Label Studio's JSON-MIN."""
    import pyarrow.parquet  # slow to import

    try:
        if path.suffix.lower() == ".parquet":
            return list(pyarrow.parquet.read_table(path).to_pylist())
        text = _text(path, options)
        lines = filter(str.strip, text.split("\n"))
        records = json.loads(text) if path.suffix.lower() == ".json" else map(json.loads, lines)
        return [{**record} for record in records]
    except (ValueError, TypeError, pyarrow.ArrowException) as error:
        raise DataError(f"{path} cannot be read as a table ({error}). Save it again, or as CSV.") from error


def _text(path: Path, options: ReadingOptions) -> str:
    is_latest = options.rules_version >= RULES_VERSION
    return read_text(path, options.encoding) if is_latest else read_text(path, least_confidence=0)


def _csv_lines(path: Path, options: ReadingOptions) -> Lines:
    """Split by the delimiter that gives the best header."""
    text = io.StringIO(_text(path, options), newline=None).readlines()
    if path.suffix.lower() == ".txt":  # lists are written as `<path> <number of the class>`
        text = [re.sub(r"(\.\w{3,4}) +(-?\d+)\s*$", r"\1\t\2\n", line) for line in text]

    def split(text: list[str], delimiter: str) -> Lines:
        reader, lines, number = csv.reader(text, delimiter=delimiter, skipinitialspace=True), {}, 1
        try:
            for cells in reader:
                lines[number], number = cells, reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"Line {number} of {path} is not CSV ({error}). Check its quotes.") from error
        return {number: cells for number, cells in lines.items() if any(map(str.strip, cells))}

    delimiter = max(DELIMITERS, key=lambda candidate: _header(split(text[:TITLE_LINES], candidate), options)[:2])
    return split(text, delimiter)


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


class Header(NamedTuple):
    known_names: int
    width: int
    line: int  # 0 if there is none above the first image


def _header(lines: Lines, options: ReadingOptions) -> Header:
    """Of the lines above the first image: the one with the most known names of columns, or else the widest."""
    best = Header(0, 0, 0)
    for number, cells in list(lines.items())[:TITLE_LINES]:
        width = sum(bool(cell.strip()) for cell in cells)
        if any(has_image_suffix(cell.strip()) for cell in cells):
            return best if best.known_names or best.width >= width else Header(0, width, 0)
        names = known_names(cells, options)
        candidate = Header(names, width, number) if width > 1 else Header(0, 1, number if names else 0)
        best = max(best, candidate, key=lambda header: header[:2])
    return best


def _table(path: Path, sheet: str, lines: Lines, options: ReadingOptions) -> Table:
    _, width, first = _header(lines, options)
    numbered = ["path", "label"] if width == 2 else ["path"] if width == 1 else list(map(str, range(1, width + 1)))
    header = [cell.strip() for cell in lines[first]] if first else numbered
    rows = {number: [cell.strip() for cell in cells] for number, cells in lines.items() if number > first}
    rows = {number: cells for number, cells in rows.items() if cells != header}  # joined files repeat their header
    return Table(path, header, rows, options, sheet)
