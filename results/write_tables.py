"""Writes the tables of the docs and the README from the records here: python results/write_tables.py

A line such as `<!-- mnorm report results/pacs_112px --baseline frozen -->` gets that command's table below it.
If the command ends as in `# MetaNorm; cbn`, the table also gets those rows of the paper's.
One such as `<!-- by_target results/pacs_sites -->` gets the balanced accuracies of `SITE_TABLES` instead.
"""

import argparse
import io
import math
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from mnorm.analysis.comparison import Summary
from mnorm.reports import figures
from mnorm.reports.cells import cells_of, over_seeds
from mnorm.reports.published import published_for
from mnorm.reports.records import Record, find_records
from mnorm.reports.selection import RULES, select
from mnorm.reports.tables import MEAN, Table, build_tables, grouped

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "results.md", ROOT / "docs" / "sweeps.md", ROOT / "README.md"]
BLOCK = re.compile(r"^<!-- mnorm report (.*) -->\n(?:\|(?:.*\n)*?From `mnorm report .*\n)?", re.MULTILINE)
SITE_BLOCK = re.compile(r"^<!-- ((?:by_site_images|by_target|confidence) .*) -->\n(?:\|.*\n)*", re.MULTILINE)
FIGURE = ROOT / "docs" / "site_images.svg"
CONTROL = "frozen"
Rows = list[dict[str, str]]


def with_tables(page: str) -> str:
    return SITE_BLOCK.sub(lambda found: _site_block(found[1]), BLOCK.sub(lambda found: _block(found[1]), page))


def _block(line: str) -> str:
    arguments, _, models = line.partition(" # ")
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
    tables = [_laid_out(_measured(table, options.baseline) + _published(table, models)) for table in built]
    return f"<!-- mnorm report {line} -->\n" + "\n".join([*tables, f"From `mnorm report {arguments}`.\n"])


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


def _site_block(arguments: str) -> str:
    """The arguments are a kind of table, a folder, and optionally the methods to show."""
    kind, folder, *names = arguments.split()
    methods = _methods(folder)
    return f"<!-- {arguments} -->\n" + _laid_out(SITE_TABLES[kind]({name: methods[name] for name in names or methods}))


def _methods(folder: str) -> dict[str, list[Record]]:
    """By their names in the sweep, the control first. The records of each go from the fewest site images."""
    records, _ = find_records([ROOT / folder])
    records.sort(key=lambda run: (bool(run.protocol.site_of_one_class), run.protocol.site_images, run.protocol.target))
    by_name = grouped(records, lambda run: run.axes["norm"])
    return {name: by_name[name] for name in sorted(by_name, key=lambda name: (name != CONTROL, name))}


def _by_site_images(methods: dict[str, list[Record]]) -> Rows:
    """A method that never runs the site images is tested with only one number of them."""
    columns = grouped(max(methods.values(), key=len), lambda run: run.protocol.site_text)
    rows = []
    for name, runs in methods.items():
        tests = grouped(runs, lambda run: run.protocol.site_text)
        tests = dict.fromkeys(columns, runs) if len(tests) == 1 else tests
        row = {"Balanced accuracy": name, "Seeds": str(len(_summary(_with_32(runs)).by_seed))}
        row |= {c: _balanced(tests[c]) if c in tests else "–" for c in columns}
        rows.append(row | {f"From {CONTROL}, with 32": _gain(_with_32(runs), methods[CONTROL])})
    return rows


def _by_target(methods: dict[str, list[Record]]) -> Rows:
    rows = []
    for name, runs in methods.items():
        for text, own in grouped(runs, lambda run: run.protocol.site_text).items():
            by_target = grouped(own, lambda run: str(run.protocol.target))
            row = {"Balanced accuracy": name if name == CONTROL else f"{name}, {text}"}
            row |= {target: _balanced(of_target) for target, of_target in by_target.items()}
            row |= {"Mean": _balanced(own)} if len(by_target) > 1 else {}
            rows.append(row | {f"From {CONTROL}": _gain(own, methods[CONTROL])})
    return rows


def _confidence(methods: dict[str, list[Record]]) -> Rows:
    rows = []
    for name, runs in methods.items():
        for target, own in grouped(_with_32(runs), lambda run: run.protocol.target).items():
            entries = [run.result.confidence for run in own]
            columns = {
                "Accuracy": [run.result.accuracy for run in own],
                "Mean confidence": [entry["mean"] for entry in entries],
                "Calibration error": [entry["calibration_error"] for entry in entries],
                "Accuracy of the more confident half": [entry["accuracy_by_coverage"]["50%"] for entry in entries],
                "Unsure": [entry["unsure"] for entry in entries],
                "Unlike": [entry["unlike"] for entry in entries],
            }
            rows.append(
                {"In %": f"{name}, {target}"} | {c: f"{100 * fmean(values):.0f}" for c, values in columns.items()}
            )
    return rows


def _with_32(runs: list[Record]) -> list[Record]:
    return [run for run in runs if run.protocol.site_images == 32]


def _summary(runs: list[Record]) -> Summary:
    """The mean over the targets, each of which must have every seed."""
    summary = over_seeds(runs, "balanced_accuracy")
    assert summary is not None
    assert len(runs) == len(summary.by_seed) * len({run.protocol.target for run in runs})
    return summary


def _over_seeds_text(summary: Summary, sign: str = "") -> str:
    return f"{100 * summary.mean:{sign}.1f}" + (f" (± {100 * summary.seed_ci95:.1f})" if summary.seed_ci95 else "")


def _balanced(runs: list[Record]) -> str:
    return _over_seeds_text(_summary(runs))


def _gain(runs: list[Record], control: list[Record]) -> str:
    own, other = _summary(runs).by_seed, _summary(control).by_seed
    gains = {seed: own[seed] - other[seed] for seed in own}
    return _over_seeds_text(Summary(fmean(gains.values()), None, gains), "+") if own != other else ""


def site_figure() -> bytes:
    """Without intervals, which the table beside it has."""
    counts, lines = [0, 4, 32], {}
    for name, runs in _methods("results/white_cells").items():
        tests = grouped([run for run in runs if not run.protocol.site_of_one_class], lambda r: r.protocol.site_images)
        tests = dict.fromkeys(counts, runs) if len(tests) == 1 else tests
        lines[name] = [100 * _summary(tests[count]).mean if count in tests else math.nan for count in counts]
    styles, figure = figures.Styles(), Figure(figsize=(6.4, 3.4), layout="constrained")
    with matplotlib.rc_context(figures.STYLE):
        axes = figure.add_subplot(xlabel="unlabelled site images", ylabel="balanced accuracy, %")
        for name, values in lines.items():
            axes.plot(list(map(str, counts)), values, marker="o", markersize=4, color=styles[name].colour, label=name)
        figure.legend(loc="outside right center", frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


SITE_TABLES = {"by_site_images": _by_site_images, "by_target": _by_target, "confidence": _confidence}

if __name__ == "__main__":
    FIGURE.write_bytes(site_figure())
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
