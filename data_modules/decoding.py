"""The one way in which an image file becomes pixels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)


@dataclass(frozen=True)
class Preprocessing:
    """How images are brought to one size.

    Attributes:
        size: The side of the square, in pixels.
        channels: 1 for grey, 3 for colour.
        resample: Pillow's filter.
        fit: `stretch` the whole image to the square, or `crop` its centre.
        invert: Whether dark ink on white becomes light on black.
    """

    size: int
    channels: int = 3
    resample: Literal["bilinear", "bicubic", "lanczos"] = "bicubic"
    fit: Literal["stretch", "crop"] = "stretch"
    invert: bool = False

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Returns (size, size, channels) uint8: upright, 8 bits deep, and on white where it was transparent."""
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if self.channels == 1 else "RGB")

        square, resample = (self.size, self.size), Image.Resampling[self.resample.upper()]
        image = ImageOps.fit(image, square, resample) if self.fit == "crop" else image.resize(square, resample)
        pixels = np.asarray(image).reshape(self.size, self.size, self.channels)
        return 255 - pixels if self.invert else pixels
