"""The figures that a table's runs allow."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import expit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mnorm.analysis.comparison import summarize
from mnorm.reports.plotting import Figure, Line, Look, Panel, Point, draw, figure_of, looks_for
from mnorm.reports.records import Record
from mnorm.reports.sheets import accuracies, marked
from mnorm.reports.tables import Table, grouped

CURVES = {"train/cross_entropy": "training cross-entropy", "val/accuracy": "validation accuracy"}
POINTS = 60  # a longer curve is averaged down to this many
SIZE_KEYS = ("data.train_queries", "data.batch_size")


def row_looks(tables: list[Table]) -> dict[str, Look]:
    """One colour for each row's name, throughout a report. The commonest names get the clearest colours."""
    counts = Counter(marked(table, row) for table in tables for row in table.rows)
    return looks_for([name for name, _ in counts.most_common()])


def figures_of(table: Table, looks: dict[str, Look]) -> list[Figure]:
    figures = {
        "The table's accuracies, with 95% intervals over episodes or images.": _accuracies(table),
        "Training curves, as means over seeds.": _curves(table),
        "Accuracy against the size of the target set in training, with 95% intervals.": _by_target_set(table),
        "Accuracy against the shots at test, with 95% intervals.": _by_shots(table),
        "TaskNorm's α, the weight of the support's moments, by layer. A run has seen only the support sizes of its "
        "training, and the rest of its curve is the formula's extrapolation.": _alphas(table),
        "How far the moments that a test image is given lie from the true moments of its query set or domain: the KL "
        "between the two Gaussians, as a mean over channels and images. 0 is an exact match.": _moments(table),
    }
    drawn = {caption: [p for p in panels if p.lines or p.points] for caption, panels in figures.items()}
    return [figure_of(caption, panels, looks) for caption, panels in drawn.items() if panels]


def accuracy_figure(tables: list[Table]) -> bytes:
    """SVG, with a panel for each column of each table."""
    panels = [p._replace(title=f"{table.title}: {p.title}") for table in tables for p in _accuracies(table) if p.points]
    return draw(panels, row_looks(tables))


def _accuracies(table: Table) -> Iterator[Panel]:
    grid = accuracies(table)
    for place, title in enumerate(table.columns_and_mean):
        cells = {marked(table, row): summaries[place] for row, summaries in grid.items()}
        points = {name: Point(100 * own.mean, 100 * (own.ci95 or 0)) for name, own in cells.items() if own}
        yield Panel(title, "accuracy, %", points=points)


def _curves(table: Table) -> Iterator[Panel]:
    for column, cells in table.evaluations():
        events = {
            marked(table, row): [EventAccumulator(str(record.folder), {"scalars": 0}).Reload() for record in cell]
            for row, cell in cells.items()
        }
        for tag, name in CURVES.items():
            lines = {row: line for row, of_seeds in events.items() if (line := _curve(of_seeds, tag))}
            yield Panel(column, "update", name, lines)


def _curve(of_seeds: list[Any], tag: str) -> Line | None:
    by_step = defaultdict(list)
    for events in of_seeds:
        for event in events.Scalars(tag) if tag in events.Tags()["scalars"] else ():
            by_step[event.step].append(event.value)
    if not by_step:
        return None
    points = np.array([(step, fmean(values)) for step, values in sorted(by_step.items())])
    steps, values = zip(*(part.mean(0) for part in np.array_split(points, min(len(points), POINTS))), strict=True)
    return Line(steps, values)


def _against(records: list[Record], series: Callable[[Record], str], x: Callable[[Record], Any]) -> dict[str, Line]:
    """The series that have more than one point. A point is one cell of the table."""
    lines = {}
    for name, own in grouped((record for record in records if x(record) is not None), series).items():
        cells = sorted(grouped(own, lambda record: (x(record), record.test_set)).items())
        points = [summarize({r.seed: r.scores for r in cell}, cell[0].result.unit) for _, cell in cells]
        if len({x(record) for record in own}) > 1:
            means, margins = [100 * p.mean for p in points], [100 * (p.ci95 or 0) for p in points]
            lines[name] = Line([position for (position, _), _ in cells], means, margins)
    return lines


def _series(table: Table, record: Record, x_key: str) -> str:
    """The name of the line that joins the rows that differ only in `x_key`. A line within one row has its name."""
    if x_key in table.row_keys:
        return table.label(record, without=[x_key])
    return marked(table, table.label(record))


def _by_target_set(table: Table) -> Iterator[Panel]:
    key = SIZE_KEYS[table.records[0].result.unit == "image"]
    label = "queries in a training episode" if key == SIZE_KEYS[0] else "images of each source in a batch"
    for column in table.columns:
        records = [record for cell in table.in_column(column).values() for record in cell]
        lines = _against(records, lambda r: _series(table, r, key), lambda r: r.target_set_size)
        yield Panel(column, label, "accuracy, %", lines)


def _by_shots(table: Table) -> Iterator[Panel]:
    records = [record for record in table.records if record.protocol.shots is not None]

    def trained_shots(record: Record) -> int | None:
        return record.settings.get("data.train_shots", record.protocol.shots)

    is_retested = any("data.train_shots" in record.settings for record in records)
    is_mixed = is_retested and len(set(map(trained_shots, records))) > 1

    def series(record: Record) -> str:
        label = _series(table, record, "data.train_shots")
        return f"{label}, trained with {trained_shots(record)} shot(s)" if is_mixed else label

    for title, own in grouped(records, lambda r: f"{r.protocol.target or ''} {r.protocol.ways}-way").items():
        yield Panel(title.strip(), "shots", "accuracy, %", _against(own, series, lambda r: r.protocol.shots))


def _by_layer(cell: list[Record], key: str) -> dict[str, list[float]]:
    """Each seed's value, for the layers that have one."""
    layers = cell[0].result.layers
    return {name: [r.result.layers[name][key] for r in cell] for name, layer in layers.items() if key in layer}


def _alphas(table: Table) -> Iterator[Panel]:
    seen = []
    for column, cells in table.evaluations():
        for row, cell in cells.items():
            scales, offsets = _by_layer(cell, "alpha_scale"), _by_layer(cell, "alpha_offset")
            if scales not in seen:  # a checkpoint's further tests have the same α
                seen.append(scales)
                sizes = np.arange(1, max(2 * (cell[0].support_size or 250), 50) + 1)
                alphas = {name: expit(np.outer(sizes, scales[name]) + offsets[name]).mean(1) for name in scales}
                lines = {name: Line(sizes.tolist(), alpha) for name, alpha in alphas.items()}
                yield Panel(f"{table.short_names[row]}, {column}", "images in the support set", "α", lines)


def _moments(table: Table) -> Iterator[Panel]:
    for column, cells in table.evaluations():
        distances = {marked(table, row): _by_layer(cell, "moment_kl") for row, cell in cells.items()}
        lines = {row: Line(list(own), [*map(fmean, own.values())]) for row, own in distances.items() if own}
        yield Panel(column, "layer", "KL from the true moments", lines, is_logarithmic=True)
