"""The statistics of a table, as one tidy frame with a line for each cell. Every format is made from it."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnorm.analysis import comparison
from mnorm.analysis.comparison import BySeed, Summary
from mnorm.analysis.intervals import class_weights
from mnorm.reports.published import Published, published_for
from mnorm.reports.records import Record
from mnorm.reports.tables import MEAN, Table, grouped, settings_text
from mnorm.text import printable

TRANSDUCTIVE, SAW_TEST_CLASSES = "†", "‡"


class Cell(NamedTuple):
    """A line of the frame. A row's mean is a cell too, in the column MEAN.

    Attributes:
        name: The row's short name, with its marks.
        evaluation: The column, but with Meta-Dataset's sources as one, since they come from the same runs.
        accuracy: The balanced one, in a table that has that as its score.
        failure: Why some of its runs failed, if any did. Their scores count all the same.
        difference: From the baseline, paired.
        is_best: Whether it is the best of its column, or ties with it. A failed cell never is.
    """

    row: str
    name: str
    column: str
    evaluation: str
    runs: list[Record]
    failure: str
    accuracy: Summary
    validation: Summary | None
    published: Published | None
    difference: Summary | None = None
    is_best: bool = False


class Row(NamedTuple):
    """One cell as a user gets it. Scores are fractions of 1, and a `ci95` is half the width of a 95% interval."""

    table: str
    row: str
    column: str
    norm: str
    transductive: bool
    pretraining_saw_test_classes: bool
    n: int
    unit: str
    seeds: int
    accuracy: float | None = None
    ci95: float | None = None
    seed_ci95: float | None = None
    val_accuracy: float | None = None
    baseline: str | None = None
    difference: float | None = None
    difference_ci95: float | None = None
    difference_seed_ci95: float | None = None
    published: float | None = None
    published_ci95: float | None = None
    published_source: str | None = None
    name: str | None = None
    failure: str | None = None
    selected: str | None = None
    site_images: int | None = None
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    largest_class_share: float | None = None
    auroc: float | None = None
    groups: int | None = None
    accuracy_by_group: float | None = None
    score_name: str | None = None
    score: float | None = None
    score_ci95: float | None = None
    score_difference: float | None = None
    score_difference_ci95: float | None = None


class Part(NamedTuple):
    """A table of a report, with its cells and its baseline's row."""

    table: Table
    cells: pd.DataFrame
    baseline: str | None


def cells_of(table: Table, baseline: str | None = None, plain: bool = False) -> pd.DataFrame:
    """The fields of `Cell`, row by row, in the table's score or else the `plain` accuracy. Empty cells have none."""
    is_balanced = table.is_balanced and not plain
    names = {row: " ".join([name, *marks(table.in_row(row))]) for row, name in table.names.items()}
    cells = {
        (row, column): _cell(row, names[row], column, list(records), is_balanced)
        for (row, column), records in table.runs.groupby(["row", "column"], sort=False).record
    }
    for (row, column), cell in cells.items():
        if other := cells.get((table.baseline_of(row, baseline), column)):
            cells[row, column] = cell._replace(difference=_difference(cell, other, is_balanced))
    for row in table.names if table.has_mean else ():
        if mean := _mean([cells.get((row, column)) for column in table.columns]):
            cells[row, MEAN] = mean
    for (row, column), cell in cells.items():
        if column == MEAN and (table.baseline_of(row, baseline), MEAN) not in cells:
            cells[row, column] = cell._replace(difference=None)

    places = [(row, column) for row in table.names for column in [*table.columns, MEAN]]
    frame = pd.DataFrame([cells[place] for place in places if place in cells], columns=Cell._fields, dtype=object)
    for _, column in frame.groupby("column"):
        scores = {
            line: (summary.mean, summary.margin) for line, summary in column.accuracy[column.failure == ""].items()
        }
        if scores and len(column) > 1:
            frame.loc[comparison.tied_with_best(scores), "is_best"] = True
    return frame


def ranks_of(table: Table, cells: pd.DataFrame) -> dict[str, float]:
    """The mean rank over the columns, among the rows that have them all."""
    complete = cells.pivot(index="row", columns="column", values="accuracy")[table.columns].dropna()
    if min(complete.shape) < 2:
        return {}
    scores = [[(summary.mean, summary.margin) for summary in row] for row in complete.to_numpy()]
    return dict(zip(complete.index, comparison.average_ranks(scores), strict=True))


def marks(records: list[Record]) -> list[str]:
    applies = {
        TRANSDUCTIVE: any(record.result.transductive for record in records),
        SAW_TEST_CLASSES: any(record.protocol.pretraining_saw_test_classes for record in records),
    }
    return [mark for mark in applies if applies[mark]]


def rows_of(table: Table, cells: pd.DataFrame, baseline: str | None, with_test: bool) -> list[Row]:
    """Without the test, a row has only its validation accuracy."""
    rows = []
    plain = cells_of(table, baseline, plain=True) if table.is_balanced and with_test else cells
    of_tests = (frame[frame.column != MEAN].itertuples() for frame in (plain, cells))
    for cell, scored in zip(*of_tests, strict=True):
        first = cell.runs[0]
        row = Row(
            table.title,
            cell.row,
            cell.column,
            first.norm,
            transductive=TRANSDUCTIVE in marks(cell.runs),
            pretraining_saw_test_classes=SAW_TEST_CLASSES in marks(cell.runs),
            n=len(first.ids),
            unit=first.result.unit,
            seeds=len(cell.accuracy.by_seed),
            val_accuracy=cell.validation.mean if cell.validation and not first.source else None,
            name=table.names[cell.row],
            site_images=first.protocol.site_images,
        )
        if with_test:
            row = _with_test(row, cell, table.baseline_of(cell.row, baseline) or baseline)
            row = _with_score(row, scored, "balanced_accuracy" if table.is_balanced else "accuracy")
        rows.append(row)
    return rows


def _with_score(row: Row, cell: Cell, name: str) -> Row:
    row = row._replace(score_name=name, score=cell.accuracy.mean, score_ci95=cell.accuracy.ci95)
    if gain := cell.difference:
        row = row._replace(score_difference=gain.mean, score_difference_ci95=gain.ci95)
    return row._replace(groups=cell.runs[0].result.by_group.get("n"))


def _with_test(row: Row, cell: Cell, baseline: str | None) -> Row:
    accuracy = cell.accuracy
    row = row._replace(accuracy=accuracy.mean, ci95=accuracy.ci95, seed_ci95=accuracy.seed_ci95, baseline=baseline)
    if gain := cell.difference:
        row = row._replace(difference=gain.mean, difference_ci95=gain.ci95, difference_seed_ci95=gain.seed_ci95)
    if paper := cell.published:
        ci95 = None if paper.ci95 is None else paper.ci95 / 100
        row = row._replace(published=paper.accuracy / 100, published_ci95=ci95, published_source=paper.source)
    for metric in ("balanced_accuracy", "macro_f1", "largest_class_share", "auroc", "accuracy_by_group"):
        if summary := over_seeds(cell.runs, metric):
            row = row._replace(**{metric: summary.mean})  # type: ignore[arg-type]
    choices = {run.seed: run.choice.settings for run in cell.runs if run.choice and run.choice.settings}
    selected = "; ".join(f"seed {seed}: {settings_text(chosen, chosen)}" for seed, chosen in choices.items())
    return row._replace(failure=cell.failure or None, selected=selected or None)


def _cell(row: str, name: str, column: str, records: list[Record], is_balanced: bool) -> Cell:
    runs = [copies[0] for copies in grouped(records, lambda run: (run.seed, run.scores.tobytes())).values()]
    first = runs[0]
    evaluation = column.replace(printable(first.source), "all sources", 1) if first.source else column
    failure = "; ".join(dict.fromkeys(f"seed {run.seed}: {run.result.failure}" for run in runs if run.result.failure))
    weights = _class_weights(runs) if is_balanced else None
    accuracy = comparison.summarize(_by_seed(runs), first.result.unit, _groups(runs), weights)
    if is_balanced and weights is None:
        accuracy = over_seeds(runs, "balanced_accuracy") or accuracy
    return Cell(row, name, column, evaluation, runs, failure, accuracy, _validation(runs), published_for(first))


def _difference(cell: Cell, baseline: Cell, is_balanced: bool) -> Summary:
    runs = [*cell.runs, *baseline.runs]
    weights = _class_weights(runs) if is_balanced else None
    if is_balanced and weights is None:
        ours, theirs = cell.accuracy, baseline.accuracy
        seeds = ours.by_seed if ours.by_seed.keys() == theirs.by_seed.keys() else ()
        return Summary(
            ours.mean - theirs.mean, None, {seed: ours.by_seed[seed] - theirs.by_seed[seed] for seed in seeds}
        )
    return comparison.paired_difference(_by_seed(cell.runs), _by_seed(baseline.runs), _groups(runs), weights)


def _groups(runs: list[Record]) -> np.ndarray | None:
    return next((run.groups for run in runs if run.groups is not None), None)


def _class_weights(runs: list[Record]) -> np.ndarray | None:
    """None if no run has kept its predictions.csv, which has the images' classes."""
    predictions = (run.predictions() for run in runs)
    return next((class_weights(pairs[:, 0]) for pairs in predictions if pairs is not None), None)


def _by_seed(runs: list[Record]) -> BySeed:
    """Runs with one seed differ on a GPU, but less than seeds do, so they are averaged and count as one."""
    by_seed = grouped(runs, lambda run: run.seed)
    return {seed: np.mean([run.scores for run in repeats], axis=0) for seed, repeats in by_seed.items()}


def over_seeds(runs: list[Record], metric: str) -> Summary | None:
    """A field of `Result`, as each seed's mean over its runs. None unless all have it."""
    if any(getattr(run.result, metric) is None for run in runs):
        return None
    by_seed = grouped(runs, lambda run: run.seed)
    means = {seed: fmean(getattr(run.result, metric) for run in of_seed) for seed, of_seed in by_seed.items()}
    return Summary(fmean(means.values()), None, means)


def _validation(runs: list[Record]) -> Summary | None:
    validated = grouped((run for run in runs if run.val_accuracy is not None), lambda run: run.seed)
    by_seed = {seed: fmean(run.val_accuracy or 0 for run in repeats) for seed, repeats in validated.items()}
    return Summary(fmean(by_seed.values()), None, by_seed) if by_seed else None


def _mean(row: list[Cell | None]) -> Cell | None:
    """None unless the row has every seed in every column."""
    cells = [cell for cell in row if cell]
    if (accuracy := comparison.mean_over_test_sets([cell.accuracy if cell else None for cell in row])) is None:
        return None
    first = cells[0]
    return first._replace(
        column=MEAN,
        evaluation=first.evaluation if first.runs[0].source else MEAN,
        runs=[run for cell in cells for run in cell.runs],
        failure="; ".join(cell.failure for cell in cells if cell.failure),
        accuracy=accuracy,
        validation=comparison.mean_over_test_sets([cell.validation for cell in cells]),
        published=None,
        difference=comparison.mean_over_test_sets([cell.difference for cell in cells]),
    )
