"""`mnorm report`: the runs in some folders, as tables and figures."""

import sys
from pathlib import Path

from data_modules.errors import truncated_list
from mnorm.cli.parsing import StrictParser, user_path
from mnorm.errors import ConfigError
from mnorm.reports.figures import accuracy_figure, figures_of
from mnorm.reports.formats import as_html, as_latex, as_markdown, show
from mnorm.reports.records import find_records
from mnorm.reports.sheets import Sheet, accuracy_sheet, difference_sheet, validation_sheet
from mnorm.reports.tables import Table, build_tables
from mnorm.reports.tidy import HEADER, as_tidy_csv
from mnorm.runs.folder import atomic_write

# How each format's files begin. One that begins otherwise is not a report's, and is not overwritten.
OPENINGS = {
    ".md": "<!-- mnorm report -->\n\n",
    ".tex": "% mnorm report\n",
    ".html": "<!-- mnorm report -->\n",
    ".svg": "<!-- mnorm report -->\n",
    ".csv": ",".join(HEADER[:3]),
}


def report(args: list[str]) -> int:
    parser = StrictParser(prog="mnorm report", description="Turns runs into tables.", allow_abbrev=False)
    parser.add_argument("folders", nargs="+", type=user_path, metavar="FOLDER", help="A run, or a folder above runs.")
    parser.add_argument("--baseline", help="A row's name, such as frozen. Adds the paired differences from it.")
    parser.add_argument(
        "--output", type=user_path, action="append", default=[], help=f"A file: {', '.join(OPENINGS)}. Repeatable."
    )
    parser.add_argument("--validation", action="store_true", help="Show validation accuracy alone, to tune on.")
    options = parser.parse_intermixed_args(args)
    if options.validation and (options.baseline or options.output):
        raise ConfigError("--validation only prints. Leave out --baseline and --output.")
    for path in options.output:
        _check_output(path)

    records, unfinished = find_records(options.folders)
    if not records:
        why = f"{len(unfinished)} run(s) there are unfinished" if unfinished else "There is no results.json there"
        raise ConfigError(
            f"No results in {truncated_list([str(folder) for folder in options.folders])}. {why}: run `mnorm fit`."
        )
    tables = [(table, _baseline_row(table, options.baseline)) for table in build_tables(records)]
    if options.baseline and not any(baseline for _, baseline in tables):
        rows = dict.fromkeys(row for table, _ in tables for row in table.rows)
        raise ConfigError(f"--baseline {options.baseline} is no row. The rows are: {'; '.join(rows)}.")

    sheets = [[validation_sheet(table)] if options.validation else _sheets(table, row) for table, row in tables]
    show([sheet for own in sheets for sheet in own])
    if unfinished:
        print(
            f"Note: {len(unfinished)} unfinished run(s) left out: {truncated_list([*map(str, unfinished)])}",
            file=sys.stderr,
        )
    for path in options.output:
        atomic_write(path, _content(path.suffix.lower(), tables, sheets).encode(errors="replace"))
        print(f"Wrote {path}")
    return 0


def _check_output(path: Path) -> None:
    if path.suffix.lower() not in OPENINGS or path.is_dir():
        raise ConfigError(f"--output {path} must be a file that ends in {', '.join(OPENINGS)}.")
    opening = OPENINGS[path.suffix.lower()].strip().encode()
    if path.is_file() and (old := path.read_bytes()) and not old.startswith(opening):
        raise ConfigError(f"{path} holds something other than a report. Choose another --output, or delete it.")


def _baseline_row(table: Table, name: str | None) -> str | None:
    """The row of that name, or else the one row of that norm."""
    if name is None or name in table.rows:
        return name
    rows = [row for row in table.rows if table.in_row(row)[0].norm == name]
    if len(rows) > 1:
        raise ConfigError(f"--baseline {name} fits several rows of {table.title}. Give one of: {'; '.join(rows)}.")
    return rows[0] if rows else None


def _sheets(table: Table, baseline: str | None) -> list[Sheet]:
    return [accuracy_sheet(table), *([difference_sheet(table, baseline)] if baseline and len(table.rows) > 1 else [])]


def _content(suffix: str, tables: list[tuple[Table, str | None]], sheets: list[list[Sheet]]) -> str:
    if suffix == ".csv":
        return as_tidy_csv(tables)
    if suffix == ".html":
        text = as_html([(own, figures_of(table)) for (table, _), own in zip(tables, sheets, strict=True)])
    elif suffix == ".svg":
        svg = accuracy_figure([table for table, _ in tables]).decode()
        text = svg[svg.index("<svg") :]  # an XML declaration may not follow the opening comment
    else:
        text = {".md": as_markdown, ".tex": as_latex}[suffix]([sheet for own in sheets for sheet in own])
    return OPENINGS[suffix] + text
