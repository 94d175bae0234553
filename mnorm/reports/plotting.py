"""Draws panels of lines as SVG. It knows nothing of runs."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

PANELS_ACROSS = 2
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


def draw(panels: Sequence[Panel]) -> bytes:
    """A name has one colour in all panels, and one entry in their legend."""
    names = list(dict.fromkeys(name for panel in panels for name in panel.lines))
    across = min(len(panels), PANELS_ACROSS)
    down = -(-len(panels) // across)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
        figure = Figure(figsize=(5.5 * across, 3.2 * down), layout="constrained")
        handles = {}
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(down, across, place, xlabel=panel.x_label, ylabel=panel.y_label)
            axes.set_title(_legible(panel.title))
            for name, line in panel.lines.items():
                number = names.index(name)
                style: Any = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}
                marker = "o" if len(line.x) <= 25 else None
                handles[name] = axes.errorbar(*line, marker=marker, markersize=3, capsize=2, **style)[0]
                if isinstance(line.x[0], str):
                    axes.tick_params("x", labelrotation=90, labelsize=7)
                else:
                    axes.locator_params("x", integer=True)
            if panel.is_logarithmic:
                axes.set_yscale("symlog", linthresh=1e-3)
                axes.yaxis.set_major_formatter("{x:g}")
        labels = [_legible(name) for name in handles]
        figure.legend(list(handles.values()), labels, loc="upper left", bbox_to_anchor=(1, 0.95), frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", bbox_inches="tight", metadata={"Date": None})
    return svg.getvalue()


def _legible(text: str) -> str:
    return "".join(filter(str.isprintable, text))
