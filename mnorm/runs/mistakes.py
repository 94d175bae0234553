"""For fixed classes, what a test got wrong: each image's prediction, the accuracy by class, and two pictures."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from data_modules.errors import truncated_list
from mnorm.runs.confusion import confusion_figure, shortened
from mnorm.runs.curves import RunLogger, as_rgb
from mnorm.runs.folder import PREDICTION_COLUMNS, RunFolder
from mnorm.text import as_csv, path_text
from mnorm.writing import write_keeping

ERRORS_SHOWN, ERRORS_IN_A_ROW = 24, 6
CLASSES_PRINTED = 12


class ImageResult(NamedTuple):
    id: int
    label: int
    prediction: int
    probability: float


class Mistakes:
    """The predictions of one test, with the data module that they are about."""

    def __init__(self, rows: list[ImageResult], data: Any) -> None:
        self.rows, self.data, self.classes = rows, data, data.spec["classes"]

    def accuracy_by_class(self) -> dict[str, float]:
        _, labels, predictions, _ = np.array(self.rows).T
        present = np.unique(labels)
        return {self.classes[int(label)]: float((predictions[labels == label] == label).mean()) for label in present}

    def __str__(self) -> str:
        ranked = sorted(self.accuracy_by_class().items(), key=lambda pair: pair[1])
        texts = (f"{name} {accuracy:.1%}" for name, accuracy in ranked)
        return f"Accuracy per class, worst first: {truncated_list(texts, CLASSES_PRINTED)}"

    def write(self, folder: RunFolder, split: str, step: int, logger: RunLogger | None) -> None:
        """Writes predictions.csv and mistakes.jpg. The logger also gets the confusion matrix."""
        paths, names = self.data.relative_paths(), self.classes
        lines = [(n, path_text(paths[n]), names[label], names[guess], round(p, 6)) for n, label, guess, p in self.rows]
        write_keeping(folder.predictions, as_csv(PREDICTION_COLUMNS, lines).encode(errors="surrogateescape"))

        pictures = {}
        errors = sorted((row for row in self.rows if row.prediction != row.label), key=lambda row: -row.probability)
        if errors := errors[:ERRORS_SHOWN]:
            captions = [
                f"is {shortened(names[label])}\n{p:.0%} {shortened(names[guess])}\nid {n}"
                for n, label, guess, p in errors
            ]
            pictures["mistakes"] = _jpeg(
                captioned_figure(self.data.cache[np.array([row.id for row in errors])], captions)
            )
            write_keeping(folder.mistakes, pictures["mistakes"])
        if logger is not None:
            pictures["confusion"] = _jpeg(confusion_figure([(row.label, row.prediction) for row in self.rows], names))
            for name, picture in pictures.items():
                logger.log_picture(f"{split}/{name}", np.array(Image.open(io.BytesIO(picture))), step)
            by_class = self.accuracy_by_class().items()
            logger.log_metrics({f"{split}_by_class/{name}": accuracy for name, accuracy in by_class}, step)


def captioned_figure(images: Tensor, captions: Sequence[str]) -> Figure:
    """(B, C, S, S) images in rows, each above its caption."""
    across, down = min(len(images), ERRORS_IN_A_ROW), -(-len(images) // ERRORS_IN_A_ROW)
    figure = Figure(figsize=(1.4 * across, 1.96 * down))
    axes = figure.add_axes((0, 0, 1, 1))  # one for all, which draws much faster than one for each
    for number, (image, caption) in enumerate(zip(as_rgb(images), captions, strict=True)):
        left, top = number % across, 1.4 * (number // across)
        axes.imshow(image.permute(1, 2, 0).numpy(), extent=(left + 0.03, left + 0.97, top + 0.97, top + 0.03))
        axes.text(left + 0.03, top + 1, caption, va="top", fontsize=8, parse_math=False)
    axes.set(xlim=(0, across), ylim=(1.4 * down, 0))
    axes.set_axis_off()
    return figure


def _jpeg(figure: Figure) -> bytes:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about letters that the font lacks
        figure.savefig(buffer := io.BytesIO(), format="jpeg", dpi=100, pil_kwargs={"quality": 90})
    return buffer.getvalue()
