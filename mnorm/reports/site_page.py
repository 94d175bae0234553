"""The page that says what adapting to a site did. It also serves as the adapted model's card."""

import base64
import io
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import mnorm
from mnorm.adaptation.outputs import run
from mnorm.reports.templates import render

SAMPLE_PICTURES, CHANGED_PICTURES, MOST_CLASSES = 12, 24, 12
THUMBNAIL = 112  # pixels
# The scale is even between these shifts, and each stretch has a name.
SHIFT_MARKS = (0, 0.05, 0.4, 2, 10)
SHIFT_NAMES = ("like the source", "small", "clear", "large")


def site_page(
    result: Any, model_name: str, site_name: str | None, black_and_white: tuple[Tensor, Tensor] | None
) -> str:
    """`result` is what `mnorm.adapt` returned, and `black_and_white` are their values in the model's input."""
    site, source, adaptation = result.site_sample, result.source_sample, result.adaptation
    before, after = adaptation.before, run(result.model, site.images, adaptation.head)
    black, white = black_and_white or _darkest_and_brightest([sample.images for sample in (site, source) if sample])

    def pictures(sample: Any, positions: list[int]) -> list[dict[str, str]]:
        if sample is None or sample.images.ndim != 4:
            return []
        return [{"name": _name(sample.names[n]), "jpeg": _jpeg(sample.images[n], black, white)} for n in positions]

    confidence = after.logits.softmax(1).amax(1)
    changed = [n for n in confidence.argsort(descending=True).tolist() if before.labels[n] != after.labels[n]]
    changes = [
        picture | {"before": result.classes[before.labels[n]], "after": result.classes[after.labels[n]]}
        for n, picture in zip(changed, pictures(site, changed[:CHANGED_PICTURES]), strict=False)
    ]
    return render(
        "site.html.j2",
        result=result,
        model_name=model_name,
        site_name=site_name,
        version=mnorm.__version__,
        source_pictures=pictures(source, _spread_over(source)),
        site_pictures=pictures(site, _spread_over(site)),
        blank_count=int(adaptation.is_blank.sum()),
        shift=None if math.isnan(result.shift) else _place_on_scale(result.shift),
        shift_marks=SHIFT_MARKS,
        shift_names=SHIFT_NAMES,
        label_counts=_label_counts(before.labels, after.labels, result.classes),
        changed_count=len(changed),
        changes=changes,
    )


def _spread_over(sample: Any) -> list[int]:
    count = 0 if sample is None else len(sample.images)
    shown = min(count, SAMPLE_PICTURES)
    return [number * count // shown for number in range(shown)]


def _name(name: Path | int) -> str:
    """Without its folders, since the page is meant to be passed on."""
    return name.name if isinstance(name, Path) else f"image {name}"


def _darkest_and_brightest(batches: list[Tensor]) -> tuple[Tensor, Tensor]:
    """For images that came standardized in an unknown way: one range for each channel, over source and site alike."""
    by_channel = [images.float().movedim(1, 0).flatten(1) for images in batches]
    lows, highs = zip(*(values.aminmax(dim=1) for values in by_channel), strict=True)
    low, high = torch.stack(lows).amin(0), torch.stack(highs).amax(0)
    is_unit_range = low.min() >= 0 and high.max() <= 1
    return (torch.zeros_like(low), torch.ones_like(low)) if is_unit_range else (low, high)


def _jpeg(image: Tensor, black: Tensor, white: Tensor) -> str:
    """(C, H, W) -> base64. Of more than three channels it shows the first three."""
    values = (image.float() - black[:, None, None]) / (white - black)[:, None, None]
    values = values[:3] if len(values) >= 3 else values[:1].expand(3, -1, -1)
    picture = Image.fromarray((255 * values.nan_to_num().clamp(0, 1)).round().byte().permute(1, 2, 0).numpy())
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    picture.save(content := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()


def _place_on_scale(shift: float) -> dict[str, Any]:
    stretch = min(sum(shift >= mark for mark in SHIFT_MARKS[1:]), len(SHIFT_NAMES) - 1)
    start, end = SHIFT_MARKS[stretch : stretch + 2]
    within = min((shift - start) / (end - start), 1)
    return {"percent": 100 * (stretch + within) / len(SHIFT_NAMES), "name": SHIFT_NAMES[stretch]}


def _label_counts(before: Tensor, after: Tensor, classes: list[str]) -> list[tuple[str, int, int]]:
    """Each class with its number of images before and after. Of many classes, the rarer ones are put together."""
    was, now = Counter(before.tolist()), Counter(after.tolist())
    if len(classes) <= MOST_CLASSES:
        return [(name, was[label], now[label]) for label, name in enumerate(classes)]
    shown = [label for label, _ in (was + now).most_common(MOST_CLASSES - 1)]
    rest = (counts.total() - sum(counts[label] for label in shown) for counts in (was, now))
    return [
        *((classes[label], was[label], now[label]) for label in shown),
        ("all other classes", next(rest), next(rest)),
    ]
