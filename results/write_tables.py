"""Writes the tables of the docs and the README from the records here: python results/write_tables.py

A line such as `<!-- mnorm report results/pacs_112px --baseline frozen -->` gets that command's table below it.
If the command ends as in `# MetaNorm; cbn`, the table also gets those rows of the paper's.
One such as `<!-- adapting by_method -->` gets that table of `ADAPTING_TABLES`, from adapting.csv.
"""

import argparse
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from mnorm.analysis.comparison import Summary
from mnorm.reports.cells import cells_of
from mnorm.reports.published import published_for
from mnorm.reports.records import Record, find_records
from mnorm.reports.tables import MEAN, Table, build_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "results.md", ROOT / "README.md"]
BLOCK = re.compile(r"^<!-- mnorm report (.*) -->\n(?:\|(?:.*\n)*?From `mnorm report .*\n)?", re.MULTILINE)
ADAPTING_BLOCK = re.compile(r"^<!-- adapting (.*) -->\n(?:\|.*\n)*", re.MULTILINE)
DATA_NAMES = {"white_cells": "White cells", "aerial": "Aerial scenes", "imagenet": "ImageNet", "office31": "Office-31"}
GIVEN = {
    "32": "32 images of the site",
    "4": "4 images of the site",
    "one class": "Up to 16 of one class",
    "source": "32 images of the source",
    "something else": "32 images of something else",
}
Rows = list[dict[str, str]]


def with_tables(page: str) -> str:
    page = BLOCK.sub(lambda found: _block(found[1]), page)
    return ADAPTING_BLOCK.sub(lambda found: _adapting_block(found[1]), page)


def _block(line: str) -> str:
    arguments, _, models = line.partition(" # ")
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--baseline")
    parser.add_argument("--pool_precisions", action="store_true")
    options = parser.parse_args(arguments.split())
    records, _ = find_records(folder for pattern in options.folders for folder in sorted(ROOT.glob(pattern)))
    built = build_tables(_of_whole_seeds(records, options.pool_precisions), options.pool_precisions)
    tables = [_laid_out(_measured(table, options.baseline) + _published(table, models)) for table in built]
    return f"<!-- mnorm report {line} -->\n" + "\n".join([*tables, f"From `mnorm report {arguments}`.\n"])


def _of_whole_seeds(records: list[Record], pool_precisions: bool) -> list[Record]:
    """In a table with a mean over the targets, a row's seed counts once it has been run at every target."""
    kept = []
    for table in build_tables(records, pool_precisions):
        for _, of_seed in table.runs.groupby(["row", "seed"], sort=False):
            if not table.has_mean or set(of_seed.column) == set(table.columns):
                kept += list(of_seed.record)
    return kept


def _measured(table: Table, baseline_name: str | None) -> Rows:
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
    return list(rows.values())


def _published(table: Table, models: str) -> Rows:
    rows = []
    for model in filter(None, models.split("; ")):
        values = {}
        for column, record in zip(table.runs.column, table.runs.record, strict=True):
            paper = published_for(record, model)
            assert paper is not None, f"The paper has no {model} under the protocol of {column}."
            values[column] = paper.accuracy
        values |= {MEAN: round(fmean(values.values()), 2)} if table.has_mean else {}
        name = f"published: {model.replace(' ', ', ')}"
        rows.append({table.title: name} | {column: f"[{value}]" for column, value in values.items()})
    return rows


def _laid_out(rows: Rows) -> str:
    header = list(dict.fromkeys(title for row in rows for title in row))
    lines = [header, ["---"] * len(header), *([row.get(title, "") for title in header] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _is_headline(table: Table, cell: Any) -> bool:
    return cell.column == MEAN or not table.has_mean


def _text(summary: Summary, sign: str, with_seeds: bool) -> str:
    seeds = f" (± {100 * summary.seed_ci95:.2f})" if with_seeds and summary.seed_ci95 is not None else ""
    return f"{100 * summary.mean:{sign}.2f} ± {100 * (summary.ci95 or 0):.2f}{seeds}"


def _adapting_block(kind: str) -> str:
    rows = pd.read_csv(ROOT / "results" / "adapting.csv", dtype={"given": str})
    rows["gain"] = rows.after - rows.before
    return f"<!-- adapting {kind} -->\n" + _laid_out(ADAPTING_TABLES[kind](rows))


def _gains(rows: pd.DataFrame) -> dict[str, str]:
    return {"Pairs": str(len(rows)), "Mean gain": f"{rows.gain.mean():+.1f}", "Worst": f"{rows.gain.min():+.1f}"}


def _by_method(rows: pd.DataFrame) -> Rows:
    """With 32 site images. A baseline with several settings has the one with the best mean over all pairs."""
    rows = rows[rows.given == "32"]
    means = rows.groupby("method").gain.mean()
    adabn, tent = (means[means.index.str.startswith(name)].idxmax() for name in ("AdaBN", "Tent"))
    has_batch_norm = rows.network.isin(rows[rows.method == adabn].network)
    table = []
    for networks, of_networks in (("Batch norm", rows[has_batch_norm]), ("LayerNorm", rows[~has_batch_norm])):
        for method in ("mnorm", "mnorm without source", adabn, tent):
            if len(of_method := of_networks[of_networks.method == method]):
                held_out = of_method[~of_method.chose_defaults]
                row = {"Networks": networks, "Method": method} | _gains(of_method)
                table.append(row | {"Mean gain, held-out pairs": f"{held_out.gain.mean():+.1f}"})
    return table


def _by_data(rows: pd.DataFrame) -> Rows:
    rows = rows[(rows.given == "32") & (rows.method == "mnorm")]
    data_sets = rows.network.str.partition(" on ")[2].str.partition("/")[0]
    return [
        {
            "Data": DATA_NAMES.get(name, name),
            "Before": f"{pairs.before.mean():.1f}",
            "After": f"{pairs.after.mean():.1f}",
        }
        | _gains(pairs)
        for name, pairs in [*rows.groupby(data_sets, sort=False), ("All", rows)]
    ]


def _by_given(rows: pd.DataFrame) -> Rows:
    rows = rows[rows.method == "mnorm"]
    return [
        {"Given": GIVEN[given]} | _gains(pairs) | {"Left alone": str((pairs.verdict != "ADAPTED").sum())}
        for given, pairs in rows.groupby("given", sort=False)
    ]


ADAPTING_TABLES = {"by_method": _by_method, "by_data": _by_data, "by_given": _by_given}

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
