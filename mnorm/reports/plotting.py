"""Draws panels of lines or of labelled rows as SVG. It knows nothing of runs."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

WIDTH, HEIGHT = 4.2, 2.9  # of a panel, in inches: legible on a telephone
ROW_HEIGHT, MARGINS = 0.22, 0.95  # of a panel of labelled rows
PANELS_ACROSS = 2
TITLE_WIDTH = 50  # characters
COLOURS = [to_hex(matplotlib.colormaps["tab10"](n)) for n in range(10)]
COLOURS += [to_hex(matplotlib.colormaps["tab20b"](n)) for n in (0, 4, 8, 12, 16, 2, 6, 10, 14, 18)]
DASHES = ("solid", "dashed", "dotted")  # matplotlib and CSS both know these names
STYLE: Any = {
    "text.parse_math": False,  # a dollar in a name is a dollar
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "mnorm",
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


class Point(NamedTuple):
    value: float
    margin: float


class Panel(NamedTuple):
    """Lines by their names, or else `points`: a labelled row for each name."""

    title: str
    x_label: str
    y_label: str = ""
    lines: dict[str, Line] | None = None
    is_logarithmic: bool = False
    points: dict[str, Point] | None = None


class Look(NamedTuple):
    colour: str
    dashes: str


class Picture(NamedTuple):
    format: str  # the second part of its media type
    content: bytes
    title: str


class Figure(NamedTuple):
    caption: str
    pictures: list[Picture]
    legend: dict[str, Look]


def looks_for(names: Sequence[str]) -> dict[str, Look]:
    return {
        name: Look(COLOURS[number % len(COLOURS)], DASHES[number // len(COLOURS) % len(DASHES)])
        for number, name in enumerate(dict.fromkeys(names))
    }


def figure_of(caption: str, panels: Sequence[Panel], looks: dict[str, Look]) -> Figure:
    """A picture for each panel, so that a page can lay them out for its width. Names in `looks` keep theirs."""
    names = [name for panel in panels for name in panel.lines or ()]
    if others := [name for name in dict.fromkeys(names) if name not in looks]:
        looks = looks_for([*looks, *others] if len(others) < len(set(names)) else others)
    pictures = [Picture("svg+xml", draw([panel], looks), panel.title) for panel in panels]
    return Figure(caption, pictures, {name: looks[name] for name in names})


def draw(panels: Sequence[Panel], looks: dict[str, Look]) -> bytes:
    across = min(len(panels), PANELS_ACROSS)
    heights = [MARGINS + ROW_HEIGHT * len(panel.points) if panel.points else HEIGHT for panel in panels]
    rows = [max(heights[start : start + across]) for start in range(0, len(panels), across)]
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
        figure = matplotlib.figure.Figure(figsize=(WIDTH * across, sum(rows)), layout="constrained")
        parts: Any = figure.subfigures(len(rows), across, squeeze=False, height_ratios=rows)
        for part, panel in zip(parts.flat, panels, strict=False):
            part.suptitle(textwrap.fill(_legible(panel.title), TITLE_WIDTH), fontsize=10)
            axes = part.add_subplot(xlabel=panel.x_label, ylabel=panel.y_label)
            if panel.points:
                _draw_points(axes, panel.points, looks)
            _draw_lines(axes, panel.lines or {}, looks)
            if panel.is_logarithmic:
                axes.set_yscale("symlog", linthresh=1e-3)
                axes.yaxis.set_major_formatter("{x:g}")
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def _draw_lines(axes: Axes, lines: dict[str, Line], looks: dict[str, Look]) -> None:
    for name, line in lines.items():
        colour, dashes = looks[name]
        marker = "o" if len(line.x) <= 25 else None
        axes.errorbar(*line, marker=marker, markersize=3, capsize=2, color=colour, linestyle=dashes)
        if isinstance(line.x[0], str):
            axes.tick_params("x", labelrotation=90, labelsize=7)
        else:
            axes.locator_params("x", integer=True)


def _draw_points(axes: Axes, points: dict[str, Point], looks: dict[str, Look]) -> None:
    for place, (name, (value, margin)) in enumerate(points.items()):
        axes.errorbar(value, place, xerr=margin, marker="o", markersize=4, capsize=2, color=looks[name].colour)
    axes.set_yticks(range(len(points)), [_legible(name) for name in points], fontsize=8)
    axes.set_ylim(len(points) - 0.5, -0.5)
    axes.locator_params("x", nbins=5)


def _legible(text: str) -> str:
    return "".join(filter(str.isprintable, text))
