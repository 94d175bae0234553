"""Draws panels of lines or points as SVG. It knows nothing of runs."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PANELS_ACROSS = 2
CATEGORY_WIDTH = 1.4  # inches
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


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    is_logarithmic: bool = False
    categories: Sequence[str] = ()
    """If given, each x is an index into these, and the lines' points stand side by side there, unjoined."""


def draw(panels: Sequence[Panel], rows: Sequence[str] = ()) -> bytes:
    """A name has one colour in all panels, and one entry in their legend. Each of `rows` keeps it in all figures."""
    names = list(dict.fromkeys(name for panel in panels for name in panel.lines))
    colours = list(dict.fromkeys([*rows, *names])) if set(rows) & set(names) else names
    across = min(len(panels), PANELS_ACROSS)
    down = -(-len(panels) // across)
    width = max(5.5, *(CATEGORY_WIDTH * len(panel.categories) for panel in panels))
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
        figure = Figure(figsize=(width * across, 3.2 * down), layout="constrained")
        handles: dict[str, Artist] = {}
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(down, across, place, xlabel=panel.x_label, ylabel=panel.y_label)
            axes.set_title(_legible(panel.title))
            handles |= (_draw_points if panel.categories else _draw_lines)(axes, panel, colours)
            if panel.is_logarithmic:
                axes.set_yscale("symlog", linthresh=1e-3)
                axes.yaxis.set_major_formatter("{x:g}")
        labels = [_legible(name) for name in handles]
        figure.legend(list(handles.values()), labels, loc="upper left", bbox_to_anchor=(1.0, 0.95), frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", bbox_inches="tight", metadata={"Date": None})
    return svg.getvalue()


def _draw_lines(axes: Axes, panel: Panel, colours: list[str]) -> dict[str, Artist]:
    handles: dict[str, Artist] = {}
    for name, line in panel.lines.items():
        number = colours.index(name)
        style: Any = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}
        marker = "o" if len(line.x) <= 25 else None
        handles[name] = axes.errorbar(*line, marker=marker, markersize=3, capsize=2, **style)[0]
        if isinstance(line.x[0], str):
            axes.tick_params("x", labelrotation=90, labelsize=7)
        else:
            axes.locator_params("x", integer=True)
    return handles


def _draw_points(axes: Axes, panel: Panel, colours: list[str]) -> dict[str, Artist]:
    handles: dict[str, Artist] = {}
    for place, (name, line) in enumerate(panel.lines.items(), 1):
        number = colours.index(name)
        style: Any = {"color": f"C{number % 10}", "marker": "os^D"[number // 10 % 4], "linestyle": "none"}
        beside = [x + 0.8 * (place / (len(panel.lines) + 1) - 0.5) for x in line.x]
        handles[name] = axes.errorbar(beside, line.y, line.margins, markersize=4, capsize=2, **style)[0]
    titles = [_legible(title).replace(", ", "\n") for title in panel.categories]
    axes.set_xticks(range(len(titles)), titles, fontsize=8)
    axes.set_xlim(-0.5, len(titles) - 0.5)
    axes.grid(False, axis="x")
    return handles


def _legible(text: str) -> str:
    return "".join(filter(str.isprintable, text))
