"""The picture of a confusion matrix, for TensorBoard and for reports."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

MOST_CLASSES_NAMED = 40


def confusion_figure(pairs: Sequence[Sequence[int]], classes: Sequence[str]) -> Figure:
    """Takes (label, prediction) pairs. Each true class is a row, shaded by the share of its images in each cell."""
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, tuple(np.array(pairs).T), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    side = 2 + 0.35 * min(len(classes), MOST_CLASSES_NAMED)
    figure = Figure(figsize=(side, side))
    axes = figure.add_axes((1.7 / side, 1.7 / side, 1 - 1.8 / side, 1 - 1.8 / side), xlabel="predicted", ylabel="true")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(classes) <= MOST_CLASSES_NAMED:
        names = [shortened(name) for name in classes]
        axes.set_xticks(range(len(names)), names, fontsize=8, parse_math=False, rotation=90)
        axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=8, color=color)
    return figure


def shortened(name: str) -> str:
    name = "".join(filter(str.isprintable, name))
    return name if len(name) <= 16 else f"{name[:15]}…"
