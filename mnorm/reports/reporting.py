"""`mnorm.report`: the runs in some folders, as tables and figures."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from data_modules.errors import truncated_list
from mnorm.config.files import PathLike
from mnorm.errors import ConfigError, check_choice
from mnorm.reports import render, selection, sheets
from mnorm.reports.cells import Part, Row, cells_of, rows_of
from mnorm.reports.records import as_validated, find_records
from mnorm.reports.render import Section
from mnorm.reports.sheets import Sheet
from mnorm.reports.tables import Table, build_tables, label
from mnorm.runs.results import Result
from mnorm.text import as_csv, show
from mnorm.writing import check_output, write_output

SIGNATURE = "mnorm report"
# How a report of each format begins. A PDF has the signature as its creator.
FIRST_LINES = {
    ".md": f"<!-- {SIGNATURE} -->\n\n",
    ".tex": f"% {SIGNATURE}\n",
    ".html": f"<!-- {SIGNATURE} -->\n",
    ".svg": f"<!-- {SIGNATURE} -->\n",
    ".csv": ",".join(Row._fields[:9]),
    ".pdf": "%PDF",
}


class Report:
    """What `report` returns. A notebook shows it as the tables with their figures.

    Attributes:
        rows: One named tuple for each cell of each table, with the columns of the CSV file.
        unfinished: The runs that were left out, since they have no result.
    """

    def __init__(
        self, parts: list[Part], validation: bool, rule: str | None, left_out: list[str], unfinished: list[Path]
    ) -> None:
        self.rows = [row for part in parts for row in rows_of(*part, with_test=not validation)]
        self.unfinished = unfinished
        self._parts, self._validation, self._rule, self._left_out = parts, validation, rule, left_out

    def __repr__(self) -> str:
        return f"<Report of {len(self._parts)} table(s), with {len(self.rows)} rows>"

    def _repr_html_(self) -> str:
        return self._as_html(is_page=False)

    def _sheets(self, part: Part, for_paper: bool = False) -> list[Sheet]:
        table, cells, baseline = part
        if self._validation:
            return [sheets.validation_sheet(table, cells)]
        made = [sheets.accuracy_sheet(table, cells, for_paper)]
        if baseline and len(set(table.methods.values())) > 1:
            made.append(sheets.difference_sheet(table, cells, baseline, for_paper))
        if any(record.result.is_balanced or record.result.group_unit for record in table.records):
            made.append(sheets.other_scores_sheet(table, cells))
        if self._rule:
            made.append(sheets.choice_sheet(table, cells, selection.RULES[self._rule], self._left_out))
        return made

    def _as_html(self, is_page: bool) -> str:
        if self._validation:
            return render.as_html([Section(self._sheets(part)) for part in self._parts], is_page)
        return render.as_html(_illustrated().html_sections(self._parts, self._sheets), is_page)

    def _as_file(self, suffix: str) -> bytes:
        parts = self._parts
        if suffix == ".pdf":
            return bytes(_illustrated().as_pdf(parts, SIGNATURE))
        if suffix == ".csv":
            rounded = [[round(value, 6) if isinstance(value, float) else value for value in row] for row in self.rows]
            return as_csv(Row._fields, rounded).encode(errors="replace")
        if suffix == ".svg":
            text: str = _illustrated().as_svg(parts)
        elif suffix == ".md":
            text = render.as_markdown([Section(self._sheets(part), sheets.findings(*part)) for part in parts])
        elif suffix == ".tex":
            text = render.as_latex([sheet for part in parts for sheet in self._sheets(part, for_paper=True)])
        else:
            text = self._as_html(is_page=True)
        return (FIRST_LINES[suffix] + text).encode()


def _illustrated() -> ModuleType:
    return import_module("mnorm.reports.illustrated")  # slow to import


def report(
    *runs: PathLike | Result | Iterable[PathLike | Result],
    baseline: str | type | None = None,
    output: PathLike | Iterable[PathLike] | None = None,
    select: str | None = None,
    validation: bool = False,
    pool_precisions: bool = False,
) -> Report:
    """Prints the tables of all finished runs.

    Args:
        runs: Run folders, folders above them, or the results that `fit` and `sweep` returned.
        baseline: A row's name, such as frozen, or a norm's class. Adds each row's paired difference from it.
        output: One file or several to write: .md, .tex, .html, .csv, .svg or .pdf.
        select: Make each method one row, with its settings chosen by source_validation, leave_one_out or oracle.
        validation: Show only validation accuracy, and no test score. Use it to choose settings.
        pool_precisions: Put runs that differ only in seed and `trainer.precision` into one row, with a note.

    Example:
        >>> report("lightning_logs", baseline="frozen", output="report.html").rows[0].accuracy
    """
    given = [output] if isinstance(output, str | os.PathLike) else output or ()
    outputs = [Path(path).expanduser() for path in given]
    if validation and (baseline or outputs or select):
        raise ConfigError("--validation only prints. Leave out --baseline, --output and --select.")
    if select is not None:
        check_choice("--select", select, selection.RULES)
    for path in outputs:
        _check_output(path)

    folders = _folders(runs)
    records, unfinished = find_records(folders)
    if not records:
        why = f"{len(unfinished)} run(s) there are unfinished" if unfinished else "There is no results.json there"
        raise ConfigError(f"No results in {truncated_list(folders) or 'no folder'}. {why}: run `mnorm fit`.")
    left_out: list[str] = []
    if select:
        records, left_out = selection.select(records, select)
    else:
        records = [record for record in records if "fold" not in record.axes] or records
    records = as_validated(records) if validation else records
    tables = build_tables(records, pool_precisions, selection.RULES[select].title if select else "")
    if isinstance(baseline, type):
        from mnorm.config.plugins import name_of  # it imports Lightning

        baseline = name_of("model.norm", baseline)
    made = Report(_parts(tables, baseline, validation), validation, select, left_out, unfinished)

    render.print_sheets([sheet for part in made._parts for sheet in made._sheets(part)])
    if unfinished:
        show(f"Note: {len(unfinished)} unfinished run(s) left out: {truncated_list(unfinished)}", file=sys.stderr)
    if not select and not validation and any("trial" in record.axes for record in records):
        advice = "--validation compares all trials, and --select source_validation gives a row per method"
        show(f"Note: a search tests only its best trials. {advice}.", file=sys.stderr)
    for path in outputs:
        write_output(path, made._as_file(path.suffix.lower()))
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
    if (suffix := path.suffix.lower()) not in FIRST_LINES or path.is_dir():
        raise ConfigError(f"--output {path} must be a file that ends in {', '.join(FIRST_LINES)}.")
    start, creator = FIRST_LINES[suffix].strip().encode(), f"/Creator ({SIGNATURE})".encode()
    check_output(path, lambda content: content.startswith(start) and (suffix != ".pdf" or creator in content))


def _parts(tables: list[Table], baseline: str | None, validation: bool) -> list[Part]:
    rows = [_baseline_row(table, baseline) if baseline else None for table in tables]
    if baseline and not any(rows):
        names = dict.fromkeys(name for table in tables for name in table.names.values())
        raise ConfigError(f"--baseline {baseline} is not a row. The rows are: {'; '.join(names)}.")
    return [Part(table, cells_of(table, row, plain=validation), row) for table, row in zip(tables, rows, strict=True)]


def _baseline_row(table: Table, name: str) -> str | None:
    """The row with that name or those settings, or else the only row of that norm."""
    rows = [row for row in table.names if name in (table.names[row], table.methods[row])]
    rows = rows or [row for row in table.names if name in (row, label(table.in_row(row)[0], table.row_keys))]
    rows = rows or [row for row in table.names if table.in_row(row)[0].norm == name]
    if len(methods := dict.fromkeys(table.methods[row] for row in rows)) > 1:
        names = "; ".join(methods)
        raise ConfigError(f"--baseline {name} fits several rows of {table.title}. Give one of: {names}.")
    return rows[0] if rows else None
