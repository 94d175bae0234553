"""Writes the tables of the docs and the README from the records here: python results/write_tables.py

A line such as `<!-- mnorm report results/pacs_112px --baseline frozen -->` gets that command's table below it.
"""

import argparse
import re
from pathlib import Path
from typing import Any

from mnorm.analysis.comparison import Summary
from mnorm.reports.cells import cells_of
from mnorm.reports.records import find_records
from mnorm.reports.selection import RULES, select
from mnorm.reports.tables import MEAN, Table, build_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "results.md", ROOT / "docs" / "sweeps.md", ROOT / "README.md"]
BLOCK = re.compile(r"^<!-- mnorm report (.*) -->\n(?:\|(?:.*\n)*?From `mnorm report .*\n)?", re.MULTILINE)


def with_tables(page: str) -> str:
    return BLOCK.sub(lambda found: _block(found[1]), page)


def _block(arguments: str) -> str:
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--baseline")
    parser.add_argument("--pool_precisions", action="store_true")
    parser.add_argument("--select")
    options = parser.parse_args(arguments.split())
    records, _ = find_records(folder for pattern in options.folders for folder in sorted(ROOT.glob(pattern)))
    if options.select:
        records, _ = select(records, options.select)
    built = build_tables(records, options.pool_precisions, RULES[options.select].title if options.select else "")
    tables = [_markdown(table, options.baseline) for table in built]
    command = f"mnorm report {arguments}"
    return f"<!-- {command} -->\n" + "\n".join([*tables, f"From `{command}`.\n"])


def _markdown(table: Table, baseline_name: str | None) -> str:
    """Where there is a mean, only it has the interval over seeds and the difference from the baseline."""
    baseline = {name: row for row, name in table.names.items()}[baseline_name] if baseline_name else None
    rows: dict[str, dict[str, str]] = {}
    cells = list(cells_of(table, baseline).itertuples())
    for cell in cells:
        row = rows.setdefault(cell.row, {table.title: cell.name, "Seeds": str(len(cell.accuracy.by_seed))})
        row[cell.column] = _text(cell.accuracy, "", _is_headline(table, cell))
        row[cell.column] += f" [{cell.published.accuracy}]" if cell.published else ""
        row[cell.column] += " (failed)" if cell.failure else ""
    for cell in cells:
        if cell.difference and _is_headline(table, cell):
            title = f"From {baseline_name}" + ("" if cell.column == MEAN else f", {cell.column}")
            rows[cell.row][title] = _text(cell.difference, "+", with_seeds=True)
    header = list(dict.fromkeys(title for row in rows.values() for title in row))
    lines = [header, ["---"] * len(header), *([row.get(title, "") for title in header] for row in rows.values())]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _is_headline(table: Table, cell: Any) -> bool:
    return cell.column == MEAN or not table.has_mean


def _text(summary: Summary, sign: str, with_seeds: bool) -> str:
    seeds = f" (± {100 * summary.seed_ci95:.2f})" if with_seeds and summary.seed_ci95 is not None else ""
    return f"{100 * summary.mean:{sign}.2f} ± {100 * (summary.ci95 or 0):.2f}{seeds}"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
