"""Decides, without labels, whether a corrected model is a better bet than the original.

The limits were chosen on the pairs that `benchmarks/adapting/networks.py` marks with `chose_defaults`.
"""

import enum
import math
from statistics import median

from torch import Tensor

from mnorm.adaptation.layers import ImageMoments
from mnorm.adaptation.outputs import AnswerSummary, Outputs
from mnorm.adaptation.source import Source, contrast_of

BLANK_CONTRAST = 0.04  # of a typical source image's
LEAST_SHIFT = 0.05  # held-out source images stay below this
LARGE_SHIFT = 2.0
LEAST_GAIN = 0.05  # in nats of information
LEAST_CONFIDENCE = 0.55  # as a share of the confidence on the source
ONE_LABEL = 0.7  # of the way from the source's largest share of one label to all images
LEAST_VARIETY, MOST_VARIETY = 0.2, 3.0  # the variance between images, over that of the source


class Verdict(enum.StrEnum):
    """Each value is the sentence that the user gets."""

    ADAPTED = "The model was adapted: it now separates the site's images into classes more clearly."
    ADAPTED_UNCHECKED = "The model was adapted without a check: its checkpoint has no summary of its training images."
    ADAPTED_BY_LABELS = "The model was adapted: it is right on more of the labelled images than the original."
    KEPT_BY_LABELS = "The model was not adapted: the original is right on more of the labelled images."
    LIKE_SOURCE = "The model was not adapted: the site's images look like the source's."
    NO_GAIN = "The model was not adapted: adapting did not separate the site's images into classes more clearly."
    BLANK = "The model was not adapted: most of the site's images are blank. Give images that show something."
    ONE_IMAGE = "The model was not adapted: one image cannot show what is typical of a site. Give about 32."
    ALL_ALIKE = "The model was not adapted: the site's images are nearly all alike. Give a varied sample."
    ONE_CLASS = (
        "The model was not adapted: nearly all of the site's images get one label, and adapting does not separate "
        "them clearly. If they are of one class, give a sample of several."
    )
    SOMETHING_ELSE = (
        "The model was not adapted: the site's images do not seem to show any of the model's classes. "
        "Check that you gave the right images."
    )

    @property
    def is_adapted(self) -> bool:
        return self in (Verdict.ADAPTED, Verdict.ADAPTED_UNCHECKED, Verdict.ADAPTED_BY_LABELS)


def are_blank(images: Tensor, source_contrast: float) -> Tensor:
    """(N, ...) -> (N,): whether each is flat, as under a lens cap."""
    return contrast_of(images) <= max(BLANK_CONTRAST * source_contrast, 1e-5)


def objection_to_images(site: dict[str, ImageMoments], source: Source, shift: float) -> Verdict | None:
    """Why no correction should be tried, if there is a reason. `site` has the layers in the order in which they run."""
    if shift < LEAST_SHIFT:
        return Verdict.LIKE_SOURCE
    varieties, relative_varieties = [], []
    for name, moments in site.items():
        normal = source.layers[name]
        variety = moments.means.var(0) / (normal.spread.square() + normal.means.var(0, correction=0))
        # Fog shrinks the differences between images, but those within an image just as much.
        gain = _variance(moments.means, moments.squares) / _variance(normal.means, normal.squares)
        varieties.append(variety.median().item())
        relative_varieties.append((variety / gain).median().item())
    third = math.ceil(len(varieties) / 3)
    if max(median(relative_varieties[:third]), median(relative_varieties[-third:])) < LEAST_VARIETY:
        return Verdict.ALL_ALIKE
    # Early layers see colours and textures. Another camera moves those, and does not scatter them.
    if median(varieties[:third]) > MOST_VARIETY and shift > 2 * LARGE_SHIFT:
        return Verdict.SOMETHING_ELSE
    return None


def _variance(means: Tensor, squares: Tensor) -> Tensor:
    """(N, C) twice -> (C,), over all N and all positions."""
    return (squares.mean(0) - means.mean(0).square()).clamp(min=1e-12)


def judge(before: Outputs, after: Outputs, source: Source, shift: float) -> Verdict:
    """Compares the answers on the site's images before and after a correction."""
    was, now, usual = AnswerSummary.of(before.logits), AnswerSummary.of(after.logits), source.answers

    # A correction spreads any images over the classes, even those of one class. But only real classes come out as
    # clearly as on the source. One label for all is less suspicious under a large shift, which has that effect too.
    has_one_label = was.largest_share >= usual.largest_share + ONE_LABEL * (1 - usual.largest_share)
    usual_information = min(usual.information, math.log(len(after.logits)))
    needed_information = usual_information * (0.7 if shift < LARGE_SHIFT else 0.5)
    if has_one_label and now.information < needed_information:
        return Verdict.ONE_CLASS
    if max(was.confidence, now.confidence) < LEAST_CONFIDENCE * usual.confidence:
        return Verdict.SOMETHING_ELSE
    return Verdict.ADAPTED if now.information > was.information + LEAST_GAIN else Verdict.NO_GAIN
