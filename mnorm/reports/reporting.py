"""`mnorm.report`: the runs in some folders, as tables and figures."""

import os
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from data_modules.errors import truncated_list
from mnorm.config.plugins import name_of
from mnorm.config.request import PathLike
from mnorm.errors import ConfigError
from mnorm.reports.classes import by_class
from mnorm.reports.figures import accuracy_figure, figures_of, row_looks
from mnorm.reports.formats import as_latex, as_markdown, print_sheets
from mnorm.reports.page import Section, as_html, as_html_page
from mnorm.reports.records import find_records
from mnorm.reports.rows import Row, rows_as_csv, rows_of
from mnorm.reports.sheets import Sheet, accuracy_sheet, difference_sheet, validation_sheet
from mnorm.reports.summary import Contents, contents_of
from mnorm.reports.tables import Table, build_tables
from mnorm.runs.printing import show
from mnorm.runs.results import Result
from mnorm.writing import atomic_write

# How a report of each format begins. A file that begins otherwise is never overwritten.
FIRST_LINES = {
    ".md": "<!-- mnorm report -->\n\n",
    ".tex": "% mnorm report\n",
    ".html": "<!-- mnorm report -->\n",
    ".svg": "<!-- mnorm report -->\n",
    ".csv": ",".join(Row._fields[:3]),
}


class Report:
    """What `report` returns. A notebook shows it as the tables with their figures.

    Attributes:
        rows: One named tuple for each cell of each table, with the columns of the CSV file.
        unfinished: The runs that were left out, since they have no result yet.
    """

    def __init__(self, tables: list[Table], baseline: str | None, validation: bool, unfinished: list[Path]) -> None:
        baselines = [_baseline_row(table, baseline) for table in tables]
        if baseline and not any(baselines):
            names = dict.fromkeys(row for table in tables for row in table.rows)
            raise ConfigError(f"--baseline {baseline} is not a row. The rows are: {'; '.join(names)}.")
        pairs = list(zip(tables, baselines, strict=True))
        self.rows = [row for pair in pairs for row in rows_of(*pair, with_scores=not validation)]
        self.unfinished = unfinished
        self._sections = [
            (table, [validation_sheet(table)] if validation else _sheets(table, row)) for table, row in pairs
        ]
        self._sheets = [sheet for _, sheets in self._sections for sheet in sheets]
        self._baselines = pairs
        self._validation = validation

    def __repr__(self) -> str:
        return f"<Report of {len(self._sections)} table(s), with {len(self.rows)} rows>"

    @cached_property
    def _contents(self) -> list[Contents]:
        """Only HTML and Markdown have them."""
        return [contents_of(*pair) for pair in self._baselines]

    def _repr_html_(self) -> str:
        if self._validation:
            return as_html([], [Section(self._sheets)])
        looks = row_looks([table for table, _ in self._sections])
        sections = [Section(own, figures_of(table, looks), list(by_class(table))) for table, own in self._sections]
        return as_html(self._contents, sections)

    def _as_file(self, suffix: str) -> str:
        if suffix == ".csv":
            return rows_as_csv(self.rows)
        if suffix == ".html":
            text = as_html_page(self._repr_html_())
        elif suffix == ".svg":
            svg = accuracy_figure([table for table, _ in self._sections]).decode()
            text = svg[svg.index("<svg") :]  # an XML declaration may not follow the opening comment
        elif suffix == ".md":
            text = as_markdown(self._contents, self._sheets)
        else:
            text = as_latex(self._sheets)
        return FIRST_LINES[suffix] + text


def report(
    *runs: PathLike | Result | Iterable[PathLike | Result],
    baseline: str | type | None = None,
    output: PathLike | Iterable[PathLike] | None = None,
    validation: bool = False,
    pool_precisions: bool = False,
) -> Report:
    """Prints the tables of all finished runs.

    Args:
        runs: Run folders, folders above them, or the results that `fit` and `sweep` returned.
        baseline: A row's name, such as frozen, or a norm's class. Adds each row's paired difference from it.
        output: One file or several to write: .md, .tex, .html, .svg or .csv.
        validation: Show only validation accuracy, and no test score. Use it to choose settings.
        pool_precisions: Put runs that differ only in seed and `trainer.precision` into one row, with a note.

    Example:
        >>> report("lightning_logs", baseline="frozen", output="report.html").rows[0].accuracy
    """
    outputs = [
        Path(path).expanduser() for path in ([output] if isinstance(output, str | os.PathLike) else output or ())
    ]
    if validation and (baseline or outputs):
        raise ConfigError("--validation only prints. Leave out --baseline and --output.")
    for path in outputs:
        _check_output(path)
    baseline = name_of("model.norm", baseline) if isinstance(baseline, type) else baseline
    folders = _folders(runs)
    records, unfinished = find_records(folders)
    if not records:
        why = f"{len(unfinished)} run(s) there are unfinished" if unfinished else "There is no results.json there"
        raise ConfigError(f"No results in {truncated_list(folders) or 'no folder'}. {why}: run `mnorm fit`.")

    made = Report(build_tables(records, pool_precisions), baseline, validation, unfinished)
    print_sheets(made._sheets)
    if unfinished:
        show(f"Note: {len(unfinished)} unfinished run(s) left out: {truncated_list(unfinished)}", file=sys.stderr)
    for path in outputs:
        atomic_write(path, made._as_file(path.suffix.lower()).encode(errors="replace"))
        show(f"Wrote {path}")
    return made


def _folders(runs: object) -> list[Path]:
    if isinstance(runs, Result):
        if runs.run_dir is None:
            raise ConfigError("A report reads saved scores, and this result was not saved. Give evaluate a run_dir.")
        return [runs.run_dir]
    if isinstance(runs, str | os.PathLike):
        return [Path(runs).expanduser()]
    if isinstance(runs, Iterable):
        return [folder for run in runs for folder in _folders(run)]
    raise ConfigError(f"A report takes folders or results, not {runs!r}.")


def _check_output(path: Path) -> None:
    if path.suffix.lower() not in FIRST_LINES or path.is_dir():
        raise ConfigError(f"--output {path} must be a file that ends in {', '.join(FIRST_LINES)}.")
    first_line = FIRST_LINES[path.suffix.lower()].strip().encode()
    if path.is_file() and (old := path.read_bytes()) and not old.startswith(first_line):
        raise ConfigError(f"{path} holds something other than a report. Choose another --output, or delete it.")


def _baseline_row(table: Table, name: str | None) -> str | None:
    """The row of that name or short name, or else the only row of that norm."""
    if name is None or name in table.rows:
        return name
    rows = [row for row in table.rows if table.in_row(row)[0].norm == name]
    rows = rows or [row for row, short in table.short_names.items() if short == name]
    if len(rows) > 1:
        raise ConfigError(f"--baseline {name} fits several rows of {table.title}. Give one of: {'; '.join(rows)}.")
    return rows[0] if rows else None


def _sheets(table: Table, baseline: str | None) -> list[Sheet]:
    return [accuracy_sheet(table), *([difference_sheet(table, baseline)] if baseline and len(table.rows) > 1 else [])]
