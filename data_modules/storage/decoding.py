"""Decodes and resizes images, for training and prediction alike."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO, Literal

import numpy as np
import pillow_heif
import torch
from PIL import ExifTags, Image

pillow_heif.register_heif_opener()
Image.init()

ADDED_SUFFIXES = (".jpe", ".mpo", ".heif", ".hif", ".jp2", ".pbm", ".pnm")  # the first release ignored these
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic", ".tif", ".tiff", ".ppm", ".pgm"),
    *ADDED_SUFFIXES,
)
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "JPEG2000", "PPM")  # detected by content
UPRIGHT = {  # for each EXIF orientation, what undoes it
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
FULL_RANGE = (15, 16)  # the bits that the brightest of some 16-bit images uses, if they need no `bit_depth`
LARGE = 4_000_000  # pixels
MAX_PIXELS = 500_000_000  # the largest cameras make 400 million


@contextmanager
def pixel_limit() -> Iterator[None]:
    """Sets Pillow's size limit to MAX_PIXELS. The default limit rejects the photos of some phones."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2  # Pillow raises at twice the value
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about EXIF tags, which are not needed
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def open_image(source: str | BinaryIO) -> Image.Image:
    formats = [name for name in FORMATS if name in Image.OPEN]  # Pillow has AVIF since 11.2
    try:
        return Image.open(source, formats=formats)
    except Image.DecompressionBombError as error:
        raise ValueError(f"larger than {MAX_PIXELS // 10**6} megapixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"empty, or none of {', '.join(formats)}") from error


def exif_orientation(image: Image.Image) -> Any:
    """None if there is none, or if the EXIF data is malformed: viewers then show the pixels as they are stored."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # malformed data can fail in any way
        return None


def used_bits(image: Image.Image) -> tuple[int, int]:
    """The bits that a newly opened image's largest value needs, as (grey, 0) or (0, colour). Zeros for 8 bits."""
    if image.mode.startswith("I"):
        return max(int(np.asarray(image).max()), 0).bit_length(), 0
    if re.search(";16[BLN]", str(getattr(image, "tile", ""))):  # Pillow keeps the upper 8 bits of these
        return 0, 8 + int(np.asarray(image.convert("RGB")).max()).bit_length()
    return 0, 0


@dataclass(frozen=True)
class Preprocessing:
    """How images are resized. The whole image is stretched to the square.

    Attributes:
        size: The side of the square, in pixels.
        channels: 1 for grey, 3 for colour.
        resample: Pillow's filter, or Meta-Dataset's: bilinear, with aligned corners and no antialiasing.
        invert: Whether dark ink on white becomes light on black.
        bit_depth: The bits in use in grey images deeper than 8 bits, if not 16.
    """

    size: int
    channels: int = 3
    resample: Literal["bilinear", "bicubic", "lanczos", "aligned_bilinear"] = "bicubic"
    invert: bool = False
    bit_depth: int | None = None

    def as_dict(self) -> dict[str, Any]:
        """As runs store it. Fingerprints cover these values, so a field that was added later is left out if unset."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Returns (size, size, channels) uint8: upright, 8 bits deep, and on white where it was transparent."""
        if image.width * image.height > LARGE:
            image.draft(None, (4 * self.size, 4 * self.size))  # a JPEG can skip detail that would be lost anyway
        image.load()  # Pillow turns a TIFF upright here, and removes its tag
        if (turn := UPRIGHT.get(exif_orientation(image))) is not None:
            image = image.transpose(turn)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            step = (2 ** (self.bit_depth or 16) - 1) / 255
            image = Image.fromarray((np.asarray(image) / step).round().clip(0, 255).astype(np.uint8))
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
