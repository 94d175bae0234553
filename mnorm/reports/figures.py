"""The figures that a table's runs allow, and how matplotlib draws them."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib
import matplotlib.figure
import matplotlib.lines
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import to_hex
from matplotlib.ticker import SymmetricalLogLocator
from scipy.special import expit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mnorm.reports.cells import Cell
from mnorm.reports.records import Record
from mnorm.reports.render import LineStyle
from mnorm.reports.tables import MEAN, Table, label
from mnorm.runs.confusion import confusion_figure
from mnorm.text import printable

CURVES = {"train/cross_entropy": "training cross-entropy", "val/accuracy": "validation accuracy"}
CURVE_POINTS = 60  # a longer curve is averaged down to this many
WIDTH, HEIGHT = 4.2, 2.9  # of a panel, in inches: legible on a telephone
PANELS_ACROSS = 2
FAILED = " (failed)"
COLOURS = [to_hex(matplotlib.colormaps["tab10"](n)) for n in range(10)]
COLOURS += [to_hex(matplotlib.colormaps["tab20b"](n)) for n in (0, 4, 8, 12, 16, 2, 6, 10, 14, 18)]
DASHES = ("solid", "dashed", "dotted")  # matplotlib and CSS both know these names
STYLE: Any = {
    "text.parse_math": False,  # a dollar in a name is a dollar
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "mnorm",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}


class Line(NamedTuple):
    x: Sequence[Any]
    y: Sequence[float]
    margins: Sequence[float] | None = None


class Panel(NamedTuple):
    """Lines by their names. Without a `y_label`, each has one point, which is drawn in a row beside its name."""

    title: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    is_logarithmic: bool = False


class Figure(NamedTuple):
    caption: str
    panels: list[Panel]

    @property
    def legend(self) -> list[str]:
        return list(dict.fromkeys(name for panel in self.panels if panel.y_label for name in panel.lines))


class Styles(dict[str, LineStyle]):
    """Gives each name the next free style, so that a row has one colour throughout a report."""

    def __missing__(self, name: str) -> LineStyle:
        if name.endswith(FAILED):
            return self[name.removesuffix(FAILED)]
        dashes, colour = divmod(len(self), len(COLOURS))
        return self.setdefault(name, LineStyle(COLOURS[colour], DASHES[dashes % len(DASHES)]))


def figures_of(table: Table, cells: pd.DataFrame) -> list[Figure]:
    tests = cells[cells.column != MEAN]
    evaluations = tests.drop_duplicates(["row", "evaluation"])
    figures = {
        "Accuracy, with 95% intervals over episodes, images or patients, not over seeds.": accuracy_panels(
            table, cells
        ),
        "Training curves, as means over seeds.": _curves(evaluations),
        "Accuracy against the size of the target set in training, with 95% intervals.": _by_target_set(table, tests),
        "Accuracy against the shots at test, with 95% intervals.": _by_shots(table, tests),
        "Accuracy against the number of unlabelled site images, with 95% intervals.": _by_site_images(table, tests),
        "α, the weight of the support's moments, by layer. A run has seen only the support sizes of its training, "
        "and the rest of its curve is the formula's extrapolation.": _alphas(evaluations),
        "The KL divergence between the moments that normalize a test image and the true moments of its query set or "
        "domain, as Gaussians, averaged over channels and images. 0 is an exact match.": _moments(evaluations),
    }
    drawn = [Figure(caption, [panel for panel in panels if panel.lines]) for caption, panels in figures.items()]
    return [figure for figure in drawn if figure.panels]


def accuracy_panels(table: Table, cells: pd.DataFrame) -> Iterator[Panel]:
    for column in [*table.columns, MEAN]:
        if of_column := list(cells[cells.column == column].itertuples()):
            yield Panel(
                column, f"{table.score_name}, %", "", {_name(cell): _accuracies({0: cell}) for cell in of_column}
            )


def _name(cell: Cell) -> str:
    return cell.name + FAILED if cell.failure else cell.name


def _accuracies(cells: dict[int, Cell]) -> Line:
    summaries = [cells[x].accuracy for x in sorted(cells)]
    return Line(
        sorted(cells),
        [100 * summary.mean for summary in summaries],
        [100 * (summary.ci95 or 0) for summary in summaries],
    )


def _curves(cells: pd.DataFrame) -> Iterator[Panel]:
    for title, of_panel in cells.groupby("evaluation", sort=False):
        events = {
            _name(cell): [EventAccumulator(str(run.folder), {"scalars": 0}).Reload() for run in cell.runs]
            for cell in of_panel.itertuples()
        }
        for tag, y_label in CURVES.items():
            lines = {name: line for name, of_seeds in events.items() if (line := _curve(of_seeds, tag))}
            yield Panel(title, "update", y_label, lines)


def _curve(of_seeds: list[Any], tag: str) -> Line | None:
    points = [(e.step, e.value) for events in of_seeds if tag in events.Tags()["scalars"] for e in events.Scalars(tag)]
    if not points:
        return None
    means = pd.DataFrame(points).groupby(0, as_index=False).mean().to_numpy()
    steps, values = zip(*(part.mean(0) for part in np.array_split(means, min(len(means), CURVE_POINTS))), strict=True)
    return Line(steps, values)


def _against(cells: pd.DataFrame, series: Callable[[Cell], str], x: Callable[[Record], int | None]) -> dict[str, Line]:
    """The series of cells that have more than one value of x."""
    points: dict[str, dict[int, Cell]] = defaultdict(dict)
    for cell in cells.itertuples():
        if (position := x(cell.runs[0])) is not None:
            points[series(cell)].setdefault(position, cell)
    return {name: _accuracies(by_size) for name, by_size in points.items() if len(by_size) > 1}


def _series(table: Table, cell: Cell, x_key: str) -> str:
    """The name of the line that joins the rows that differ only in `x_key`."""
    return label(cell.runs[0], [k for k in table.row_keys if k != x_key]) if x_key in table.row_keys else cell.name


def _by_target_set(table: Table, cells: pd.DataFrame) -> Iterator[Panel]:
    is_episodic = table.records[0].result.unit == "episode"
    key = "data.train_queries" if is_episodic else "data.batch_size"
    x_label = "queries in a training episode" if is_episodic else "images of each source in a batch"

    def size(run: Record) -> int | None:
        protocol, count = run.protocol, run.settings.get(key, run.protocol.queries)
        ways = run.settings.get("data.train_ways", protocol.ways)
        if not isinstance(count, int):
            return None
        if is_episodic:
            return ways * count if isinstance(ways, int) else None
        return count // len(protocol.sources) if protocol.sources else None

    for column, of_panel in cells.groupby("column", sort=False):
        yield Panel(
            column, x_label, f"{table.score_name}, %", _against(of_panel, lambda cell: _series(table, cell, key), size)
        )


def _by_shots(table: Table, cells: pd.DataFrame) -> Iterator[Panel]:
    def trained_shots(run: Record) -> int | None:
        return run.settings.get("data.train_shots", run.protocol.shots)

    is_retested = any("data.train_shots" in run.settings for run in table.records)
    is_mixed = is_retested and len(set(map(trained_shots, table.records))) > 1

    def series(cell: Cell) -> str:
        name = _series(table, cell, "data.train_shots")
        return f"{name}, trained with {trained_shots(cell.runs[0])} shot(s)" if is_mixed else name

    titles = cells.runs.map(lambda runs: printable(f"{runs[0].protocol.target or ''} {runs[0].protocol.ways}-way"))
    for title, of_panel in cells.groupby(titles, sort=False):
        yield Panel(
            title.strip(), "shots", f"{table.score_name}, %", _against(of_panel, series, lambda run: run.protocol.shots)
        )


def _by_site_images(table: Table, cells: pd.DataFrame) -> Iterator[Panel]:
    def count(run: Record) -> int | None:
        return None if run.protocol.site_of_one_class else run.protocol.site_images

    titles = cells.runs.map(lambda runs: printable(runs[0].protocol.target or "within the training sites"))
    for title, of_panel in cells.groupby(titles, sort=False):
        lines = _against(of_panel, lambda cell: table.methods[cell.row], count)
        yield Panel(title, "site images", f"{table.score_name}, %", lines)


def _by_layer(cell: Cell, key: str) -> dict[str, list[float]]:
    """Each run's value, for the layers that have one."""
    values = defaultdict(list)
    for run in cell.runs:
        for name, layer in run.result.layers.items():
            if key in layer:
                values[name].append(layer[key])
    return values


def _alphas(cells: pd.DataFrame) -> Iterator[Panel]:
    """For a norm whose layers record a weight α = sigmoid(scale × support size + offset)."""
    seen = []
    for cell in cells.itertuples():
        scales, offsets = _by_layer(cell, "alpha_scale"), _by_layer(cell, "alpha_offset")
        if scales not in seen:  # a checkpoint's further tests have the same α
            seen.append(scales)
            protocol = cell.runs[0].protocol
            support = protocol.ways * protocol.shots * len(protocol.sources or [0]) if protocol.ways else 250
            sizes = np.arange(1, max(2 * support, 50) + 1)
            alphas = {name: expit(np.outer(sizes, scales[name]) + offsets[name]).mean(1) for name in scales}
            lines = {name: Line(sizes.tolist(), alpha) for name, alpha in alphas.items()}
            yield Panel(f"{_name(cell)}, {cell.evaluation}", "images in the support set", "α", lines)


def _moments(cells: pd.DataFrame) -> Iterator[Panel]:
    for title, of_panel in cells.groupby("evaluation", sort=False):
        distances = {_name(cell): _by_layer(cell, "moment_kl") for cell in of_panel.itertuples()}
        lines = {name: Line(list(kl), [*map(fmean, kl.values())]) for name, kl in distances.items() if kl}
        yield Panel(title, "layer", "KL from the true moments", lines, is_logarithmic=True)


def as_svg(panels: Sequence[Panel], styles: Styles) -> bytes:
    with _styled():
        _draw(panels, styles).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def as_pdf(figures: Sequence[tuple[str, Figure]], styles: Styles, creator: str) -> bytes:
    """A page for each figure, under its title and caption."""
    with _styled(), PdfPages(pdf := io.BytesIO(), metadata={"Creator": creator, "CreationDate": None}) as pages:
        for title, figure in figures:
            page = _draw(figure.panels, styles)
            heading = "\n".join(_wrapped(text, 12 * int(page.get_figwidth())) for text in (title, figure.caption))
            page.suptitle(heading, fontsize=10)
            page.set_figheight(page.get_figheight() + 0.17 * heading.count("\n"))
            if names := figure.legend:
                lines = [matplotlib.lines.Line2D([], [], color=styles[n].colour, ls=styles[n].dashes) for n in names]
                texts = [_wrapped(name, 32) for name in names]
                page.legend(lines, texts, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False)
            pages.savefig(page, bbox_inches="tight")
    return pdf.getvalue()


def confusion_png(pairs: np.ndarray) -> bytes:
    """Takes (images, 2): each image's class and its predicted one."""
    classes, numbers = np.unique(pairs, return_inverse=True)
    with _styled(), matplotlib.rc_context({"axes.grid": False}):
        figure = confusion_figure(numbers.reshape(-1, 2).tolist(), [printable(name) for name in classes.tolist()])
        figure.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
    return png.getvalue()


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
        yield


def _draw(panels: Sequence[Panel], styles: Styles) -> matplotlib.figure.Figure:
    across = min(len(panels), PANELS_ACROSS)
    heights = [max(map(_height, panels[start : start + across])) for start in range(0, len(panels), across)]
    figure = matplotlib.figure.Figure(figsize=(WIDTH * across, sum(heights)), layout="constrained")
    parts: Any = figure.subfigures(len(heights), across, squeeze=False, height_ratios=heights)
    for part, panel in zip(parts.flat, panels, strict=False):
        part.suptitle(_wrapped(panel.title, 50), fontsize=10)
        axes = part.add_subplot(xlabel=panel.x_label, ylabel=panel.y_label)
        (_draw_lines if panel.y_label else _draw_rows)(axes, panel.lines, styles)
        if panel.is_logarithmic:
            _make_logarithmic(axes)
    return figure


def _make_logarithmic(axes: Axes, linear_below: float = 1e-3) -> None:
    """Values within a factor of ten stay on a linear axis, which has ticks for them."""
    span = axes.dataLim.ymax / max(axes.dataLim.ymin, linear_below)
    if span > 10:
        axes.set_yscale("symlog", linthresh=linear_below)
        ticks = SymmetricalLogLocator(linthresh=linear_below, base=10, subs=[1, 3] if span < 1e4 else [1])
        axes.yaxis.set_major_locator(ticks)
        axes.yaxis.set_major_formatter("{x:g}")


def _height(panel: Panel) -> float:
    if panel.y_label:
        names = [x for line in panel.lines.values() for x in line.x if isinstance(x, str)]  # they stand upright
        return HEIGHT + 0.05 * max(map(len, names), default=0)
    text_lines = max(_wrapped(name, 30).count("\n") + 1 for name in panel.lines)
    return 1 + len(panel.lines) * (0.08 + 0.14 * text_lines)


def _draw_lines(axes: Axes, lines: dict[str, Line], styles: Styles) -> None:
    for name, line in lines.items():
        marker = "o" if len(line.x) <= 25 else None
        axes.errorbar(*line, marker=marker, markersize=3, capsize=2, color=styles[name].colour, ls=styles[name].dashes)
        if isinstance(line.x[0], str):
            axes.tick_params("x", labelrotation=90, labelsize=7)
        else:
            axes.locator_params("x", integer=True)


def _draw_rows(axes: Axes, lines: dict[str, Line], styles: Styles) -> None:
    for place, (name, line) in enumerate(lines.items()):
        axes.errorbar(line.y, [place], xerr=line.margins, fmt="o", markersize=4, capsize=2, color=styles[name].colour)
    axes.set_yticks(range(len(lines)), [_wrapped(name, 30) for name in lines], fontsize=8)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.locator_params("x", nbins=5)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width)
