"""Finds the channels of a data set's images, and one scale on which all their values fit into 8 bits."""

import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_modules.errors import DataError
from data_modules.seeding import digest
from data_modules.storage.decoding import BrokenImage, Preprocessing, open_picture, opened, pixel_limit, values_of
from data_modules.storage.files import remembered
from data_modules.storage.index import ImageIndex

STRAY = 0.1  # percent of an image's pixels, at either end, that may be hot or dead ones
STRAY_IMAGES = 1  # percent of the images
WELL_USED = 1 / 4  # of a scale
FLAT = 1 / 8  # values that span less of a scale keep under 32 of its 256 levels
OVERSHOOT = 1 / 2  # of a scale, by which new images may exceed it before they count as being on another
GAP = 16  # no image peaks between 1 and this, if those below are on another scale and not merely dark


def fit_pixels(
    preprocessing: Preprocessing, index: ImageIndex, cache_dir: Path, trained: bool = False, check_scale: bool = True
) -> Preprocessing:
    """`preprocessing`, with the channels and the scale that the images need. A scale that is set is kept, and checked.

    Args:
        trained: Whether `preprocessing` is a model's, to which the images must conform.
        check_scale: False if the user has just given the scale of these very images, which may then be dark.
    """
    if index.open is open_picture:  # read literally
        return preprocessing
    note = cache_dir / "levels" / digest([index.stamp, STRAY])[:24]
    survey = [(3, [])] if index.is_8_bit else json.loads(remembered(note, lambda: json.dumps(_survey(index))))
    channels = _channels(index, [count for count, _ in survey], preprocessing.channels if trained else None)
    preprocessing = replace(preprocessing, channels=channels) if channels > 3 else preprocessing
    deep = [number for number, (_, levels) in enumerate(survey) if levels]
    if not deep:
        return preprocessing
    width = max(survey[number][0] for number in deep)
    # (images, 4, channels): each channel's lowest value, the same without stray pixels, and the two highest likewise.
    levels = np.stack([np.broadcast_to(survey[number][1], (4, width)) for number in deep])
    if preprocessing.bit_depth or preprocessing.value_range:
        _check_fit(preprocessing, levels, [index.location(number) for number in deep], trained and check_scale)
        return preprocessing
    _check_one_scale(levels, [index.location(number) for number in deep])
    preprocessing = _with_scale(preprocessing, levels)
    parts = np.array([f"{index.domain_names[index.domains[n]]}/{index.splits[n]}".strip("/") for n in deep])
    for name in np.unique(parts):
        of_part = levels[parts == name]
        if _is_flat(preprocessing, of_part) and not _is_flat(preprocessing, levels):
            raise DataError(
                f"The images of {name} hold values of {_range(of_part)}, and the others of {_range(levels)}, so one "
                "scale would leave them almost flat. Save all on the same scale, or choose one with --data.bit_depth "
                "or --data.value_range."
            )
    return preprocessing


def _survey(index: ImageIndex) -> list[tuple[int, list[list[float]]]]:
    """Each image's channels, with 0 for a broken one, and its levels if it is deeper than 8 bits."""
    survey = []
    with pixel_limit():
        for source in tqdm(index.sources, desc="Looking at the images", unit=" images", leave=False, delay=1):
            channels, levels = 0, []
            with suppress(BrokenImage), opened(index.open, source) as picture:  # it is reported when it is decoded
                if (values := values_of(picture)) is not None and values.dtype != np.uint8:
                    levels = np.transpose(
                        [_levels(values[..., channel]) for channel in range(values.shape[2])]
                    ).tolist()
                channels = 3 if values is None else values.shape[2]
            survey.append((channels, levels))
    return survey


def _levels(plane: np.ndarray) -> np.ndarray:
    finite = plane[np.isfinite(plane)]
    if not finite.size:
        raise ValueError("a channel has no finite value")
    stray = math.ceil(finite.size * STRAY / 100) if finite.size > 100 else 0
    ranks = [0, stray, finite.size - 1 - stray, finite.size - 1]
    return np.partition(finite, ranks)[ranks].astype(np.float64)


def _channels(index: ImageIndex, counts: list[int], of_model: int | None) -> int:
    """Grey mixes with colour. Other images must all have the same channels."""
    kinds = {number: 3 if count == 1 else count for number, count in enumerate(counts) if count}
    usual = max(Counter(kinds.values()).items(), key=lambda item: item[1], default=(3, 0))[0]
    for number, count in kinds.items():
        if of_model is not None and max(count, 3) != max(of_model, 3):
            others = f"the model takes {of_model}"
        elif count != usual:
            others = f"most images have {usual}"
        else:
            continue
        raise DataError(
            f"{index.location(number)} has {counts[number]} channels or pages, and {others}. Save it with the same "
            "channels, or leave it out with --data.ignore."
        )
    return usual


def _check_one_scale(levels: np.ndarray, names: list[str]) -> None:
    """Refuses fractions of 0 to 1 among far larger values."""
    peaks = abs(levels[:, 1:3]).max((1, 2))
    small, large = (peaks >= WELL_USED) & (peaks <= 1), peaks > 1
    if (levels[small] % 1).any() and large.any() and peaks[large].min() >= GAP:
        raise DataError(
            f"{small.sum():,} image(s), such as {names[small.argmax()]}, hold values of {_range(levels[small])}, and "
            f"{large.sum():,}, such as {names[large.argmax()]}, of {_range(levels[large])}. Save all on one scale. "
            "If the first are just that dark, give the scale with --data.value_range."
        )


def _with_scale(preprocessing: Preprocessing, levels: np.ndarray) -> Preprocessing:
    """The sensor's scale, such as 12 bits or 0 to 1, for each channel that uses it well. Otherwise its own range."""
    lowest, low = levels[:, 0].min(0), np.percentile(levels[:, 1], STRAY_IMAGES, axis=0, method="lower")
    highest, high = levels[:, 3].max(0), np.percentile(levels[:, 2], 100 - STRAY_IMAGES, axis=0, method="higher")
    # A few hot pixels or glaring images saturate, where they would otherwise leave all the others flat.
    has_strays = (high > low) & (high - low < FLAT * (highest - lowest))
    black, white = np.where(has_strays, low, lowest), np.where(has_strays, high, highest)
    bits = max(int(max(white.max(), 0)).bit_length(), 1)
    is_whole = white.max() > 1 and np.array_equal(levels, levels.round())
    top = 2**bits - 1 if is_whole else 1
    fits = (black >= 0) & (white <= top) & ((white - black >= WELL_USED * top) | (white == black))
    if is_whole and fits.all():
        return replace(preprocessing, bit_depth=bits)
    white = np.where(white > black, white, black + 1)
    return replace(preprocessing, value_range=np.where(fits, [[0], [top]], [black, white]).T.tolist())


def _is_flat(preprocessing: Preprocessing, levels: np.ndarray) -> bool:
    black, white = preprocessing.scale()
    spans = levels[:, 3].max(0).clip(black, white) - levels[:, 0].min(0).clip(black, white)
    return bool((spans < FLAT * (white - black)).all())


def _check_fit(preprocessing: Preprocessing, levels: np.ndarray, names: list[str], trained: bool) -> None:
    black, white = preprocessing.scale()
    if len(black) not in (1, levels.shape[2]) and (len(black), levels.shape[2]) != (3, 1):  # grey mixes with colour
        raise DataError(f"{names[0]} has {levels.shape[2]} channel(s), and the model's scale has {len(black)}.")
    bits = int(max(levels[:, 2].max(), 1)).bit_length()
    if trained:
        margin = OVERSHOOT * (white - black)
        beyond = ((levels[:, 2] > white + margin) | (levels[:, 1] < black - margin)).all(1)
        if beyond.any() or (_is_flat(preprocessing, levels) and levels[:, 3].max() < (FLAT * white).max()):
            raise DataError(
                f"{names[beyond.argmax()]} holds values of {_range(levels[[beyond.argmax()]])}, and the model reads "
                f"{black.min():g} to {white.max():g} as black to white. Save the images on that scale, or give theirs, "
                f"such as --data.bit_depth {bits}."
            )
    elif not preprocessing.value_range and (beyond := (levels[:, 2] > white).any(1)).any():
        raise DataError(
            f"data.bit_depth is {preprocessing.bit_depth}, but {names[beyond.argmax()]} has values of more bits. "
            f"Leave it out, or set --data.bit_depth {bits}."
        )


def _range(levels: np.ndarray) -> str:
    return f"{levels[:, 0].min():g} to {levels[:, 3].max():g}"
