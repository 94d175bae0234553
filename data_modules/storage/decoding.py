"""Decodes and resizes images, for training and prediction alike."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import pillow_heif
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps

from data_modules.errors import DataError
from data_modules.limits import LIMITS

pillow_heif.register_heif_opener()
Image.init()

Picture = Image.Image | np.ndarray  # an array, (H, W, C), holds what Pillow cannot: many channels, or deep colour

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
CAMERA_RAW = (".dng", ".cr2", ".nef", ".nrw", ".arw", ".pef", ".srw", ".3fr")  # TIFFs by content, but not viewable ones
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "JPEG2000", "PPM")  # detected by content
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
UPRIGHT = {  # for each EXIF orientation, what undoes it
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
NO_DATA = (-9999, -32768, float(np.finfo(np.float32).min))  # what maps hold where nothing was measured
LARGE = 4_000_000  # pixels
TOO_LARGE = f"larger than {LIMITS['pixels in an image'] // 10**6} megapixels; scale it down"


class BrokenImage(DataError):
    """A file is not an image, or is damaged. Its `__cause__` says how."""


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_image(path: str) -> bool:
    """Whether a file has an image's extension, or an image's content under any name."""
    if has_image_suffix(path) or path.lower().endswith(CAMERA_RAW):
        return has_image_suffix(path)
    try:
        with pixel_limit():
            open_picture(path).close()
    except Exception:  # each of Pillow's decoders fails in its own way
        return False
    return True


@contextmanager
def pixel_limit() -> Iterator[None]:
    """Sets Pillow's size limit to ours. The default limit rejects the photos of some phones."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, LIMITS["pixels in an image"] // 2  # it raises at twice
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about EXIF tags, which are not needed
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def open_picture(source: str | BinaryIO) -> Image.Image:
    """An image as a viewer shows it."""
    formats = [name for name in FORMATS if name in Image.OPEN]  # Pillow has AVIF since 11.2
    try:
        return Image.open(source, formats=formats)
    except Image.DecompressionBombError as error:
        raise ValueError(TOO_LARGE) from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"empty, or none of {', '.join(formats)}") from error


def open_image(source: str | BinaryIO) -> Picture:
    """An image with all its channels and bits."""
    if _read(source, 4) in TIFF_STARTS and (values := _scientific_tiff(source)) is not None:
        return values
    image = open_picture(source)
    if image.mode in ("RGB", "RGBA", "LA") and (values := _deep_colour(image, source)) is not None:
        with image:
            return _turned(_without_mask(values) if "A" in image.mode else values, exif_orientation(image))
    if image.mode in ("RGBA", "LA") and _on_white(image).convert("L").getextrema()[0] == 255:
        # It would vanish on white: white ink on a clear ground, or a photo whose alpha was left at 0.
        hidden = (ImageOps.invert(image.getchannel("A")), image.convert("RGB"))
        return next((shown for shown in hidden if np.ptp(np.asarray(shown.convert("L")))), image)
    return image


def _read(source: str | BinaryIO, count: int = -1) -> bytes:
    if isinstance(source, str | Path):
        with open(source, "rb") as file:
            return file.read(count)
    source.seek(0)
    content = source.read(count)
    source.seek(0)
    return content


def _deep_colour(image: Any, source: str | BinaryIO) -> np.ndarray | None:
    """(H, W, C) of more than 8 bits, of which Pillow would keep only the upper 8. None for any other image."""
    import imagecodecs  # slow to import

    if image.format == "PNG" and ";16B" in str(image.tile):
        return imagecodecs.png_decode(_read(source))
    if image.format == "JPEG2000" and (values := imagecodecs.jpeg2k_decode(_read(source))).itemsize > 1:
        return values
    if image.format == "PPM" and image.tile[0][0] == "ppm" and image.tile[0][3][-1] > 255:  # its highest value
        values = np.frombuffer(_read(source), ">u2", 3 * image.width * image.height, offset=image.tile[0][2])
        return values.astype(np.uint16).reshape(image.height, image.width, 3)
    return None


def _scientific_tiff(source: str | BinaryIO) -> np.ndarray | None:
    """(H, W, C), in which every page and sample is a channel. None for an ordinary picture."""
    with tifffile.TiffFile(source) as tiff:
        stacks = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series  # no previews
        page = stacks[0].keyframe
        # A program that saves an array calls its fourth channel alpha, whatever it is.
        is_array = tiff.is_shaped or tiff.is_imagej or tiff.is_ome or tiff.is_geotiff
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED
        is_grey = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
        is_one_page = len(stacks) == 1 and stacks[0].size == page.size
        has_viewable_samples = (
            page.samplesperpixel == 1 or not (page.extrasamples or is_grey) or (has_alpha and not is_array)
        )
        if is_one_page and has_viewable_samples and page.dtype in (np.uint8, np.bool_):
            return None
        if sum(series.size for series in stacks) > 3 * LIMITS["pixels in an image"]:
            raise ValueError(TOO_LARGE)
        planes = [_channels_last(series) for series in stacks]
        if len({plane.shape[:2] for plane in planes}) > 1:
            raise ValueError("its pages differ in size, so they are not channels; save each as a file")
        if (values := np.dstack(planes)).shape[2] > (most := LIMITS["channels in an image"]):
            raise ValueError(f"it has {values.shape[2]:,} pages or channels; save at most {most}")
        if values.dtype.kind == "c":
            raise ValueError("its pixels are complex numbers; save their magnitude")
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype.kind in "ub":
            values = ~values
        values = values.astype(np.uint8) * 255 if values.dtype == np.bool_ else values
        values = _without_mask(values) if has_alpha else values
        if values.dtype != np.uint8 and (gaps := np.isin(values, [page.nodata or NO_DATA[0], *NO_DATA])).any():
            values = np.where(gaps, np.nan, values)
        return _turned(values, page.tags.valueof("Orientation"))


def _channels_last(series: Any) -> np.ndarray:
    values = series.asarray()
    if series.axes == "QYX" and values.shape[2] < min(values.shape[:2]):  # an (H, W, C) array, saved without its axes
        return values
    values = np.moveaxis(values, [series.axes.index("Y"), series.axes.index("X")], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def _on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _without_mask(values: np.ndarray) -> np.ndarray:
    """An alpha that is only ever clear or opaque is no measurement, as it is at the edge of a map."""
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return values[..., :-1] if np.isin(values[..., -1], (0, opaque)).all() else values


def _turned(values: np.ndarray, orientation: Any) -> np.ndarray:
    """`UPRIGHT`, for an array."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def exif_orientation(image: Image.Image) -> Any:
    """None if there is none, or if the EXIF data is malformed: viewers then show the pixels as they are stored."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # malformed data can fail in any way
        return None


def turned_upright(image: Image.Image) -> Image.Image:
    image.load()  # Pillow turns a TIFF upright here, and removes its tag
    turn = UPRIGHT.get(exif_orientation(image))
    return image if turn is None else image.transpose(turn)


def values_of(picture: Picture) -> np.ndarray | None:
    """The (H, W, C) values of a scientific image. None for a picture of 8 bits in grey or colour."""
    if isinstance(picture, np.ndarray):
        return picture
    return np.asarray(picture)[..., None] if picture.mode.startswith(("I", "F")) else None


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a square of 8-bit values. By default the whole image is stretched to the square.

    Attributes:
        size: The side of the square, in pixels.
        channels: 1 for grey, 3 for colour, or more for scientific images.
        resample: Pillow's filter, or Meta-Dataset's: bilinear, with aligned corners and no antialiasing.
        invert: Whether dark ink on white becomes light on black.
        bit_depth: In images deeper than 8 bits, 2^bit_depth - 1 becomes 255. By default it is 16.
        value_range: Instead of that: for each channel, or once for all, the values that become 0 and 255.
        shorter_side: If set, the image keeps its shape, its shorter side gets this length, and the centre is cut out.
        stretched_side: If set, both sides get this length, and the centre is cut out.
    """

    size: int
    channels: int = 3
    resample: Literal["bilinear", "bicubic", "lanczos", "aligned_bilinear"] = "bicubic"
    invert: bool = False
    bit_depth: int | None = None
    value_range: list[list[float]] | None = None
    shorter_side: int | None = None
    stretched_side: int | None = None

    def as_dict(self) -> dict[str, Any]:
        """As runs store it. Fingerprints cover these values, so a field that is not set is left out."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    def scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that become 0 and 255, each (1,) or (C,)."""
        black, white = np.array(self.value_range or [[0, 2 ** (self.bit_depth or 16) - 1]], np.float64).T
        return black, white

    def describe(self) -> list[str]:
        lines = [f"The images have {self.channels} channels."] if self.channels > 3 else []
        if self.bit_depth or self.value_range:
            ranges = ", ".join(f"{black:g} to {white:g}" for black, white in zip(*self.scale(), strict=True))
            lines.append(f"Pixel values of {ranges} are read as black to white.")
        return lines

    def __call__(self, picture: Picture, upright: bool = False) -> np.ndarray:
        """Returns (size, size, channels) uint8, on white where the picture was transparent.

        It is turned upright, except that Meta-Dataset's decoder ignores EXIF unless told to be `upright`.
        """
        if isinstance(picture, Image.Image):
            if picture.width * picture.height > LARGE:
                picture.draft(None, (4 * self.size, 4 * self.size))  # a JPEG can skip detail that would be lost anyway
            if upright or self.resample != "aligned_bilinear":
                picture = turned_upright(picture)
        pixels = np.dstack([self._resize(image) for image in self.as_8_bits(picture)])
        if pixels.shape[2] != self.channels:
            raise ValueError(f"it has {pixels.shape[2]} channels, not {self.channels}")
        return 255 - pixels if self.invert else pixels

    def as_8_bits(self, picture: Picture) -> list[Image.Image]:
        """One grey or colour image, or a grey one for each of more than three channels."""
        if (values := values_of(picture)) is not None:
            if values.shape[2] == 1 and len(self.value_range or ()) == 3:  # grey among colour
                values = values.repeat(3, axis=2)
            planes = [Image.fromarray(self._scaled(values, channel)) for channel in range(values.shape[2])]
            if len(planes) > 3:
                return planes
            if len(planes) == 2:  # a black third lets pretrained networks take two channels
                planes.append(Image.new("L", planes[0].size))
            picture = Image.merge("RGB", planes) if len(planes) == 3 else planes[0]
        assert isinstance(picture, Image.Image)
        picture = _on_white(picture) if picture.has_transparency_data else picture
        return [picture.convert("L" if self.channels == 1 else "RGB")]

    def _scaled(self, values: np.ndarray, channel: int) -> np.ndarray:
        if values.dtype == np.uint8:
            return np.ascontiguousarray(values[..., channel])
        if values.dtype.kind == "f" and not (self.value_range or self.bit_depth):
            raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
        black, white = (np.broadcast_to(end, values.shape[2])[channel] for end in self.scale())
        levels = (values[..., channel].astype(np.float64) - black) / ((white - black) / 255)
        return np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)  # a missing value is black

    def _resize(self, image: Image.Image) -> np.ndarray:
        square = (self.size, self.size)
        if self.resample == "aligned_bilinear":
            planes = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None].float()
            planes = torch.nn.functional.interpolate(planes, square, mode="bilinear", align_corners=True)
            return planes[0].permute(1, 2, 0).round().to(torch.uint8).numpy()
        if self.shorter_side:
            width, height = (self.shorter_side * side // min(image.size) for side in image.size)
        else:
            width = height = self.stretched_side or self.size
        resized = np.array(image.resize((width, height), Image.Resampling[self.resample.upper()]))
        top, left = round((height - self.size) / 2), round((width - self.size) / 2)  # as torchvision rounds
        return resized[top : top + self.size, left : left + self.size]


@contextmanager
def opened(open: Callable[[str], Picture], source: str) -> Iterator[Picture]:
    """Closes the picture afterwards, and turns whatever a decoder raises into a `BrokenImage`."""
    picture = None
    try:
        yield (picture := open(source))
    except MemoryError as error:  # it depends on the machine, so the image is not broken
        raise DataError(f"There is not enough memory to decode {source}. Scale it down.") from error
    except DataError:
        raise
    except Exception as error:  # each decoder fails in its own way
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise BrokenImage(f"{source} cannot be read ({reason}).") from error
    finally:
        if isinstance(picture, Image.Image):
            picture.close()


def decode(open: Callable[[str], Picture], source: str, preprocessing: Preprocessing) -> np.ndarray:
    """One image of an index, as (S, S, C) uint8. Not for several threads at once, since it sets Pillow's limit."""
    with pixel_limit(), opened(open, source) as picture:
        return preprocessing(picture, upright=True)
