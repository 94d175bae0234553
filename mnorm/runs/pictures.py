"""Draws a sheet of captioned images, and a confusion matrix."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

TILE, GAP, LINE, ACROSS = 128, 8, 15, 6  # pixels, and tiles in a row
MARGIN, CELL, MOST_NAMED = 130, 34, 40  # pixels, and the most classes that get names and counts
BLUE = np.array([31, 119, 180])


def captioned_sheet(images: Tensor, captions: Sequence[Sequence[str]]) -> Image.Image:
    """(B, C, S, S) uint8, and each image's lines of text."""
    width, height = TILE + GAP, TILE + GAP + LINE * len(captions[0])
    sheet = Image.new("RGB", (width * min(len(images), ACROSS), height * -(-len(images) // ACROSS)), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (image, lines) in enumerate(zip(images, captions, strict=True)):
        left, top = number % ACROSS * width, number // ACROSS * height
        pixels = image.expand(3, -1, -1).permute(1, 2, 0).numpy()
        sheet.paste(Image.fromarray(pixels).resize((TILE, TILE)), (left, top))
        for line, text in enumerate(lines):
            pen.text((left, top + TILE + line * LINE), _fitted(text, TILE), "black", _font())
    return sheet


def confusion_picture(pairs: Sequence[Sequence[Any]], classes: Sequence[str]) -> Image.Image:
    """Takes (label, prediction) pairs. Each true class is a row, shaded by the share of its images in each cell."""
    counts = np.zeros((len(classes), len(classes)), np.int32)
    np.add.at(counts, tuple(np.array(pairs).T), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    shaded = Image.fromarray((255 - shares[..., None] * (255 - BLUE)).astype(np.uint8))
    side = CELL * min(len(classes), MOST_NAMED)
    picture = Image.new("RGB", (MARGIN + side, MARGIN + side), "white")
    picture.paste(shaded.resize((side, side), Image.Resampling.BOX), (MARGIN, MARGIN))
    pen = ImageDraw.Draw(picture)
    pen.text((GAP, GAP), "rows: true\ncolumns: predicted", "grey", _font())
    if len(classes) <= MOST_NAMED:
        strip = Image.new("RGB", (MARGIN, side), "white")
        for row, name in enumerate(classes):
            ImageDraw.Draw(strip).text((4, (row + 0.5) * CELL), _fitted(name, MARGIN - 8), "black", _font(), "lm")
        picture.paste(strip, (0, MARGIN))
        picture.paste(strip.transpose(Image.Transpose.ROTATE_90), (MARGIN, 0))
        for row, column in zip(*counts.nonzero(), strict=True):
            centre = (MARGIN + (column + 0.5) * CELL, MARGIN + (row + 0.5) * CELL)
            pen.text(centre, str(counts[row, column]), "white" if shares[row, column] > 0.6 else "black", _font(), "mm")
    return picture


@cache
def _font() -> ImageFont.FreeTypeFont:
    # Pillow's own font has few letters beyond English.
    return ImageFont.truetype(str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"), 12)


def _fitted(text: str, width: int) -> str:
    text = "".join(filter(str.isprintable, text[:80]))
    while _font().getlength(text) > width:
        text = f"{text[:-2]}…"
    return text
