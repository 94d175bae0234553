"""Decodes and resizes images, for training and prediction alike."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, Literal

import numpy as np
import torch
from PIL import Image, ImageOps

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"),
    ".heic",  # Pillow cannot read it, but it should be reported rather than silently ignored
)
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")  # detected by content
LARGE = 4_000_000  # pixels
MAX_PIXELS = 500_000_000  # the largest cameras make 400 million


@contextmanager
def pixel_limit() -> Iterator[None]:
    """Sets Pillow's size limit to MAX_PIXELS. The default limit rejects the photos of some phones."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2  # Pillow raises at twice the value
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def open_image(source: str | BinaryIO) -> Image.Image:
    try:
        return Image.open(source, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"larger than {MAX_PIXELS // 10**6} megapixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"empty, or none of {', '.join(FORMATS)}") from error


@dataclass(frozen=True)
class Preprocessing:
    """How images are resized. The whole image is stretched to the square.

    Attributes:
        size: The side of the square, in pixels.
        channels: 1 for grey, 3 for colour.
        resample: Pillow's filter, or Meta-Dataset's: bilinear, with aligned corners and no antialiasing.
        invert: Whether dark ink on white becomes light on black.
    """

    size: int
    channels: int = 3
    resample: Literal["bilinear", "bicubic", "lanczos", "aligned_bilinear"] = "bicubic"
    invert: bool = False

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Returns (size, size, channels) uint8: upright, 8 bits deep, and on white where it was transparent."""
        if image.width * image.height > LARGE:
            image.draft(None, (4 * self.size, 4 * self.size))  # a JPEG can skip detail that would be lost anyway
        image = ImageOps.exif_transpose(image)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if self.channels == 1 else "RGB")
        pixels = self._resize(image).reshape(self.size, self.size, self.channels)
        return 255 - pixels if self.invert else pixels

    def _resize(self, image: Image.Image) -> np.ndarray:
        square = (self.size, self.size)
        if self.resample == "aligned_bilinear":
            planes = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None].float()
            planes = torch.nn.functional.interpolate(planes, square, mode="bilinear", align_corners=True)
            return planes[0].permute(1, 2, 0).round().to(torch.uint8).numpy()
        return np.array(image.resize(square, Image.Resampling[self.resample.upper()]))
