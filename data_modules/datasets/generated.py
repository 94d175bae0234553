"""A synthetic data set that needs no download: a class is a glyph of a few strokes, and a domain a way to paint it."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter

from data_modules.datasets.base import DataSet
from data_modules.datasets.splits import ClassSplit, seeded_class_split
from data_modules.limits import check_limit, check_range
from data_modules.seeding import random_state
from data_modules.storage.index import ImageFile, ImageIndex

VERSION = 1  # increase this when the images change, so that caches are rebuilt
CANVAS = 64
STYLES = ("chalk", "ink", "neon", "paint")


class GeneratedDataSet(DataSet):
    """Synthetic glyphs in the domains chalk, ink, neon and paint. The few-shot split is 60/20/20% of the classes.

    Args:
        classes: The number of classes.
        images_per_class: Images of each class in each domain.
    """

    title = "Generated glyphs (synthetic)"

    def __init__(self, classes: int = 100, images_per_class: int = 20) -> None:
        check_range(2, classes=classes, images_per_class=images_per_class)
        check_limit("data.classes × data.images_per_class", classes * images_per_class, "generated images in a domain")
        self.class_count = classes
        self.images_per_class = images_per_class

    def scan(self, cache_dir: Path) -> ImageIndex:
        files = []
        for style in STYLES:
            for class_name in (f"glyph{label:03}" for label in range(self.class_count)):
                for name in (f"{style}/{class_name}/{number:03}" for number in range(self.images_per_class)):
                    files.append(ImageFile(style, class_name, name, source=name, stamp=VERSION))
        return ImageIndex.of(files, open=draw, identify=identify)

    def more_classes_advice(self, index: ImageIndex) -> str:
        return "Set --data.classes 10 or more."

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        return seeded_class_split(index, seed, train=self.class_count * 3 // 5, val=self.class_count // 5)


def identify(name: str) -> str:
    return f"{VERSION}/{name}"


def draw(name: str) -> Image.Image:
    """The image `<style>/<class>/<number>`, the same every time."""
    style, class_name, _ = name.split("/")
    rng = random_state("image", name)
    thickness = {"chalk": 5, "ink": 3, "neon": 4, "paint": 7}[style]
    strokes = _strokes(class_name, rng, thickness)
    if style in ("neon", "chalk"):
        strokes = strokes.filter(ImageFilter.GaussianBlur(1.2))
    cover = np.asarray(strokes)[..., None] / 255

    ground: ArrayLike
    colour: ArrayLike
    if style == "ink":
        ground, colour, grain = rng.uniform(225, 255), rng.uniform(0, 50), 3
    elif style == "chalk":
        ground, colour, grain = rng.uniform(60, 110), rng.uniform(190, 240), 25
    elif style == "neon":
        ground, colour, grain = rng.uniform(0, 30, 3), rng.permutation([255, rng.uniform(0, 255), 40]), 6
    else:
        blotches = Image.fromarray(rng.randint(130, 256, (3, 3, 3), dtype=np.uint8))
        ground, colour, grain = np.asarray(blotches.resize((CANVAS, CANVAS))), rng.uniform(0, 120, 3), 10
    pixels = np.ones(3) * ground * (1 - cover) + cover * colour + rng.normal(0, grain, (CANVAS, CANVAS, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _strokes(class_name: str, rng: np.random.RandomState, thickness: int) -> Image.Image:
    """The class's two strokes of four points, randomly rotated, scaled and jittered for this image."""
    points = random_state("glyph", class_name).uniform(-0.36, 0.36, (2, 4, 2))
    angle, scale = rng.uniform(-0.25, 0.25), rng.uniform(0.85, 1.1)
    turn = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    points = (points + rng.normal(0, 0.025, points.shape)) @ turn + 0.5 + rng.uniform(-0.06, 0.06, 2)
    mask = Image.new("L", (CANVAS, CANVAS))
    for stroke in points * CANVAS:
        ImageDraw.Draw(mask).line(stroke.flatten().tolist(), fill=255, width=thickness, joint="curve")
    return mask
