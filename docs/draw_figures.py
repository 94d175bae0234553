"""Draws the manual's pictures into docs/images: python docs/draw_figures.py [--run RUN] [--site_report]"""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mnorm
from data_modules import GeneratedDomains

IMAGES = Path(__file__).with_name("images")
BLUE, ORANGE, GREEN, GREY = "#dbeafe", "#ffedd5", "#dcfce7", "#6b7280"
BOX_WIDTH, BOX_HEIGHT = 2.3, 0.8
CURVES = {
    "KL, summed over the layers": ["train/kl"],
    "Accuracy": ["train/accuracy", "val/accuracy"],
}


class Setting(NamedTuple):
    """What MetaNorm infers its moments q from, what it infers p from, and what q normalizes."""

    title: str
    source_of_q: str
    source_of_p: str
    normalized: str


SETTINGS = [
    Setting("Few-shot learning", "the support set", "the queries", "support\nset and queries"),
    Setting("Domain generalization", "one image", "the images\nof its domain", "\nthat image"),
    Setting(
        "Few-shot learning across domains",
        "the support set, from\nthe source domains",
        "the queries, from\nanother domain",
        "support\nset and queries",
    ),
]


def draw_method() -> None:
    figure = Figure(figsize=(8.4, 7.2))
    for axes, setting in zip(figure.subplots(len(SETTINGS)), SETTINGS, strict=True):
        axes.set(xlim=(-1.3, 10.3), ylim=(-0.55, 2.1))
        axes.set_axis_off()
        axes.set_title(setting.title, loc="left", fontweight="bold", fontsize=11, pad=0)
        for row, source, moments in ((1.5, setting.source_of_q, "q"), (0, setting.source_of_p, "p")):
            in_training_only = moments == "p"
            _box(axes, 0, row, source, BLUE, in_training_only)
            _box(axes, 3, row, "hypernetworks", ORANGE, in_training_only)
            _box(axes, 6, row, f"{moments} = (μ, σ)", "white", in_training_only)
            _arrow(axes, 0, row)
            _arrow(axes, 3, row)
        _arrow(axes, 6, 1.5)
        _box(axes, 9, 1.5, f"normalize {setting.normalized}", GREEN)
        axes.annotate("", (6, 0.42), (6, 1.08), arrowprops={"arrowstyle": "<->", "color": GREY})
        axes.text(6.15, 0.75, "λ·KL(q‖p) joins the loss", va="center", color=GREY, fontsize=9)
        axes.text(7.4, 0, "dashed: in training only", va="center", color=GREY, fontsize=9)
    _save(figure, "metanorm.svg")


def _box(axes: Axes, x: float, y: float, text: str, colour: str, is_dashed: bool = False) -> None:
    corner = (x - BOX_WIDTH / 2, y - BOX_HEIGHT / 2)
    style = {"boxstyle": "round,pad=0.03", "facecolor": colour, "edgecolor": GREY}
    axes.add_patch(FancyBboxPatch(corner, BOX_WIDTH, BOX_HEIGHT, linestyle="--" if is_dashed else "-", **style))
    axes.text(x, y, text, ha="center", va="center", fontsize=9)


def _arrow(axes: Axes, x: float, y: float) -> None:
    """From the box at x to the next."""
    axes.annotate("", (x + 3 - BOX_WIDTH / 2, y), (x + BOX_WIDTH / 2, y), arrowprops={"arrowstyle": "->"})


def draw_curves(run: Path) -> None:
    events = EventAccumulator(str(run), {"scalars": 0}).Reload()
    figure = Figure(figsize=(8.4, 2.8))
    for axes, (title, tags) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        for tag in tags:
            points = events.Scalars(tag)
            axes.plot([point.step for point in points], [point.value for point in points], ".-", label=tag)
        axes.set(title=title, xlabel="update", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    _save(figure, "curves.svg")


def photograph_site_report() -> None:
    """Trains on synthetic glyphs, and adapts to the same glyphs in fog. It needs Chromium."""
    with TemporaryDirectory() as name:
        folder, glyphs = Path(name), {"classes": 5, "sources": ["ink"], "target": "paint", "augment": False}
        settings = {"model": {"norm": "cbn", "filters": 16}, "data": glyphs, "trainer": {"max_steps": 150}}
        run = mnorm.fit("generated_domains.yaml", run_dir=folder / "run", test=False, **settings)
        source, site = GeneratedDomains(**glyphs).source_images(90).tensor_split([-32])
        in_fog = 0.3 * site / 255 + torch.tensor([0.55, 0.6, 0.65]).view(3, 1, 1)
        mnorm.adapt(run.checkpoint, in_fog, source / 255).save_report(folder / "report.html")

        options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1000,1250"]
        picture = IMAGES / "site_report.png"
        subprocess.run(["chromium", *options, f"--screenshot={picture}", (folder / "report.html").as_uri()], check=True)


def _save(figure: Figure, name: str) -> None:
    with matplotlib.rc_context({"svg.hashsalt": "mnorm"}):
        figure.tight_layout()
        figure.savefig(IMAGES / name, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="A run of MetaNorm, whose curves are drawn.")
    parser.add_argument("--site_report", action="store_true", help="Also photograph the report of `mnorm.adapt`.")
    options = parser.parse_args()
    draw_method()
    if options.run:
        draw_curves(options.run)
    if options.site_report:
        photograph_site_report()
